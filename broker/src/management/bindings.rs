//! `/api/bindings`, and the bindings of one queue or exchange.

use amq_protocol::protocol::{AMQPClass, exchange, queue};
use amq_protocol::types::parsing::parse_field_table;
use amq_protocol::types::{FieldTable, ShortString};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine as _};
use serde::Serialize;
use sha2::{Digest, Sha256};

use super::Reply;
use super::call::{Call, done, found};
use super::failure::Failure;
use super::fields::{Fields, short_string};
use super::listing::Row;
use crate::engine::{Engine, HostKey, QueueKey, View};
use crate::routing::{Binding, Destination};

#[derive(Serialize)]
pub struct BindingRow {
    pub source: Box<str>,
    pub vhost: Box<str>,
    pub destination: Box<str>,
    pub destination_type: &'static str,
    routing_key: Box<str>,
    arguments: Fields,
    /// Tells apart the bindings between the same two ends.
    #[serde(skip_serializing_if = "String::is_empty")]
    properties_key: String,
}

impl Row for BindingRow {
    fn name(&self) -> &str {
        &self.destination
    }
}

fn quote(text: &str) -> String {
    form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>().replace('*', "%2A")
}

fn properties_key(routing_key: &str, Fields(arguments): &Fields) -> String {
    match (routing_key, &**arguments) {
        ("", []) => "~".into(),
        (_, []) => quote(routing_key),
        _ => format!("{}~{}", quote(routing_key), BASE64_URL_SAFE_NO_PAD.encode(&Sha256::digest(arguments)[..9])),
    }
}

fn row(view: &View<'_>, binding: &Binding) -> BindingRow {
    let source = &view.exchanges[binding.source];
    let (destination_type, destination) = match binding.destination {
        Destination::Queue(key) => ("queue", view.queues[key].name.clone()),
        Destination::Exchange(key) => ("exchange", view.exchanges[key].name.clone()),
    };
    BindingRow {
        source: source.name.clone(),
        vhost: view.hosts[source.host].name.clone(),
        destination,
        destination_type,
        routing_key: binding.key.clone(),
        arguments: Fields(binding.arguments.clone()),
        properties_key: String::new(),
    }
}

/// Every queue is bound to the default exchange by its name.
fn implicit_row(view: &View<'_>, key: QueueKey) -> BindingRow {
    let queue = &view.queues[key];
    let (source, destination) = (view.hosts[queue.host].exchanges[&b""[..]], Destination::Queue(key));
    row(view, &Binding { source, destination, key: queue.name.clone(), arguments: Box::default() })
}

/// The bindings that were asked for, which leaves out the default exchange's.
pub fn explicit_rows(engine: &Engine, hosts: &[HostKey]) -> Vec<BindingRow> {
    let view = engine.view();
    let exchanges = hosts.iter().flat_map(|&host| view.hosts[host].exchanges.values());
    exchanges.flat_map(|&key| &view.exchanges[key].outbound).map(|binding| row(&view, binding)).collect()
}

pub fn sort(rows: &mut [BindingRow]) {
    fn key(row: &BindingRow) -> impl Ord {
        (&row.vhost, &row.source, &row.destination, row.destination_type, &row.routing_key, &row.arguments.0)
    }
    rows.sort_unstable_by(|left, right| key(left).cmp(&key(right)));
}

/// The bindings between the ends that the path names.
fn select(engine: &mut Engine, call: &Call) -> Result<Vec<BindingRow>, Failure> {
    let (view, hosts) = (engine.view(), call.hosts(engine)?);
    let explicit = |binding: &std::sync::Arc<Binding>| row(&view, binding);
    let mut rows: Vec<_> = match (call.part("source"), call.part("queue"), call.part("exchange")) {
        (_, Some(_), _) => {
            let of_queue = |key| view.queues[key].bindings.iter().map(explicit).chain([implicit_row(&view, key)]);
            call.queue(engine)?.into_iter().flat_map(of_queue).collect()
        }
        (_, _, Some(_)) => {
            let key = call.exchange("exchange", engine)?;
            key.into_iter().flat_map(|key| &view.exchanges[key].inbound).map(explicit).collect()
        }
        (Some(source), ..) if !source.is_empty() => {
            let key = call.exchange("source", engine)?;
            key.into_iter().flat_map(|key| &view.exchanges[key].outbound).map(explicit).collect()
        }
        _ => {
            let queues = hosts.iter().flat_map(|&host| view.hosts[host].queues.values());
            queues.map(|&key| implicit_row(&view, key)).chain(explicit_rows(engine, &hosts)).collect()
        }
    };
    rows.retain(|row| call.part("source").is_none_or(|source| *row.source == *source));
    Ok(rows)
}

