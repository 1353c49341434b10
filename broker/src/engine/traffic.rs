//! Counts of messages. Each channel and queue keeps its own, and the totals are summed when they are asked for.

use std::ops::AddAssign;

use slotmap::SecondaryMap;

use super::{ChannelKey, Engine, HostKey};

/// A queue counts only what is published to it, delivered, redelivered and acked.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Traffic {
    pub published: u64,
    pub delivered: u64,
    pub redelivered: u64,
    pub acked: u64,
    pub confirmed: u64,
    pub nacked: u64,
    pub unroutable: u64,
    pub returned: u64,
}

impl AddAssign for Traffic {
    fn add_assign(&mut self, other: Self) {
        self.published += other.published;
        self.delivered += other.delivered;
        self.redelivered += other.redelivered;
        self.acked += other.acked;
        self.confirmed += other.confirmed;
        self.nacked += other.nacked;
        self.unroutable += other.unroutable;
        self.returned += other.returned;
    }
}

impl Traffic {
    #[inline]
    pub fn count_delivery(&mut self, redelivered: bool) {
        self.delivered += 1;
        self.redelivered += u64::from(redelivered);
    }
}

impl Engine {
    /// Keeps the counts of a channel that is about to go.
    pub(super) fn retire_traffic(&mut self, key: ChannelKey) {
        let channel = &self.channels[key];
        self.hosts[channel.host].past_traffic += channel.traffic;
        self.counters.channels_closed += 1;
    }

    pub(super) fn traffic_by_host(&self) -> SecondaryMap<HostKey, Traffic> {
        let mut totals: SecondaryMap<_, _> = self.hosts.iter().map(|(key, host)| (key, host.past_traffic)).collect();
        self.channels.values().for_each(|channel| totals[channel.host] += channel.traffic);
        totals
    }

    pub(super) fn total_traffic(&self) -> Traffic {
        let mut total = self.counters.past_traffic;
        self.traffic_by_host().values().for_each(|&traffic| total += traffic);
        total
    }
}
