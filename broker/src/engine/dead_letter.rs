//! Dead-lettering. The copy and the removal of the original share a batch, so no crash loses or doubles one.

use super::notes::Notes;
use super::publish::Attributes;
use super::route::Route;
use super::timers::Timer;
use super::transaction::OwnedMessage;
use super::{Engine, QueueKey};
use crate::store::{Entry, LaneId, Message, Target};
use crate::wire::properties::Properties;
use crate::wire::table::{Array, Table, Value};

/// How long dead letters that no queue took wait before they are tried again, in milliseconds.
const RETRY_MILLISECONDS: u64 = 1000;
const RETRIES_PER_TURN: usize = 256;
/// The headers that sum up the last death, and the first.
const SUMMARY: [&str; 6] = [
    "x-last-death-queue",
    "x-last-death-reason",
    "x-last-death-exchange",
    "x-first-death-queue",
    "x-first-death-reason",
    "x-first-death-exchange",
];

#[derive(Clone, Copy)]
pub enum Reason {
    Rejected,
    Expired,
    MaxLength,
    DeliveryLimit,
}

impl Reason {
    fn name(self) -> &'static [u8] {
        match self {
            Self::Rejected => b"rejected",
            Self::Expired => b"expired",
            Self::MaxLength => b"maxlen",
            Self::DeliveryLimit => b"delivery_limit",
        }
    }
}

