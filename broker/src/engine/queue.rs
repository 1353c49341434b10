//! Queues: their lanes and limits, and declaring, purging and deleting them.

use std::collections::VecDeque;
use std::sync::Arc;

use amq_protocol::protocol::{AMQPClass, queue};
use foldhash::HashSet;

use super::arguments::{Arguments, Overflow, Settings, type_module};
use super::catalog::QueueDefinition;
use super::policy::Policy;
use super::refusal::{Code, Refusal, check_flags};
use super::reply_to::REPLY_QUEUE;
use super::timers::{Armed, Timer};
use super::traffic::Traffic;
use super::{ChannelKey, ConnectionKey, ConsumerKey, Engine, HostKey, QueueKey};
use crate::routing::Binding;
use crate::store::{Entry, LaneId, Store, Tally};
use crate::wire::table::Table;

#[derive(Default)]
pub struct Queue {
    pub host: HostKey,
    pub name: Box<str>,
    pub durable: bool,
    pub auto_delete: bool,
    /// The connection of an exclusive queue.
    pub owner: Option<ConnectionKey>,
    pub arguments: Box<[u8]>,
    /// Its arguments and its policy together.
    pub settings: Settings,
    pub policy: Option<Arc<Policy>>,
    pub traffic: Traffic,
    /// One for each priority, lowest first.
    pub lanes: Box<[LaneId]>,
    /// In a quorum queue, the lane of dead letters that no queue has taken yet.
    pub limbo: Option<LaneId>,
    /// With a single active consumer, that one is first, and the others follow in the order in which they take over.
    pub consumers: Vec<ConsumerKey>,
    pub consumers_made: u64,
    /// The consumers that may have room, in the order in which they are offered messages.
    pub rotation: VecDeque<ConsumerKey>,
    pub bindings: HashSet<Arc<Binding>>,
    pub unacked: u64,
    pub requeues: u64,
    /// A classic queue that was given messages back drops its excess before it delivers.
    pub trims_first: bool,
    pub awake: bool,
    pub postponed: bool,
    pub timer: Armed,
    last_used: u64,
    /// Counts the messages that leave for the first time, from 0 to 2 and round again.
    turn: u8,
    /// It is a quorum queue that passed its limit, and has not yet come down to four fifths of it.
    full: bool,
}

impl Queue {
    /// Whether it outlives the broker's process.
    pub fn is_stored(&self) -> bool {
        self.durable && self.owner.is_none()
    }

    pub fn ready(&self, store: &Store) -> Tally {
        self.lanes.iter().map(|&lane| store.ready(lane)).sum()
    }

    pub fn message_count(&self, store: &Store) -> u32 {
        self.ready(store).messages.try_into().unwrap_or(u32::MAX)
    }

    /// A quorum queue has two priorities: normal, and above 4.
    #[inline]
    pub fn lane_for(&self, priority: Option<u8>) -> LaneId {
        let priority = priority.unwrap_or(0);
        let rank = if self.settings.quorum { (priority > 4).into() } else { usize::from(priority) };
        self.lanes[rank.min(self.lanes.len() - 1)]
    }

    /// The highest lane with a ready message, except that a quorum queue takes requeued ones first, and gives
    /// every third turn to the lane whose head is older.
    #[inline]
    pub fn next_lane(&self, store: &mut Store) -> Option<LaneId> {
        let mut ready = self.lanes.iter().copied().filter(|&lane| store.ready(lane).messages > 0);
        let highest = ready.next_back()?;
        let Some(normal) = self.settings.quorum.then(|| ready.next()).flatten() else { return Some(highest) };
        let lanes = [highest, normal];
        match lanes.into_iter().filter_map(|lane| Some((store.requeued_rank(lane)?, lane))).min() {
            Some((_, lane)) => Some(lane),
            None if self.turn < 2 => Some(highest),
            None => lanes.into_iter().min_by_key(|&lane| store.head(lane).map(|entry| entry.location)),
        }
    }

