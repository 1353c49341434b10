//! The `x-` arguments of queues and consumers. Those that RabbitMQ does not know are kept and ignored.

use std::fmt::Display;

use amq_protocol::types::FieldTable;

use super::Engine;
use super::refusal::{Code, Refusal, inequivalent};
use crate::wire::table::{Field, Table, Value};

/// Ten years, in milliseconds.
pub const LONGEST_TTL: u64 = 315_360_000_000;
const DEFAULT_DELIVERY_LIMIT: u64 = 20;

/// The arguments of each queue type, in the order in which RabbitMQ compares them on a redeclaration.
const CLASSIC: [&str; 14] = [
    "x-expires",
    "x-message-ttl",
    "x-dead-letter-exchange",
    "x-dead-letter-routing-key",
    "x-max-length",
    "x-max-length-bytes",
    "x-max-priority",
    "x-overflow",
    "x-queue-mode",
    "x-queue-version",
    "x-single-active-consumer",
    "x-queue-type",
    "x-queue-master-locator",
    "x-queue-leader-locator",
];
const QUORUM: [&str; 15] = [
    "x-dead-letter-exchange",
    "x-dead-letter-routing-key",
    "x-dead-letter-strategy",
    "x-expires",
    "x-max-length",
    "x-max-length-bytes",
    "x-max-in-memory-length",
    "x-max-in-memory-bytes",
    "x-overflow",
    "x-single-active-consumer",
    "x-queue-type",
    "x-quorum-initial-group-size",
    "x-delivery-limit",
    "x-message-ttl",
    "x-queue-leader-locator",
];
const STREAM: [&str; 3] = ["x-max-age", "x-stream-max-segment-size-bytes", "x-initial-cluster-size"];
const STREAM_CONSUMER_ARGUMENTS: [&str; 3] = ["x-stream-offset", "x-stream-filter", "x-stream-match-unfiltered"];
const OVERFLOWS: [&str; 3] = ["drop-head", "reject-publish", "reject-publish-dlx"];
const LOCATORS: [&str; 5] = ["client-local", "balanced", "random", "least-leaders", "min-masters"];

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

impl Engine {
    /// A table as it is stored and compared.
    pub(super) fn encode_arguments(&self, arguments: &FieldTable) -> Result<Box<[u8]>, Refusal> {
        let encoded = Table::encode(arguments).map_err(|error| Code::PreconditionFailed.because(error))?;
        Table(&encoded)
            .validate(self.config.max_table_depth)
            .map_err(|error| Code::PreconditionFailed.because(error))?;
        Ok(encoded.into())
    }
}

/// What RabbitMQ calls a queue type in its errors.
pub fn type_module(quorum: bool) -> &'static str {
    if quorum { "rabbit_quorum_queue" } else { "rabbit_classic_queue" }
}

fn arguments_of(quorum: bool) -> &'static [&'static str] {
    if quorum { &QUORUM } else { &CLASSIC }
}

fn quoted(value: Value<'_>) -> String {
    match value {
        Value::Text(text) => format!("'{}'", String::from_utf8_lossy(text)),
        Value::Integer(integer) => format!("'{integer}'"),
        Value::Boolean(boolean) => format!("'{boolean}'"),
        other => format!("'{other:?}'"),
    }
}

#[derive(Clone, Copy)]
pub struct Arguments<'a> {
    pub table: Table<'a>,
    /// How errors name the queue or exchange.
    pub resource: &'a str,
}