/// The entries of `x-death`, latest first.
fn deaths(headers: Table<'_>) -> impl Iterator<Item = Table<'_>> {
    let array = if let Some(Value::Array(array)) = headers.get("x-death") { array } else { Array::default() };
    array.values().filter_map(|value| if let Value::Table(death) = value { Some(death) } else { None })
}

/// Whether going to `queue` would close a loop in which no consumer took part.
fn is_cycle(headers: Table<'_>, queue: &str) -> bool {
    let mut unattended = deaths(headers).take_while(|death| death.get("reason") != Some(Value::Text(b"rejected")));
    unattended.any(|death| death.get("queue") == Some(Value::Text(queue.as_bytes())))
}

/// The headers with one more death recorded. A history that a publisher sent is not continued.
fn record_death(message: &Message<'_>, properties: &Properties<'_>, queue: &str, reason: Reason, now: u64) -> Vec<u8> {
    let (notes, headers) = (Notes::parse(message.notes), Table(properties.headers.unwrap_or_default()));
    let past = || deaths(headers).filter(|_| notes.died);
    let [queue, reason, exchange] = [queue.as_bytes(), reason.name(), message.exchange].map(Value::Text);
    let is_same = |death: &Table| death.get("queue") == Some(queue) && death.get("reason") == Some(reason);
    let earlier = past().find(is_same);
    let mut death = earlier.map(|earlier| earlier.without(&["count"])).unwrap_or_else(|| {
        let (mut death, mut keys) = (Vec::new(), Vec::new());
        notes.open_keys(message.routing_key, headers).for_each(|key| Value::Text(key).put(&mut keys));
        let (time, keys) = (Value::Timestamp(now / 1000), Value::Array(Array(&keys)));
        let fields =
            [("reason", reason), ("queue", queue), ("time", time), ("exchange", exchange), ("routing-keys", keys)];
        let expiration = properties.expiration.map(|expiration| ("original-expiration", Value::Text(expiration)));
        fields.into_iter().chain(expiration).for_each(|(name, value)| value.put_field(name, &mut death));
        death
    });
    let count = earlier.and_then(|earlier| earlier.get("count")?.integer()).unwrap_or(0);
    Value::Integer(count.saturating_add(1)).put_field("count", &mut death);

    let mut history = Vec::new();
    let others = past().filter(|death| !is_same(death));
    [Table(&death)].into_iter().chain(others).for_each(|death| Value::Table(death).put(&mut history));
    let summary = if notes.died { &SUMMARY[..3] } else { &SUMMARY };
    let mut updated = headers.without(&[summary, &["x-death"]].concat());
    Value::Array(Array(&history)).put_field("x-death", &mut updated);
    for (name, value) in summary.iter().zip([queue, reason, exchange].into_iter().cycle()) {
        value.put_field(name, &mut updated);
    }
    updated
}

impl Engine {
    /// Ends a taken message's stay in its queue, and dead-letters it if the queue says so.
    pub(super) fn bury(&mut self, key: QueueKey, lane: LaneId, entry: &Entry, reason: Reason) {
        if self.queues[key].settings.dead_letter_exchange.is_some() {
            let Some(message) = self.store.read(entry).as_ref().map(OwnedMessage::new) else { return };
            self.dead_letter(key, &message.borrow(), reason);
        } else {
            self.counters.dropped += 1;
        }
        self.store.settle(lane, entry.sequence);
    }

    pub(super) fn dead_letter(&mut self, key: QueueKey, message: &Message<'_>, reason: Reason) {
        let queue = &self.queues[key];
        let Some(exchange) = queue.settings.dead_letter_exchange.clone() else { return };
        let new_key = queue.settings.dead_letter_key.clone();
        let properties = Properties::parse(message.properties).expect("stored properties were checked");
        let headers = record_death(message, &properties, &queue.name, reason, self.now);
        let mut wire = Vec::new();
        Properties { headers: Some(&headers), expiration: None, ..properties }.encode(&mut wire);
        let routing_key = new_key.as_deref().unwrap_or(message.routing_key);
        let notes = match new_key {
            Some(_) => Notes { blind_copies: None, died: true, rekeyed: true },
            None => Notes { died: true, ..Notes::parse(message.notes) },
        };
        let letter =
            Message { exchange: &exchange, routing_key, properties: &wire, body: message.body, notes: &notes.encode() };
        self.counters.dead_lettered += 1;
        if !self.forward(key, &letter) {
            let queue = &mut self.queues[key];
            self.store.append(
                &letter,
                true,
                &[Target { lane: queue.limbo.expect("it is a quorum queue"), deadline: None }],
            );
            self.timers.arm(&mut queue.timer, Timer::Queue(key), self.now + RETRY_MILLISECONDS);
        }
    }

    /// Routes a dead letter. It returns false, having done nothing, if the letter must be kept and tried again.
    fn forward(&mut self, key: QueueKey, letter: &Message<'_>) -> bool {
        let properties = Properties::parse(letter.properties).expect("stored properties were checked");
        let (headers, mut route) = (Table(properties.headers.unwrap_or_default()), Route::default());
        if let Ok(exchange) = self.find_exchange(self.queues[key].host, letter.exchange) {
            self.route(exchange, Notes::parse(letter.notes).keys(letter.routing_key, headers), headers, &mut route);
        }
        route.queues.retain(|&target| !is_cycle(headers, &self.queues[target].name));
        for &target in &route.queues {
            // Earlier letters of a burst must not fill a queue whose consumers have room for them.
            if self.queues[target].refuses(&self.store, letter.body.len()) {
                self.dispatch(target, &mut 0);
            }
        }
        let at_least_once = self.queues[key].settings.at_least_once;
        let is_full = |&target: &QueueKey| self.queues[target].refuses(&self.store, letter.body.len());
        if at_least_once && (route.queues.is_empty() || route.queues.iter().any(is_full)) {
            return false;
        }
        self.counters.dropped += u64::from(route.queues.is_empty());
        let persistent = at_least_once || properties.delivery_mode == Some(2);
        self.enqueue(letter, Attributes { persistent, priority: properties.priority, ttl: None }, &route.queues, false);
        true
    }

    /// Forwards the dead letters that a queue has kept, in order, as far as they now find takers.
    pub(super) fn retry_limbo(&mut self, key: QueueKey) {
        let Some(limbo) = self.queues[key].limbo else { return };
        let mut pause = 1;
        for _ in 0..RETRIES_PER_TURN {
            let Some(entry) = self.store.head(limbo) else { return };
            let Some(letter) = self.store.read(&entry).as_ref().map(OwnedMessage::new) else { return };
            if self.store.is_congested() {
                break;
            } else if !self.forward(key, &letter.borrow()) {
                pause = RETRY_MILLISECONDS;
                break;
            }
            self.store.take(limbo);
            self.store.settle(limbo, entry.sequence);
            self.store.boundary();
        }
        self.timers.arm(&mut self.queues[key].timer, Timer::Queue(key), self.now + pause);
    }
}
