//! The `x-` arguments of a queue. Those that RabbitMQ does not know are kept and ignored.

use amq_protocol::types::FieldTable;

use super::refusal::{Code, Refusal, inequivalent};
use crate::wire::table::{Table, Value};

/// Ten years, in milliseconds.
pub const LONGEST_TTL: u64 = 315_360_000_000;
const DEFAULT_DELIVERY_LIMIT: u64 = 20;

/// A redeclaration must agree on these.
pub const COMPARED: [&str; 11] = [
    "x-expires",
    "x-message-ttl",
    "x-dead-letter-exchange",
    "x-dead-letter-routing-key",
    "x-dead-letter-strategy",
    "x-max-length",
    "x-max-length-bytes",
    "x-max-priority",
    "x-overflow",
    "x-single-active-consumer",
    "x-delivery-limit",
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Overflow {
    #[default]
    DropHead,
    RejectPublish,
    RejectPublishDeadLetter,
}

/// How a queue behaves. It is derived from the stored arguments, and never stored itself.
#[derive(Default)]
pub struct Settings {
    pub quorum: bool,
    pub message_ttl: Option<u64>,
    pub expires: Option<u64>,
    pub max_length: Option<u64>,
    pub max_bytes: Option<u64>,
    pub overflow: Overflow,
    pub dead_letter_exchange: Option<Box<[u8]>>,
    pub dead_letter_key: Option<Box<[u8]>>,
    /// A dead letter that no queue takes is kept until one does.
    pub at_least_once: bool,
    pub max_priority: u8,
    pub single_active_consumer: bool,
    pub delivery_limit: Option<u64>,
    pub consumer_timeout: Option<u64>,
}

/// A table as it is stored and compared.
pub fn encode_arguments(arguments: &FieldTable) -> Result<Box<[u8]>, Refusal> {
    Table::encode(arguments).map(Vec::into).map_err(|error| Code::PreconditionFailed.because(error))
}

/// Refuses the first of `names` whose value differs. The widths of integers do not count.
pub fn check_equivalent(
    resource: &str,
    names: &[&str],
    received: Table<'_>,
    current: Table<'_>,
) -> Result<(), Refusal> {
    let show = |value| match value {
        None => "none".to_owned(),
        Some(Value::Text(text)) => format!("'{}'", String::from_utf8_lossy(text)),
        Some(Value::Integer(integer)) => format!("'{integer}'"),
        Some(Value::Boolean(boolean)) => format!("'{boolean}'"),
        Some(other) => format!("'{other:?}'"),
    };
    match names.iter().find(|name| received.get(name) != current.get(name)) {
        Some(name) => Err(inequivalent(name, resource, show(received.get(name)), show(current.get(name)))),
        None => Ok(()),
    }
}

pub struct Arguments<'a> {
    pub table: Table<'a>,
    /// How errors name the queue or exchange.
    pub resource: &'a str,
}

impl<'a> Arguments<'a> {
    fn invalid(&self, name: &str, problem: impl std::fmt::Display) -> Refusal {
        Code::PreconditionFailed.because(format!("invalid arg '{name}' for {}: {problem}", self.resource))
    }

    fn integer(&self, name: &str) -> Result<Option<i64>, Refusal> {
        self.table
            .get(name)
            .map(|value| value.integer().ok_or_else(|| self.invalid(name, "expected integer")))
            .transpose()
    }

    fn number(&self, name: &str, least: u64, most: u64) -> Result<Option<u64>, Refusal> {
        let check = |integer: i64| match u64::try_from(integer) {
            Err(_) => Err(self.invalid(name, format!("{{value_negative,{integer}}}"))),
            Ok(number) if number < least => Err(self.invalid(name, format!("{{value_zero,{number}}}"))),
            Ok(number) if number > most => Err(self.invalid(name, format!("{{value_too_large,{number}}}"))),
            Ok(number) => Ok(number),
        };
        self.integer(name)?.map(check).transpose()
    }

    /// A string that can be an exchange's name or a routing key.
    pub fn text(&self, name: &str) -> Result<Option<&'a [u8]>, Refusal> {
        let check = |value: Value<'a>| {
            value
                .text()
                .filter(|text| text.len() <= 255)
                .ok_or_else(|| self.invalid(name, "expected a string of up to 255 bytes"))
        };
        self.table.get(name).map(check).transpose()
    }

    fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<Option<T>, Refusal> {
        let choose = |text: &[u8]| match choices.iter().find(|(choice, _)| choice.as_bytes() == text) {
            Some(&(_, value)) => Ok(value),
            None => Err(self.invalid(name, format!("'{}' is not supported", String::from_utf8_lossy(text)))),
        };
        self.text(name)?.map(choose).transpose()
    }

    pub fn queue_settings(&self) -> Result<Settings, Refusal> {
        let quorum = self.choice("x-queue-type", &[("classic", false), ("quorum", true)])?.unwrap_or(false);
        let overflows = [
            ("drop-head", Overflow::DropHead),
            ("reject-publish", Overflow::RejectPublish),
            ("reject-publish-dlx", if quorum { Overflow::DropHead } else { Overflow::RejectPublishDeadLetter }),
        ];
        let overflow = self.choice("x-overflow", &overflows)?.unwrap_or_default();
        let strategy = self.choice("x-dead-letter-strategy", &[("at-most-once", false), ("at-least-once", true)])?;
        let (exchange, key) = (self.text("x-dead-letter-exchange")?, self.text("x-dead-letter-routing-key")?);
        if key.is_some() && exchange.is_none() {
            return Err(self.invalid("x-dead-letter-routing-key", "routing_key_but_no_dlx_defined"));
        }
        let foreign: &[&str] =
            if quorum { &["x-max-priority", "x-queue-mode"] } else { &["x-delivery-limit", "x-dead-letter-strategy"] };
        if let Some(name) = foreign.iter().find(|name| self.table.get(name).is_some()) {
            return Err(self.invalid(name, format!("not for a {} queue", if quorum { "quorum" } else { "classic" })));
        }
        let delivery_limit = match self.integer("x-delivery-limit")? {
            Some(limit) => u64::try_from(limit).ok(),
            None => quorum.then_some(DEFAULT_DELIVERY_LIMIT),
        };
        Ok(Settings {
            quorum,
            message_ttl: self.number("x-message-ttl", 0, LONGEST_TTL)?,
            expires: self.number("x-expires", 1, LONGEST_TTL)?,
            max_length: self.number("x-max-length", 0, u64::MAX)?,
            max_bytes: self.number("x-max-length-bytes", 0, u64::MAX)?,
            overflow,
            dead_letter_exchange: exchange.map(Box::from),
            dead_letter_key: key.map(Box::from),
            at_least_once: strategy == Some(true) && overflow == Overflow::RejectPublish && exchange.is_some(),
            max_priority: self.number("x-max-priority", 0, 255)?.unwrap_or(0) as u8,
            single_active_consumer: match self.table.get("x-single-active-consumer") {
                None => false,
                Some(Value::Boolean(single)) => single,
                Some(_) => return Err(self.invalid("x-single-active-consumer", "expected a boolean")),
            },
            delivery_limit,
            consumer_timeout: self.number("x-consumer-timeout", 0, u64::MAX)?,
        })
    }
}
