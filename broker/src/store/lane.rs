//! One first-in, first-out index. Its two ends are in memory and its middle is in pages on disk.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::num::NonZeroU64;

use serde::{Deserialize, Serialize};

use super::log::Log;
use super::page::{Entry, Page, State, Tally};
use crate::Error;

/// Sequence numbers rise from `window` through `pages` to `tail`.
#[derive(Default, Serialize, Deserialize)]
pub struct Lane {
    pub next_sequence: u64,
    /// Entries before this may have been delivered by a run that ended in a crash.
    pub suspect_before: u64,
    pub window: VecDeque<Entry>,
    pub pages: VecDeque<Page>,
    pub tail: Vec<Entry>,
    #[serde(skip)]
    pub transient: bool,
    #[serde(skip)]
    pub ready: Tally,
    /// The index in `window` of the first entry that has not been taken since the start.
    #[serde(skip)]
    cursor: usize,
    /// The ready entries before the cursor, by rank and then by sequence number.
    #[serde(skip)]
    requeued: BinaryHeap<Reverse<(u64, u64)>>,
    /// How many entries of `window` are settled and wait to be swept.
    #[serde(skip)]
    settled: usize,
}

impl Lane {
    pub fn push(&mut self, entry: Entry) {
        self.next_sequence = entry.sequence + 1;
        self.ready.add(&entry);
        self.tail.push(entry);
    }

    /// Moves the tail to disk.
    pub fn spill(&mut self, log: &mut Log) {
        self.pages.push_back(Page::write(&self.tail, log));
        self.tail = Vec::new();
    }

    /// No later than the first ready entry's deadline, and exact after `head`. It reads no page.
    pub fn deadline(&self) -> Option<NonZeroU64> {
        match (self.head_index(), self.pages.front()) {
            (Some(index), _) => self.window[index].deadline,
            (None, Some(page)) => page.earliest_deadline,
            (None, None) => self.tail.first()?.deadline,
        }
    }

    /// The first ready entry.
    pub fn head(&mut self, log: &mut Log) -> Result<Option<&Entry>, Error> {
        while self.head_index().is_none() && self.extend_window(log)? {}
        Ok(self.head_index().map(|index| &self.window[index]))
    }

    /// The first `most` ready entries, in the order in which they would go out.
    pub fn peek(&self, most: usize, log: &mut Log) -> Result<Vec<Entry>, Error> {
        let mut requeued = self.requeued.clone();
        let requeued = std::iter::from_fn(|| requeued.pop()).filter_map(|Reverse((_, sequence))| self.entry(sequence));
        let mut entries: Vec<_> = requeued.chain(self.window.range(self.cursor..)).take(most).copied().collect();
        let mut pages = self.pages.iter();
        while let Some(page) = pages.next().filter(|_| entries.len() < most) {
            entries.extend(page.read(log)?.take(most - entries.len()));
        }
        entries.extend(self.tail.iter().take(most - entries.len()));
        Ok(entries)
    }

    /// Marks the entry that `head` gave as delivered.
    pub fn take(&mut self) {
        let index = self.head_index().expect("the head is loaded");
        if self.requeued.pop().is_none() {
            self.cursor += 1;
        }
        self.window[index].state = State::Out;
        self.ready.subtract(&self.window[index]);
    }

    pub fn entry(&self, sequence: u64) -> Option<&Entry> {
        self.find(sequence).map(|index| &self.window[index])
    }

    /// The rank of the first ready entry, if it was requeued.
    pub fn requeued_rank(&self) -> Option<u64> {
        self.requeued.peek().map(|&Reverse((rank, _))| rank)
    }

    /// Puts a delivered entry back, ahead of all that were never taken.
    pub fn requeue(&mut self, sequence: u64, rank: u64) {
        let index = self.find(sequence).expect("a delivered entry is in the window");
        let entry = &mut self.window[index];
        entry.state = State::Ready;
        entry.returns = entry.returns.saturating_add(1);
        self.ready.add(entry);
        self.requeued.push(Reverse((rank, sequence)));
    }

    /// Forgets an entry, and returns the size of its record.
    pub fn settle(&mut self, sequence: u64) -> u32 {
        let Some(index) = self.find(sequence) else { return 0 };
        let length = self.window[index].location.length;
        self.window[index].state = State::Settled;
        self.settled += 1;
        while self.window.pop_front_if(|entry| entry.state == State::Settled).is_some() {
            self.settled -= 1;
            self.cursor = self.cursor.saturating_sub(1);
        }
        if self.settled > 1024 && self.settled > self.window.len() / 2 {
            self.sweep();
        }
        length
    }

    /// Drops the entries that were never taken. Returns the sequence number that they started from,
    /// and those of the requeued ones, which the caller settles.
    pub fn purge(&mut self) -> (u64, Vec<u64>) {
        let from = self.cursor.checked_sub(1).map_or(0, |last| self.window[last].sequence + 1);
        self.truncate(from);
        self.ready = Tally::default();
        (
            from,
            std::mem::take(&mut self.requeued)
                .into_sorted_vec()
                .into_iter()
                .rev()
                .map(|Reverse((_, sequence))| sequence)
                .collect(),
        )
    }

    /// Drops all that follows the window, and the window from `from` on.
    pub fn truncate(&mut self, from: u64) {
        self.window.truncate(self.window.partition_point(|entry| entry.sequence < from));
        (self.pages, self.tail) = Default::default();
        self.sweep();
    }

