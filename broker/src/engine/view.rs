//! The engine's state, for those who only look.

use slotmap::{SecondaryMap, SlotMap};

use super::channel::Channel;
use super::connection::{Connection, Phase};
use super::consumer::Consumer;
use super::exchange::Exchange;
use super::flow::Alarms;
use super::host::VirtualHost;
use super::metrics::Counters;
use super::queue::Queue;
use super::traffic::Traffic;
use super::{ChannelKey, ConnectionKey, ConsumerKey, Engine, ExchangeKey, HostKey, QueueKey};
use crate::Config;
use crate::store::Store;

pub struct View<'a> {
    pub config: &'a Config,
    pub store: &'a Store,
    pub now: u64,
    pub alarms: Alarms,
    pub counters: &'a Counters,
    pub hosts: &'a SlotMap<HostKey, VirtualHost>,
    pub exchanges: &'a SlotMap<ExchangeKey, Exchange>,
    pub queues: &'a SlotMap<QueueKey, Queue>,
    pub connections: &'a SlotMap<ConnectionKey, Connection>,
    pub channels: &'a SlotMap<ChannelKey, Channel>,
    pub consumers: &'a SlotMap<ConsumerKey, Consumer>,
}

/// What a queue, channel or virtual host has carried, and what it holds now.
#[derive(Clone, Copy, Default)]
pub struct Figures {
    pub traffic: Traffic,
    pub ready: u64,
    pub unacked: u64,
}

impl std::ops::AddAssign for Figures {
    fn add_assign(&mut self, other: Self) {
        self.traffic += other.traffic;
        self.ready += other.ready;
        self.unacked += other.unacked;
    }
}

impl View<'_> {
    pub fn open_connections(&self) -> impl Iterator<Item = (ConnectionKey, &Connection)> {
        self.connections.iter().filter(|(_, connection)| connection.phase == Phase::Open)
    }

    pub fn queue_figures(&self, key: QueueKey) -> Figures {
        let queue = &self.queues[key];
        Figures { traffic: queue.traffic, ready: queue.ready(self.store).messages, unacked: queue.unacked }
    }

    pub fn channel_figures(&self, key: ChannelKey) -> Figures {
        let channel = &self.channels[key];
        Figures { traffic: channel.traffic, ready: 0, unacked: channel.unacked.len() as u64 }
    }
}

impl Engine {
    pub fn view(&self) -> View<'_> {
        let Self { config, store, counters, hosts, exchanges, queues, connections, channels, consumers, .. } = self;
        let (now, alarms) = (self.now, self.alarms);
        View { config, store, now, alarms, counters, hosts, exchanges, queues, connections, channels, consumers }
    }

    pub fn figures_by_host(&self) -> SecondaryMap<HostKey, Figures> {
        let totals = self.traffic_by_host().into_iter();
        let mut totals: SecondaryMap<_, _> =
            totals.map(|(key, traffic)| (key, Figures { traffic, ..Figures::default() })).collect();
        for queue in self.queues.values() {
            let total = &mut totals[queue.host];
            total.ready += queue.ready(&self.store).messages;
            total.unacked += queue.unacked;
        }
        totals
    }
}