    /// Takes a lane's head. It gives nothing if the store has failed.
    #[inline]
    pub fn take(&mut self, store: &mut Store, lane: LaneId) -> Option<Entry> {
        let entry = store.take(lane)?;
        self.turn = (self.turn + u8::from(entry.returns == 0)) % 3;
        Some(entry)
    }

    /// Whether the queue, with `extra` added, would be past so many fifths of a limit.
    #[inline]
    pub fn passes(&self, store: &Store, extra: (u64, u64), fifths: u128) -> bool {
        let held = || self.lanes.iter().chain(&self.limbo).map(|&lane| store.ready(lane)).sum::<Tally>();
        let passes = |amount: u64, most: u64| u128::from(amount) * 5 > u128::from(most) * fifths;
        self.settings.max_length.is_some_and(|most| passes(held().messages + extra.0, most))
            || self.settings.max_bytes.is_some_and(|most| passes(held().bytes + extra.1, most))
    }

    /// Whether the queue should drop its head. A quorum queue that refuses publishes instead notes if it is full.
    #[inline]
    pub fn must_drop(&mut self, store: &Store) -> bool {
        if self.settings.overflow == Overflow::DropHead {
            return self.passes(store, (0, 0), 5);
        }
        self.full = self.settings.quorum && self.refuses(store, 0);
        false
    }

    /// A quorum queue refuses only once it is past its limit, and then until it is down to four fifths.
    #[inline]
    pub fn refuses(&self, store: &Store, body_bytes: usize) -> bool {
        let extra = if self.settings.quorum { (0, 0) } else { (1, body_bytes as u64) };
        self.settings.overflow != Overflow::DropHead && self.passes(store, extra, if self.full { 4 } else { 5 })
    }
}

fn check_fit_for_quorum(declare: &queue::Declare, resource: &str) -> Result<(), Refusal> {
    let unfit = [
        ("auto-delete", declare.auto_delete),
        ("exclusive-owner", declare.exclusive),
        ("non-durable", !declare.durable),
    ];
    let reason = match unfit.iter().find(|(_, is_set)| *is_set) {
        _ if declare.queue.is_empty() => format!("Cannot declare a server-named queue for type {}", type_module(true)),
        Some((property, _)) => format!("invalid property '{property}' for {resource}"),
        None => return Ok(()),
    };
    Err(Code::PreconditionFailed.because(reason))
}

impl Engine {
    pub(super) fn describe_queue(&self, key: QueueKey) -> String {
        self.describe("queue", &*self.queues[key].name, self.queues[key].host)
    }

    /// An empty name stands for the queue that the channel declared last.
    pub(super) fn expand_queue_name<'a>(&'a self, channel: ChannelKey, name: &'a str) -> Result<&'a str, Refusal> {
        if !name.is_empty() {
            return Ok(name);
        }
        self.channels[channel]
            .last_queue
            .as_deref()
            .ok_or_else(|| Code::NotFound.because("no previously declared queue"))
    }

    /// The queue, if it exists. It is an error if another connection has it to itself.
    pub(super) fn look_up_queue(&self, channel: ChannelKey, name: &str) -> Result<Option<QueueKey>, Refusal> {
        let (name, channel) = (self.expand_queue_name(channel, name)?, &self.channels[channel]);
        match self.hosts[channel.host].queues.get(name.as_bytes()).copied() {
            Some(key) if self.queues[key].owner.is_some_and(|owner| owner != channel.connection) => {
                Err(self.locked(key))
            }
            found => Ok(found),
        }
    }

    pub(super) fn find_queue(&self, channel: ChannelKey, name: &str) -> Result<QueueKey, Refusal> {
        let name = self.expand_queue_name(channel, name)?;
        self.look_up_queue(channel, name)?.ok_or_else(|| self.missing_queue(channel, name))
    }

    fn missing_queue(&self, channel: ChannelKey, name: &str) -> Refusal {
        Code::NotFound.because(format!("no {}", self.describe("queue", name, self.channels[channel].host)))
    }

