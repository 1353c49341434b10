//! `/api/connections`, `/api/channels` and `/api/consumers`. Users see their own, and the monitoring role sees all.

use std::net::{IpAddr, SocketAddr};

use serde::Serialize;
use serde_json::{Value as Json, json};
use slotmap::Key;

use super::call::{Call, done, found};
use super::failure::Failure;
use super::fields::Fields;
use super::listing::{Row, to_json};
use super::rates::Stats;
use super::sites::header_text;
use super::{NODE, Reply};
use crate::access::Role;
use crate::engine::{ChannelKey, ConnectionKey, ConsumerKey, Engine, Figures, View};
use crate::wire::table::{Table, Value};

/// How a connection is named wherever it is referred to.
#[derive(Serialize)]
struct Address {
    name: String,
    peer_host: String,
    peer_port: u16,
}

fn address(view: &View<'_>, call: &Call, key: ConnectionKey) -> Address {
    let Some((peer, listener)) = view.connections[key].peer.zip(call.api.ports.amqp) else {
        let name = format!("in-process {}", key.data().as_ffi());
        return Address { name, peer_host: "in-process".into(), peer_port: 0 };
    };
    let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
    Address { name: format!("{peer} -> {listener}"), peer_host: peer.ip().to_string(), peer_port: peer.port() }
}

#[derive(Serialize)]
struct ConnectionRow {
    #[serde(flatten)]
    address: Address,
    vhost: Box<str>,
    user: Box<str>,
    node: &'static str,
    protocol: &'static str,
    r#type: &'static str,
    state: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    host: Option<IpAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    port: Option<u16>,
    ssl: bool,
    auth_mechanism: Box<str>,
    connected_at: u64,
    channels: usize,
    channel_max: u16,
    frame_max: usize,
    timeout: u64,
    send_pend: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    user_provided_name: Option<String>,
    client_properties: Fields,
}

impl Row for ConnectionRow {
    fn name(&self) -> &str {
        &self.address.name
    }

    fn host(&self) -> Option<&str> {
        Some(&self.vhost)
    }
}

fn connection_row(view: &View<'_>, call: &Call, key: ConnectionKey) -> ConnectionRow {
    let connection = &view.connections[key];
    let (listener, origin) = (connection.peer.and(call.api.ports.amqp), &connection.origin);
    let given_name = Table(&origin.properties).get("connection_name").and_then(Value::text);
    ConnectionRow {
        address: address(view, call, key),
        vhost: view.hosts[connection.host].name.clone(),
        user: connection.user.clone(),
        node: NODE,
        protocol: if listener.is_some() { "AMQP 0-9-1" } else { "Direct 0-9-1" },
        r#type: if listener.is_some() { "network" } else { "direct" },
        state: match (view.alarms.reason(), connection.paused) {
            (Some(_), true) => "blocked",
            (Some(_), false) => "blocking",
            (None, true) => "flow",
            (None, false) => "running",
        },
        host: listener.map(|listener| listener.ip()),
        port: listener.map(|listener| listener.port()),
        ssl: listener.is_some() && call.api.ports.tls,
        auth_mechanism: origin.mechanism.clone(),
        connected_at: origin.connected_at,
        channels: connection.channels.len(),
        channel_max: connection.channel_max,
        frame_max: connection.outbox.frame_max.unwrap_or_default(),
        timeout: connection.heartbeat / 1000,
        send_pend: connection.outbox.backlog(),
        user_provided_name: given_name.map(|name| String::from_utf8_lossy(name).into_owned()),
        client_properties: Fields(origin.properties.clone()),
    }
}

#[derive(Serialize)]
struct ChannelRow {
    name: String,
    number: u16,
    vhost: Box<str>,
    user: Box<str>,
    node: &'static str,
    state: &'static str,
    connection_details: Address,
    confirm: bool,
    transactional: bool,
    consumer_count: usize,
    prefetch_count: u16,
    global_prefetch_count: u16,
    messages_unacknowledged: u64,
    messages_unconfirmed: u64,
    message_stats: Stats,
    #[serde(skip)]
    counts: (ChannelKey, Figures),
}

