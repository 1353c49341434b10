//! What is done to queues and messages through HTTP. It goes through a channel that lasts for one call, and so
//! meets the same checks as a client's methods.

use amq_protocol::protocol::{AMQPClass, basic};
use tokio::sync::oneshot;

use super::authorization::Grant;
use super::connection::LINK_CHANNEL;
use super::notes::Notes;
use super::publish::Attributes;
use super::refusal::{Code, Refusal};
use super::route::Route;
use super::settlement::Outcome;
use super::transaction::OwnedMessage;
use super::{ChannelKey, ConnectionKey, Engine, ExchangeKey, HostKey, QueueKey};
use crate::access::Right;
use crate::link::{Content, Event};
use crate::wire::method::Publish;
use crate::wire::properties::Properties;
use crate::wire::table::Table;

/// One call reads no more than this, so that clients do not wait for it.
const FETCH_BYTES: usize = 32 << 20;
const MOVE_BYTES: usize = 1 << 20;
const MOVE_MESSAGES: u64 = 2048;

pub struct Operator<'a> {
    engine: &'a mut Engine,
    connection: ConnectionKey,
    channel: ChannelKey,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Published {
    Routed,
    Unroutable,
    Refused,
}

/// What becomes of messages that are looked at.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    /// Nothing at all.
    Untouched,
    Settled(Outcome),
}

pub struct Fetched {
    pub content: Content,
    pub redelivered: bool,
    /// How many were ready behind it.
    pub behind: u64,
}

pub struct Moved {
    pub moved: u64,
    pub remaining: u64,
    pub destination_is_full: bool,
}

impl Engine {
    /// Acts with a user's permissions, or without a user, with all.
    pub fn operate(&mut self, host: HostKey, user: Option<&str>) -> Operator<'_> {
        let grant = user.map_or(Grant::Everything, |user| self.hosts[host].permissions.get(user).cloned().into());
        let connection = self.open_link_as(user.unwrap_or_default(), host, grant);
        Operator { channel: self.connections[connection].channels[&LINK_CHANNEL], connection, engine: self }
    }

    /// Resolves once all that has been done so far is durable.
    pub fn when_durable(&mut self) -> oneshot::Receiver<()> {
        let (sender, receiver) = oneshot::channel();
        self.sync_waiters.push_back((self.store.commit(), sender));
        self.release_sync_waiters();
        receiver
    }

    pub(super) fn release_sync_waiters(&mut self) {
        while let Some((_, waiter)) = self.sync_waiters.pop_front_if(|(ticket, _)| *ticket <= self.store.synced()) {
            let _ = waiter.send(());
        }
    }

    /// The queues that a message would reach, and the exchanges that it would pass.
    pub fn trace_route(
        &mut self,
        exchange: ExchangeKey,
        key: &[u8],
        headers: Table<'_>,
    ) -> (Vec<QueueKey>, Vec<ExchangeKey>) {
        let (notes, mut route) = (Notes { blind_copies: headers.get("BCC"), ..Notes::default() }, Route::default());
        self.route(exchange, notes.keys(key, headers), headers, &mut route);
        let walk = self.exchanges[exchange].last_walk;
        (route.queues, self.exchanges.iter().filter(|(_, other)| other.last_walk == walk).map(|(key, _)| key).collect())
    }
}

