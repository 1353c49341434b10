//! What waits to go to one client, as frames or as link events.

use std::collections::VecDeque;

use amq_protocol::protocol::{AMQPClass, basic};
use bytes::Bytes;

use super::{ChannelKey, ConnectionKey, Engine};
use crate::link::{Content, Event};
use crate::store::{Message, Ticket};
use crate::wire::method::Envelope;
use crate::wire::{frame, method};

/// Deliveries to a client pause while this much waits for it.
pub const OUTBOX_BYTES: usize = 256 << 10;
/// An empty outbox keeps a buffer of this size, and gives up a larger one.
const KEPT_BYTES: usize = 4 << 10;
const POOLED_BYTES: usize = 4 << 20;

/// Frames for a socket, or events for a link.
#[derive(Default)]
struct Output {
    frames: Vec<u8>,
    events: Vec<Event>,
    event_bytes: usize,
}

impl Output {
    fn bytes(&self) -> usize {
        self.frames.len() + self.event_bytes
    }

    fn push(&mut self, event: Event, content_bytes: usize) {
        self.events.push(event);
        self.event_bytes += size_of::<Event>() + content_bytes;
    }
}

#[derive(Default)]
pub struct Outbox {
    /// Set for a client that speaks frames.
    pub frame_max: Option<usize>,
    ready: Output,
    /// How much of `ready.frames` the driver has sent.
    sent: usize,
    /// What a link has been given and has not read.
    unread: usize,
    /// Output that must not be seen before a ticket is synced.
    held: VecDeque<(Ticket, Output)>,
    dirty: bool,
    /// A consumer waits for room.
    pub starved: bool,
    feedings: usize,
}

impl Outbox {
    pub fn new(frame_max: Option<usize>) -> Self {
        Self { frame_max, ..Self::default() }
    }

    /// All that the client has yet to read.
    pub fn backlog(&self) -> usize {
        self.ready.bytes() - self.sent + self.unread + self.held.iter().map(|(_, held)| held.bytes()).sum::<usize>()
    }

    /// Whether the driver has taken everything.
    pub fn is_empty(&self) -> bool {
        self.backlog() == self.unread
    }

    fn end(&mut self) -> &mut Output {
        self.held.back_mut().map_or(&mut self.ready, |(_, held)| held)
    }

    pub fn raw(&mut self, bytes: &[u8]) {
        self.end().frames.extend_from_slice(bytes);
    }

    pub fn method(&mut self, channel: u16, method: AMQPClass) {
        match self.frame_max {
            Some(_) => method::put(channel, &method, &mut self.end().frames),
            None => self.end().push(Event::Method(method), 0),
        }
    }

    pub fn confirm(&mut self, channel: u16, accepted: bool, delivery_tag: u64, multiple: bool) {
        let method = match (self.frame_max, accepted) {
            (Some(_), _) => {
                return method::put_confirm(channel, accepted, delivery_tag, multiple, &mut self.end().frames);
            }
            (None, true) => basic::AMQPMethod::Ack(basic::Ack { delivery_tag, multiple }),
            (None, false) => basic::AMQPMethod::Nack(basic::Nack { delivery_tag, multiple, requeue: false }),
        };
        self.method(channel, AMQPClass::Basic(method));
    }

    #[inline]
    pub fn content(&mut self, channel: u16, envelope: Envelope<'_>, message: &Message<'_>) {
        let Message { exchange, routing_key, properties, body, .. } = *message;
        if let Some(frame_max) = self.frame_max {
            let frames = &mut self.end().frames;
            envelope.put(channel, exchange, routing_key, frames);
            return frame::put_content(channel, properties, body, frame_max, frames);
        }
        let mut bytes = Bytes::from([exchange, routing_key, properties, body].concat());
        let size = bytes.len();
        let [exchange, routing_key, properties] =
            [exchange, routing_key, properties].map(|part| bytes.split_to(part.len()));
        let content = Content { exchange, routing_key, properties, body: bytes };
        let event = match envelope {
            Envelope::Deliver { tag, redelivered, .. } | Envelope::GetOk { tag, redelivered, .. } => {
                Event::Deliver { tag, redelivered, content }
            }
            Envelope::Return => Event::Return { content },
        };
        self.end().push(event, size);
    }
}

/// The connections that the driver should look at, and the buffers that they share.
#[derive(Default)]
pub struct Post {
    dirty: VecDeque<ConnectionKey>,
    pool: Vec<Vec<u8>>,
    pooled_bytes: usize,
}

