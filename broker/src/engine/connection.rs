//! A connection's life: arrival, heartbeats, and the ways in which it ends.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use amq_protocol::protocol::{AMQPClass, connection};

use super::authorization::Grant;
use super::outbox::Outbox;
use super::refusal::{Code, Culprit, Refusal};
use super::timers::{Armed, Timer};
use super::{ChannelKey, ConnectionKey, DEFAULT_HOST, Engine, HostKey, QueueKey};
use crate::access::DEFAULT_USER;
use crate::wire::frame;

/// The number of a link's one channel.
pub const LINK_CHANNEL: u16 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    AwaitingHeader,
    AwaitingStartOk,
    /// Its password is being checked.
    AwaitingVerdict,
    AwaitingTuneOk,
    AwaitingOpen,
    Open,
    /// The broker has sent `connection.close` or its answer, and discards all else until the client hangs up.
    Closing,
    /// It ends once its output is sent.
    Closed,
}

impl Phase {
    pub fn unexpected_method(self) -> Refusal {
        let state = match self {
            Self::AwaitingHeader | Self::AwaitingStartOk | Self::AwaitingVerdict => "starting",
            Self::AwaitingTuneOk => "tuning",
            Self::AwaitingOpen => "opening",
            Self::Open => "running",
            Self::Closing | Self::Closed => "closing",
        };
        Code::ChannelError.because(format!("unexpected method in connection state {state}"))
    }
}

/// What the client says that it understands.
#[derive(Clone, Copy, Default)]
pub struct Capabilities {
    pub blocked: bool,
    pub cancel_notify: bool,
    pub authentication_failure_close: bool,
}

/// What is kept only to be shown.
#[derive(Clone, Default)]
pub struct Origin {
    pub connected_at: u64,
    pub mechanism: Box<str>,
    /// The client's properties, as a table.
    pub properties: Box<[u8]>,
}

pub struct Connection {
    pub phase: Phase,
    /// Nothing for a link.
    pub peer: Option<SocketAddr>,
    pub host: HostKey,
    pub user: Box<str>,
    pub grant: Grant,
    pub origin: Box<Origin>,
    pub capabilities: Capabilities,
    pub channel_max: u16,
    /// In milliseconds; 0 for none.
    pub heartbeat: u64,
    pub channels: BTreeMap<u16, ChannelKey>,
    pub exclusive_queues: BTreeSet<QueueKey>,
    pub outbox: Outbox,
    pub last_received: u64,
    pub last_sent: u64,
    /// Stopped at a publish.
    pub paused: bool,
    pub told_blocked: bool,
    /// It ends without waiting for its output.
    abandoned: bool,
    pub timer: Armed,
}

impl Engine {
    /// A socket has been accepted.
    pub fn accept(&mut self, peer: SocketAddr) -> ConnectionKey {
        let key = self.add_connection(Some(peer));
        self.allow_handshake_time(key);
        key
    }

    /// Opens a connection with one open channel, which takes commands and gives events.
    pub fn open_link(&mut self) -> ConnectionKey {
        let host = self.provide_host(DEFAULT_HOST);
        self.open_link_as(DEFAULT_USER, host, Grant::Everything)
    }

    pub(super) fn open_link_as(&mut self, user: &str, host: HostKey, grant: Grant) -> ConnectionKey {
        let key = self.add_connection(None);
        let connection = &mut self.connections[key];
        (connection.phase, connection.host, connection.user, connection.grant) =
            (Phase::Open, host, user.into(), grant);
        connection.capabilities =
            Capabilities { blocked: true, cancel_notify: true, authentication_failure_close: true };
        self.add_channel(key, LINK_CHANNEL);
        key
    }

    /// Whether the driver should now let go of a connection, and call `disconnect`.
    pub fn has_ended(&self, key: ConnectionKey) -> bool {
        let connection = &self.connections[key];
        connection.phase == Phase::Closed && (connection.abandoned || connection.outbox.is_empty())
    }

    /// Whether a connection only waits for its last output to be sent.
    pub fn is_ending(&self, key: ConnectionKey) -> bool {
        self.connections[key].phase == Phase::Closed
    }

    /// The client is gone.
    pub fn disconnect(&mut self, key: ConnectionKey) {
        self.release_connection(key);
        self.counters.connections_closed += 1;
        let mut connection = self.connections.remove(key).expect("the driver knows only live connections");
        self.timers.disarm(&mut connection.timer, Timer::Connection(key));
    }

