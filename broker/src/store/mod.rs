//! Durable lanes of messages and a catalog of definitions, in one log. It knows nothing of AMQP.
//!
//! The [`Store`] reads through a [`Disk`] and writes nothing itself: it hands batches to a [`Writer`] and
//! checkpoints to whoever runs its [`Chore`]s, and is told when they are done. docs/storage.md has the design.

mod check;
mod checkpoint;
mod compaction;
mod disk;
mod folder;
mod lane;
mod log;
pub mod memory;
mod page;
mod reader;
mod record;
mod recovery;
mod writer;

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::sync::Arc;

pub use check::{Report, check, salvage};
pub use checkpoint::Chore;
pub use disk::Disk;
#[cfg(test)]
pub use disk::DiskFile;
pub use folder::Folder;
pub use lane::LaneId;
pub use log::{Batch, Ticket};
pub use memory::MemoryDisk;
pub use page::{Entry, Tally};
pub use record::Message;
pub use writer::Writer;

use crate::Error;
use checkpoint::Schedule;
use compaction::Compaction;
use lane::{Lane, Lanes};
use log::Log;
use page::State;
use record::{Change, Placement, Run, kind, put};

/// A batch that reaches this size is sealed at the next boundary.
const BATCH_BYTES: usize = 512 << 10;
/// Publishers wait while this much is unsynced.
const UNSYNCED_BYTES: usize = 8 << 20;
/// How long what nobody waits for may stay in memory. Losing an ack only redelivers.
const LAZY_MILLISECONDS: u64 = 10;

/// Where a message goes.
#[derive(Clone, Copy)]
pub struct Target {
    pub lane: LaneId,
    pub deadline: Option<NonZeroU64>,
}

/// Changes between two calls of `boundary` or `advance` survive a crash together or not at all.
pub struct Store {
    log: Log,
    lanes: Lanes,
    catalog: BTreeMap<Vec<u8>, Vec<u8>>,
    /// Settlements and requeues that are not yet in the log.
    runs: Vec<Change<'static>>,
    page_entries: usize,
    /// Someone waits for the open batch.
    urgent: bool,
    lazy_deadline: Option<u64>,
    /// Covers the last change to a lane's existence or to the catalog.
    defined: Ticket,
    schedule: Schedule,
    compaction: Option<Compaction>,
    failure: Option<Error>,
}

impl Store {
    pub fn catalog(&self) -> &BTreeMap<Vec<u8>, Vec<u8>> {
        &self.catalog
    }

    /// The error for a definition that is intact and yet means nothing to this release.
    pub fn unreadable_catalog(&self) -> Error {
        self.log.reader.disk.damage(checkpoint::NAME, 0, "it holds a definition that this release does not know")
    }

    pub fn define(&mut self, key: Vec<u8>, value: Vec<u8>) {
        self.record(&Change::Define { key: &key, value: &value });
        self.catalog.insert(key, value);
        self.schedule.encoded_catalog = None;
    }

    pub fn undefine(&mut self, key: &[u8]) {
        if self.catalog.remove(key).is_some() {
            self.record(&Change::Undefine { key });
            self.schedule.encoded_catalog = None;
        }
    }

    pub fn lanes(&self) -> impl Iterator<Item = LaneId> {
        self.lanes.iter().map(|(id, _)| id)
    }

    /// A lane that is not durable still keeps its backlog on disk, and is gone after a restart.
    pub fn open_lane(&mut self, durable: bool) -> LaneId {
        let mut lane = Lane::default();
        lane.transient = !durable;
        let id = self.lanes.add(lane);
        if durable {
            self.record(&Change::OpenLane(id));
        }
        id
    }

    pub fn drop_lane(&mut self, id: LaneId) {
        let lane = self.lanes.remove(id).expect("the lane is open");
        self.schedule.freed_bytes += lane.holdings().map(|(_, bytes)| bytes).sum::<u64>();
        if !lane.transient {
            self.record(&Change::DropLane(id));
        }
    }

