//! Exchanges, queues and bindings, and keeping them in place.

mod declaration;
mod subscription;

use std::collections::BTreeMap;

use amq_protocol::types::FieldTable;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub(crate) use declaration::{Declaration, OnConflict, declare_all};
pub use subscription::Subscription;
pub(crate) use subscription::{dead_queue, retry_queue};

use crate::Error;
use crate::message::headers;

/// Exchanges, queues and subscriptions that must exist. A bus declares them before it sends,
/// and again after each reconnect.
///
/// It can be built in code, or read with serde:
///
/// ```
/// let topology: ackord::Topology = serde_json::from_str(r#"{
///     "exchanges": [{"name": "orders", "type": "topic"}],
///     "subscriptions": [{"name": "billing", "bindings": [{"exchange": "orders", "key": "order.*"}]}]
/// }"#).unwrap();
/// ```
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Topology {
    exchanges: Vec<Exchange>,
    queues: Vec<Queue>,
    subscriptions: Vec<Subscription>,
}

impl Topology {
    /// Nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an exchange.
    #[must_use]
    pub fn exchange(mut self, exchange: Exchange) -> Self {
        self.exchanges.push(exchange);
        self
    }

    /// Adds a plain queue, for a consumer that is not Ackord or one that uses `existing_queue`.
    #[must_use]
    pub fn queue(mut self, queue: Queue) -> Self {
        self.queues.push(queue);
        self
    }

    /// Adds a subscription's queue and bindings, so that its messages wait for it even before it first runs.
    #[must_use]
    pub fn subscription(mut self, subscription: Subscription) -> Self {
        self.subscriptions.push(subscription);
        self
    }

    pub(crate) fn merge(&mut self, other: Self) {
        self.exchanges.extend(other.exchanges);
        self.queues.extend(other.queues);
        self.subscriptions.extend(other.subscriptions);
    }

    pub(crate) fn declarations(&self) -> Result<Vec<Declaration>, Error> {
        let mut all = Vec::new();
        for Exchange { name, kind, arguments, .. } in &self.exchanges {
            all.push(Declaration::Exchange { name: name.clone(), kind: *kind, arguments: table(arguments)? });
        }
        for exchange in &self.exchanges {
            for binding in &exchange.bindings {
                all.push(binding.declaration(&exchange.name, true)?);
            }
        }
        for queue in &self.queues {
            all.push(queue.declaration()?);
            for binding in &queue.bindings {
                all.push(binding.declaration(&queue.name, false)?);
            }
        }
        for subscription in &self.subscriptions {
            all.extend(subscription.declarations()?);
        }
        all.iter().try_for_each(Declaration::validate)?;
        Ok(all)
    }
}

/// How an exchange routes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ExchangeKind {
    /// To the bindings whose key equals the routing key.
    #[serde(alias = "Direct", alias = "DIRECT")]
    Direct,
    /// To every binding.
    #[serde(alias = "Fanout", alias = "FANOUT")]
    Fanout,
    /// By pattern: `*` is one word, and `#` none or more.
    #[serde(alias = "Topic", alias = "TOPIC")]
    Topic,
    /// By the message's headers.
    #[serde(alias = "Headers", alias = "HEADERS")]
    Headers,
}

impl ExchangeKind {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Direct => "direct",
            Self::Fanout => "fanout",
            Self::Topic => "topic",
            Self::Headers => "headers",
        }
    }
}

type Arguments = BTreeMap<String, Value>;

/// A durable exchange.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Exchange {
    name: String,
    #[serde(rename = "type")]
    kind: ExchangeKind,
    #[serde(default)]
    arguments: Arguments,
    #[serde(default)]
    bindings: Vec<Binding>,
}

impl Exchange {
    /// An exchange with no arguments.
    pub fn new(name: impl Into<String>, kind: ExchangeKind) -> Self {
        Self { name: name.into(), kind, arguments: Arguments::new(), bindings: Vec::new() }
    }

    /// Sets an argument, such as `alternate-exchange`.
    #[must_use]
    pub fn argument(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.arguments.insert(name.into(), value.into());
        self
    }

    /// Feeds this exchange from another.
    #[must_use]
    pub fn binding(mut self, binding: Binding) -> Self {
        self.bindings.push(binding);
        self
    }
}

/// A durable queue: a quorum queue with no delivery limit, unless its arguments say otherwise.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Queue {
    name: String,
    #[serde(default)]
    arguments: Arguments,
    #[serde(default)]
    bindings: Vec<Binding>,
}

impl Queue {
    /// A queue with no bindings.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), arguments: Arguments::new(), bindings: Vec::new() }
    }

    /// Sets an argument, such as `x-max-length`.
    #[must_use]
    pub fn argument(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.arguments.insert(name.into(), value.into());
        self
    }

    /// Feeds this queue from an exchange.
    #[must_use]
    pub fn binding(mut self, binding: Binding) -> Self {
        self.bindings.push(binding);
        self
    }

    fn declaration(&self) -> Result<Declaration, Error> {
        let mut arguments = self.arguments.clone();
        if arguments.entry("x-queue-type".into()).or_insert("quorum".into()) == "quorum" {
            // RabbitMQ 4 drops a message after 20 redeliveries, and -1 means no limit only there.
            arguments.entry("x-delivery-limit".into()).or_insert(i32::MAX.into());
        }
        Ok(Declaration::Queue { name: self.name.clone(), arguments: table(&arguments)? })
    }
}

/// Which of an exchange's messages to take. An exchange that does not exist is created as a topic exchange.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Binding {
    exchange: String,
    #[serde(default)]
    key: String,
    #[serde(default)]
    arguments: Arguments,
}

impl Binding {
    /// The messages whose routing key matches `key`. Fanout and headers exchanges ignore it.
    pub fn new(exchange: impl Into<String>, key: impl Into<String>) -> Self {
        Self { exchange: exchange.into(), key: key.into(), arguments: Arguments::new() }
    }

    /// Sets an argument: for a headers exchange, a header to match, or `x-match`.
    #[must_use]
    pub fn argument(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.arguments.insert(name.into(), value.into());
        self
    }

    fn declaration(&self, target: &str, to_exchange: bool) -> Result<Declaration, Error> {
        let (exchange, key, arguments) = (self.exchange.clone(), self.key.clone(), table(&self.arguments)?);
        Ok(Declaration::Binding { exchange, key, target: target.into(), to_exchange, arguments })
    }
}

fn table(arguments: &Arguments) -> Result<FieldTable, Error> {
    let mut table = FieldTable::default();
    for (name, value) in arguments {
        headers::insert(&mut table, name, value).map_err(Error::Config)?;
    }
    Ok(table)
}
