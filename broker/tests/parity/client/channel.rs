//! A channel, and the steps that most tests take on one.

use std::cell::RefCell;
use std::collections::BTreeMap;

use amq_protocol::protocol::{BasicProperties, basic, channel, confirm, exchange, queue};
use serde_json::Value;

use super::{Connection, Method, Received, Refusal};
use super::{content, durable_queue, encode, eventually, exchange, json, publish, table};
use crate::brokers::unique;

/// What a consumer or `basic.get` was given.
#[derive(Debug)]
pub struct Delivery {
    pub consumer: String,
    pub tag: u64,
    pub redelivered: bool,
    pub exchange: String,
    pub key: String,
    pub properties: BasicProperties,
    pub body: String,
}

impl Delivery {
    fn new(Received { method, properties, body, .. }: Received) -> Option<Self> {
        let (consumer, tag, redelivered, exchange, key) = match basic::GetOk::within(&method) {
            Some(got) => ("", got.delivery_tag, got.redelivered, &got.exchange, &got.routing_key),
            None => {
                let sent = basic::Deliver::within(&method)?;
                (sent.consumer_tag.as_str(), sent.delivery_tag, sent.redelivered, &sent.exchange, &sent.routing_key)
            }
        };
        let (consumer, exchange, key) = (consumer.into(), exchange.to_string(), key.to_string());
        Some(Self { consumer, tag, redelivered, exchange, key, properties, body: String::from_utf8(body).unwrap() })
    }

    pub fn headers(&self) -> Value {
        self.properties.headers().as_ref().map_or(Value::Null, json)
    }
}

#[derive(Debug)]
pub struct Channel {
    pub connection: Connection,
    pub number: u16,
    /// In confirm mode, how many were published, and those that `confirms` has not reported yet.
    unreported: RefCell<(u64, BTreeMap<u64, Option<bool>>)>,
}

impl Channel {
    pub fn open(connection: &Connection, number: u16) -> Result<Self, Refusal> {
        let channel = Self { connection: connection.clone(), number, unreported: RefCell::default() };
        channel.call(channel::Open {}).map(|_| channel)
    }

    pub fn confirming(self) -> Self {
        self.must(confirm::Select::default());
        self
    }

    pub fn close(self) {
        self.must(channel::Close { reply_code: 200, ..Default::default() });
    }

    pub fn send(&self, method: impl Method) {
        self.connection.send(self.number, method);
    }

    #[track_caller]
    pub fn answer(&self) -> Result<Received, Refusal> {
        self.connection.take(self.number, |received| !received.is_event())
    }

    #[track_caller]
    pub fn call(&self, method: impl Method) -> Result<Received, Refusal> {
        self.send(method);
        self.answer()
    }

    #[track_caller]
    pub fn must(&self, method: impl Method) -> Received {
        self.call(method).unwrap()
    }

    /// Returns once the broker has dealt with all that was sent before, or refused some of it.
    #[track_caller]
    pub fn round_trip(&self) -> Result<Received, Refusal> {
        self.call(channel::Flow { active: true })
    }

    #[track_caller]
    pub fn expect<M: Method>(&self) -> Received {
        self.connection.expect::<M>(self.number).unwrap()
    }

    /// Declares a durable queue with a new name.
    #[track_caller]
    pub fn queue(&self, arguments: Value) -> String {
        let name = unique("queue");
        self.must(durable_queue(&name, arguments));
        name
    }

    /// Declares an exchange with a new name.
    #[track_caller]
    pub fn exchange(&self, kind: &str) -> String {
        let name = unique("exchange");
        self.must(exchange(&name, kind));
        name
    }

    /// Declares a queue and binds it.
    #[track_caller]
    pub fn subscribe(&self, exchange: &str, key: &str, arguments: Value) -> String {
        let queue = self.queue(Value::Object(Default::default()));
        let (exchange, routing_key, arguments) = (exchange.into(), key.into(), table(arguments));
        self.must(queue::Bind { queue: queue.as_str().into(), exchange, routing_key, arguments, nowait: false });
        queue
    }

    #[track_caller]
    pub fn link(&self, source: &str, destination: &str, key: &str) {
        let (source, destination, routing_key) = (source.into(), destination.into(), key.into());
        self.must(exchange::Bind { source, destination, routing_key, ..Default::default() });
    }

    /// Publishes, and waits for nothing.
    pub fn post(&self, publish: basic::Publish, properties: BasicProperties, body: impl AsRef<[u8]>) {
        let (published, unreported) = &mut *self.unreported.borrow_mut();
        *published += 1;
        unreported.insert(*published, None);
        self.connection.write(&encode(&content(self.number, publish, properties, body.as_ref())));
    }

