//! `GET /api/definitions`: all that is set up, in the form that RabbitMQ imports.

use std::collections::HashSet;

use axum::http::{HeaderValue, header};
use serde_json::{Value, json};

use super::call::Call;
use super::failure::Failure;
use super::hosts::Host;
use super::listing::{Row, to_json};
use super::queues::Snapshot;
use super::{RABBITMQ_VERSION, Reply, bindings, exchanges, hosts, policies, users};
use crate::access::{Password, Role};

/// Lists the users whose passwords an export leaves out.
pub const WITHOUT_PASSWORDS: &str = "users_without_passwords";

/// What has such a name was made by a broker, and cannot be declared.
pub fn is_reserved(name: &str) -> bool {
    name.is_empty() || name.starts_with("amq.")
}

/// The queues, exchanges and bindings, but for those that belong to a connection or to the broker.
async fn topology(call: &Call) -> Result<[Value; 3], Failure> {
    let (mut queues, mut exchanges, mut bindings) = call
        .read(|engine, call| {
            let hosts = &call.hosts(engine)?;
            Ok((
                Snapshot::take_all(engine, hosts),
                exchanges::rows(engine, hosts),
                bindings::explicit_rows(engine, hosts),
            ))
        })
        .await?;
    queues.retain(|queue| !queue.exclusive && !is_reserved(&queue.name));
    queues.sort_unstable_by(|left, right| (&left.host, &left.name).cmp(&(&right.host, &right.name)));
    exchanges.retain(|exchange| !is_reserved(&exchange.name));
    exchanges.iter_mut().for_each(|exchange| exchange.policy = None);
    exchanges.sort_unstable_by(|left, right| (left.host(), left.name()).cmp(&(right.host(), right.name())));
    let kept: HashSet<_> = queues.iter().map(|queue| (&*queue.host, &*queue.name)).collect();
    bindings.retain(|it| it.destination_type == "exchange" || kept.contains(&(&*it.vhost, &*it.destination)));
    bindings::sort(&mut bindings);
    let queue = |queue: &Snapshot| {
        let Snapshot { name, host, durable, auto_delete, .. } = queue;
        json!({ "name": name, "vhost": **host, "durable": durable, "auto_delete": auto_delete, "arguments": queue.arguments() })
    };
    Ok([queues.iter().map(queue).collect(), to_json(&exchanges), to_json(&bindings)])
}

/// Of the virtual host in the path, or of the whole broker.
pub async fn gather(call: &Call) -> Result<Value, Failure> {
    let (hosts, [queues, exchanges, bindings]) =
        (hosts::select(call, Role::Administrator).await?, topology(call).await?);
    let mut definitions = json!({
        "rabbit_version": RABBITMQ_VERSION,
        "rabbitmq_version": RABBITMQ_VERSION,
        "product_name": "Ackord",
        "product_version": env!("CARGO_PKG_VERSION"),
        "parameters": hosts.iter().filter_map(Host::parameter).collect::<Value>(),
        "policies": policies::select(call).await?,
    });
    (definitions["queues"], definitions["exchanges"], definitions["bindings"]) = (queues, exchanges, bindings);
    if call.part("vhost").is_some() {
        let lists = definitions.as_object_mut().into_iter().flatten().filter_map(|(_, list)| list.as_array_mut());
        lists.flatten().filter_map(Value::as_object_mut).for_each(|item| drop(item.remove("vhost")));
        definitions["metadata"] = hosts[0].json()["metadata"].take();
        return Ok(definitions);
    }
    // RabbitMQ cannot check a slow hash.
    let (mut users, mut without_passwords) = (users::select(call, |_, _| true).await?, Vec::new());
    for (name, user) in users.iter_mut().filter(|(_, user)| user.password.is_slow()) {
        user.password = Password::default();
        without_passwords.push(name.clone());
    }
    definitions["users"] = users.iter().map(|(name, user)| users::user_json(name, user)).collect();
    definitions[WITHOUT_PASSWORDS] = without_passwords.into();
    definitions["vhosts"] = hosts.iter().map(Host::json).collect();
    definitions["permissions"] = users::select_permissions(call).await?.into();
    (definitions["topic_permissions"], definitions["global_parameters"]) = (json!([]), json!([]));
    Ok(definitions)
}

pub async fn export(call: Call) -> Reply {
    let mut response = call.json(&gather(&call).await?)?;
    if let Some(name) = call.option("download") {
        let plain = name.replace(|it: char| !it.is_ascii_alphanumeric() && !"-_.".contains(it), "_");
        let value = HeaderValue::try_from(format!("attachment; filename={plain}")).expect("the name is plain ASCII");
        response.headers_mut().insert(header::CONTENT_DISPOSITION, value);
    }
    Ok(response)
}
