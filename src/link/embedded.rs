//! A channel to the embedded broker: no socket and no frames.

use std::ops::Range;

use ackord_broker::link::{Command, Connector, Content, Event, Properties, Receiver, Sender};
use amq_protocol::protocol::{AMQPClass, basic, channel, confirm, connection, exchange, queue};
use amq_protocol::types::FieldTable;
use amq_protocol::types::parsing::parse_field_table;
use async_trait::async_trait;
use bytes::Bytes;
use bytestring::ByteString;

use super::{Ack, Channel, LinkEvent, QueueState, cancelled, consumer_arguments};
use crate::dedup::digest;
use crate::message::{Parts, Rare, headers};
use crate::topology::Declaration;
use crate::{Error, Message};

const ADDRESS: &str = "this process";

pub(crate) fn open(connector: &Connector) -> Box<dyn Channel> {
    let (sender, receiver) = connector.open();
    Box::new(EmbeddedChannel { sender, receiver, arrived: Vec::new(), reply: None, failure: None })
}

struct EmbeddedChannel {
    sender: Sender,
    receiver: Receiver,
    arrived: Vec<LinkEvent>,
    reply: Option<AMQPClass>,
    failure: Option<Error>,
}

impl EmbeddedChannel {
    /// A stopped broker shows on the receiving side.
    fn send(&self, commands: Vec<Command>) {
        _ = self.sender.send(commands);
    }

    async fn call(&mut self, method: AMQPClass) -> Result<AMQPClass, Error> {
        self.send(vec![Command::Method(method)]);
        loop {
            if let Some(reply) = self.reply.take() {
                return Ok(reply);
            }
            self.receive().await?;
        }
    }

    async fn receive(&mut self) -> Result<(), Error> {
        if let Some(error) = self.failure.take() {
            return Err(error);
        }
        for event in self.receiver.recv().await.ok_or_else(|| lost("it has stopped".into()))? {
            match event {
                Event::Deliver { tag, redelivered, content } => {
                    self.arrived.push(LinkEvent::Delivered { tag, redelivered, message: read(content) })
                }
                Event::Return { content } => self.arrived.push(LinkEvent::Returned(read(content))),
                Event::Method(method) => self.take_method(method),
            }
        }
        Ok(())
    }

    fn take_method(&mut self, method: AMQPClass) {
        use {basic::AMQPMethod as Basic, connection::AMQPMethod as Connection};
        let confirmed = |number, multiple, nacked| LinkEvent::Confirmed { number, multiple, nacked };
        match method {
            AMQPClass::Basic(Basic::Ack(ack)) => self.arrived.push(confirmed(ack.delivery_tag, ack.multiple, false)),
            AMQPClass::Basic(Basic::Nack(nack)) => self.arrived.push(confirmed(nack.delivery_tag, nack.multiple, true)),
            AMQPClass::Basic(Basic::Cancel(_)) => self.failure = Some(cancelled()),
            AMQPClass::Connection(Connection::Blocked(_)) => self.arrived.push(LinkEvent::Blocked(true)),
            AMQPClass::Connection(Connection::Unblocked(_)) => self.arrived.push(LinkEvent::Blocked(false)),
            AMQPClass::Connection(Connection::Close(close)) => self.failure = Some(lost(close.reply_text.into())),
            AMQPClass::Channel(channel::AMQPMethod::Close(close)) => {
                self.failure = Some(Error::Refused { code: close.reply_code, reason: close.reply_text.into() });
            }
            reply => self.reply = Some(reply),
        }
    }
}

#[async_trait]
impl Channel for EmbeddedChannel {
    fn address(&self) -> &str {
        ADDRESS
    }

    async fn declare(&mut self, declaration: &Declaration) -> Result<QueueState, Error> {
        Ok(match self.call(method(declaration.clone())).await? {
            AMQPClass::Queue(queue::AMQPMethod::DeclareOk(queue)) => {
                QueueState { messages: queue.message_count, consumers: queue.consumer_count }
            }
            _ => QueueState::default(),
        })
    }

    async fn delete_queue(&mut self, name: &str) -> Result<(), Error> {
        let delete = queue::Delete { queue: name.into(), ..Default::default() };
        self.call(AMQPClass::Queue(queue::AMQPMethod::Delete(delete))).await.map(drop)
    }

    async fn enable_confirms(&mut self) -> Result<(), Error> {
        self.call(AMQPClass::Confirm(confirm::AMQPMethod::Select(confirm::Select::default()))).await.map(drop)
    }

    async fn consume(&mut self, queue: &str, prefetch: u16, priority: Option<i32>) -> Result<(), Error> {
        self.call(AMQPClass::Basic(basic::AMQPMethod::Qos(basic::Qos { prefetch_count: prefetch, global: false })))
            .await?;
        let consume =
            basic::Consume { queue: queue.into(), arguments: consumer_arguments(priority), ..Default::default() };
        self.call(AMQPClass::Basic(basic::AMQPMethod::Consume(consume))).await.map(drop)
    }

    /// The routes and properties of a whole batch share one buffer.
    fn publish(&mut self, messages: &[Message]) {
        let mut buffer = Vec::with_capacity(messages.len() * 128);
        let mut append = |write: &dyn Fn(&mut Vec<u8>)| {
            let start = buffer.len();
            write(&mut buffer);
            start..buffer.len()
        };
        let ranges: Vec<[Range<usize>; 3]> = (messages.iter().map(|message| &message.0))
            .map(|parts| {
                [
                    append(&|buffer| buffer.extend_from_slice(parts.exchange.as_bytes())),
                    append(&|buffer| buffer.extend_from_slice(parts.routing_key.as_bytes())),
                    append(&|buffer| write_properties(parts, buffer)),
                ]
            })
            .collect();
        let buffer = Bytes::from(buffer);
        let commands = messages.iter().zip(ranges).map(|(message, ranges)| {
            let [exchange, routing_key, properties] = ranges.map(|range| buffer.slice(range));
            let content = Content { exchange, routing_key, properties, body: message.0.body.clone() };
            Command::Publish { content, mandatory: !message.0.may_be_unroutable }
        });
        self.send(commands.collect());
    }

