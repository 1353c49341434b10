//! The link to any AMQP URL, through lapin.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::stream::{BoxStream, SelectAll};
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use lapin::options::{BasicAckOptions, ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::types::FieldTable;
use lapin::{Connection, ConnectionProperties, ErrorKind, ExchangeKind};
use tokio::sync::Notify;
use tokio::time::timeout;

use super::address::Address;
use super::confirms::Confirms;
use super::nodes::{Node, Nodes};
use super::{Ack, Channel, Link, LinkEvent, QueueState, cancelled, consumer_arguments};
use crate::message::Parts;
use crate::topology::Declaration;
use crate::{Error, Message};

const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
/// Longer than a connect: a cluster elects a leader for each new quorum queue.
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// Keeps one turn of a busy consumer short.
const DELIVERIES_PER_TURN: usize = 128;

pub(crate) struct RemoteLink {
    nodes: Nodes,
    connect_timeout: Duration,
    interruptions: Arc<Notify>,
}

impl RemoteLink {
    pub fn new(urls: &str, connect_timeout: Duration) -> Result<Self, Error> {
        Ok(Self { nodes: Nodes::new(Address::parse_list(urls)?), connect_timeout, interruptions: Arc::default() })
    }
}

#[async_trait]
impl Link for RemoteLink {
    async fn open(&self, purpose: &str) -> Result<Box<dyn Channel>, Error> {
        let mut failure = None;
        for (index, node) in self.nodes.in_order() {
            let opening = RemoteChannel::open(node, purpose, self.interruptions.clone());
            match within(self.connect_timeout, node, opening).await {
                Ok(channel) => {
                    self.nodes.prefer(index);
                    return Ok(Box::new(channel));
                }
                Err(Error::Refused { reason, .. }) => {
                    failure = Some(Error::Login { address: node.address.label.clone(), reason })
                }
                Err(error) => {
                    node.note_down();
                    failure.get_or_insert(error);
                }
            }
        }
        Err(failure.expect("there is at least one address"))
    }

    fn is_to_cluster(&self) -> bool {
        self.nodes.are_several()
    }

    async fn interrupt(&self) -> Result<(), Error> {
        self.interruptions.notify_waiters();
        Ok(())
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

struct RemoteChannel {
    node: Arc<Node>,
    connection: Closing,
    channel: lapin::Channel,
    notices: BoxStream<'static, lapin::Event>,
    /// Each gives whatever it has ready, and `None` when the broker cancels it.
    consumers: SelectAll<BoxStream<'static, Option<Vec<lapin::Result<LinkEvent>>>>>,
    confirms: Confirms,
    failure: Option<Error>,
}

impl RemoteChannel {
    async fn open(node: &Arc<Node>, purpose: &str, interruptions: Arc<Notify>) -> lapin::Result<Self> {
        let address = &node.address;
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
        let interrupted = interruptions.notified_owned().map(cut).into_stream();
        let notices = futures_util::stream::select(connection.0.events_listener(), interrupted).boxed();
        let channel = connection.0.create_channel().await?;
        Ok(Self {
            node: node.clone(),
            notices,
            confirms: Confirms::new(channel.clone()),
            channel,
            connection,
            consumers: SelectAll::new(),
            failure: None,
        })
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
            self.node.note_down();
        }
        if self.failure.as_ref().is_none_or(|known| known.refusal_code().is_none() && error.is_amqp_soft_error()) {
            self.failure = Some(translate(self.address(), error));
        }
    }
}

#[async_trait]
impl Channel for RemoteChannel {
    fn address(&self) -> &str {
        &self.node.address.label
    }

    fn unanswered(&self, reason: String) -> Error {
        self.node.unanswered(reason)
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
        within(CALL_TIMEOUT, &self.node, call).await
    }

    async fn delete_queue(&mut self, name: &str) -> Result<(), Error> {
        within(CALL_TIMEOUT, &self.node, self.channel.queue_delete(name.into(), Default::default())).await.map(drop)
    }

    async fn enable_confirms(&mut self) -> Result<(), Error> {
        within(CALL_TIMEOUT, &self.node, self.channel.confirm_select(Default::default())).await
    }

    async fn consume(&mut self, queue: &str, prefetch: u16, priority: Option<i32>) -> Result<(), Error> {
        // lapin copies and hashes the tag for each frame, and a broker's own is long.
        let (channel, tag) = (&self.channel, self.consumers.len().to_string().into());
        let call = async {
            channel.basic_qos(prefetch, Default::default()).await?;
            channel.basic_consume(queue.into(), tag, Default::default(), consumer_arguments(priority)).await
        };
        let consumer = within(CALL_TIMEOUT, &self.node, call).await?;
        let deliveries = consumer.map_ok(delivered).ready_chunks(DELIVERIES_PER_TURN);
        // A cancel by the broker ends the stream with no error, so the end is made an item.
        self.consumers.push(deliveries.map(Some).chain(futures_util::stream::iter([None])).boxed());
        Ok(())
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

async fn within<T>(limit: Duration, node: &Node, call: impl Future<Output = lapin::Result<T>>) -> Result<T, Error> {
    match timeout(limit, call).await {
        Ok(result) => result.map_err(|error| translate(&node.address.label, error)),
        Err(_) => Err(node.unanswered(format!("no answer in {limit:?}"))),
    }
}

fn translate(address: &str, error: lapin::Error) -> Error {
    const NOT_ALLOWED: u16 = 530;
    let source = match error.kind() {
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
    Error::Unreachable { address: address.into(), source }
}