    fn locked(&self, key: QueueKey) -> Refusal {
        Code::ResourceLocked.because(format!(
            "cannot obtain exclusive access to locked {}. It could be originally declared on another connection or \
             the exclusive property value does not match that of the original declaration.",
            self.describe_queue(key)
        ))
    }

    pub(super) fn check_get(&self, key: QueueKey) -> Result<(), Refusal> {
        let settings = &self.queues[key].settings;
        if settings.quorum && settings.single_active_consumer {
            let queue = self.describe_queue(key);
            let reason = format!(
                "cannot obtain access to locked {queue}. basic.get operations are not supported by quorum queues with single active consumer"
            );
            return Err(Code::ResourceLocked.because(reason));
        }
        Ok(())
    }

    pub(super) fn declare_queue(&mut self, channel: ChannelKey, declare: &queue::Declare) -> Result<(), Refusal> {
        let name = declare.queue.as_str();
        let (queue, message_count, consumer_count) =
            if name == REPLY_QUEUE || self.reply_channels.contains_key(name.as_bytes()) {
                (declare.queue.clone(), 0, 1)
            } else {
                let key = match declare.passive || name.starts_with(REPLY_QUEUE) {
                    true if name.is_empty() => return Err(self.missing_queue(channel, name)),
                    true => self.find_queue(channel, name)?,
                    false => self.ensure_queue(channel, declare)?,
                };
                self.note_use(key);
                let queue = &self.queues[key];
                ((*queue.name).into(), queue.message_count(&self.store), queue.consumers.len() as u32)
            };
        self.counters.queues_declared += 1;
        self.channels[channel].last_queue = Some(queue.as_str().into());
        let ok = queue::AMQPMethod::DeclareOk(queue::DeclareOk { queue, message_count, consumer_count });
        self.reply_when_durable(channel, declare.nowait, AMQPClass::Queue(ok));
        Ok(())
    }

    fn ensure_queue(&mut self, channel: ChannelKey, declare: &queue::Declare) -> Result<QueueKey, Refusal> {
        let (host, connection) = (self.channels[channel].host, self.channels[channel].connection);
        let name = match declare.queue.as_str() {
            "" => self.generate_name("amq.gen-"),
            name if name.starts_with("amq.") => {
                return Err(
                    Code::AccessRefused.because(format!("queue name '{name}' contains reserved prefix 'amq.*'"))
                );
            }
            name => name.to_owned(),
        };
        let (arguments, resource) = (self.encode_arguments(&declare.arguments)?, &self.describe("queue", &name, host));
        let received = Arguments { table: Table(&arguments), resource };
        if let Some(key) = self.look_up_queue(channel, &name)? {
            let queue = &self.queues[key];
            if declare.exclusive != queue.owner.is_some() {
                return Err(self.locked(key));
            }
            let flags = [
                ("durable", declare.durable && !declare.exclusive, queue.is_stored()),
                ("auto_delete", declare.auto_delete, queue.auto_delete),
            ];
            check_flags(resource, &flags)?;
            return received.check_same_queue(Table(&queue.arguments), queue.settings.quorum).map(|()| key);
        }
        let settings = received.queue_settings()?;
        if settings.quorum {
            check_fit_for_quorum(declare, resource)?;
        }

        let stored = declare.durable && !declare.exclusive;
        let count = if settings.quorum { 2 } else { usize::from(settings.max_priority) + 1 };
        let lanes = (0..count).map(|_| self.store.open_lane(stored)).collect();
        let limbo = settings.quorum.then(|| self.store.open_lane(stored));
        let definition = QueueDefinition { auto_delete: declare.auto_delete, arguments, lanes, limbo };
        if stored {
            self.define_queue(host, &name, &definition);
        }
        let key = self.add_queue(host, &name, definition, settings);
        self.queues[key].durable = declare.durable;
        if declare.exclusive {
            self.queues[key].owner = Some(connection);
            self.connections[connection].exclusive_queues.insert(key);
        }
        Ok(key)
    }