    /// Waits for the answers to the publishes since the last call, and says which were acks.
    #[track_caller]
    pub fn confirms(&self) -> Vec<bool> {
        let mut answers = std::mem::take(&mut self.unreported.borrow_mut().1);
        while answers.values().any(Option::is_none) {
            let is_confirm = |received: &Received| received.is::<basic::Ack>() || received.is::<basic::Nack>();
            let confirm = self.connection.take(self.number, is_confirm).unwrap();
            let (tag, multiple) = match basic::Nack::within(&confirm.method) {
                Some(nack) => (nack.delivery_tag, nack.multiple),
                None => (confirm.fields::<basic::Ack>().delivery_tag, confirm.fields::<basic::Ack>().multiple),
            };
            assert_eq!(answers.get(&tag), Some(&None), "{tag} was confirmed twice, or never published");
            for (_, answer) in answers.range_mut(if multiple { 0 } else { tag }..=tag) {
                answer.get_or_insert(confirm.is::<basic::Ack>());
            }
        }
        answers.into_values().flatten().collect()
    }

    /// Publishes, and waits for an ack.
    #[track_caller]
    pub fn publish(&self, exchange: &str, key: &str, properties: BasicProperties, body: &str) {
        self.post(publish(exchange, key), properties, body);
        assert_eq!(self.confirms(), [true]);
    }

    /// Sends each word to a queue as a message, one at a time, and says which were acked.
    #[track_caller]
    pub fn offer(&self, queue: &str, words: &str) -> Vec<bool> {
        let offer = |word| {
            self.post(publish("", queue), BasicProperties::default(), word);
            self.confirms()[0]
        };
        words.split(' ').map(offer).collect()
    }

    #[track_caller]
    pub fn put(&self, queue: &str, words: &str) {
        assert!(!self.offer(queue, words).contains(&false));
    }

    /// The counts of ready messages and of consumers.
    pub fn inspect(&self, queue: &str) -> Result<(u32, u32), Refusal> {
        let answer = self.call(queue::Declare { queue: queue.into(), passive: true, ..Default::default() })?;
        let ok = answer.fields::<queue::DeclareOk>();
        Ok((ok.message_count, ok.consumer_count))
    }

    #[track_caller]
    pub fn await_ready(&self, queue: &str, count: u32) {
        eventually(|| self.inspect(queue).unwrap().0 == count);
    }

    #[track_caller]
    pub fn get(&self, queue: &str, no_ack: bool) -> Option<Delivery> {
        Delivery::new(self.must(basic::Get { queue: queue.into(), no_ack }))
    }

    /// Waits for a message, and leaves it unacked.
    #[track_caller]
    pub fn fetch(&self, queue: &str) -> Delivery {
        let mut delivery = None;
        eventually(|| {
            delivery = self.get(queue, false);
            delivery.is_some()
        });
        delivery.unwrap()
    }

    /// Empties a queue, and returns the bodies with spaces between them.
    #[track_caller]
    pub fn drain(&self, queue: &str) -> String {
        std::iter::from_fn(|| self.get(queue, true)).map(|delivery| delivery.body).collect::<Vec<_>>().join(" ")
    }

    #[track_caller]
    pub fn prefetch(&self, prefetch_count: u16) {
        self.must(basic::Qos { prefetch_count, global: false });
    }

    /// Returns the consumer's tag.
    #[track_caller]
    pub fn start(&self, consume: basic::Consume) -> String {
        self.must(consume).fields::<basic::ConsumeOk>().consumer_tag.to_string()
    }

    #[track_caller]
    pub fn cancel(&self, tag: &str) {
        self.must(basic::Cancel { consumer_tag: tag.into(), nowait: false });
    }

    #[track_caller]
    pub fn delivery(&self) -> Delivery {
        Delivery::new(self.expect::<basic::Deliver>()).unwrap()
    }

    /// The next deliveries are these words, in this order.
    #[track_caller]
    pub fn receives(&self, words: &str) {
        let mut bodies = Vec::new();
        for _ in words.split(' ') {
            bodies.push(self.delivery().body);
        }
        assert_eq!(bodies.join(" "), words);
    }

    pub fn ack(&self, delivery_tag: u64) {
        self.send(basic::Ack { delivery_tag, multiple: false });
    }

    pub fn reject(&self, delivery_tag: u64) {
        self.send(basic::Reject { delivery_tag, requeue: false });
    }

    pub fn requeue(&self, delivery_tag: u64) {
        self.send(basic::Reject { delivery_tag, requeue: true });
    }
}
