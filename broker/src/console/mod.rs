//! The web console: static files inside the binary. They hold no data, and act only through the management API.

use axum::Router;
use axum::http::header;
use axum::routing::{MethodRouter, get};

/// The page may load and call its own origin only, cannot be framed, and cannot turn a string into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; \
    trusted-types 'none'";

/// Adds files from the `assets` folder to a router, under `/console`.
macro_rules! serve {
    ($router:expr, $media_type:literal, [$($name:literal),* $(,)?]) => {
        $router$(.route(concat!("/console/", $name), file($media_type, include_str!(concat!("assets/", $name)))))*
    };
}

pub(crate) fn routes() -> Router {
    let router = Router::new().route("/", file("text/html; charset=utf-8", include_str!("assets/index.html")));
    let router = serve!(router, "image/svg+xml", ["logo.svg"]);
    let router = serve!(
        router,
        "text/css; charset=utf-8",
        [
            "styles/chart.css",
            "styles/controls.css",
            "styles/layout.css",
            "styles/message.css",
            "styles/status.css",
            "styles/table.css",
            "styles/theme.css",
        ]
    );
    serve!(
        router,
        "text/javascript; charset=utf-8",
        [
            "api.js",
            "dom.js",
            "format.js",
            "json.js",
            "main.js",
            "polling.js",
            "router.js",
            "session.js",
            "shell.js",
            "shortcuts.js",
            "theme.js",
            "pages/connection.js",
            "pages/connections.js",
            "pages/exchange.js",
            "pages/exchanges.js",
            "pages/login.js",
            "pages/overview.js",
            "pages/permissions.js",
            "pages/policies.js",
            "pages/queue.js",
            "pages/queues.js",
            "pages/users.js",
            "pages/virtual-hosts.js",
            "widgets/bindings.js",
            "widgets/button.js",
            "widgets/chart.js",
            "widgets/declared.js",
            "widgets/definitions.js",
            "widgets/dialog.js",
            "widgets/form.js",
            "widgets/icon.js",
            "widgets/list.js",
            "widgets/name-input.js",
            "widgets/panel.js",
            "widgets/peek.js",
            "widgets/publish.js",
            "widgets/route-tester.js",
            "widgets/table.js",
            "widgets/toast.js",
            "widgets/traffic.js",
        ]
    )
}

fn file(media_type: &'static str, text: &'static str) -> MethodRouter {
    let headers = [
        (header::CONTENT_TYPE, media_type),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "no-referrer"),
        // So that an upgraded broker never runs with some of the old modules.
        (header::CACHE_CONTROL, "no-cache"),
    ];
    get(async move || (headers, text))
}
