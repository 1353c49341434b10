//! Every path, under the least role that may use it. Handlers narrow that to the caller's virtual hosts and connections.

use std::sync::Arc;

use axum::middleware::{from_fn, map_request};
use axum::routing::{MethodRouter, any, delete, get, post, put};
use axum::{Extension, Router};

use super::call::Call;
use super::failure::Failure;
use super::{Api, Reply, bindings, connections, definitions, exchanges, health, hosts, import, messages};
use super::{overview, policies, prometheus, queues, sessions, sites, users};
use crate::access::Role;

type Routes = Router<Arc<Api>>;

pub(super) fn all(api: Arc<Api>) -> Router {
    let roles = [
        (Role::Management, management()),
        (Role::Policymaker, policymaker()),
        (Role::Monitoring, monitoring()),
        (Role::Administrator, administrator()),
    ];
    let open = Router::new()
        .route("/login", post(sessions::log_in).delete(sessions::log_out))
        .route("/health/checks/is-in-service", get(health::in_service))
        .route("/health/checks/ready-to-serve-clients", get(health::in_service))
        .route("/health/checks/below-node-connection-limit", get(health::connection_limit));
    let paths = roles
        .into_iter()
        .fold(open, |all, (role, routes)| all.merge(routes.route_layer(Extension(role))))
        .fallback(async || Failure::not_found())
        .with_state(api.clone());
    Router::new()
        .nest_service("/api", Router::new().fallback_service(paths).layer(map_request(sites::tidy_path)))
        .route("/metrics/queues", get(prometheus::queues).layer(Extension(Role::Monitoring)))
        .layer(from_fn(sites::guard))
        .route("/metrics", get(prometheus::totals))
        .with_state(api)
}

fn management() -> Routes {
    Router::new()
        .route("/overview", get(overview::overview))
        .route("/cluster-name", get(overview::cluster_name))
        .route("/whoami", get(users::whoami))
        .route("/aliveness-test/{vhost}", get(health::aliveness))
        .route("/health/checks/alarms", get(health::alarms))
        .route("/health/checks/local-alarms", get(health::alarms))
        .route("/health/checks/port-listener/{port}", get(health::port))
        .route("/health/checks/protocol-listener/{protocols}", get(health::protocols))
        .route("/health/checks/virtual-hosts", get(health::answers))
        .route("/health/checks/node-is-quorum-critical", get(health::answers))
        .route("/healthchecks/node", get(health::answers))
        .route("/vhosts", get(hosts::list))
        .route("/vhosts/{vhost}/connections", get(connections::list))
        .route("/vhosts/{vhost}/channels", get(connections::list_channels))
        .route("/vhost-limits", get(hosts::list_limits))
        .route("/vhost-limits/{vhost}", get(hosts::list_limits))
        .route("/policies", get(policies::list))
        .route("/policies/{vhost}", get(policies::list))
        .route("/connections", get(connections::list))
        .route("/connections/{name}", get(connections::show).delete(connections::close))
        .route("/connections/{name}/channels", get(connections::list_channels))
        .route("/connections/username/{user}", get(connections::list).delete(connections::close))
        .route("/channels", get(connections::list_channels))
        .route("/channels/{channel}", get(connections::show_channel))
        .route("/consumers", get(connections::list_consumers))
        .route("/consumers/{vhost}", get(connections::list_consumers))
        .route("/exchanges", get(exchanges::list))
        .route("/exchanges/{vhost}", get(exchanges::list))
        .route("/exchanges/{vhost}/{exchange}", get(exchanges::show).put(exchanges::declare).delete(exchanges::delete))
        .route("/exchanges/{vhost}/{exchange}/publish", post(messages::publish))
        .route("/exchanges/{vhost}/{exchange}/route", post(exchanges::route))
        .route("/exchanges/{vhost}/{source}/bindings/source", get(bindings::list))
        .route("/exchanges/{vhost}/{exchange}/bindings/destination", get(bindings::list))
        .route("/queues", get(queues::list))
        .route("/queues/detailed", get(queues::list))
        .route("/queues/{vhost}", get(queues::list))
        .route("/queues/{vhost}/{queue}", get(queues::show).put(queues::declare).delete(queues::delete))
        .route("/queues/{vhost}/{queue}/bindings", get(bindings::list))
        .route("/queues/{vhost}/{queue}/contents", delete(queues::purge))
        .route("/queues/{vhost}/{queue}/get", post(messages::get))
        .route("/queues/{vhost}/{queue}/move", post(messages::transfer))
        .route("/bindings", get(bindings::list))
        .route("/bindings/{vhost}", get(bindings::list))
        .route("/bindings/{vhost}/e/{source}/q/{queue}", get(bindings::list).post(bindings::bind))
        .route("/bindings/{vhost}/e/{source}/e/{exchange}", get(bindings::list).post(bindings::bind))
        .route("/bindings/{vhost}/e/{source}/q/{queue}/{key}", get(bindings::show).delete(bindings::unbind))
        .route("/bindings/{vhost}/e/{source}/e/{exchange}/{key}", get(bindings::show).delete(bindings::unbind))
        .route("/feature-flags", get(none))
        .route("/operator-policies", get(none))
        .route("/operator-policies/{vhost}", get(none))
        .route("/user-limits", get(none))
}

