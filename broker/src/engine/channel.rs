//! A channel's state, and where each of its methods goes.

use std::collections::BTreeMap;

use amq_protocol::protocol::{AMQPClass, access, basic, channel, confirm, exchange, queue, tx};

use super::confirm::Confirms;
use super::input::Incoming;
use super::refusal::{Code, Culprit, Refusal};
use super::reply_to::ReplyConsumer;
use super::settlement::{Outcome, Unacked};
use super::tags::Tags;
use super::timers::{Armed, Timer};
use super::traffic::Traffic;
use super::transaction::Transaction;
use super::{ChannelKey, ConnectionKey, ConsumerKey, Engine, ExchangeKey, HostKey};

#[derive(Default)]
pub struct Channel {
    pub connection: ConnectionKey,
    pub host: HostKey,
    pub number: u16,
    /// The broker has sent `channel.close`, and discards all but the answer.
    pub closing: bool,
    pub incoming: Option<Box<Incoming>>,
    pub confirms: Option<Confirms>,
    pub transaction: Option<Box<Transaction>>,
    pub consumers: BTreeMap<Box<str>, ConsumerKey>,
    pub reply_consumer: Option<Box<ReplyConsumer>>,
    /// The prefetch limit of consumers yet to be made; 0 for none.
    pub consumer_prefetch: u16,
    /// The limit on all consumers together; 0 for none.
    pub shared_prefetch: u16,
    /// The unacked deliveries that went to consumers, and so count against `shared_prefetch`.
    pub prefetched: u64,
    pub unparkings: usize,
    pub last_tag: u64,
    pub unacked: Tags<Unacked>,
    /// It has settled something, so its close waits until that is durable.
    pub has_settled: bool,
    /// What an empty queue name stands for.
    pub last_queue: Option<Box<str>>,
    pub timer: Armed,
    /// The exchange that it last published to, and so is known to have the right to.
    pub writable: ExchangeKey,
    pub traffic: Traffic,
}

impl Channel {
    pub fn takes_methods(&self) -> bool {
        !self.closing && self.incoming.is_none()
    }
}

impl Engine {
    pub(super) fn open_channel(&mut self, key: ConnectionKey, number: u16) -> Result<(), Refusal> {
        let connection = &self.connections[key];
        let (count, most) = (connection.channels.len(), connection.channel_max);
        if count >= most.into() {
            let reason = format!("number of channels opened ({count}) has reached the negotiated channel_max ({most})");
            return Err(Code::NotAllowed.because(reason));
        }
        let channel = self.add_channel(key, number);
        self.send(channel, AMQPClass::Channel(channel::AMQPMethod::OpenOk(channel::OpenOk {})));
        Ok(())
    }

    pub(super) fn add_channel(&mut self, key: ConnectionKey, number: u16) -> ChannelKey {
        let connection = &mut self.connections[key];
        let channel =
            self.channels.insert(Channel { connection: key, host: connection.host, number, ..Channel::default() });
        connection.channels.insert(number, channel);
        channel
    }