impl Row for ChannelRow {
    fn name(&self) -> &str {
        &self.name
    }

    fn host(&self) -> Option<&str> {
        Some(&self.vhost)
    }
}

fn channel_row(view: &View<'_>, call: &Call, key: ChannelKey) -> ChannelRow {
    let (channel, figures) = (&view.channels[key], view.channel_figures(key));
    let connection_details = address(view, call, channel.connection);
    ChannelRow {
        name: format!("{} ({})", connection_details.name, channel.number),
        number: channel.number,
        vhost: view.hosts[channel.host].name.clone(),
        user: view.connections[channel.connection].user.clone(),
        node: NODE,
        state: if channel.closing { "closing" } else { "running" },
        connection_details,
        confirm: channel.confirms.is_some(),
        transactional: channel.transaction.is_some(),
        consumer_count: channel.consumers.len(),
        prefetch_count: channel.consumer_prefetch,
        global_prefetch_count: channel.shared_prefetch,
        messages_unacknowledged: figures.unacked,
        messages_unconfirmed: channel.confirms.as_ref().map_or(0, |confirms| confirms.unanswered()),
        message_stats: Stats::default(),
        counts: (key, figures),
    }
}

pub struct ConsumerRow {
    tag: Box<str>,
    host: Box<str>,
    queue: Box<str>,
    connection: Address,
    user: Box<str>,
    channel: u16,
    no_ack: bool,
    exclusive: bool,
    prefetch: u16,
    priority: i64,
    timeout: u64,
    status: &'static str,
}

impl Serialize for ConsumerRow {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Address { name, peer_host, peer_port } = &self.connection;
        let written = json!({
            "consumer_tag": self.tag,
            "queue": { "name": self.queue, "vhost": self.host },
            "channel_details": {
                "name": format!("{name} ({})", self.channel),
                "number": self.channel,
                "connection_name": name,
                "peer_host": peer_host,
                "peer_port": peer_port,
                "user": self.user,
                "node": NODE,
            },
            "ack_required": !self.no_ack,
            "exclusive": self.exclusive,
            "prefetch_count": self.prefetch,
            "consumer_timeout": self.timeout,
            "active": self.status != "waiting",
            "activity_status": self.status,
            "arguments": if self.priority == 0 { json!({}) } else { json!({ "x-priority": self.priority }) },
        });
        written.serialize(serializer)
    }
}

impl Row for ConsumerRow {
    fn name(&self) -> &str {
        &self.queue
    }

    fn host(&self) -> Option<&str> {
        Some(&self.host)
    }
}

pub fn consumer_row(view: &View<'_>, call: &Call, key: ConsumerKey) -> ConsumerRow {
    let consumer = &view.consumers[key];
    let (queue, channel) = (&view.queues[consumer.queue], &view.channels[consumer.channel]);
    ConsumerRow {
        tag: consumer.tag.clone(),
        host: view.hosts[queue.host].name.clone(),
        queue: queue.name.clone(),
        connection: address(view, call, channel.connection),
        user: view.connections[channel.connection].user.clone(),
        channel: channel.number,
        no_ack: consumer.no_ack,
        exclusive: consumer.exclusive,
        prefetch: consumer.prefetch,
        priority: consumer.priority,
        timeout: queue.settings.consumer_timeout.unwrap_or(view.config.consumer_timeout.as_millis() as u64),
        status: match (queue.settings.single_active_consumer, queue.consumers[0] == key) {
            (false, _) => "up",
            (true, true) => "single_active",
            (true, false) => "waiting",
        },
    }
}

