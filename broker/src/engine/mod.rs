//! The broker's core: all routing, queue and channel state, with no socket, thread or clock.
//!
//! A driver gives it input and the time, calls [`Engine::advance`], and then carries away the output of each
//! connection that [`Engine::next_dirty`] names, and the store's batches and chores.

mod accounts;
mod arguments;
mod authorization;
mod binding;
mod catalog;
mod channel;
mod confirm;
mod connection;
mod consumer;
mod dead_letter;
mod delivery;
mod exchange;
mod flow;
mod handshake;
mod host;
mod input;
mod login;
mod metrics;
mod notes;
mod operator;
mod outbox;
mod policy;
mod publish;
mod queue;
mod refusal;
mod reply_to;
mod route;
mod settlement;
mod tags;
mod timers;
mod traffic;
mod transaction;
mod view;

use std::collections::{BTreeMap, VecDeque};
use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::quality::FixedState;
use slotmap::SlotMap;

pub use authorization::DEFAULT_EXCHANGE;
pub use host::HostDefinition;
pub use login::{Applicant, Denial, Login};
pub use metrics::put_metric;
pub use operator::{Fate, Fetched, Operator, Published};
pub use outbox::OUTBOX_BYTES;
pub use policy::Policy;
pub use refusal::{Code, Refusal};
pub use settlement::Outcome;
pub use view::{Figures, View};

use crate::store::{Store, Ticket};
use crate::{Config, Error};
use channel::Channel;
use connection::Connection;
use consumer::Consumer;
use exchange::Exchange;
use flow::Alarms;
use host::VirtualHost;
use queue::Queue;

slotmap::new_key_type! {
    pub struct HostKey;
    pub struct ExchangeKey;
    pub struct QueueKey;
    pub struct ConnectionKey;
    pub struct ChannelKey;
    pub struct ConsumerKey;
}

const DEFAULT_HOST: &str = "/";

pub struct Engine {
    pub store: Store,
    config: Config,
    /// Milliseconds since 1970.
    now: u64,
    hosts: SlotMap<HostKey, VirtualHost>,
    host_names: BTreeMap<Box<str>, HostKey>,
    accounts: BTreeMap<Box<str>, accounts::Account>,
    logins: login::Logins,
    exchanges: SlotMap<ExchangeKey, Exchange>,
    queues: SlotMap<QueueKey, Queue>,
    connections: SlotMap<ConnectionKey, Connection>,
    channels: SlotMap<ChannelKey, Channel>,
    consumers: SlotMap<ConsumerKey, Consumer>,
    /// The channels that wait for direct replies, by their reply address.
    reply_channels: HashMap<Box<[u8]>, ChannelKey>,
    timers: timers::Timers,
    /// Queues that may have something to deliver, expire or drop.
    awake: VecDeque<QueueKey>,
    /// Queues that stopped short, to give others a turn.
    postponed: Vec<QueueKey>,
    /// Channels that owe confirms.
    confirming: Vec<ChannelKey>,
    /// Connections with output that waits for a sync.
    holding: Vec<ConnectionKey>,
    /// Connections that stopped at a publish, to wait for the store or an alarm.
    paused: Vec<ConnectionKey>,
    /// Requests over HTTP that wait for a sync.
    sync_waiters: VecDeque<(Ticket, tokio::sync::oneshot::Sender<()>)>,
    post: outbox::Post,
    scratch: route::Scratch,
    alarms: Alarms,
    counters: metrics::Counters,
    names: (FixedState, u64),
    stopping: bool,
}

impl Engine {
    /// Restores the topology in `store`. `seed` makes generated names differ from run to run.
    pub fn new(config: Config, store: Store, now: u64, seed: u64) -> Result<Self, Error> {
        let mut engine = Self {
            store,
            logins: login::Logins::new(&config),
            config,
            now,
            hosts: SlotMap::default(),
            host_names: BTreeMap::new(),
            accounts: BTreeMap::new(),
            exchanges: SlotMap::default(),
            queues: SlotMap::default(),
            connections: SlotMap::default(),
            channels: SlotMap::default(),
            consumers: SlotMap::default(),
            reply_channels: HashMap::default(),
            timers: timers::Timers::default(),
            awake: VecDeque::new(),
            postponed: Vec::new(),
            confirming: Vec::new(),
            holding: Vec::new(),
            paused: Vec::new(),
            sync_waiters: VecDeque::new(),
            post: outbox::Post::default(),
            scratch: route::Scratch::default(),
            alarms: Alarms::default(),
            counters: metrics::Counters::default(),
            names: (FixedState::with_seed(seed), 0),
            stopping: false,
        };
        engine.restore()?;
        Ok(engine)
    }

    /// Time never goes back.
    pub fn set_time(&mut self, now: u64) {
        self.now = self.now.max(now);
    }

    /// Does all that is due.
    pub fn advance(&mut self) {
        self.fire_timers();
        for queue in std::mem::take(&mut self.postponed) {
            self.resume_queue(queue);
        }
        self.serve_queues();
        self.send_confirms();
        self.store.advance(self.now);
    }

    /// When to call `advance` if nothing else happens first.
    pub fn next_deadline(&self) -> Option<u64> {
        let busy = !self.awake.is_empty()
            || self.owes_ready_confirms()
            || (!self.postponed.is_empty() && !self.store.is_congested());
        [busy.then_some(0), self.timers.next(), self.store.next_deadline()].into_iter().flatten().min()
    }

    /// The writer has made everything up to `ticket` durable.
    pub fn mark_synced(&mut self, ticket: Ticket) {
        self.store.mark_synced(ticket);
        self.release_held();
        self.release_sync_waiters();
        self.send_confirms();
        self.resume_publishers();
    }

    /// `prefix` and 22 characters that no earlier name had.
    fn generate_name(&mut self, prefix: &str) -> String {
        const ALPHABET: &[u8; 64] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_";
        let (state, count) = &mut self.names;
        *count += 1;
        let characters = (0..22_u8).map(|index| char::from(ALPHABET[state.hash_one((*count, index)) as usize % 64]));
        prefix.chars().chain(characters).collect()
    }
}