    pub(super) fn on_channel_method(&mut self, key: ChannelKey, method: AMQPClass) -> Result<(), Refusal> {
        match method {
            AMQPClass::Basic(basic::AMQPMethod::Ack(ack)) if !self.channels[key].closing => {
                return self.acknowledge(key, ack.delivery_tag, ack.multiple);
            }
            // What earlier acks made possible happens first, as it would have had they come alone.
            _ => self.serve_queues(),
        }
        let method = without_line_breaks(method);
        if !self.channels[key].closing {
            self.authorize(key, &method)?;
        }
        match method {
            AMQPClass::Channel(method) => self.on_lifecycle_method(key, method),
            _ if self.channels[key].closing => Ok(()),
            AMQPClass::Basic(method) => self.on_basic_method(key, method),
            AMQPClass::Exchange(exchange::AMQPMethod::Declare(declare)) => self.declare_exchange(key, &declare),
            AMQPClass::Exchange(exchange::AMQPMethod::Delete(delete)) => self.delete_exchange(key, &delete),
            AMQPClass::Exchange(exchange::AMQPMethod::Bind(bind)) => self.bind_exchange(key, &bind),
            AMQPClass::Exchange(exchange::AMQPMethod::Unbind(unbind)) => self.unbind_exchange(key, &unbind),
            AMQPClass::Queue(queue::AMQPMethod::Declare(declare)) => {
                self.declare_queue(key, &self.with_default_type(self.channels[key].host, declare))
            }
            AMQPClass::Queue(queue::AMQPMethod::Delete(delete)) => self.delete_queue(key, &delete),
            AMQPClass::Queue(queue::AMQPMethod::Purge(purge)) => self.purge_queue(key, &purge),
            AMQPClass::Queue(queue::AMQPMethod::Bind(bind)) => self.bind_queue(key, &bind),
            AMQPClass::Queue(queue::AMQPMethod::Unbind(unbind)) => self.unbind_queue(key, &unbind),
            AMQPClass::Confirm(confirm::AMQPMethod::Select(select)) => self.select_confirms(key, select.nowait),
            AMQPClass::Tx(tx::AMQPMethod::Select(_)) => self.select_transactions(key),
            AMQPClass::Tx(tx::AMQPMethod::Commit(_)) => self.commit(key),
            AMQPClass::Tx(tx::AMQPMethod::Rollback(_)) => self.roll_back(key),
            AMQPClass::Access(access::AMQPMethod::Request(_)) => {
                self.send(key, AMQPClass::Access(access::AMQPMethod::RequestOk(access::RequestOk {})));
                Ok(())
            }
            _ => Err(unexpected_method()),
        }
    }

    fn on_basic_method(&mut self, key: ChannelKey, method: basic::AMQPMethod) -> Result<(), Refusal> {
        let refused = |requeue| if requeue { Outcome::Requeue } else { Outcome::Reject };
        match method {
            basic::AMQPMethod::Qos(qos) => self.set_prefetch(key, &qos),
            basic::AMQPMethod::Consume(consume) => self.consume(key, &consume)?,
            basic::AMQPMethod::Cancel(cancel) => self.cancel(key, cancel),
            // The answer to a cancel by the broker.
            basic::AMQPMethod::CancelOk(_) => {}
            basic::AMQPMethod::Get(get) => self.get(key, &get)?,
            basic::AMQPMethod::Nack(nack) => {
                self.settle_tags(key, nack.delivery_tag, nack.multiple, refused(nack.requeue))?
            }
            basic::AMQPMethod::Reject(reject) => {
                self.settle_tags(key, reject.delivery_tag, false, refused(reject.requeue))?
            }
            basic::AMQPMethod::RecoverAsync(recover) => self.recover(key, recover.requeue)?,
            basic::AMQPMethod::Recover(recover) => {
                self.recover(key, recover.requeue)?;
                self.send(key, AMQPClass::Basic(basic::AMQPMethod::RecoverOk(basic::RecoverOk {})));
            }
            _ => return Err(unexpected_method()),
        }
        Ok(())
    }

    fn on_lifecycle_method(&mut self, key: ChannelKey, method: channel::AMQPMethod) -> Result<(), Refusal> {
        let Channel { connection, number, closing, .. } = self.channels[key];
        match method {
            channel::AMQPMethod::Close(_) => {
                self.remove_channel(key);
                self.outbox(connection)
                    .method(number, AMQPClass::Channel(channel::AMQPMethod::CloseOk(channel::CloseOk {})));
                self.end_if_link(connection);
            }
            channel::AMQPMethod::CloseOk(_) if closing => self.remove_channel(key),
            _ if closing => {}
            channel::AMQPMethod::Open(_) => return Err(Code::ChannelError.because("second 'channel.open' seen")),
            channel::AMQPMethod::Flow(channel::Flow { active: true }) => {
                self.send(key, AMQPClass::Channel(channel::AMQPMethod::FlowOk(channel::FlowOk { active: true })));
            }
            channel::AMQPMethod::Flow(_) => return Err(Code::NotImplemented.because("active=false")),
            _ => return Err(unexpected_method()),
        }
        Ok(())
    }