async fn selected(call: &Call) -> Result<Vec<BindingRow>, Failure> {
    let mut rows = call.read(select).await?;
    rows.iter_mut().for_each(|row| row.properties_key = properties_key(&row.routing_key, &row.arguments));
    sort(&mut rows);
    Ok(rows)
}

/// Some tools give the routing key as it is, in place of the properties key.
async fn find(call: &Call) -> Result<BindingRow, Failure> {
    let (mut rows, key) = (selected(call).await?, call.name("key"));
    let by_routing_key = || rows.iter().position(|row| row.arguments.0.is_empty() && *row.routing_key == *key);
    let index = found(rows.iter().position(|row| row.properties_key == key).or_else(by_routing_key))?;
    Ok(rows.swap_remove(index))
}

pub async fn list(call: Call) -> Reply {
    call.list(&selected(&call).await?)
}

pub async fn show(call: Call) -> Reply {
    call.json(&find(&call).await?)
}

/// A binding, as a method names it.
pub struct Ends {
    source: ShortString,
    destination: ShortString,
    to_queue: bool,
}

impl Ends {
    pub fn new(source: &str, destination: &str, to_queue: bool) -> Result<Self, Failure> {
        Ok(Self {
            source: short_string("source", source)?,
            destination: short_string("destination", destination)?,
            to_queue,
        })
    }

    fn in_path(call: &Call) -> Result<Self, Failure> {
        let queue = call.part("queue");
        Self::new(call.name("source"), queue.unwrap_or_else(|| call.name("exchange")), queue.is_some())
    }

    pub fn bind(self, routing_key: ShortString, arguments: FieldTable) -> AMQPClass {
        let (Self { source, destination, to_queue }, nowait) = (self, true);
        if to_queue {
            let bind = queue::Bind { queue: destination, exchange: source, routing_key, nowait, arguments };
            return AMQPClass::Queue(queue::AMQPMethod::Bind(bind));
        }
        let bind = exchange::Bind { destination, source, routing_key, nowait, arguments };
        AMQPClass::Exchange(exchange::AMQPMethod::Bind(bind))
    }

    fn unbind(self, routing_key: ShortString, arguments: FieldTable) -> AMQPClass {
        let Self { source, destination, to_queue } = self;
        if to_queue {
            let unbind = queue::Unbind { queue: destination, exchange: source, routing_key, arguments };
            return AMQPClass::Queue(queue::AMQPMethod::Unbind(unbind));
        }
        let unbind = exchange::Unbind { destination, source, routing_key, nowait: true, arguments };
        AMQPClass::Exchange(exchange::AMQPMethod::Unbind(unbind))
    }
}

pub async fn bind(call: Call) -> Reply {
    let (form, ends) = (call.form()?, Ends::in_path(&call)?);
    let (routing_key, arguments) = (form.short_text("routing_key")?, form.table("arguments")?);
    let key = properties_key(routing_key.as_str(), &Fields::encode(&arguments)?);
    let segments = [ends.destination.as_str(), &key].map(|text| quote(text).replace('+', "%20").replace("%7E", "~"));
    call.perform(ends.bind(routing_key, arguments), |_, _| Ok(())).await?;
    Ok((StatusCode::CREATED, [(header::LOCATION, segments.join("/"))]).into_response())
}

pub async fn unbind(call: Call) -> Reply {
    let BindingRow { routing_key, arguments: Fields(arguments), .. } = find(&call).await?;
    let wire = [&(arguments.len() as u32).to_be_bytes()[..], &arguments].concat();
    let (_, arguments) = parse_field_table(&wire[..]).expect("a binding's arguments were parsed before");
    call.perform(Ends::in_path(&call)?.unbind((*routing_key).into(), arguments), |_, _| Ok(())).await?;
    done()
}
