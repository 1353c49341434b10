//! Health checks: 200 with the status `ok`, or 503 with `failed` and a reason.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use serde_json::{Value, json};

use super::call::Call;
use super::failure::Failure;
use super::{Api, NODE, Reply, overview};

fn verdict(failure: Option<&str>, mut details: Value) -> Reply {
    details["status"] = if failure.is_some() { "failed" } else { "ok" }.into();
    let Some(reason) = failure else { return Ok(Json(details).into_response()) };
    details["reason"] = reason.into();
    Ok((StatusCode::SERVICE_UNAVAILABLE, Json(details)).into_response())
}

/// Passes if the engine's thread answers. It needs no login.
pub(super) async fn in_service(State(api): State<Arc<Api>>) -> Reply {
    api.ask(|_| ()).await?;
    verdict(None, json!({}))
}

/// For what RabbitMQ checks about a cluster. On one node that is whether the engine's thread answers.
pub async fn answers(call: Call) -> Reply {
    in_service(State(call.api.clone())).await
}

/// Passes if the caller could connect to the virtual host, and all that was done before is on the disk.
pub async fn aliveness(call: Call) -> Reply {
    call.change(|engine, call| {
        let permissions = engine.permissions(call.host(engine)?).get(&call.caller.name);
        permissions.map(drop).ok_or_else(|| Failure::not_permitted("Access refused."))
    })
    .await?;
    verdict(None, json!({}))
}

pub async fn alarms(call: Call) -> Reply {
    let resources = call.api.ask(|engine| overview::alarms(&engine.view())).await?;
    if resources.is_empty() {
        return verdict(None, json!({}));
    }
    let alarms: Value = resources.into_iter().map(|resource| json!({ "node": NODE, "resource": resource })).collect();
    verdict(Some("There are alarms in effect on the node"), json!({ "alarms": alarms }))
}

/// It needs no login, as in RabbitMQ.
pub(super) async fn connection_limit(State(api): State<Arc<Api>>) -> Reply {
    let counts = api.ask(|engine| {
        let view = engine.view();
        (
            view.open_connections().filter(|(_, connection)| connection.peer.is_some()).count(),
            view.config.max_connections,
        )
    });
    let (count, most) = counts.await?;
    verdict(
        (count >= most).then_some("node connection limit is reached"),
        json!({ "connections": count, "limit": most }),
    )
}

pub async fn port(call: Call) -> Reply {
    let port: u16 = call.name("port").parse().map_err(|_| Failure::bad_request("Invalid port"))?;
    let ports: Vec<_> = call.api.ports.listeners().map(|(_, address)| address.port()).collect();
    if ports.contains(&port) {
        return verdict(None, json!({ "port": port }));
    }
    verdict(Some("No active listener"), json!({ "missing": port, "ports": ports }))
}

pub async fn protocols(call: Call) -> Reply {
    let served: Vec<_> = call.api.ports.listeners().map(|(protocol, _)| protocol).collect();
    let usual_name = |name| match name {
        "amqp091" | "amqp0-9-1" | "amqp0_9_1" => "amqp",
        "amqps" | "amqp/tls" => "amqp/ssl",
        name => name,
    };
    let wanted = call.name("protocols").to_lowercase();
    let missing: Vec<_> = wanted.split(',').map(usual_name).filter(|name| !served.contains(name)).collect();
    if missing.is_empty() {
        return verdict(None, json!({ "protocols": served }));
    }
    verdict(Some("No active listener"), json!({ "protocols": served, "missing": missing }))
}