impl<'a> Arguments<'a> {
    fn field(&self, name: &str) -> Option<Field<'a>> {
        self.table.fields().find(|field| field.name == name.as_bytes())
    }

    /// Refuses a redeclaration whose value for `name` differs. The widths of integers do not count.
    pub fn check_same(&self, name: &str, current: Table<'_>) -> Result<(), Refusal> {
        let typed = |field: Field| format!("the value {} of type '{}'", quoted(field.value), field.type_name());
        let (received, current) = match (self.field(name), Arguments { table: current, ..*self }.field(name)) {
            (Some(received), Some(current)) if received.value != current.value => {
                (quoted(received.value), quoted(current.value))
            }
            (Some(received), None) => (typed(received), "none".to_owned()),
            (None, Some(current)) => ("none".to_owned(), typed(current)),
            _ => return Ok(()),
        };
        Err(inequivalent(name, self.resource, received, current))
    }

    /// Refuses the redeclaration of a queue with another type or other arguments.
    pub fn check_same_queue(&self, current: Table<'_>, quorum: bool) -> Result<(), Refusal> {
        let kind = |quorum| if quorum { "'quorum'" } else { "'classic'" };
        arguments_of(quorum).iter().try_for_each(|&name| match name {
            "x-queue-type" if self.is_quorum()? == quorum => Ok(()),
            "x-queue-type" => Err(inequivalent(name, self.resource, kind(!quorum), kind(quorum))),
            _ => self.check_same(name, current),
        })
    }

    fn invalid(&self, name: &str, problem: impl Display) -> Refusal {
        Code::PreconditionFailed.because(format!("invalid arg '{name}' for {}: {problem}", self.resource))
    }

    fn refuse_foreign<'n>(&self, names: impl IntoIterator<Item = &'n str>, quorum: bool) -> Result<(), Refusal> {
        let Some(name) = names.into_iter().find(|name| self.table.get(name).is_some()) else { return Ok(()) };
        let reason = format!("invalid arg '{name}' for {} of queue type {}", self.resource, type_module(quorum));
        Err(Code::PreconditionFailed.because(reason))
    }

    fn typed<T>(&self, name: &str, read: fn(Value<'a>) -> Option<T>) -> Result<Option<T>, Refusal> {
        let mistyped = |field: Field| self.invalid(name, format!("{{unacceptable_type,{}}}", field.type_name()));
        self.field(name).map(|field| read(field.value).ok_or_else(|| mistyped(field))).transpose()
    }

    fn integer(&self, name: &str) -> Result<Option<i64>, Refusal> {
        let mistyped = |field: Field| self.invalid(name, format!("\"expected integer, got {}\"", field.type_name()));
        self.field(name).map(|field| field.value.integer().ok_or_else(|| mistyped(field))).transpose()
    }

    fn number(&self, name: &str, least: u64, most: u64) -> Result<Option<u64>, Refusal> {
        let too_large = if name == "x-max-priority" { "max_value_exceeded" } else { "value_too_large" };
        let check = |integer: i64| match u64::try_from(integer) {
            Err(_) => Err(self.invalid(name, format!("{{value_negative,{integer}}}"))),
            Ok(number) if number < least => Err(self.invalid(name, format!("{{value_zero,{number}}}"))),
            Ok(number) if number > most => Err(self.invalid(name, format!("{{{too_large},{number}}}"))),
            Ok(number) => Ok(number),
        };
        self.integer(name)?.map(check).transpose()
    }

    /// A string that can be an exchange's name or a routing key.
    fn text(&self, name: &str) -> Result<Option<&'a [u8]>, Refusal> {
        match self.typed(name, Value::text)? {
            Some(text) if text.len() > 255 => Err(self.invalid(name, "longer than 255 bytes")),
            text => Ok(text),
        }
    }

    pub fn exchange_name(&self, name: &str) -> Result<Option<&'a [u8]>, Refusal> {
        let Some(field) = self.field(name).filter(|field| field.value.text().is_none()) else { return self.text(name) };
        let reason = format!("invalid type '{}' for arg '{name}' in {}", field.type_name(), self.resource);
        Err(Code::PreconditionFailed.because(reason))
    }

    /// The position of the value among `choices`. Any other is refused as `problem`, with the value in place of `{}`.
    fn choice(&self, name: &str, choices: &[&str], problem: &str) -> Result<Option<usize>, Refusal> {
        let choose = |text: &[u8]| {
            let unsupported = || self.invalid(name, problem.replace("{}", &quoted(Value::Text(text))));
            choices.iter().position(|choice| choice.as_bytes() == text).ok_or_else(unsupported)
        };
        self.text(name)?.map(choose).transpose()
    }

    fn is_quorum(&self) -> Result<bool, Refusal> {
        Ok(self.choice("x-queue-type", &["classic", "quorum"], "\"unsupported queue type {}\"")? == Some(1))
    }

    pub fn consumer_priority(&self, quorum: bool) -> Result<i64, Refusal> {
        self.refuse_foreign(STREAM_CONSUMER_ARGUMENTS, quorum)?;
        Ok(self.integer("x-priority")?.unwrap_or(0))
    }

    /// Checks the arguments that only tell RabbitMQ where and how to store a queue.
    fn check_placement(&self) -> Result<(), Refusal> {
        self.choice("x-queue-mode", &["default", "lazy"], "\"unsupported queue mode {}\"")?;
        self.choice("x-queue-leader-locator", &LOCATORS, "invalid_queue_locator_arg")?;
        if let Some(version @ (0 | 3..)) = self.number("x-queue-version", 0, u64::MAX)? {
            return Err(self.invalid("x-queue-version", format!("\"unsupported queue version '{version}'\"")));
        }
        self.number("x-quorum-initial-group-size", 1, u64::MAX)?;
        self.number("x-max-in-memory-length", 0, u64::MAX)?;
        self.number("x-max-in-memory-bytes", 0, u64::MAX).map(drop)
    }

    pub fn queue_settings(&self) -> Result<Settings, Refusal> {
        let quorum = self.is_quorum()?;
        let known = arguments_of(!quorum).iter().chain(&STREAM).copied();
        self.refuse_foreign(known.filter(|name| !arguments_of(quorum).contains(name)), quorum)?;
        self.check_placement()?;
        let overflow = match self.choice("x-overflow", &OVERFLOWS, "invalid_overflow")? {
            Some(1) => Overflow::RejectPublish,
            Some(2) if !quorum => Overflow::RejectPublishDeadLetter,
            _ => Overflow::DropHead,
        };
        let strategy =
            self.choice("x-dead-letter-strategy", &["at-most-once", "at-least-once"], "invalid_dlx_strategy")?;
        let (exchange, key) = (self.exchange_name("x-dead-letter-exchange")?, self.text("x-dead-letter-routing-key")?);
        if key.is_some() && exchange.is_none() {
            return Err(self.invalid("x-dead-letter-routing-key", "routing_key_but_no_dlx_defined"));
        }
        // RabbitMQ does not check these two, and a value that is no number counts as none.
        let unchecked = |name| self.table.get(name).and_then(Value::integer).map(|integer| u64::try_from(integer).ok());
        Ok(Settings {
            quorum,
            message_ttl: self.number("x-message-ttl", 0, LONGEST_TTL)?,
            expires: self.number("x-expires", 1, LONGEST_TTL)?,
            max_length: self.number("x-max-length", 0, u64::MAX)?,
            max_bytes: self.number("x-max-length-bytes", 0, u64::MAX)?,
            overflow,
            dead_letter_exchange: exchange.map(Box::from),
            dead_letter_key: key.map(Box::from),
            at_least_once: strategy == Some(1) && overflow == Overflow::RejectPublish && exchange.is_some(),
            max_priority: self.number("x-max-priority", 0, 255)?.map_or(0, |most| most.max(1) as u8),
            single_active_consumer: self.typed("x-single-active-consumer", Value::boolean)? == Some(true),
            delivery_limit: unchecked("x-delivery-limit").unwrap_or(quorum.then_some(DEFAULT_DELIVERY_LIMIT)),
            consumer_timeout: unchecked("x-consumer-timeout").flatten(),
        })
    }
}