    /// Drops settled entries, and gives back memory that a burst took.
    pub fn sweep(&mut self) {
        if self.settled > 0 {
            self.cursor = self.window.range(..self.cursor).filter(|entry| entry.state != State::Settled).count();
            self.window.retain(|entry| entry.state != State::Settled);
            self.settled = 0;
        }
        self.window.shrink_to(self.window.len() * 2);
        self.tail.shrink_to(self.tail.len() * 2);
        self.requeued.shrink_to(self.requeued.len() * 2);
    }

    /// Brings every entry up to `sequence` into the window, so that replay can change it.
    pub fn load_through(&mut self, sequence: u64, log: &mut Log) -> Result<(), Error> {
        let next =
            |lane: &Self| lane.pages.front().map(|page| page.first).or(lane.tail.first().map(|entry| entry.sequence));
        while next(self).is_some_and(|next| next <= sequence) {
            self.extend_window(log)?;
        }
        Ok(())
    }

    pub fn count_return(&mut self, sequence: u64) {
        if let Some(index) = self.find(sequence) {
            self.window[index].returns = self.window[index].returns.saturating_add(1);
        }
    }

    /// Ends replay: transient messages are gone, and all others are ready.
    pub fn reopen(&mut self, clean: bool) {
        self.sweep();
        self.window.retain(|entry| entry.persistent);
        self.tail.retain(|entry| entry.persistent);
        self.pages.retain_mut(|page| {
            page.transient = Tally::default();
            page.persistent.messages > 0
        });
        self.ready = self.pages.iter().map(|page| page.persistent).sum();
        self.window.iter().chain(&self.tail).for_each(|entry| self.ready.add(entry));
        if !clean {
            self.suspect_before = self.next_sequence;
        }
    }

    /// The bytes that the lane keeps alive, by segment.
    pub fn holdings(&self) -> impl Iterator<Item = (u32, u64)> {
        let loose = self.window.iter().chain(&self.tail).filter(|entry| entry.state != State::Settled);
        let loose = loose.map(|entry| (entry.location.at.segment, entry.location.length.into()));
        loose.chain(self.pages.iter().flat_map(Page::holdings))
    }

    fn head_index(&self) -> Option<usize> {
        match self.requeued.peek() {
            Some(&Reverse((_, sequence))) => self.find(sequence),
            None => (self.cursor < self.window.len()).then_some(self.cursor),
        }
    }

    fn extend_window(&mut self, log: &mut Log) -> Result<bool, Error> {
        if let Some(page) = self.pages.front() {
            self.window.extend(page.read(log)?);
            self.pages.pop_front();
        } else if self.tail.is_empty() {
            return Ok(false);
        } else {
            self.window.extend(self.tail.drain(..));
        }
        Ok(true)
    }

    fn find(&self, sequence: u64) -> Option<usize> {
        // Unless something was swept from the middle, the numbers are consecutive.
        let guess = sequence.checked_sub(self.window.front()?.sequence)? as usize;
        let index = match self.window.get(guess) {
            Some(entry) if entry.sequence == sequence => guess,
            _ => self.window.binary_search_by_key(&sequence, |entry| entry.sequence).ok()?,
        };
        (self.window[index].state != State::Settled).then_some(index)
    }
}

/// Names a lane. The number of a dropped lane is used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LaneId(u32);

/// Every lane of a store.
#[derive(Default)]
pub struct Lanes {
    slots: Vec<Option<Lane>>,
    /// Every empty slot, and perhaps some that replay has filled since.
    free: Vec<LaneId>,
}

impl Lanes {
    pub fn add(&mut self, lane: Lane) -> LaneId {
        let vacant = std::iter::from_fn(|| self.free.pop()).find(|id| self.slots[id.0 as usize].is_none());
        let id = vacant.unwrap_or(LaneId(self.slots.len() as u32));
        self.insert(id, lane);
        id
    }

    pub fn insert(&mut self, id: LaneId, lane: Lane) {
        self.free.extend((self.slots.len() as u32..id.0).map(LaneId));
        self.slots.resize_with(self.slots.len().max(id.0 as usize + 1), || None);
        self.slots[id.0 as usize] = Some(lane);
    }

    pub fn remove(&mut self, id: LaneId) -> Option<Lane> {
        let lane = self.slots.get_mut(id.0 as usize)?.take()?;
        self.free.push(id);
        Some(lane)
    }

    pub fn get_mut(&mut self, id: LaneId) -> Option<&mut Lane> {
        self.slots.get_mut(id.0 as usize)?.as_mut()
    }

    pub fn iter(&self) -> impl Iterator<Item = (LaneId, &Lane)> {
        (0..).zip(&self.slots).filter_map(|(id, lane)| Some((LaneId(id), lane.as_ref()?)))
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut Lane> {
        self.slots.iter_mut().flatten()
    }
}

impl std::ops::Index<LaneId> for Lanes {
    type Output = Lane;

    fn index(&self, id: LaneId) -> &Lane {
        self.slots[id.0 as usize].as_ref().expect("the lane is open")
    }
}

impl std::ops::IndexMut<LaneId> for Lanes {
    fn index_mut(&mut self, id: LaneId) -> &mut Lane {
        self.get_mut(id).expect("the lane is open")
    }
}
