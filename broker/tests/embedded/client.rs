//! A blocking client over a link.

use std::collections::VecDeque;
use std::time::Duration;

use ackord_broker::link::{Command, Connector, Content, Event, Properties, Receiver, Sender};
use amq_protocol::protocol::{AMQPClass, basic, confirm, queue};
use amq_protocol::types::{AMQPValue, FieldTable};

pub struct Client {
    pub sender: Sender,
    receiver: Receiver,
    events: VecDeque<Event>,
    published: u64,
}

pub struct Delivery {
    pub tag: u64,
    pub redelivered: bool,
    pub content: Content,
}

pub fn table<const N: usize>(fields: [(&str, AMQPValue); N]) -> FieldTable {
    fields.into_iter().map(|(name, value)| (name.into(), value)).collect::<std::collections::BTreeMap<_, _>>().into()
}

pub fn text(value: &str) -> AMQPValue {
    AMQPValue::LongString(value.into())
}

pub fn persistent(queue: &str, body: impl AsRef<[u8]>) -> Command {
    let mut properties = Vec::new();
    Properties { delivery_mode: Some(2), ..Properties::default() }.encode(&mut properties);
    let (routing_key, body) = (queue.to_owned().into(), body.as_ref().to_vec().into());
    let content = Content { routing_key, properties: properties.into(), body, ..Content::default() };
    Command::Publish { content, mandatory: true }
}

impl Client {
    /// Opens a link in confirm mode.
    pub async fn open(connector: &Connector) -> Self {
        let (sender, receiver) = connector.open();
        let mut client = Self { sender, receiver, events: VecDeque::new(), published: 0 };
        client.call(AMQPClass::Confirm(confirm::AMQPMethod::Select(confirm::Select::default()))).await;
        client
    }

    pub async fn next(&mut self) -> Option<Event> {
        if self.events.is_empty() {
            let events = tokio::time::timeout(Duration::from_secs(120), self.receiver.recv()).await;
            self.events = events.expect("the broker answers")?.into();
        }
        self.events.pop_front()
    }

    pub fn send(&self, method: AMQPClass) {
        self.sender.send(vec![Command::Method(method)]).unwrap();
    }

    pub async fn method(&mut self) -> AMQPClass {
        match self.next().await {
            Some(Event::Method(method)) => method,
            other => panic!("expected a method, got {other:?}"),
        }
    }

    pub async fn call(&mut self, method: AMQPClass) -> AMQPClass {
        let expected = (method.get_amqp_class_id(), method.get_amqp_method_id() + 1);
        self.send(method);
        let answer = self.method().await;
        assert_eq!((answer.get_amqp_class_id(), answer.get_amqp_method_id()), expected, "{answer:?}");
        answer
    }

    /// Declares a durable queue, and returns its count of ready messages.
    pub async fn declare(&mut self, name: &str, arguments: FieldTable) -> u32 {
        let declare = queue::Declare { queue: name.into(), durable: true, arguments, ..Default::default() };
        match self.call(AMQPClass::Queue(queue::AMQPMethod::Declare(declare))).await {
            AMQPClass::Queue(queue::AMQPMethod::DeclareOk(ok)) => ok.message_count,
            other => panic!("{other:?}"),
        }
    }

    pub fn start_publishing(&mut self, publishes: Vec<Command>) {
        self.published += publishes.len() as u64;
        self.sender.send(publishes).unwrap();
    }

    pub async fn await_confirms(&mut self) {
        loop {
            match self.method().await {
                AMQPClass::Basic(basic::AMQPMethod::Ack(ack)) if ack.delivery_tag == self.published => return,
                AMQPClass::Basic(basic::AMQPMethod::Ack(_)) => {}
                other => panic!("expected a confirm, got {other:?}"),
            }
        }
    }

    pub async fn publish(&mut self, queue: &str, bodies: impl IntoIterator<Item = impl AsRef<[u8]>>) {
        self.start_publishing(bodies.into_iter().map(|body| persistent(queue, body)).collect());
        self.await_confirms().await;
    }

    pub async fn consume(&mut self, queue: &str, prefetch_count: u16) {
        self.call(AMQPClass::Basic(basic::AMQPMethod::Qos(basic::Qos { prefetch_count, global: false }))).await;
        let consume = basic::Consume { queue: queue.into(), ..Default::default() };
        self.call(AMQPClass::Basic(basic::AMQPMethod::Consume(consume))).await;
    }

    pub async fn delivery(&mut self) -> Delivery {
        match self.next().await {
            Some(Event::Deliver { tag, redelivered, content }) => Delivery { tag, redelivered, content },
            other => panic!("expected a delivery, got {other:?}"),
        }
    }

    pub fn ack(&self, delivery_tag: u64) {
        self.send(AMQPClass::Basic(basic::AMQPMethod::Ack(basic::Ack { delivery_tag, multiple: false })));
    }
}
