//! What is done to every request before it is routed, above all keeping other sites' pages from acting through a
//! browser that has logged in.

use std::net::IpAddr;

use axum::extract::Request;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::Peer;
use super::failure::Failure;

pub fn header_text(headers: &HeaderMap, name: impl header::AsHeaderName) -> Option<&str> {
    headers.get(name).map(|value| str::from_utf8(value.as_bytes()).unwrap_or_default())
}

/// Browsers say where a request comes from, and no page can make them say otherwise. Other clients say nothing.
fn is_from_another_site(headers: &HeaderMap) -> bool {
    match (header_text(headers, "sec-fetch-site"), header_text(headers, header::ORIGIN)) {
        (Some(site), _) => !matches!(site, "same-origin" | "none"),
        (None, Some(origin)) => {
            let hosts = origin.split_once("://").zip(header_text(headers, header::HOST));
            !hosts.is_some_and(|((_, origin), host)| origin.eq_ignore_ascii_case(host))
        }
        (None, None) => false,
    }
}

/// Whether a request was made on this machine and meant for it. One that a proxy passed on was not, and neither was
/// one from a page whose own name has been pointed at loopback.
pub fn is_local(Peer(peer): Peer, headers: &HeaderMap) -> bool {
    let is_loopback = |address: IpAddr| address.to_canonical().is_loopback();
    let names_loopback = |authority: Authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(is_loopback)
    };
    is_loopback(peer.ip())
        && header_text(headers, header::HOST).is_none_or(|host| host.parse().is_ok_and(names_loopback))
        && !["forwarded", "x-forwarded-for", "x-real-ip"].into_iter().any(|name| headers.contains_key(name))
}

pub async fn guard(request: Request, next: Next) -> Response {
    // A challenge makes a browser open its own login box over the console's.
    let has_token = header_text(request.headers(), header::AUTHORIZATION).is_some_and(|it| it.starts_with("Bearer "));
    let challenges = !has_token && request.uri().path() != "/api/login";
    let mut response = if is_from_another_site(request.headers()) {
        Failure::new(StatusCode::FORBIDDEN, "forbidden", "requests from other sites are refused").into_response()
    } else {
        next.run(request).await
    };
    if challenges && response.status() == StatusCode::UNAUTHORIZED {
        let challenge = HeaderValue::from_static("Basic realm=\"Ackord\", charset=\"UTF-8\"");
        response.headers_mut().insert(header::WWW_AUTHENTICATE, challenge);
    }
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response.headers_mut().insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

/// RabbitMQ ignores a slash at the end, and takes an empty name for the default exchange.
pub async fn tidy_path(mut request: Request) -> Request {
    let mut path = request.uri().path().trim_end_matches('/').to_owned();
    if path.starts_with("/exchanges/") {
        path = path.replace("//", "/amq.default/");
    }
    if let Ok(uri) = format!("{path}?{}", request.uri().query().unwrap_or_default()).parse() {
        *request.uri_mut() = uri;
    }
    request
}