    fn ack(&mut self, acks: &[Ack]) {
        let ack = |&Ack { tag, multiple }| basic::AMQPMethod::Ack(basic::Ack { delivery_tag: tag, multiple });
        self.send(acks.iter().map(ack).map(AMQPClass::Basic).map(Command::Method).collect());
    }

    async fn events(&mut self, events: &mut Vec<LinkEvent>) -> Result<(), Error> {
        while self.arrived.is_empty() {
            self.receive().await?;
        }
        events.append(&mut self.arrived);
        Ok(())
    }

    async fn close(mut self: Box<Self>) {
        let close = channel::Close { reply_code: 200, ..Default::default() };
        _ = self.call(AMQPClass::Channel(channel::AMQPMethod::Close(close))).await;
    }
}

pub(crate) fn lost(reason: String) -> Error {
    Error::unreachable(ADDRESS, reason)
}

fn method(declaration: Declaration) -> AMQPClass {
    let name = declaration.name().into();
    let declare_queue = |declare| AMQPClass::Queue(queue::AMQPMethod::Declare(declare));
    match declaration {
        Declaration::Queue { arguments, .. } => {
            declare_queue(queue::Declare { queue: name, durable: true, arguments, ..Default::default() })
        }
        Declaration::ExistingQueue { .. } => {
            declare_queue(queue::Declare { queue: name, passive: true, ..Default::default() })
        }
        Declaration::PrivateQueue { .. } => {
            declare_queue(queue::Declare { queue: name, exclusive: true, ..Default::default() })
        }
        Declaration::Exchange { kind, arguments, .. } => {
            let kind = kind.name().into();
            let declare = exchange::Declare { exchange: name, kind, durable: true, arguments, ..Default::default() };
            AMQPClass::Exchange(exchange::AMQPMethod::Declare(declare))
        }
        Declaration::Binding { exchange, key, to_exchange, arguments, .. } => {
            let (source, routing_key, nowait) = (exchange.into(), key.into(), false);
            if to_exchange {
                let bind = exchange::Bind { destination: name, source, routing_key, nowait, arguments };
                AMQPClass::Exchange(exchange::AMQPMethod::Bind(bind))
            } else {
                let bind = queue::Bind { queue: name, exchange: source, routing_key, nowait, arguments };
                AMQPClass::Queue(queue::AMQPMethod::Bind(bind))
            }
        }
    }
}

fn write_properties(parts: &Parts, buffer: &mut Vec<u8>) {
    fn bytes(text: &Option<ByteString>) -> Option<&[u8]> {
        text.as_deref().map(str::as_bytes)
    }
    let table = headers::encode(&parts.headers).expect("what is sent has been validated, or made sendable");
    let properties = Properties {
        content_type: bytes(&parts.content_type),
        content_encoding: bytes(&parts.rare.content_encoding),
        headers: table.get(4..),
        delivery_mode: Some(parts.delivery_mode()),
        priority: parts.rare.priority,
        correlation_id: bytes(&parts.rare.correlation_id),
        reply_to: bytes(&parts.rare.reply_to),
        expiration: bytes(&parts.rare.expiration),
        message_id: bytes(&parts.id),
        timestamp: parts.rare.timestamp,
        kind: bytes(&parts.kind),
        user_id: bytes(&parts.rare.user_id),
        app_id: bytes(&parts.rare.app_id),
        cluster_id: None,
    };
    properties.encode(buffer);
}

fn read(content: Content) -> Message {
    let Content { exchange, routing_key, properties: wire, body } = content;
    let properties = Properties::parse(&wire).expect("the broker checks properties when they are published");
    let property = |bytes: Option<&[u8]>| bytes.map(|bytes| text(wire.slice_ref(bytes)));
    let headers = properties.headers.map_or(Some(FieldTable::default()), read_table);
    let defect = headers.is_none().then(|| "its headers cannot be read, and are left out of this copy".into());
    let parts = Parts {
        exchange: text(exchange),
        routing_key: text(routing_key),
        body,
        headers: headers.unwrap_or_default(),
        id: property(properties.message_id),
        kind: property(properties.kind),
        content_type: property(properties.content_type),
        rare: Rare {
            defect,
            content_encoding: property(properties.content_encoding),
            correlation_id: property(properties.correlation_id),
            reply_to: property(properties.reply_to),
            expiration: property(properties.expiration),
            app_id: property(properties.app_id),
            user_id: property(properties.user_id),
            priority: properties.priority,
            timestamp: properties.timestamp,
            ..Rare::default()
        }
        .into(),
        transient: properties.delivery_mode != Some(2),
        ..Parts::default()
    };
    parts.into()
}

/// Binary values stand as their digest, so that two different IDs stay different.
fn text(bytes: Bytes) -> ByteString {
    match str::from_utf8(&bytes) {
        Ok(_) => bytes.try_into().expect("it is UTF-8"),
        Err(_) => digest(&bytes).into(),
    }
}

fn read_table(fields: &[u8]) -> Option<FieldTable> {
    let table = [&(fields.len() as u32).to_be_bytes(), fields].concat();
    parse_field_table(&table[..]).ok().map(|(_, table)| table)
}