    /// Adds a durable queue to memory.
    pub(super) fn add_queue(
        &mut self,
        host: HostKey,
        name: &str,
        definition: QueueDefinition,
        settings: Settings,
    ) -> QueueKey {
        let QueueDefinition { auto_delete, arguments, lanes, limbo } = definition;
        let queue = Queue {
            host,
            name: name.into(),
            durable: true,
            auto_delete,
            arguments,
            settings,
            lanes,
            limbo,
            ..Queue::default()
        };
        let key = self.queues.insert(queue);
        self.hosts[host].queues.insert(name.as_bytes().into(), key);
        self.apply_queue_policy(key);
        key
    }

    pub(super) fn purge_queue(&mut self, channel: ChannelKey, purge: &queue::Purge) -> Result<(), Refusal> {
        let key = self.find_queue(channel, purge.queue.as_str())?;
        let queue = &mut self.queues[key];
        let message_count = queue.message_count(&self.store);
        queue.lanes.iter().for_each(|&lane| self.store.purge(lane));
        queue.turn = 0;
        self.wake(key);
        let ok = queue::AMQPMethod::PurgeOk(queue::PurgeOk { message_count });
        self.reply_when_durable(channel, purge.nowait, AMQPClass::Queue(ok));
        Ok(())
    }

    pub(super) fn delete_queue(&mut self, channel: ChannelKey, delete: &queue::Delete) -> Result<(), Refusal> {
        let mut message_count = 0;
        if let Some(key) = self.look_up_queue(channel, delete.queue.as_str())? {
            let (queue, resource) = (&self.queues[key], self.describe_queue(key));
            message_count = queue.message_count(&self.store);
            if queue.settings.quorum && (delete.if_unused || delete.if_empty) {
                let flag = if delete.if_unused { "if-unused" } else { "if-empty" };
                let reason = format!(
                    "cannot delete {resource}. queue.delete operations with {flag} flag set are not supported by quorum queues"
                );
                return Err(Code::NotImplemented.because(reason));
            } else if delete.if_empty && message_count > 0 {
                return Err(Code::PreconditionFailed.because(format!("{resource} not empty")));
            } else if delete.if_unused && !queue.consumers.is_empty() {
                return Err(Code::PreconditionFailed.because(format!("{resource} in use")));
            }
            self.remove_queue(key);
        }
        let ok = queue::AMQPMethod::DeleteOk(queue::DeleteOk { message_count });
        self.reply_when_durable(channel, delete.nowait, AMQPClass::Queue(ok));
        Ok(())
    }

    pub(super) fn remove_queue(&mut self, key: QueueKey) {
        let bindings = self.queues[key].bindings.iter().cloned().collect();
        self.remove_bindings(bindings);
        if self.queues[key].is_stored() {
            self.undefine_queue(key);
        }
        self.counters.queues_removed += 1;
        let mut queue = self.queues.remove(key).expect("the queue exists");
        self.hosts[queue.host].queues.remove(queue.name.as_bytes());
        self.timers.disarm(&mut queue.timer, Timer::Queue(key));
        queue.lanes.iter().chain(&queue.limbo).for_each(|&lane| self.store.drop_lane(lane));
        queue.consumers.into_iter().for_each(|consumer| self.evict_consumer(consumer));
        if let Some(owner) = queue.owner {
            self.connections[owner].exclusive_queues.remove(&key);
        }
    }

    /// Restarts the wait of `x-expires`.
    pub(super) fn note_use(&mut self, key: QueueKey) {
        let queue = &mut self.queues[key];
        queue.last_used = self.now;
        if let Some(expires) = queue.settings.expires {
            self.timers.arm(&mut queue.timer, Timer::Queue(key), self.now + expires);
        }
    }

    pub(super) fn on_queue_timer(&mut self, key: QueueKey) {
        let queue = &mut self.queues[key];
        match queue.settings.expires.filter(|_| queue.consumers.is_empty()).map(|expires| queue.last_used + expires) {
            Some(deadline) if deadline <= self.now => return self.remove_queue(key),
            Some(deadline) => self.timers.arm(&mut queue.timer, Timer::Queue(key), deadline),
            None => {}
        }
        self.retry_limbo(key);
        self.wake(key);
    }
}