impl Operator<'_> {
    pub fn perform(&mut self, method: AMQPClass) -> Result<(), Refusal> {
        self.engine.on_channel_method(self.channel, method)
    }

    pub fn publish(&mut self, content: &Content) -> Result<Published, Refusal> {
        self.engine.select_confirms(self.channel, true)?;
        self.engine.check_envelope(content)?;
        let (exchange, routing_key) = (&content.exchange[..], &content.routing_key[..]);
        let publish = Publish { exchange, routing_key, mandatory: true, immediate: false };
        self.engine.publish(self.channel, publish, &content.properties, &content.body)?;
        self.engine.finish_confirms(self.channel);
        Ok(match self.engine.channels[self.channel].traffic {
            traffic if traffic.returned > 0 => Published::Unroutable,
            traffic if traffic.nacked > 0 => Published::Refused,
            _ => Published::Routed,
        })
    }

    fn find_readable(&self, name: &str) -> Result<QueueKey, Refusal> {
        self.engine.check_queue_right(self.channel, Right::Read, name)?;
        self.engine.find_queue(self.channel, name)
    }

    /// The first messages of a queue: `most` of them, or fewer if they are large.
    pub fn fetch(&mut self, name: &str, most: usize, fate: Fate) -> Result<Vec<Fetched>, Refusal> {
        let key = self.find_readable(name)?;
        let Fate::Settled(outcome) = fate else { return Ok(self.peek(key, most)) };
        let (mut fetched, mut bytes) = (Vec::new(), 0);
        while fetched.len() < most && bytes < FETCH_BYTES {
            self.engine.get(self.channel, &basic::Get { queue: name.into(), no_ack: false })?;
            let (mut events, weight) = self.engine.take_events(self.connection);
            let Some(Event::Deliver { redelivered, content, .. }) = events.pop() else { break };
            let behind = self.engine.queues[key].ready(&self.engine.store).messages;
            fetched.push(Fetched { content, redelivered, behind });
            bytes += weight;
        }
        self.engine.settle_tags(self.channel, 0, true, outcome)?;
        Ok(fetched)
    }

    fn peek(&mut self, key: QueueKey, most: usize) -> Vec<Fetched> {
        let Engine { queues, store, .. } = &mut *self.engine;
        let (ready, mut fetched, mut bytes) = (queues[key].ready(store).messages, Vec::new(), 0);
        for &lane in queues[key].lanes.iter().rev() {
            for entry in store.peek(lane, most - fetched.len()) {
                let redelivered = store.is_redelivery(lane, &entry);
                let Some(message) = store.read(&entry).filter(|_| bytes < FETCH_BYTES) else { return fetched };
                bytes += message.properties.len() + message.body.len();
                let [exchange, routing_key, properties, body] =
                    [message.exchange, message.routing_key, message.properties, message.body]
                        .map(bytes::Bytes::copy_from_slice);
                let content = Content { exchange, routing_key, properties, body };
                fetched.push(Fetched { content, redelivered, behind: ready - 1 - fetched.len() as u64 });
            }
        }
        fetched
    }

    /// Moves some of the first `most` messages. Each copy shares a batch with the removal of its original, so no
    /// crash loses or doubles one. It stops at the destination's limit, even where that would drop its head instead.
    pub fn move_some(&mut self, source: &str, destination: &str, most: u64) -> Result<Moved, Refusal> {
        let source = self.find_readable(source)?;
        let engine = &mut *self.engine;
        engine.check_exchange_right(self.channel, Right::Write, b"")?;
        let destination = engine.find_queue(self.channel, destination)?;
        if source == destination {
            return Err(Code::PreconditionFailed.because("the source and the destination are the same queue"));
        }
        let (mut moved, mut bytes, mut destination_is_full) = (0, 0, false);
        while moved < most.min(MOVE_MESSAGES)
            && bytes < MOVE_BYTES
            && let Some(lane) = engine.queues[source].next_lane(&mut engine.store)
            && let Some(entry) = engine.store.head(lane)
            && let Some(message) = engine.store.read(&entry).as_ref().map(OwnedMessage::new)
        {
            let (message, queue) = (message.borrow(), &engine.queues[destination]);
            destination_is_full = queue.refuses(&engine.store, message.body.len())
                || queue.passes(&engine.store, (1, message.body.len() as u64), 5);
            if destination_is_full {
                break;
            }
            let properties = Properties::parse(message.properties).expect("stored properties were checked");
            let ttl = properties.expiration.and_then(|digits| str::from_utf8(digits).ok()?.parse().ok());
            let attributes = Attributes { persistent: entry.persistent, priority: properties.priority, ttl };
            engine.enqueue(&message, attributes, &[destination], true);
            engine.queues[source].take(&mut engine.store, lane);
            engine.store.settle(lane, entry.sequence);
            engine.store.boundary();
            (moved, bytes) = (moved + 1, bytes + message.properties.len() + message.body.len());
        }
        engine.wake(source);
        Ok(Moved { moved, remaining: engine.queues[source].ready(&engine.store).messages, destination_is_full })
    }
}

impl Drop for Operator<'_> {
    fn drop(&mut self) {
        self.engine.disconnect(self.connection);
        self.engine.store.boundary();
        // It was no client's.
        self.engine.counters.connections_closed -= 1;
        self.engine.counters.channels_closed -= 1;
    }
}
