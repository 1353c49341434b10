//! The queues behind a subscription, and their names.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Binding, Declaration, Exchange, ExchangeKind, Queue, Topology};
use crate::message::{SLOTS, headers};
use crate::{Error, Event};

/// Leaves room for the suffixes of its other queues within AMQP's 255 bytes.
const NAME_BYTES: usize = 200;

/// A subscription's name, what it listens to, and the shape of its queue.
///
/// This is the part that a publisher shares with the subscriber, to [`require`](crate::BusBuilder::require) it.
/// Replicas that use one name share the messages; each name gets its own copy.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Subscription {
    pub(crate) name: String,
    #[serde(default)]
    bindings: Vec<Binding>,
    #[serde(default)]
    ordered: bool,
    #[serde(default)]
    partitions: Option<u16>,
    #[serde(default)]
    existing_queue: bool,
}

impl<T: Into<String>> From<T> for Subscription {
    fn from(name: T) -> Self {
        Self::new(name)
    }
}

impl Subscription {
    /// A subscription that receives what is sent straight to its queue, which has the same name.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), bindings: Vec::new(), ordered: false, partitions: None, existing_queue: false }
    }

    /// Listens to an event. A handler for the event does this by itself.
    #[must_use]
    pub fn event<E: Event>(self) -> Self {
        self.bind(E::EXCHANGE, E::NAME)
    }

    /// Listens to an exchange's messages whose routing key matches `key`.
    #[must_use]
    pub fn bind(self, exchange: impl Into<String>, key: impl Into<String>) -> Self {
        self.binding(Binding::new(exchange, key))
    }

    /// Like [`bind`](Self::bind), with arguments.
    #[must_use]
    pub fn binding(mut self, binding: Binding) -> Self {
        if !self.bindings.contains(&binding) {
            self.bindings.push(binding);
        }
        self
    }

    /// Handles messages with one ordering key one at a time and in order, across retries and replicas.
    /// One replica consumes at a time.
    #[must_use]
    pub fn ordered(mut self) -> Self {
        self.ordered = true;
        self
    }

    /// Ordered, and split by ordering key over up to 64 queues, so that replicas share the load.
    /// The count cannot change later.
    #[must_use]
    pub fn partitions(mut self, count: u16) -> Self {
        self.partitions = Some(count);
        self
    }

    /// Uses the queue as someone else declared it, with whatever limits let the broker drop its messages.
    #[must_use]
    pub fn existing_queue(mut self) -> Self {
        self.existing_queue = true;
        self
    }

    pub(crate) fn is_ordered(&self) -> bool {
        self.ordered || self.partitions.is_some()
    }

    /// The first partition has the subscription's own name, so that a message sent there is never stranded.
    pub(crate) fn queues(&self) -> Vec<String> {
        let others = (1..self.partitions.unwrap_or(1)).map(|partition| format!("{}.part.{partition}", self.name));
        std::iter::once(self.name.clone()).chain(others).collect()
    }

    pub(crate) fn declarations(&self) -> Result<Vec<Declaration>, Error> {
        let name = &self.name;
        if name.is_empty() || name.len() > NAME_BYTES {
            return Err(Error::Config(format!("a subscription's name takes 1 to {NAME_BYTES} bytes: {name:?}")));
        }
        if self.partitions.is_some_and(|count| !(1..=SLOTS).contains(&count)) {
            return Err(Error::Config(format!("subscription {name} needs 1 to {SLOTS} partitions")));
        }
        let queues = self.queues();
        let mut all = Vec::new();
        for queue in &queues {
            all.push(match (self.existing_queue, self.is_ordered()) {
                (true, _) => Declaration::ExistingQueue { name: queue.clone() },
                (false, true) => Queue::new(queue).argument("x-single-active-consumer", true).declaration()?,
                (false, false) => Queue::new(queue).declaration()?,
            });
        }
        let partitioned = self.partitions.is_some();
        let entrance = if partitioned { format!("{name}.parts") } else { name.clone() };
        if partitioned {
            all.extend(partitioning(&entrance, &queues)?);
        }
        for binding in &self.bindings {
            all.push(binding.declaration(&entrance, partitioned)?);
        }
        all.iter().try_for_each(Declaration::validate)?;
        Ok(all)
    }
}

/// A headers exchange deals the slots out to the queues. Messages without a slot go to the first queue through an
/// alternate exchange, whose name holds the count so that the broker refuses a subscriber that disagrees about it.
fn partitioning(entrance: &str, queues: &[String]) -> Result<Vec<Declaration>, Error> {
    let unkeyed = format!("{entrance}.{}.unkeyed", queues.len());
    let mut all = Topology::new()
        .exchange(Exchange::new(entrance, ExchangeKind::Headers).argument("alternate-exchange", unkeyed.as_str()))
        .exchange(Exchange::new(&unkeyed, ExchangeKind::Fanout))
        .declarations()?;
    all.push(Binding::new(unkeyed, "").declaration(&queues[0], false)?);
    for (slot, queue) in (0..SLOTS).zip(queues.iter().cycle()) {
        all.push(Binding::new(entrance, "").argument(headers::SLOT, slot).declaration(queue, false)?);
    }
    Ok(all)
}

/// Holds messages for `delay`, then hands them back to the subscription alone, at least once.
pub(crate) fn retry_queue(subscription: &str, delay: Duration) -> Declaration {
    let millis = delay.as_millis() as u64;
    let delay = humantime::format_duration(Duration::from_millis(millis)).to_string().replace(' ', "");
    Queue::new(format!("{subscription}.retry.{delay}"))
        .argument("x-message-ttl", millis)
        .argument("x-dead-letter-exchange", "")
        .argument("x-dead-letter-routing-key", subscription)
        .argument("x-dead-letter-strategy", "at-least-once")
        .argument("x-overflow", "reject-publish")
        .declaration()
        .expect("the arguments are valid")
}

pub(crate) fn dead_queue(subscription: &str) -> Declaration {
    Queue::new(format!("{subscription}.dead")).declaration().expect("the arguments are valid")
}