    /// Drops a lane's ready messages.
    pub fn purge(&mut self, id: LaneId) {
        let lane = &mut self.lanes[id];
        self.schedule.freed_bytes += lane.holdings().map(|(_, bytes)| bytes).sum::<u64>();
        let (from, requeued) = lane.purge();
        requeued.into_iter().for_each(|sequence| self.settle(id, sequence));
        if !self.lanes[id].transient {
            self.record(&Change::Purge { lane: id, from });
        }
    }

    /// Stores a message once, and puts it at the end of each target, which are all different.
    pub fn append(&mut self, message: &Message<'_>, persistent: bool, targets: &[Target]) {
        let location = self.log.append(kind::MESSAGE, |out| {
            message.encode(persistent, out);
            for &Target { lane, deadline } in targets.iter().filter(|target| !self.lanes[target.lane].transient) {
                put(&Placement { lane, sequence: self.lanes[lane].next_sequence, deadline }, out);
            }
        });
        let body_bytes = message.body.len() as u32;
        for &Target { lane, deadline } in targets {
            let lane = &mut self.lanes[lane];
            let sequence = lane.next_sequence;
            lane.push(Entry { sequence, location, body_bytes, deadline, returns: 0, persistent, state: State::Ready });
            if lane.tail.len() >= self.page_entries {
                lane.spill(&mut self.log);
            }
        }
        self.schedule.operations += targets.len() as u64;
    }

    pub fn ready(&self, lane: LaneId) -> Tally {
        self.lanes[lane].ready
    }

    /// No later than the deadline of the lane's first ready message, and exact once `head` has been asked.
    pub fn deadline(&self, lane: LaneId) -> Option<u64> {
        self.lanes[lane].deadline().map(NonZeroU64::get)
    }

    /// The first ready message. Like every read, it gives nothing and sets `failure` if the disk lets it down.
    pub fn head(&mut self, lane: LaneId) -> Option<Entry> {
        self.lanes[lane].head(&mut self.log).map_err(|error| self.failure = Some(error)).ok()?.copied()
    }

    /// The first `most` ready messages in the order of delivery. They stay as they are.
    pub fn peek(&mut self, lane: LaneId, most: usize) -> Vec<Entry> {
        self.lanes[lane].peek(most, &mut self.log).map_err(|error| self.failure = Some(error)).unwrap_or_default()
    }

    /// Hands out the first ready message, which stays until it is settled or requeued.
    pub fn take(&mut self, lane: LaneId) -> Option<Entry> {
        let entry = self.head(lane)?;
        self.lanes[lane].take();
        Some(entry)
    }

    /// A message that was taken. Compaction moves records, so an entry is good only until the next `advance`.
    pub fn entry(&self, lane: LaneId, sequence: u64) -> Entry {
        *self.lanes[lane].entry(sequence).expect("a taken entry is in the window")
    }

    pub fn is_redelivery(&self, lane: LaneId, entry: &Entry) -> bool {
        entry.returns > 0 || entry.sequence < self.lanes[lane].suspect_before
    }

