//! `/api/overview` and `/api/nodes`

use serde_json::{Value, json};

use super::call::{Call, found};
use super::{NODE, Ports, RABBITMQ_VERSION, Reply, connections};
use crate::access::Role;
use crate::engine::{Figures, View};

const CLUSTER: &str = "ackord";

impl Ports {
    /// Each open port, with RabbitMQ's name for its protocol.
    pub(super) fn listeners(self) -> impl Iterator<Item = (&'static str, std::net::SocketAddr)> {
        let (amqp, http) = if self.tls { ("amqp/ssl", "https") } else { ("amqp", "http") };
        self.amqp.map(|address| (amqp, address)).into_iter().chain([(http, self.http)])
    }
}

/// The resources that are short.
pub fn alarms(view: &View<'_>) -> Vec<&'static str> {
    [("disk", view.alarms.disk), ("memory", view.alarms.memory)].into_iter().filter(|it| it.1).map(|it| it.0).collect()
}

/// How many connections, channels and queues have come and gone since the start.
fn churn(view: &View<'_>) -> Value {
    let counters = view.counters;
    json!({
        "connection_created": counters.connections_closed + view.connections.len() as u64,
        "connection_closed": counters.connections_closed,
        "channel_created": counters.channels_closed + view.channels.len() as u64,
        "channel_closed": counters.channels_closed,
        "queue_declared": counters.queues_declared,
        "queue_created": counters.queues_removed + view.queues.len() as u64,
        "queue_deleted": counters.queues_removed,
    })
}

/// Its totals cover what the caller may see.
pub async fn overview(call: Call) -> Reply {
    let (hosts, figures, objects, alarms, churn) = call
        .read(|engine, call| {
            let (view, hosts) = (engine.view(), call.hosts_or_all_for(Role::Monitoring, engine)?);
            let (by_host, mut figures) = (engine.figures_by_host(), Figures::default());
            hosts.iter().for_each(|&host| figures += by_host[host]);
            let connections = connections::select(engine, call, Role::Monitoring)?;
            let channels = connections.iter().flat_map(|&key| view.connections[key].channels.values());
            let objects = json!({
                "queues": hosts.iter().map(|&host| view.hosts[host].queues.len()).sum::<usize>(),
                "exchanges": hosts.iter().map(|&host| view.hosts[host].exchanges.len()).sum::<usize>(),
                "connections": connections.len(),
                "channels": channels.clone().count(),
                "consumers": channels.map(|&key| view.channels[key].consumers.len()).sum::<usize>(),
            });
            Ok((hosts, figures, objects, alarms(&view), churn(&view)))
        })
        .await?;
    let [depths, counts] = call.api.meters().hosts(&hosts, figures, &call);
    let exchange_types = ["direct", "fanout", "headers", "topic"]
        .map(|name| json!({ "name": name, "description": format!("AMQP {name} exchange"), "enabled": true }));
    let mut answer = json!({
        "product_name": "Ackord",
        "product_version": env!("CARGO_PKG_VERSION"),
        "rabbitmq_version": RABBITMQ_VERSION,
        "management_version": RABBITMQ_VERSION,
        // Clients insist on these three.
        "erlang_version": "",
        "erlang_full_version": "",
        "statistics_db_event_queue": 0,
        "cluster_name": CLUSTER,
        "node": NODE,
        "rates_mode": "basic",
        "default_queue_type": "classic",
        "exchange_types": exchange_types,
        "message_stats": counts,
        "queue_totals": depths,
        "object_totals": objects,
        "alarms": alarms,
    });
    if call.has(Role::Monitoring) {
        let (ports, listeners) = (call.api.ports, call.api.ports.listeners());
        let listener = |(protocol, address): (_, std::net::SocketAddr)| json!({ "node": NODE, "protocol": protocol, "ip_address": address.ip(), "port": address.port(), "tls": ports.tls });
        (answer["listeners"], answer["churn_rates"]) = (listeners.map(listener).collect(), churn);
    }
    call.json(&answer)
}

pub async fn cluster_name(call: Call) -> Reply {
    call.json(&json!({ "name": CLUSTER }))
}

/// The memory is that which the alarm watches: clients' buffers and unacked deliveries.
pub async fn nodes(call: Call) -> Reply {
    let node = call
        .read(|engine, call| {
            let view = engine.view();
            Ok(json!({
                "name": NODE,
                "type": "disc",
                "running": true,
                "being_drained": false,
                "partitions": [],
                "enabled_plugins": [],
                "os_pid": std::process::id().to_string(),
                "uptime": call.api.started.elapsed().as_millis() as u64,
                "db_dir": view.config.data.to_string_lossy(),
                "mem_used": engine.memory_bytes(),
                "mem_limit": view.config.max_memory_bytes,
                "mem_alarm": view.alarms.memory,
                "disk_used": view.store.disk_bytes(),
                "disk_free": view.counters.free_disk_bytes,
                "disk_free_limit": view.config.min_free_disk_bytes,
                "disk_free_alarm": view.alarms.disk,
                "sockets_used": view.open_connections().filter(|(_, connection)| connection.peer.is_some()).count(),
                "sockets_total": view.config.max_connections,
            }))
        })
        .await?;
    match call.part("name") {
        Some(name) => call.json(found((name == NODE).then_some(&node))?),
        None => call.list(&[node]),
    }
}
