//! The journal as it grows: what is still owed, and when work resumed. It paces the faults, and judges nothing.

use std::collections::HashMap;

use crate::crew::Worker;
use crate::journal::{Deed, Entry};
use crate::order::{Desk, Duty};

#[derive(Default)]
pub struct Progress {
    pub entries: Vec<Entry>,
    /// When each duty was first done.
    done: HashMap<Duty, u64>,
    /// When each was accepted, for those that no wait has covered yet.
    owed: Vec<(Duty, u64)>,
}

impl Progress {
    pub fn add(&mut self, entries: Vec<Entry>) {
        for entry in &entries {
            match entry.deed {
                Deed::Accepted => self.owed.extend(entry.order.duties().map(|duty| (duty, entry.at))),
                Deed::Effect { desk, .. } => _ = self.done.entry((entry.order, desk)).or_insert(entry.at),
                _ => {}
            }
        }
        self.entries.extend(entries);
    }

    /// The duties that were accepted before a time and are not done.
    fn open(&self, before: u64) -> impl Iterator<Item = &(Duty, u64)> {
        self.owed.iter().filter(move |(duty, accepted)| *accepted < before && !self.done.contains_key(duty))
    }

    pub fn open_count(&self, before: u64) -> usize {
        self.open(before).count()
    }

    pub fn oldest_open(&self) -> Option<u64> {
        self.open(u64::MAX).map(|(_, accepted)| *accepted).min()
    }

    /// Stops waiting for what was accepted before a time, and gives when the last of that was done.
    pub fn close(&mut self, before: u64) -> u64 {
        let covered = self.owed.extract_if(.., |(_, accepted)| *accepted < before);
        covered.filter_map(|(duty, _)| self.done.get(&duty).copied()).max().unwrap_or(0)
    }

    /// When, from `back` on, every publisher, consumer and route had moved an order that was made after `struck`.
    /// `from` is an index into the entries that is early enough.
    pub fn resumed(&self, from: usize, struck: u64, back: u64, workers: &[Worker]) -> Option<u64> {
        let first = |is_wanted: &dyn Fn(&Entry) -> bool| {
            let mut fresh = self.entries[from..].iter().filter(|entry| entry.at >= back && entry.order.born > struck);
            fresh.find(|entry| is_wanted(entry)).map(|entry| entry.at)
        };
        let is_at = |entry: &Entry, wanted| matches!(entry.deed, Deed::Effect { desk, .. } if desk == wanted);
        let mut firsts = vec![
            first(&|entry| is_at(entry, Desk::Shipping)),
            first(&|entry| is_at(entry, Desk::Billing) && entry.order.key().is_none()),
        ];
        for Worker { number, role, .. } in workers {
            if role.publishes() {
                firsts.push(first(&|entry| entry.worker == *number && entry.deed == Deed::Accepted));
            }
            if role.consumes() {
                firsts.push(first(&|entry| entry.worker == *number && is_at(entry, Desk::Billing)));
            }
        }
        firsts.into_iter().try_fold(back, |latest, first| Some(latest.max(first?)))
    }

    /// The worker that last did such a deed.
    pub fn last_to(&self, is_wanted: impl Fn(Deed) -> bool) -> Option<u32> {
        self.entries.iter().rfind(|entry| is_wanted(entry.deed)).map(|entry| entry.worker)
    }
}
