//! Deadlines. Each object has at most one, for the earliest thing that it waits for.

use std::collections::BTreeSet;

use super::{ChannelKey, ConnectionKey, Engine, QueueKey};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    Connection(ConnectionKey),
    Channel(ChannelKey),
    Queue(QueueKey),
}

/// An object's record of when its timer fires.
#[derive(Default)]
pub struct Armed(Option<u64>);

#[derive(Default)]
pub struct Timers(BTreeSet<(u64, Timer)>);

impl Timers {
    /// Makes the timer fire no later than `at`. Whoever it wakes checks what is due, and arms it again.
    #[inline]
    pub fn arm(&mut self, armed: &mut Armed, timer: Timer, at: u64) {
        if armed.0.is_none_or(|earlier| at < earlier) {
            self.disarm(armed, timer);
            self.0.insert((at, timer));
            armed.0 = Some(at);
        }
    }

    pub fn disarm(&mut self, armed: &mut Armed, timer: Timer) {
        if let Some(at) = armed.0.take() {
            self.0.remove(&(at, timer));
        }
    }

    pub fn next(&self) -> Option<u64> {
        self.0.first().map(|&(at, _)| at)
    }
}

impl Engine {
    pub(super) fn fire_timers(&mut self) {
        while let Some(&(_, timer)) = self.timers.0.first().filter(|(at, _)| *at <= self.now) {
            match timer {
                Timer::Connection(key) => {
                    self.timers.disarm(&mut self.connections[key].timer, timer);
                    self.on_connection_timer(key);
                }
                Timer::Channel(key) => {
                    self.timers.disarm(&mut self.channels[key].timer, timer);
                    self.on_channel_timer(key);
                }
                Timer::Queue(key) => {
                    self.timers.disarm(&mut self.queues[key].timer, timer);
                    self.on_queue_timer(key);
                }
            }
        }
    }
}