impl Post {
    /// Notes that the driver should look at a connection.
    #[inline]
    pub fn touch<'a>(&mut self, key: ConnectionKey, outbox: &'a mut Outbox) -> &'a mut Outbox {
        if !outbox.dirty {
            outbox.dirty = true;
            self.dirty.push_back(key);
            if outbox.frame_max.is_some() && outbox.ready.frames.capacity() == 0 {
                outbox.ready.frames = self.pool.pop().unwrap_or_default();
                self.pooled_bytes -= outbox.ready.frames.capacity();
            }
        }
        outbox
    }
}

impl Engine {
    /// The next connection that has output, has ended, or takes input again.
    pub fn next_dirty(&mut self) -> Option<ConnectionKey> {
        let key = std::iter::from_fn(|| self.post.dirty.pop_front()).find(|&key| self.connections.contains_key(key))?;
        self.connections[key].outbox.dirty = false;
        Some(key)
    }

    pub fn has_dirty(&self) -> bool {
        !self.post.dirty.is_empty()
    }

    /// The frames to send to a socket.
    pub fn output(&self, key: ConnectionKey) -> &[u8] {
        let outbox = &self.connections[key].outbox;
        &outbox.ready.frames[outbox.sent..]
    }

    /// The driver has sent the first `count` bytes of `output`.
    pub fn mark_sent(&mut self, key: ConnectionKey, count: usize) {
        let connection = &mut self.connections[key];
        if count > 0 {
            connection.last_sent = self.now;
        }
        let outbox = &mut connection.outbox;
        outbox.sent += count;
        let frames = &mut outbox.ready.frames;
        if outbox.sent * 2 >= frames.len() {
            frames.drain(..std::mem::take(&mut outbox.sent));
        }
        if frames.is_empty() && frames.capacity() > KEPT_BYTES {
            let frames = std::mem::take(frames);
            if self.post.pooled_bytes + frames.capacity() <= POOLED_BYTES {
                self.post.pooled_bytes += frames.capacity();
                self.post.pool.push(frames);
            }
        }
        self.feed(key);
    }

    /// The events for a link and their weight, which counts against the link until `set_unread` lowers it.
    pub fn take_events(&mut self, key: ConnectionKey) -> (Vec<Event>, usize) {
        let outbox = &mut self.connections[key].outbox;
        let Output { events, event_bytes, .. } = std::mem::take(&mut outbox.ready);
        outbox.unread += event_bytes;
        (events, event_bytes)
    }

    pub fn set_unread(&mut self, key: ConnectionKey, bytes: usize) {
        self.connections[key].outbox.unread = bytes;
        self.feed(key);
    }

    pub(super) fn outbox(&mut self, key: ConnectionKey) -> &mut Outbox {
        self.post.touch(key, &mut self.connections[key].outbox)
    }

    pub(super) fn send(&mut self, channel: ChannelKey, method: AMQPClass) {
        let channel = &self.channels[channel];
        let number = channel.number;
        self.outbox(channel.connection).method(number, method);
    }

    /// Keeps all that is sent to a connection from now on back until `ticket` is synced.
    pub(super) fn hold(&mut self, key: ConnectionKey, ticket: Ticket) {
        let held = &mut self.connections[key].outbox.held;
        if ticket > held.back().map_or(self.store.synced(), |(last, _)| *last) {
            if held.is_empty() {
                self.holding.push(key);
            }
            held.push_back((ticket, Output::default()));
        }
    }

    pub(super) fn release_held(&mut self) {
        let synced = self.store.synced();
        self.holding.retain(|&key| {
            let Some(connection) = self.connections.get_mut(key) else { return false };
            let outbox = &mut connection.outbox;
            while let Some((_, mut held)) = outbox.held.pop_front_if(|(ticket, _)| *ticket <= synced) {
                let ready = &mut self.post.touch(key, outbox).ready;
                ready.frames.append(&mut held.frames);
                ready.events.append(&mut held.events);
                ready.event_bytes += held.event_bytes;
            }
            !outbox.held.is_empty()
        });
    }

    /// Lets consumers that waited for room go on.
    fn feed(&mut self, key: ConnectionKey) {
        let connection = &mut self.connections[key];
        if connection.outbox.starved && connection.outbox.backlog() < OUTBOX_BYTES {
            connection.outbox.starved = false;
            // A different channel goes first each time, so that a busy one cannot take all the room.
            let mut channels: Vec<_> = connection.channels.values().copied().collect();
            channels.retain(|&channel| !self.channels[channel].consumers.is_empty());
            connection.outbox.feedings += 1;
            let first = connection.outbox.feedings % channels.len().max(1);
            channels.rotate_left(first);
            channels.into_iter().for_each(|channel| self.unpark_channel(channel));
        }
    }
}