/// The connections that the path names. Those of other users need `role`: a list leaves them out, and a path that
/// names them is refused.
pub fn select(engine: &Engine, call: &Call, role: Role) -> Result<Vec<ConnectionKey>, Failure> {
    let (view, host) = (engine.view(), call.part("vhost").map(|name| found(engine.host(name))).transpose()?);
    let name = call.part("name").or_else(|| Some(call.part("channel")?.rsplit_once(" (").unwrap_or_default().0));
    let is_allowed = |user: &str| call.has(role) || *user == *call.caller.name;
    let named = view.open_connections().filter(|&(key, connection)| {
        host.is_none_or(|host| connection.host == host)
            && call.part("user").is_none_or(|user| *connection.user == *user)
            && name.is_none_or(|name| address(&view, call, key).name == name)
    });
    let (own, others): (Vec<_>, Vec<_>) = named.partition(|(_, connection)| is_allowed(&connection.user));
    if (name.is_some() && !others.is_empty()) || call.part("user").is_some_and(|user| !is_allowed(user)) {
        return Err(Failure::not_permitted("User not authorised to access object"));
    }
    found((name.is_none() || !own.is_empty()).then(|| own.into_iter().map(|(key, _)| key).collect()))
}

fn select_channels(engine: &Engine, call: &Call) -> Result<Vec<ChannelKey>, Failure> {
    let (view, connections) = (engine.view(), select(engine, call, Role::Monitoring)?);
    Ok(connections.into_iter().flat_map(|key| view.connections[key].channels.values().copied()).collect())
}

async fn connection_rows(call: &Call) -> Result<Vec<ConnectionRow>, Failure> {
    call.read(|engine, call| {
        call.hosts(engine)?;
        Ok(select(engine, call, Role::Monitoring)?
            .into_iter()
            .map(|key| connection_row(&engine.view(), call, key))
            .collect())
    })
    .await
}

pub async fn list(call: Call) -> Reply {
    call.list(&connection_rows(&call).await?)
}

pub async fn show(call: Call) -> Reply {
    call.json(&connection_rows(&call).await?[0])
}

pub async fn close(call: Call) -> Reply {
    call.change(|engine, call| {
        let reason = header_text(&call.headers, "x-reason").unwrap_or("Closed via management plugin");
        select(engine, call, Role::Administrator)?.into_iter().for_each(|key| engine.force_close(key, reason));
        Ok(())
    })
    .await?;
    done()
}

async fn channel_rows(call: &Call) -> Result<Vec<ChannelRow>, Failure> {
    let mut rows: Vec<_> = call
        .read(|engine, call| {
            call.hosts(engine)?;
            Ok(select_channels(engine, call)?.into_iter().map(|key| channel_row(&engine.view(), call, key)).collect())
        })
        .await?;
    let meters = call.api.meters();
    rows.iter_mut().for_each(|row: &mut ChannelRow| row.message_stats = meters.channel(row.counts.0, row.counts.1));
    Ok(rows)
}

pub async fn list_channels(call: Call) -> Reply {
    call.list(&channel_rows(&call).await?)
}

async fn consumer_rows(call: &Call) -> Result<Vec<ConsumerRow>, Failure> {
    call.read(|engine, call| {
        let (view, channels) = (engine.view(), select_channels(engine, call)?);
        let consumers = channels.into_iter().flat_map(|key| view.channels[key].consumers.values());
        Ok(consumers.map(|&key| consumer_row(&view, call, key)).collect())
    })
    .await
}

pub async fn show_channel(call: Call) -> Reply {
    let row = found(channel_rows(&call).await?.into_iter().find(|row| row.name == call.name("channel")))?;
    let (mut answer, consumers) = (to_json(&row), consumer_rows(&call).await?);
    let own = consumers.iter().filter(|consumer| consumer.channel == row.number);
    answer["consumer_details"] = own.map(to_json).collect::<Json>();
    call.json(&answer)
}

pub async fn list_consumers(call: Call) -> Reply {
    call.list(&consumer_rows(&call).await?)
}
