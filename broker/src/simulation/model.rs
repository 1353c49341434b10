//! What the broker should hold, as plain lists, and each state that a crash may leave.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

/// Classic, and rejects into `DEAD`.
pub const CLASSIC: &str = "classic";
/// Quorum, and rejects into `DEAD`.
pub const QUORUM: &str = "quorum";
/// Quorum, and its messages expire into `DEAD`.
pub const RETRY: &str = "retry";
/// Seldom read, so that its messages end up scattered through the log.
pub const IDLE: &str = "idle";
pub const TRANSIENT: &str = "transient";
/// The one that is never deleted.
pub const DEAD: &str = "dead";
pub const QUEUES: [&str; 6] = [CLASSIC, QUORUM, RETRY, IDLE, TRANSIENT, DEAD];
pub const RETRY_MILLISECONDS: u64 = 40;

pub fn is_quorum(queue: &str) -> bool {
    queue == QUORUM || queue == RETRY
}

#[derive(Clone, Copy)]
pub struct Item {
    /// Tells apart the copies of one message.
    pub serial: u64,
    pub id: u64,
    /// It was published with delivery mode 2.
    pub marked_persistent: bool,
    pub persistent: bool,
    pub arrived: u64,
    pub returns: u32,
    pub out: bool,
    /// Its place among requeued messages.
    pub rank: Option<u64>,
}

/// What an observer sees after a restart: for each queue, whether it is bound, and its messages' IDs and
/// delivery counts.
pub type View = BTreeMap<&'static str, (bool, Vec<(u64, u32)>)>;

#[derive(Clone, Default)]
pub struct State {
    pub queues: BTreeMap<&'static str, Rc<Vec<Item>>>,
    /// The queues that are bound to `amq.fanout`.
    pub bound: BTreeSet<&'static str>,
}

impl State {
    fn restarted(&self) -> Self {
        let mut state = self.clone();
        state.queues.remove(TRANSIENT);
        state.bound.remove(TRANSIENT);
        for items in state.queues.values_mut() {
            let kept = items.iter().filter(|item| item.persistent);
            *items = Rc::new(kept.map(|&item| Item { out: false, rank: None, ..item }).collect());
        }
        state
    }

    fn view(&self) -> View {
        let queues = self.queues.iter().map(|(&queue, items)| {
            let items = items.iter().map(|item| (item.id, if is_quorum(queue) { item.returns } else { 0 }));
            (queue, (self.bound.contains(queue), items.collect()))
        });
        queues.collect()
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Outcome {
    Ack,
    Reject,
    Requeue,
}

pub struct Model {
    pub now: u64,
    pub state: State,
    /// The state after each atomic step since the last restart.
    history: Vec<State>,
    /// The last step that the broker has promised to keep.
    promised: usize,
    serial: u64,
    deletions: BTreeMap<&'static str, u64>,
}

pub type Route = Vec<(&'static str, Option<u64>)>;

impl Model {
    pub fn new(now: u64) -> Self {
        Self {
            now,
            state: State::default(),
            history: vec![State::default()],
            promised: 0,
            serial: 0,
            deletions: BTreeMap::new(),
        }
    }

    /// Ends an atomic step, and returns its number.
    pub fn step(&mut self) -> usize {
        self.history.push(self.state.clone());
        self.history.len() - 1
    }

    pub fn promise(&mut self, step: usize) {
        self.promised = self.promised.max(step);
    }

    /// Goes back to the step that the broker came back at, which must be no earlier than it promised.
    pub fn restart(&mut self, seen: &View) -> Result<(), String> {
        let mut candidates = self.history[self.promised..].iter().rev().map(State::restarted);
        let promised = || self.history[self.promised].restarted().view();
        let missing = || format!("the broker came back with\n{seen:?}\nafter it promised\n{:?}", promised());
        self.state = candidates.find(|state| state.view() == *seen).ok_or_else(missing)?;
        (self.history, self.promised) = (vec![self.state.clone()], 0);
        Ok(())
    }

    pub fn items(&mut self, queue: &str) -> &mut Vec<Item> {
        Rc::make_mut(self.state.queues.get_mut(queue).unwrap())
    }

    /// One queue or the bound ones, each with its incarnation.
    pub fn route(&self, queue: Option<&'static str>) -> Route {
        let targets = queue.map_or_else(|| self.state.bound.clone(), |queue| [queue].into());
        let existing = targets.into_iter().filter(|target| self.state.queues.contains_key(target));
        existing.map(|target| (target, self.deletions.get(target).copied())).collect()
    }

    pub fn delete(&mut self, queue: &'static str) -> bool {
        *self.deletions.entry(queue).or_default() += 1;
        self.state.bound.remove(queue);
        self.state.queues.remove(queue).is_some()
    }

    /// Returns whether the broker must sync before it confirms.
    pub fn publish(&mut self, route: &Route, id: u64, marked_persistent: bool) -> bool {
        let same = route.iter().filter(|(target, incarnation)| self.deletions.get(target) == incarnation.as_ref());
        let targets: Vec<_> = same.map(|&(target, _)| target).collect();
        let persistent = marked_persistent || targets.iter().any(|target| is_quorum(target));
        for target in &targets {
            self.serial += 1;
            let (serial, arrived) = (self.serial, self.now);
            let item = Item { serial, id, marked_persistent, persistent, arrived, returns: 0, out: false, rank: None };
            self.items(target).push(item);
        }
        persistent && targets.iter().any(|&target| target != TRANSIENT)
    }

    pub fn take(&mut self, queue: &str) -> Option<Item> {
        let ready = self.items(queue).iter_mut().filter(|item| !item.out);
        let item = ready.min_by_key(|item| item.rank.unwrap_or(u64::MAX))?;
        item.out = true;
        Some(*item)
    }

    /// Does nothing if the queue has been deleted since.
    pub fn settle(&mut self, queue: &str, serial: u64, outcome: Outcome) {
        let found = self.state.queues.get(queue).and_then(|items| items.iter().position(|item| item.serial == serial));
        let Some(index) = found else { return };
        if outcome == Outcome::Requeue {
            self.serial += 1;
            let rank = Some(if is_quorum(queue) { self.serial } else { 0 });
            let item = &mut self.items(queue)[index];
            *item = Item { out: false, rank, returns: item.returns + 1, ..*item };
            return;
        }
        let item = self.items(queue).remove(index);
        if outcome == Outcome::Reject && [CLASSIC, QUORUM, RETRY].contains(&queue) {
            self.publish(&self.route(Some(DEAD)), item.id, item.marked_persistent || queue == RETRY);
            self.items(DEAD).last_mut().unwrap().marked_persistent = item.marked_persistent;
        }
    }

    pub fn expire(&mut self) {
        while let Some(&item) = self.state.queues.get(RETRY).and_then(|items| items.first())
            && item.arrived + RETRY_MILLISECONDS <= self.now
        {
            self.settle(RETRY, item.serial, Outcome::Reject);
            self.step();
        }
    }
}