fn policymaker() -> Routes {
    let parameter = get(hosts::show_parameter).put(hosts::set_parameter).delete(hosts::clear_parameter);
    Router::new()
        .route("/policies/{vhost}/{name}", get(policies::show).put(policies::set).delete(policies::clear))
        .route("/parameters", get(hosts::list_parameters))
        .route("/parameters/{component}", get(hosts::list_parameters))
        .route("/parameters/{component}/{vhost}", get(hosts::list_parameters))
        .route("/parameters/{component}/{vhost}/{name}", parameter)
        .route("/global-parameters", get(none))
        .route("/global-parameters/{name}", unsupported("global parameters"))
}

fn monitoring() -> Routes {
    Router::new().route("/nodes", get(overview::nodes)).route("/nodes/{name}", get(overview::nodes))
}

fn administrator() -> Routes {
    let permissions = get(users::show_permissions).put(users::grant).delete(users::revoke);
    Router::new()
        .route("/definitions", get(definitions::export).post(import::import))
        .route("/definitions/{vhost}", get(definitions::export).post(import::import))
        .route("/vhosts/{vhost}", get(hosts::show).put(hosts::set).delete(hosts::delete))
        .route("/vhosts/{vhost}/permissions", get(users::list_permissions))
        .route("/vhost-limits/{vhost}/{name}", put(hosts::set_limit).delete(hosts::clear_limit))
        .route("/users", get(users::list))
        .route("/users/without-permissions", get(users::list_without_permissions))
        .route("/users/bulk-delete", post(users::delete_many))
        .route("/users/{user}", get(users::show).put(users::set).delete(users::delete))
        .route("/users/{user}/permissions", get(users::list_permissions))
        .route("/permissions", get(users::list_permissions))
        .route("/permissions/{vhost}/{user}", permissions)
        .route("/topic-permissions", get(none))
        .route("/vhosts/{vhost}/topic-permissions", get(none))
        .route("/users/{user}/topic-permissions", get(none))
        .route("/topic-permissions/{vhost}/{user}", unsupported("topic permissions"))
        .route("/operator-policies/{vhost}/{name}", unsupported("operator policies"))
        .route("/user-limits/{user}/{name}", unsupported("user limits"))
}

/// Lists what RabbitMQ can have and this broker cannot, so that tools that read everything go on.
async fn none(call: Call) -> Reply {
    call.read(|engine, call| call.hosts(engine)).await?;
    call.json(&[(); 0])
}

/// There is no such thing to read or delete, and none can be made.
fn unsupported(what: &'static str) -> MethodRouter<Arc<Api>> {
    any(async |_: Call| Failure::not_found()).put(async move |_: Call| Failure::unsupported(what))
}