    /// Closes every connection, and leaves durable queues as they are.
    pub fn shut_down(&mut self) {
        self.stopping = true;
        let refusal = Code::ConnectionForced.because("broker forced connection closure with reason 'shutdown'");
        for key in self.connections.keys().collect::<Vec<_>>() {
            if self.connections[key].phase == Phase::Open {
                self.fail_connection(key, refusal.clone(), (0, 0));
            }
            self.end_connection(key);
        }
    }

    fn add_connection(&mut self, peer: Option<SocketAddr>) -> ConnectionKey {
        self.connections.insert(Connection {
            phase: Phase::AwaitingHeader,
            peer,
            host: HostKey::default(),
            user: Box::default(),
            grant: Grant::Nothing,
            origin: Box::new(Origin { connected_at: self.now, ..Origin::default() }),
            capabilities: Capabilities::default(),
            channel_max: self.config.max_channels,
            heartbeat: 0,
            channels: BTreeMap::new(),
            exclusive_queues: BTreeSet::new(),
            outbox: Outbox::new(peer.map(|_| self.config.max_frame_bytes as usize)),
            last_received: self.now,
            last_sent: self.now,
            paused: false,
            told_blocked: false,
            abandoned: false,
            timer: Armed::default(),
        })
    }

    /// Closes a connection for a reason that is not its client's doing.
    pub fn force_close(&mut self, key: ConnectionKey, reason: &str) {
        self.fail_connection(key, Code::ConnectionForced.because(reason), (0, 0));
    }

    /// Sends `connection.close`, and waits a while for the answer.
    pub(super) fn fail_connection(&mut self, key: ConnectionKey, refusal: Refusal, (class_id, method_id): Culprit) {
        let connection = &self.connections[key];
        if matches!(connection.phase, Phase::Closing | Phase::Closed) {
            return;
        }
        if !self.stopping {
            tracing::warn!(peer = ?connection.peer, reason = ?refusal.text.as_str(), "closing a connection");
        }
        let close =
            connection::Close { reply_code: refusal.code as u16, reply_text: refusal.text, class_id, method_id };
        self.take_leave(key, connection::AMQPMethod::Close(close));
    }

    /// Says the last word, and leaves it to the client to hang up. Some still write after a close, and would take
    /// a socket that is gone for a failure.
    pub(super) fn take_leave(&mut self, key: ConnectionKey, method: connection::AMQPMethod) {
        self.release_connection(key);
        self.outbox(key).method(0, AMQPClass::Connection(method));
        let connection = &mut self.connections[key];
        connection.phase = if connection.peer.is_some() { Phase::Closing } else { Phase::Closed };
        self.allow_handshake_time(key);
    }

    /// Ends a connection once its output is sent.
    pub(super) fn end_connection(&mut self, key: ConnectionKey) {
        self.release_connection(key);
        self.connections[key].phase = Phase::Closed;
        self.allow_handshake_time(key);
        self.outbox(key);
    }

    /// Gives back a connection's deliveries, consumers and exclusive queues.
    pub(super) fn release_connection(&mut self, key: ConnectionKey) {
        while let Some((_, channel)) = self.connections[key].channels.pop_first() {
            self.remove_channel(channel);
        }
        while let Some(queue) = self.connections[key].exclusive_queues.pop_first() {
            self.remove_queue(queue);
        }
        self.connections[key].paused = false;
    }

    fn allow_handshake_time(&mut self, key: ConnectionKey) {
        let (timer, at) =
            (&mut self.connections[key].timer, self.now + self.config.handshake_timeout.as_millis() as u64);
        self.timers.disarm(timer, Timer::Connection(key));
        self.timers.arm(timer, Timer::Connection(key), at);
    }

    pub(super) fn start_heartbeats(&mut self, key: ConnectionKey) {
        let Connection { timer, heartbeat, .. } = &mut self.connections[key];
        self.timers.disarm(timer, Timer::Connection(key));
        if *heartbeat > 0 {
            self.timers.arm(timer, Timer::Connection(key), self.now + *heartbeat / 2);
        }
    }

    pub(super) fn on_connection_timer(&mut self, key: ConnectionKey) {
        let connection = &mut self.connections[key];
        let silent = !connection.paused && self.now - connection.last_received > 2 * connection.heartbeat;
        if connection.phase != Phase::Open || silent {
            tracing::warn!(peer = ?connection.peer, phase = ?connection.phase, "dropping a connection that went silent");
            connection.abandoned = true;
            return self.end_connection(key);
        }
        if self.now - connection.last_sent >= connection.heartbeat / 4 && connection.outbox.is_empty() {
            let mut heartbeat = Vec::new();
            frame::put(frame::HEARTBEAT, 0, &mut heartbeat, |_| {});
            self.outbox(key).raw(&heartbeat);
        }
        self.start_heartbeats(key);
    }
}