    pub fn read(&mut self, entry: &Entry) -> Option<Message<'_>> {
        let payload = self.log.read(entry.location).map_err(|error| self.failure = Some(error)).ok()?;
        Some(Message::decode(payload).expect("an entry points at a message").0)
    }

    pub fn settle(&mut self, id: LaneId, sequence: u64) {
        let lane = &mut self.lanes[id];
        self.schedule.freed_bytes += u64::from(lane.settle(sequence));
        self.schedule.operations += 1;
        match self.runs.last_mut() {
            _ if lane.transient => {}
            Some(Change::Settle(run)) if run.lane == id && run.first + run.count == sequence => run.count += 1,
            _ => self.runs.push(Change::Settle(Run { lane: id, first: sequence, count: 1 })),
        }
    }

    /// The rank of the lane's first ready message, if it was requeued.
    pub fn requeued_rank(&self, lane: LaneId) -> Option<u64> {
        self.lanes[lane].requeued_rank()
    }

    /// Requeued messages go out first: by `rank`, and within one rank in their first order. A restart forgets ranks.
    pub fn requeue(&mut self, id: LaneId, sequence: u64, rank: u64) {
        let lane = &mut self.lanes[id];
        lane.requeue(sequence, rank);
        self.schedule.operations += 1;
        match self.runs.last_mut() {
            _ if lane.transient => {}
            Some(Change::Requeue(run)) if run.lane == id && run.first + run.count == sequence => run.count += 1,
            _ => self.runs.push(Change::Requeue(Run { lane: id, first: sequence, count: 1 })),
        }
    }

    /// Asks for a sync, and returns the ticket that covers every change so far.
    pub fn commit(&mut self) -> Ticket {
        self.flush_runs();
        self.commit_messages()
    }

    /// Asks for a sync, and returns the ticket that covers every appended message.
    pub fn commit_messages(&mut self) -> Ticket {
        self.urgent = true;
        self.log.ticket()
    }

    /// The ticket that covers every definition and purge so far.
    pub fn defined(&self) -> Ticket {
        self.defined
    }

    pub fn synced(&self) -> Ticket {
        self.log.synced
    }

    /// Whether the writer is so far behind that publishers should wait.
    pub fn is_congested(&self) -> bool {
        self.log.unsynced_bytes > UNSYNCED_BYTES
    }

    /// A point at which a crash may cut history.
    pub fn boundary(&mut self) {
        if self.log.open_bytes() >= BATCH_BYTES.min(self.log.segment_bytes as usize) {
            self.seal();
        }
    }

    /// Seals what is due, compacts a little, and starts a checkpoint if one is due.
    pub fn advance(&mut self, now: u64) {
        if self.failure.is_some() {
            return;
        }
        if let Err(error) = self.compact() {
            self.failure = Some(error);
            return;
        }
        if self.checkpoint_deadline().is_some_and(|deadline| deadline <= now) {
            self.start_checkpoint(now, false);
        }
        if self.urgent || self.lazy_deadline.is_some_and(|deadline| deadline <= now) {
            self.seal();
        } else if self.log.open_bytes() > 0 || !self.runs.is_empty() {
            self.lazy_deadline.get_or_insert(now + LAZY_MILLISECONDS);
        }
    }

    /// When `advance` has work even if nothing else happens.
    pub fn next_deadline(&self) -> Option<u64> {
        let unnoticed = self.lazy_deadline.is_none() && (self.log.open_bytes() > 0 || !self.runs.is_empty());
        let busy = (self.urgent || unnoticed || self.is_compaction_due()).then_some(0);
        [busy, self.lazy_deadline, self.checkpoint_deadline()].into_iter().flatten().min()
    }

    pub fn next_batch(&mut self) -> Option<Arc<Batch>> {
        self.log.next_batch()
    }

    pub fn mark_synced(&mut self, ticket: Ticket) {
        self.log.mark_synced(ticket);
    }

    pub fn is_writing(&self) -> bool {
        self.log.is_writing()
    }

    /// Why the store cannot go on.
    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    pub fn appended_bytes(&self) -> u64 {
        self.log.appended_bytes
    }

    /// Roughly what the segment files take.
    pub fn disk_bytes(&self) -> u64 {
        let spare = self.log.spares.len() as u64 * u64::from(self.log.segment_bytes);
        self.log.segments.values().sum::<u64>() + spare + u64::from(self.log.end().offset)
    }

    fn seal(&mut self) {
        self.flush_runs();
        self.log.seal();
        (self.urgent, self.lazy_deadline) = (false, None);
    }

    fn flush_runs(&mut self) {
        if !self.runs.is_empty() {
            self.log.append(kind::CHANGES, |out| self.runs.drain(..).for_each(|run| put(&run, out)));
        }
    }

    fn record(&mut self, change: &Change<'_>) {
        self.flush_runs();
        self.log.append(kind::CHANGES, |out| put(change, out));
        self.defined = self.commit();
    }
}