    /// Answers a method that may have changed, or relied on, something durable, once that is synced.
    pub(super) fn reply_when_durable(&mut self, key: ChannelKey, nowait: bool, method: AMQPClass) {
        if !nowait {
            self.hold(self.channels[key].connection, self.store.defined());
            self.send(key, method);
        }
    }

    /// Closes the channel, or its connection if the error is of that kind.
    pub(super) fn fail_channel(&mut self, key: ChannelKey, refusal: Refusal, culprit: Culprit) {
        let connection = self.channels[key].connection;
        if refusal.is_hard() {
            return self.fail_connection(connection, refusal, culprit);
        }
        tracing::info!(peer = ?self.connections[connection].peer, reason = ?refusal.text.as_str(), "closing a channel");
        self.release_channel(key);
        self.channels[key].closing = true;
        let (class_id, method_id) = culprit;
        let close = channel::Close { reply_code: refusal.code as u16, reply_text: refusal.text, class_id, method_id };
        self.send(key, AMQPClass::Channel(channel::AMQPMethod::Close(close)));
        self.end_if_link(connection);
    }

    pub(super) fn remove_channel(&mut self, key: ChannelKey) {
        self.release_channel(key);
        self.retire_traffic(key);
        let channel = self.channels.remove(key).expect("the channel exists");
        self.connections[channel.connection].channels.remove(&channel.number);
    }

    /// Gives back all that a channel holds. What is sent next follows its last confirms and durable acks.
    fn release_channel(&mut self, key: ChannelKey) {
        self.abandon_transaction(key);
        self.cancel_reply_consumer(key);
        while let Some((_, consumer)) = self.channels[key].consumers.pop_first() {
            self.remove_consumer(consumer);
        }
        self.requeue_all(key);
        self.finish_confirms(key);
        let channel = &mut self.channels[key];
        channel.incoming = None;
        self.timers.disarm(&mut channel.timer, Timer::Channel(key));
        if std::mem::take(&mut channel.has_settled) {
            let (connection, ticket) = (channel.connection, self.store.commit());
            self.hold(connection, ticket);
        }
    }

    fn end_if_link(&mut self, key: ConnectionKey) {
        if self.connections[key].peer.is_none() {
            self.end_connection(key);
        }
    }
}

/// RabbitMQ drops line breaks from the names of what is declared, bound or deleted.
fn without_line_breaks(mut method: AMQPClass) -> AMQPClass {
    let names = match &mut method {
        AMQPClass::Exchange(exchange::AMQPMethod::Declare(declare)) => vec![&mut declare.exchange],
        AMQPClass::Exchange(exchange::AMQPMethod::Delete(delete)) => vec![&mut delete.exchange],
        AMQPClass::Exchange(exchange::AMQPMethod::Bind(bind)) => vec![&mut bind.source, &mut bind.destination],
        AMQPClass::Exchange(exchange::AMQPMethod::Unbind(unbind)) => vec![&mut unbind.source, &mut unbind.destination],
        AMQPClass::Queue(queue::AMQPMethod::Declare(declare)) => vec![&mut declare.queue],
        AMQPClass::Queue(queue::AMQPMethod::Delete(delete)) => vec![&mut delete.queue],
        AMQPClass::Queue(queue::AMQPMethod::Bind(bind)) => vec![&mut bind.queue, &mut bind.exchange],
        AMQPClass::Queue(queue::AMQPMethod::Unbind(unbind)) => vec![&mut unbind.queue, &mut unbind.exchange],
        _ => Vec::new(),
    };
    for name in names {
        *name = name.as_str().replace(['\r', '\n'], "").into();
    }
    method
}

fn unexpected_method() -> Refusal {
    Code::CommandInvalid.because("unimplemented method")
}
