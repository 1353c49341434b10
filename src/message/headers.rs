//! The headers that Ackord writes, and header values as JSON.
//!
//! Queued messages outlive releases, so a name here never changes its meaning.

use amq_protocol::types::generation::gen_field_table;
use amq_protocol::types::{AMQPValue, FieldTable, ShortString};
use serde_json::Value;

use super::{Parts, check_short_text};

pub const ORDERING_KEY: &str = "ackord-ordering-key";
pub const SLOT: &str = "ackord-slot";
pub const SENT_AT: &str = "ackord-sent-at";
/// The route before the first retry; a dead-letter hop rewrites the real one.
pub const EXCHANGE: &str = "ackord-exchange";
pub const ROUTING_KEY: &str = "ackord-routing-key";
/// Attempts spent so far. A dead letter has none, so that any way of moving it back starts afresh.
pub const ATTEMPTS: &str = "ackord-attempts";
/// Milliseconds still to wait when the message comes out of its retry queue.
pub const DELAY: &str = "ackord-delay";
pub const ERROR: &str = "ackord-error";
pub const DEAD_ATTEMPTS: &str = "ackord-dead-attempts";
/// The queue that it failed in, which for a partitioned subscription is one of several.
pub const DEAD_QUEUE: &str = "ackord-dead-queue";
pub const DEAD_AT: &str = "ackord-dead-at";
/// When the dedup store may have forgotten the message.
pub const DEAD_FORGOTTEN_AT: &str = "ackord-dead-forgotten-at";
/// An operator has accepted that a replay after that time may be a repeat.
pub const ALLOW_REPEAT: &str = "ackord-allow-repeat";
/// Where Spring AMQP puts the ID that it matches returns by.
pub const SPRING_ID: &str = "spring_returned_message_correlation";

/// Those that a copy may take over from its original.
pub const LASTING: [&str; 12] = [
    ORDERING_KEY,
    SLOT,
    SENT_AT,
    EXCHANGE,
    ROUTING_KEY,
    ERROR,
    DEAD_ATTEMPTS,
    DEAD_QUEUE,
    DEAD_AT,
    DEAD_FORGOTTEN_AT,
    ALLOW_REPEAT,
    SPRING_ID,
];

/// Deeper than any real header, and shallower than what brokers and parsers refuse.
const MAX_DEPTH: usize = 16;

impl Parts {
    pub fn text_header(&self, name: &str) -> Option<&str> {
        match self.headers.inner().get(name)? {
            AMQPValue::LongString(text) => str::from_utf8(text.as_bytes()).ok(),
            _ => None,
        }
    }

    /// Any integer type is read, because a tool that moves a message may change the width.
    pub fn number_header(&self, name: &str) -> Option<u64> {
        to_json(self.headers.inner().get(name)?).as_u64()
    }

    pub fn set_text_header(&mut self, name: &'static str, text: &str) {
        self.headers.insert(name.into(), AMQPValue::LongString(text.into()));
    }

    pub fn set_number_header(&mut self, name: &'static str, number: u64) {
        self.headers.insert(name.into(), AMQPValue::LongLongInt(number.try_into().unwrap_or(i64::MAX)));
    }

    pub fn retain_headers(&mut self, keep: impl Fn(&str) -> bool) {
        let mut headers = self.headers.inner().clone();
        headers.retain(|name, _| keep(name.as_str()));
        self.headers = headers.into();
    }
}

/// The table in wire form, with its length in front; nothing for an empty table.
/// Only the headers of a received message can fail.
pub fn encode(table: &FieldTable) -> Result<Vec<u8>, &'static str> {
    if table.inner().is_empty() {
        return Ok(Vec::new());
    }
    let written = gen_field_table(table)(Vec::new().into());
    written.map(|context| context.write).map_err(|_| "a header name contains a NUL character")
}

pub fn insert(table: &mut FieldTable, name: &str, value: &Value) -> Result<(), String> {
    table.insert(field_name(name)?, from_json(value, MAX_DEPTH)?);
    Ok(())
}

fn field_name(name: &str) -> Result<ShortString, String> {
    check_short_text("header name", name).map(|()| name.into())
}

fn from_json(value: &Value, depth_left: usize) -> Result<AMQPValue, String> {
    let nested = |value| match depth_left {
        0 => Err(format!("a header is nested deeper than the limit of {MAX_DEPTH}")),
        _ => from_json(value, depth_left - 1),
    };
    Ok(match value {
        Value::Null => AMQPValue::Void,
        Value::Bool(flag) => AMQPValue::Boolean(*flag),
        Value::Number(number) => match (number.as_i64(), number.as_f64()) {
            (Some(integer), _) => AMQPValue::LongLongInt(integer),
            (None, Some(float)) if number.is_f64() => AMQPValue::Double(float),
            _ => return Err(format!("the header value {number} is too large for AMQP; send it as text")),
        },
        Value::String(text) => AMQPValue::LongString(text.as_str().into()),
        Value::Array(items) => AMQPValue::FieldArray(items.iter().map(nested).collect::<Result<Vec<_>, _>>()?.into()),
        Value::Object(fields) => {
            let mut table = FieldTable::default();
            for (name, value) in fields {
                table.insert(field_name(name)?, nested(value)?);
            }
            AMQPValue::FieldTable(table)
        }
    })
}

pub fn to_json(value: &AMQPValue) -> Value {
    match value {
        AMQPValue::Void => Value::Null,
        AMQPValue::Boolean(flag) => (*flag).into(),
        AMQPValue::ShortShortInt(number) => (*number).into(),
        AMQPValue::ShortShortUInt(number) => (*number).into(),
        AMQPValue::ShortInt(number) => (*number).into(),
        AMQPValue::ShortUInt(number) => (*number).into(),
        AMQPValue::LongInt(number) => (*number).into(),
        AMQPValue::LongUInt(number) => (*number).into(),
        AMQPValue::LongLongInt(number) => (*number).into(),
        AMQPValue::Timestamp(number) => (*number).into(),
        AMQPValue::Float(number) => (*number).into(),
        AMQPValue::Double(number) => (*number).into(),
        AMQPValue::DecimalValue(decimal) => (f64::from(decimal.value) / 10f64.powi(decimal.scale.into())).into(),
        AMQPValue::ShortString(text) => text.as_str().into(),
        AMQPValue::LongString(text) => String::from_utf8_lossy(text.as_bytes()).into(),
        AMQPValue::ByteArray(bytes) => bytes.as_slice().into(),
        AMQPValue::FieldArray(items) => items.as_slice().iter().map(to_json).collect(),
        AMQPValue::FieldTable(table) => {
            table.inner().iter().map(|(name, value)| (name.as_str(), to_json(value))).collect()
        }
    }
}
