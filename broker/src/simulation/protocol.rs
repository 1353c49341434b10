//! The commands that the simulation sends, and the reading of a whole broker through them.

use std::sync::Arc;

use amq_protocol::protocol::{AMQPClass, basic, queue};
use amq_protocol::types::{AMQPValue, FieldTable};

use super::disk::SimulatedDisk;
use super::model::{CLASSIC, DEAD, QUEUES, QUORUM, RETRY, RETRY_MILLISECONDS, TRANSIENT, View, is_quorum};
use crate::Config;
use crate::engine::Engine;
use crate::link::{Command, Content, Event, Properties};
use crate::store::Store;
use crate::wire::table::{Table, Value};

pub const FANOUT: &str = "amq.fanout";

pub fn basic(method: basic::AMQPMethod) -> Command {
    Command::Method(AMQPClass::Basic(method))
}

pub fn queue(method: queue::AMQPMethod) -> Command {
    Command::Method(AMQPClass::Queue(method))
}

/// A body that follows from its ID, so that any damage shows.
fn body(id: u64) -> Vec<u8> {
    let words = if id.is_multiple_of(97) { 700 } else { 1 + id.wrapping_mul(0x9E37_79B9) % 40 };
    id.to_le_bytes().repeat(words as usize)
}

/// The ID and delivery count of an undamaged message.
pub fn identify(content: &Content) -> Result<(u64, u32), String> {
    let id = content.body.first_chunk().map(|id| u64::from_le_bytes(*id)).filter(|&id| content.body == body(id));
    let headers = Properties::parse(&content.properties).map_err(|error| error.to_string())?.headers;
    let count = Table(headers.unwrap_or_default()).get("x-delivery-count").and_then(Value::integer);
    Ok((id.ok_or("a damaged message was delivered")?, count.unwrap_or(0) as u32))
}

/// To one queue, or to all that are bound.
pub fn publish(queue: Option<&'static str>, id: u64, persistent: bool) -> Command {
    let mut properties = Vec::new();
    Properties { delivery_mode: Some(1 + u8::from(persistent)), ..Properties::default() }.encode(&mut properties);
    let (exchange, routing_key) = (queue.map_or(FANOUT, |_| "").into(), queue.unwrap_or("").into());
    let content = Content { exchange, routing_key, properties: properties.into(), body: body(id).into() };
    Command::Publish { content, mandatory: false }
}

pub fn declare(name: &str) -> Command {
    let text = |text: &str| AMQPValue::LongString(text.into());
    let mut arguments = FieldTable::default();
    if [CLASSIC, QUORUM, RETRY].contains(&name) {
        arguments.insert("x-dead-letter-exchange".into(), text(""));
        arguments.insert("x-dead-letter-routing-key".into(), text(DEAD));
    }
    if is_quorum(name) {
        arguments.insert("x-queue-type".into(), text("quorum"));
        arguments.insert("x-delivery-limit".into(), AMQPValue::LongInt(i32::MAX));
    }
    if name == RETRY {
        arguments.insert("x-message-ttl".into(), AMQPValue::LongInt(RETRY_MILLISECONDS as i32));
        arguments.insert("x-dead-letter-strategy".into(), text("at-least-once"));
        arguments.insert("x-overflow".into(), text("reject-publish"));
    }
    let declare = queue::Declare { queue: name.into(), durable: name != TRANSIENT, arguments, ..Default::default() };
    queue(queue::AMQPMethod::Declare(declare))
}

pub fn get(name: &str, no_ack: bool) -> Command {
    basic(basic::AMQPMethod::Get(basic::Get { queue: name.into(), no_ack }))
}

/// Starts a broker on `disk`, at a time when nothing has expired, and empties every queue.
pub fn observe(disk: SimulatedDisk) -> Result<View, String> {
    const PROBE: u64 = u64::MAX;
    let (store, _) = Store::open(Arc::new(disk), 1 << 14, 0).map_err(|error| error.to_string())?;
    let mut engine = Engine::new(Config::new(""), store, 0, 0).map_err(|error| error.to_string())?;
    let link = engine.open_link();
    engine.command(link, publish(None, PROBE, false));
    let mut view = View::new();
    for name in QUEUES {
        let (link, mut messages) = (engine.open_link(), Vec::new());
        loop {
            engine.command(link, get(name, true));
            engine.store.failure().map_or(Ok(()), |error| Err(error.to_string()))?;
            engine.set_unread(link, 0);
            match &engine.take_events(link).0[..] {
                [Event::Deliver { content, .. }] => messages.push(identify(content)?),
                [Event::Method(AMQPClass::Basic(basic::AMQPMethod::GetEmpty(_)))] => {
                    let bound = messages.pop_if(|(id, _)| *id == PROBE).is_some();
                    view.insert(name, (bound, messages));
                    break;
                }
                _ => break,
            }
        }
    }
    Ok(view)
}
