//! Backpressure on publishers: while the writer is behind, and while disk or memory is short.

use amq_protocol::protocol::{AMQPClass, connection};

use super::connection::Phase;
use super::{ConnectionKey, Engine};

/// What one unacked delivery takes, in its channel and its lane.
const UNACKED_BYTES: usize = 128;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Alarms {
    pub disk: bool,
    pub memory: bool,
}

impl Alarms {
    pub fn reason(self) -> Option<&'static str> {
        match self {
            Self { disk: true, memory: true } => Some("low on disk & memory"),
            Self { disk: true, .. } => Some("low on disk"),
            Self { memory: true, .. } => Some("low on memory"),
            _ => None,
        }
    }
}

impl Engine {
    /// Raises or clears the alarms.
    pub fn check_resources(&mut self, free_disk_bytes: u64) -> Alarms {
        self.counters.free_disk_bytes = free_disk_bytes;
        let disk = free_disk_bytes < self.config.min_free_disk_bytes;
        let alarms = Alarms { disk, memory: self.memory_bytes() > self.config.max_memory_bytes };
        if alarms != self.alarms {
            match alarms.reason() {
                Some(reason) => tracing::warn!("publishers are blocked: {reason}"),
                None => tracing::info!("publishers are no longer blocked"),
            }
            self.alarms = alarms;
            self.store.set_short_of_space(disk);
            self.resume_publishers();
        }
        alarms
    }

    /// The memory that clients make the broker hold. All else is bounded, or grows only with the topology.
    pub fn memory_bytes(&self) -> u64 {
        let outboxes = self.connections.values().map(|connection| connection.outbox.backlog());
        let channels = self.channels.values().map(|channel| {
            let transaction = channel.transaction.as_ref().map_or(0, |transaction| transaction.bytes);
            let incoming = channel.incoming.as_ref().map_or(0, |incoming| incoming.bytes());
            transaction + incoming + channel.unacked.len() * UNACKED_BYTES
        });
        outboxes.chain(channels).sum::<usize>() as u64
    }

    /// Whether the driver should read from a connection. A client that does not read its answers is not heard.
    pub fn takes_input(&self, key: ConnectionKey) -> bool {
        let connection = &self.connections[key];
        let most = self.config.max_message_bytes as usize + 4 * super::OUTBOX_BYTES;
        !connection.paused && connection.phase != Phase::Closed && connection.outbox.backlog() < most
    }

    /// Whether a connection is paused only until the next syncs.
    pub fn waits_for_writer(&self, key: ConnectionKey) -> bool {
        self.connections[key].paused && self.alarms.reason().is_none()
    }

    /// Whether a connection may publish now. If not, it is paused until it may.
    #[inline]
    pub(super) fn admit_publish(&mut self, key: ConnectionKey) -> bool {
        let reason = self.alarms.reason();
        if reason.is_none() && !self.store.is_congested() {
            return true;
        }
        let connection = &mut self.connections[key];
        if !std::mem::replace(&mut connection.paused, true) {
            self.paused.push(key);
        }
        if let Some(reason) = reason.filter(|_| connection.capabilities.blocked && !connection.told_blocked) {
            connection.told_blocked = true;
            let blocked = connection::AMQPMethod::Blocked(connection::Blocked { reason: reason.into() });
            self.outbox(key).method(0, AMQPClass::Connection(blocked));
        }
        false
    }

    pub(super) fn resume_publishers(&mut self) {
        if self.store.is_congested() {
            return;
        }
        let alarmed = self.alarms.reason().is_some();
        self.paused.retain(|&key| {
            let Some(connection) = self.connections.get_mut(key) else { return false };
            // One that was only waiting for the writer goes round again, to be told of the alarm.
            if alarmed && (connection.told_blocked || !connection.capabilities.blocked) {
                return true;
            }
            (connection.paused, connection.last_received) = (false, self.now);
            let outbox = self.post.touch(key, &mut connection.outbox);
            if std::mem::take(&mut connection.told_blocked) && connection.phase == Phase::Open {
                outbox.method(0, AMQPClass::Connection(connection::AMQPMethod::Unblocked(connection::Unblocked {})));
            }
            false
        });
    }
}
