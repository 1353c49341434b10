//! One lapin channel, on a connection of its own.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::stream::{BoxStream, SelectAll};
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use lapin::options::{BasicAckOptions, BasicQosOptions, ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::types::FieldTable;
use lapin::{Connection, ConnectionProperties, ErrorKind, ExchangeKind};
use tokio::sync::Notify;
use tokio::time::timeout;

use super::confirms::Confirms;
use super::nodes::Node;
use crate::error::Cause;
use crate::link::{Ack, Channel, LinkEvent, QueueState, cancelled, consumer_arguments};
use crate::message::Parts;
use crate::topology::Declaration;
use crate::{Error, Message};

const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
/// Longer than a connect: a cluster elects a leader for each new quorum queue.
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// Keeps one turn of a busy consumer short.
const DELIVERIES_PER_TURN: usize = 128;
const CANCEL_ON_FAILOVER: &str = "x-cancel-on-ha-failover";

/// What it takes to open a channel on one node.
#[derive(Clone)]
pub(super) struct Dial {
    pub node: Arc<Node>,
    pub purpose: String,
    pub limit: Duration,
    pub interruptions: Arc<Notify>,
}

impl Dial {
    pub async fn open(&self) -> Result<RemoteChannel, Error> {
        let address = &self.node.address.label;
        let error = match timeout(self.limit, RemoteChannel::open(self.clone())).await {
            Ok(Ok(channel)) => return Ok(channel),
            Ok(Err(error)) => translate(address, error),
            Err(_) => Error::unreachable(address, format!("no answer in {:?}", self.limit)),
        };
        if let Error::Refused { reason, .. } = error {
            return Err(Error::Login { address: address.clone(), reason });
        }
        self.node.note_down();
        Err(error)
    }
}

/// Closes the connection when it is dropped. lapin does not if a `basic_consume` was given up, and the consumer that
/// the broker then starts would keep its messages for ever.
struct Closing(Connection);

impl Drop for Closing {
    fn drop(&mut self) {
        // The first poll starts it.
        _ = self.0.close(200, "given up".into()).now_or_never();
    }
}

pub(super) struct RemoteChannel {
    dial: Dial,
    connection: Closing,
    channel: lapin::Channel,
    notices: BoxStream<'static, lapin::Event>,
    /// Each gives whatever it has ready, and `None` when the broker cancels it.
    consumers: SelectAll<BoxStream<'static, Option<Vec<lapin::Result<LinkEvent>>>>>,
    confirms: Confirms,
    failure: Option<Error>,
}

impl RemoteChannel {
    async fn open(dial: Dial) -> lapin::Result<Self> {
        let (address, purpose) = (&dial.node.address, &dial.purpose);
        let properties = ConnectionProperties::default().with_connection_name(format!("ackord {purpose}").into());
        let runtime = lapin::runtime::default_runtime()?;
        let connection =
            Connection::connect_uri_with_config(address.uri.clone(), properties, address.tls.clone(), runtime).await;
        let connection = connection.map(Closing).map_err(|error| match error.kind() {
            ErrorKind::ParsingError(_) => {
                std::io::Error::other("its answer is not AMQP; check the port, and write amqps:// if it speaks TLS")
                    .into()
            }
            _ => error,
        })?;
        let cut = |()| lapin::Event::Error(std::io::Error::other("it was cut on purpose").into());
        let interrupted = dial.interruptions.clone().notified_owned().map(cut).into_stream();
        let notices = futures_util::stream::select(connection.0.events_listener(), interrupted).boxed();
        let channel = connection.0.create_channel().await?;
        Ok(Self {
            dial,
            notices,
            confirms: Confirms::new(channel.clone()),
            channel,
            connection,
            consumers: SelectAll::new(),
            failure: None,
        })
    }

    async fn add_consumer(&mut self, queue: &str, prefetch: u16, arguments: FieldTable) -> Result<(), Error> {
        // lapin copies and hashes the tag for each frame, and a broker's own is long.
        let (channel, tag) = (&self.channel, self.consumers.len().to_string().into());
        let call = async {
            channel.basic_qos(prefetch, Default::default()).await?;
            channel.basic_consume(queue.into(), tag, Default::default(), arguments).await
        };
        let consumer = self.dial.node.call(call).await?;
        let deliveries = consumer.map_ok(delivered).ready_chunks(DELIVERIES_PER_TURN);
        // A cancel by the broker ends the stream with no error, so the end is made an item.
        self.consumers.push(deliveries.map(Some).chain(futures_util::stream::iter([None])).boxed());
        Ok(())
    }

    fn poll_events(&mut self, context: &mut Context<'_>, events: &mut Vec<LinkEvent>) -> Poll<Result<(), Error>> {
        let before = events.len();
        while let Poll::Ready(Some(notice)) = self.notices.poll_next_unpin(context) {
            match notice {
                lapin::Event::ConnectionBlocked(_) => events.push(LinkEvent::Blocked(true)),
                lapin::Event::ConnectionUnblocked => events.push(LinkEvent::Blocked(false)),
                lapin::Event::Error(error) => self.fail(error),
                _ => {}
            }
        }
        self.confirms.poll(context, events).into_iter().for_each(|error| self.fail(error));
        if self.failure.is_none() {
            match self.consumers.poll_next_unpin(context) {
                Poll::Ready(Some(Some(deliveries))) => {
                    for delivery in deliveries {
                        delivery.map_or_else(|error| self.fail(error), |delivery| events.push(delivery));
                    }
                }
                Poll::Ready(Some(None)) => self.failure = Some(cancelled()),
                Poll::Ready(None) | Poll::Pending => {}
            }
        }
        if events.len() > before {
            return Poll::Ready(Ok(()));
        }
        self.failure.take().map_or(Poll::Pending, |error| Poll::Ready(Err(error)))
    }

    /// Keeps the broker's own reason over the errors that merely follow from it.
    fn fail(&mut self, error: lapin::Error) {
        // lapin refuses sends on a channel that the broker has closed before it passes on why.
        if matches!(error.kind(), ErrorKind::InvalidChannelState(..)) && self.connection.0.status().connected() {
            return;
        }
        if !self.connection.0.status().connected() {
            self.dial.node.note_down();
        }
        if self.failure.as_ref().is_none_or(|known| known.refusal_code().is_none() && error.is_amqp_soft_error()) {
            self.failure = Some(translate(self.address(), error));
        }
    }
}

#[async_trait]
impl Channel for RemoteChannel {
    fn address(&self) -> &str {
        &self.dial.node.address.label
    }

    fn note_unanswered(&self) {
        self.dial.node.note_down();
    }

    async fn declare(&mut self, declaration: &Declaration) -> Result<QueueState, Error> {
        let channel = &self.channel;
        let name = declaration.name().into();
        let call = async {
            let (options, arguments) = match declaration.clone() {
                Declaration::Queue { arguments, .. } => (QueueDeclareOptions::durable(), arguments),
                Declaration::ExistingQueue { .. } => {
                    (QueueDeclareOptions { passive: true, ..Default::default() }, FieldTable::default())
                }
                Declaration::PrivateQueue { .. } => (QueueDeclareOptions::exclusive(), FieldTable::default()),
                Declaration::Exchange { kind, arguments, .. } => {
                    let options = ExchangeDeclareOptions { durable: true, ..Default::default() };
                    channel
                        .exchange_declare(name, ExchangeKind::Custom(kind.name().into()), options, arguments)
                        .await?;
                    return Ok(QueueState::default());
                }
                Declaration::Binding { exchange, key, to_exchange, arguments, .. } => {
                    if to_exchange {
                        channel.exchange_bind(name, exchange.into(), key.into(), Default::default(), arguments).await?;
                    } else {
                        channel.queue_bind(name, exchange.into(), key.into(), Default::default(), arguments).await?;
                    }
                    return Ok(QueueState::default());
                }
            };
            let queue = channel.queue_declare(name, options, arguments).await?;
            Ok(QueueState { messages: queue.message_count(), consumers: queue.consumer_count() })
        };
        self.dial.node.call(call).await
    }

    async fn delete_queue(&mut self, name: &str) -> Result<(), Error> {
        self.dial.node.call(self.channel.queue_delete(name.into(), Default::default())).await.map(drop)
    }

    async fn enable_confirms(&mut self) -> Result<(), Error> {
        self.dial.node.call(self.channel.confirm_select(Default::default())).await
    }

    /// When a queue is deleted, RabbitMQ 3 consumes again by itself. If the queue is back within 30 ms that succeeds,
    /// and then it drops every delivery. [`CANCEL_ON_FAILOVER`] forbids it, but a quorum queue there refuses that
    /// argument. It also refuses a consumer on a channel with a global prefetch, which so has the same effect.
    async fn consume(&mut self, queue: &str, prefetch: u16, priority: Option<i32>) -> Result<(), Error> {
        let arguments = consumer_arguments(priority);
        if !self.consumers.is_empty() {
            return self.add_consumer(queue, prefetch, arguments).await;
        }
        if !self.dial.node.refusals.lock().unwrap().contains(queue) {
            let mut arguments = arguments.clone();
            arguments.insert(CANCEL_ON_FAILOVER.into(), true.into());
            match self.add_consumer(queue, prefetch, arguments).await {
                Err(Error::Refused { reason, .. }) if reason.contains(CANCEL_ON_FAILOVER) => {}
                other => return other,
            }
            self.dial.node.refusals.lock().unwrap().insert(queue.into());
            *self = self.dial.open().await?;
        }
        self.add_consumer(queue, prefetch, arguments).await?;
        self.dial.node.call(self.channel.basic_qos(u16::MAX, BasicQosOptions { global: true })).await
    }

    fn publish(&mut self, messages: &[Message]) {
        messages.iter().for_each(|message| self.confirms.publish(message));
    }

    fn ack(&mut self, acks: &[Ack]) {
        for &Ack { tag, multiple } in acks {
            // The first poll queues the frame; the rest only waits for the write. A lost ack means a redelivery.
            _ = self.channel.basic_ack(tag, BasicAckOptions { multiple }).now_or_never();
        }
    }

    async fn events(&mut self, events: &mut Vec<LinkEvent>) -> Result<(), Error> {
        poll_fn(|context| self.poll_events(context, events)).await
    }

    async fn close(self: Box<Self>) {
        let Self { channel, connection, consumers: _alive_until_closed, .. } = *self;
        let close = async {
            _ = channel.close(200, "done".into()).await;
            _ = connection.0.close(200, "done".into()).await;
        };
        _ = timeout(CLOSE_TIMEOUT, close).await;
    }
}

fn delivered(delivery: lapin::message::Delivery) -> LinkEvent {
    LinkEvent::Delivered { tag: delivery.delivery_tag, redelivered: delivery.redelivered, message: read(delivery) }
}

pub(super) fn read(delivery: lapin::message::Delivery) -> Message {
    Parts::received(delivery.exchange.into(), delivery.routing_key.into(), &delivery.properties, delivery.data).into()
}

impl Node {
    async fn call<T>(&self, call: impl Future<Output = lapin::Result<T>>) -> Result<T, Error> {
        let Ok(result) = timeout(CALL_TIMEOUT, call).await else {
            self.note_down();
            return Err(Error::unreachable(&self.address.label, format!("no answer in {CALL_TIMEOUT:?}")));
        };
        result.map_err(|error| translate(&self.address.label, error))
    }
}

fn translate(address: &str, error: lapin::Error) -> Error {
    const NOT_ALLOWED: u16 = 530;
    let source: Cause = match error.kind() {
        ErrorKind::ProtocolError(refusal) if error.is_amqp_soft_error() || refusal.get_id() == NOT_ALLOWED => {
            return Error::Refused { code: refusal.get_id(), reason: refusal.get_message().to_string() };
        }
        // The parser's own text would quote the frame.
        ErrorKind::ParsingError(_) => {
            "a frame cannot be read, usually because a message at the head of the queue has a \
            property or header name that is not UTF-8; move that message aside with the broker's own tools"
                .into()
        }
        _ => error.into(),
    };
    Error::unreachable(address, source)
}
