//! The end of the log: records gather in a batch, batches go to the writer, and the latest stay in memory.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::reader::Reader;
use super::record::{BATCH_HEADER, Location, Position, RECORD_HEADER, SEGMENT_HEADER};
use crate::Error;

/// How much synced data stays in memory for consumers that are keeping up, unless a segment is smaller.
const RECENT_BYTES: usize = 4 << 20;
const POOLED_BYTES: usize = 4 << 20;

/// Counts batches. Whatever was given a ticket is safe once that ticket is synced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(u64);

pub struct Batch {
    pub ticket: Ticket,
    pub at: Position,
    /// Room for the header, which the writer supplies, then the records.
    pub bytes: Vec<u8>,
    /// For the first batch of a segment: a dead segment whose file it takes over.
    pub reuse: Option<u32>,
}

pub struct Log {
    pub reader: Reader,
    pub segment_bytes: u32,
    /// The size of each finished segment that may hold something live.
    pub segments: BTreeMap<u32, u64>,
    /// Dead segments whose files are kept, because overwriting is cheaper than growing.
    pub spares: Vec<u32>,
    pub synced: Ticket,
    pub unsynced_bytes: usize,
    /// All that was appended since the start.
    pub appended_bytes: u64,
    open: Batch,
    recent: VecDeque<Arc<Batch>>,
    recent_bytes: usize,
    handed: Ticket,
    pool: Vec<Vec<u8>>,
}

impl Log {
    pub fn new(reader: Reader, end: Position, segment_bytes: u32) -> Self {
        Self {
            reader,
            segment_bytes,
            segments: BTreeMap::new(),
            spares: Vec::new(),
            synced: Ticket(0),
            unsynced_bytes: 0,
            appended_bytes: 0,
            open: Batch { ticket: Ticket(1), at: end, bytes: vec![0; BATCH_HEADER], reuse: None },
            recent: VecDeque::new(),
            recent_bytes: 0,
            handed: Ticket(0),
            pool: Vec::new(),
        }
    }

    /// Where the open batch starts.
    pub fn end(&self) -> Position {
        self.open.at
    }

    pub fn open_bytes(&self) -> usize {
        self.open.bytes.len() - BATCH_HEADER
    }

    /// The ticket that covers everything appended so far.
    pub fn ticket(&self) -> Ticket {
        Ticket(self.open.ticket.0 - u64::from(self.open_bytes() == 0))
    }

    pub fn append(&mut self, kind: u8, payload: impl FnOnce(&mut Vec<u8>)) -> Location {
        let start = self.open.bytes.len();
        let at = self.open.at.plus(start);
        self.open.bytes.extend_from_slice(&[0; RECORD_HEADER]);
        payload(&mut self.open.bytes);
        let record = &mut self.open.bytes[start..];
        self.reader.salt.finish(at, kind, record);
        self.appended_bytes += record.len() as u64;
        Location { at, length: record.len() as u32 }
    }

    /// Ends the open batch, unless it is empty.
    pub fn seal(&mut self) {
        if self.open_bytes() == 0 {
            return;
        }
        let end = self.open.at.plus(self.open.bytes.len());
        let at = end.rolled(self.segment_bytes);
        if at != end {
            self.segments.insert(end.segment, end.offset.into());
        }
        let mut bytes = self.pool.pop().unwrap_or_default();
        bytes.resize(BATCH_HEADER, 0);
        let next = Batch { ticket: Ticket(self.open.ticket.0 + 1), at, bytes, reuse: None };
        let mut batch = std::mem::replace(&mut self.open, next);
        if batch.at.offset == SEGMENT_HEADER {
            batch.reuse = self.spares.pop();
        }
        self.unsynced_bytes += batch.bytes.len();
        self.recent_bytes += batch.bytes.capacity() + size_of::<Batch>();
        self.recent.push_back(Arc::new(batch));
    }

    /// The next sealed batch that the writer has not been given.
    pub fn next_batch(&mut self) -> Option<Arc<Batch>> {
        let batch = self.recent.get((self.handed.0 + 1 - self.recent.front()?.ticket.0) as usize)?;
        self.handed = batch.ticket;
        Some(batch.clone())
    }

    /// Whether the writer has a batch that it has not synced.
    pub fn is_writing(&self) -> bool {
        self.handed > self.synced
    }

    pub fn mark_synced(&mut self, ticket: Ticket) {
        let fresh = self.recent.iter().rev().take_while(|batch| batch.ticket > self.synced);
        self.unsynced_bytes -=
            fresh.filter(|batch| batch.ticket <= ticket).map(|batch| batch.bytes.len()).sum::<usize>();
        self.synced = ticket;
        while self.recent_bytes > RECENT_BYTES.min(self.segment_bytes as usize)
            && let Some(batch) = self.recent.pop_front_if(|batch| batch.ticket <= ticket)
        {
            self.recent_bytes -= batch.bytes.capacity() + size_of::<Batch>();
            if let Some(Batch { bytes, .. }) = Arc::into_inner(batch)
                && self.pool.len() < 32
                && self.pool.iter().chain([&bytes]).map(Vec::capacity).sum::<usize>() <= POOLED_BYTES
            {
                self.pool.push(bytes);
            }
        }
    }

    /// The payload of the record at `location`.
    pub fn read(&mut self, location: Location) -> Result<&[u8], Error> {
        let horizon = self.recent.front().map_or(self.open.at, |batch| batch.at);
        if location.at < horizon {
            return Ok(&self.reader.record(location, Some(horizon))?[RECORD_HEADER..]);
        }
        let batch = if location.at >= self.open.at {
            &self.open
        } else {
            &*self.recent[self.recent.partition_point(|batch| batch.at <= location.at) - 1]
        };
        let start = (location.at.offset - batch.at.offset) as usize;
        Ok(&batch.bytes[start + RECORD_HEADER..start + location.length as usize])
    }
}
