//! The checkpoint: the catalog and every durable lane as of one position in the log.
//!
//! It bounds replay, and it is the only thing that frees space: a segment is dead once a durable checkpoint
//! refers to nothing in it.

use std::collections::BTreeMap;
use std::io::{self, IoSlice};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::compaction::Compaction;
use super::lane::Lane;
use super::record::{Position, Salt, VERSION, put, segment_name, u32_at};
use super::{Disk, LaneId, Store, Ticket};
use crate::Error;

pub const NAME: &str = "checkpoint";
const UNNAMED: &str = "checkpoint.new";
const MAGIC: &[u8; 8] = b"ACKORDCP";
/// Magic, version and checksum.
const HEADER: usize = 16;
const SPARES: usize = 3;
/// What replaying one entry or settlement costs, in bytes of log.
const OPERATION_BYTES: u64 = 32;
/// The pause between checkpoints that only give space back.
const RECLAIM_MILLISECONDS: u64 = 100;

#[derive(Serialize, Deserialize)]
pub struct Summary {
    /// Where replay starts.
    pub position: Position,
    pub segment_bytes: u32,
    pub salt: Salt,
    /// The broker was stopped in good order, with nothing delivered and unsettled.
    pub clean: bool,
}

#[derive(Deserialize)]
pub struct Checkpoint {
    pub summary: Summary,
    pub lanes: Vec<(LaneId, Lane)>,
    pub catalog: BTreeMap<Vec<u8>, Vec<u8>>,
}

impl Checkpoint {
    /// The file holds two equal copies, since nothing can be salvaged without one.
    /// `tolerate` is given the damage to either, and may let it pass.
    pub fn read(
        disk: &(dyn Disk + 'static),
        mut tolerate: impl FnMut(Error) -> Result<(), Error>,
    ) -> Result<Self, Error> {
        let read = || {
            let file = disk.open(NAME)?;
            let mut bytes = vec![0; file.length()? as usize];
            file.read_at(&mut bytes, 0).map(|_| bytes)
        };
        let bytes = read().map_err(|source| disk.failure("read", NAME, source))?;
        if let Some(found) = u32_at(&bytes, MAGIC.len()).filter(|&found| bytes.starts_with(MAGIC) && found > VERSION) {
            return Err(Error::NewerFormat { path: disk.path(NAME), found, supported: VERSION });
        }
        let (first, second) = bytes.split_at(bytes.len() / 2);
        if first == second
            && let Some(checkpoint) = Self::decode(first)
        {
            return Ok(checkpoint);
        }
        let damage = |offset: usize| disk.damage(NAME, offset as u32, "the checksum does not match");
        if let Some((checkpoint, length)) = Self::find_end(&bytes) {
            return tolerate(damage(length)).map(|()| checkpoint);
        }
        tolerate(damage(0))?;
        let later = (1..bytes.len()).find_map(|start| Self::find_end(&bytes[start..]));
        later.map(|(checkpoint, _)| checkpoint).ok_or_else(|| damage(first.len()))
    }

    /// The sound copy that `bytes` start with, and its length. No length is stored, and the size of a damaged file
    /// says nothing, so a copy ends where its checksum matches.
    fn find_end(bytes: &[u8]) -> Option<(Self, usize)> {
        let checksum = u32_at(bytes, HEADER - 4).filter(|_| bytes.starts_with(MAGIC))?;
        let mut hasher = crc32fast::Hasher::new();
        (HEADER + 1..=bytes.len()).find_map(|end| {
            hasher.update(&bytes[end - 1..end]);
            (hasher.clone().finalize() == checksum).then(|| Some((Self::decode(&bytes[..end])?, end)))?
        })
    }

    fn decode(copy: &[u8]) -> Option<Self> {
        let (head, payload) = copy.split_at_checked(HEADER)?;
        (head == header(&[payload])).then(|| postcard::from_bytes(payload).ok())?
    }
}

fn header(payload: &[&[u8]]) -> Vec<u8> {
    let mut hasher = crc32fast::Hasher::new();
    payload.iter().for_each(|part| hasher.update(part));
    [&MAGIC[..], &VERSION.to_le_bytes(), &hasher.finalize().to_le_bytes()].concat()
}

/// Slow disk work that no confirm waits for: writing a checkpoint, then removing the segments that it frees.
pub struct Chore {
    lanes: Vec<u8>,
    catalog: Arc<Vec<u8>>,
    dead: Vec<u32>,
}

impl Chore {
    pub fn run(&self, disk: &(dyn Disk + 'static)) -> Result<(), Error> {
        self.write(disk).map_err(|source| disk.failure("write", NAME, source))?;
        let mut names = self.dead.iter().copied().map(segment_name);
        names.try_for_each(|name| disk.remove(&name).map_err(|source| disk.failure("remove", &name, source)))
    }

    fn write(&self, disk: &dyn Disk) -> io::Result<()> {
        let header = header(&[&self.lanes, &self.catalog]);
        let mut file = disk.create(UNNAMED)?;
        file.write_at(&mut [&header[..], &self.lanes, &self.catalog].map(IoSlice::new).repeat(2), 0)?;
        file.sync()?;
        disk.rename(UNNAMED, NAME)?;
        disk.sync()
    }
}

/// A checkpoint that is taken and not yet durable.
struct Pending {
    /// What must be synced before it is written.
    ticket: Ticket,
    chore: Option<Chore>,
    spares: Vec<u32>,
}

/// What has happened since the last checkpoint.
#[derive(Default)]
pub struct Schedule {
    pub operations: u64,
    pub freed_bytes: u64,
    pub encoded_catalog: Option<Arc<Vec<u8>>>,
    /// Any space at all is worth a checkpoint.
    pub eager: bool,
    appended_bytes: u64,
    size: u64,
    time: u64,
    pending: Option<Pending>,
}

impl Store {
    /// The next chore, once the log that it relies on is synced. `finish_chore` must follow it.
    pub fn next_chore(&mut self) -> Option<Chore> {
        self.schedule.pending.as_mut().filter(|pending| pending.ticket <= self.log.synced)?.chore.take()
    }

    pub fn finish_chore(&mut self) {
        self.log.spares.extend(self.schedule.pending.take().expect("a chore was handed out").spares);
    }

    /// While the disk is short of space, gives back all that it can as soon as it can.
    pub fn set_short_of_space(&mut self, short: bool) {
        self.schedule.freed_bytes += u64::from(short && !self.schedule.eager);
        self.schedule.eager = short;
    }

    /// Whether a checkpoint is under way.
    pub fn is_checkpointing(&self) -> bool {
        self.schedule.pending.is_some()
    }

    pub(super) fn checkpoint_deadline(&self) -> Option<u64> {
        let schedule = &self.schedule;
        // A large checkpoint is taken less often, so that checkpoints stay a small share of what is written.
        let interval = u64::from(self.log.segment_bytes).max(schedule.size * 8);
        let replay = self.log.appended_bytes - schedule.appended_bytes + schedule.operations * OPERATION_BYTES;
        if schedule.pending.is_some() {
            None
        } else if replay >= interval {
            Some(0)
        } else {
            let worthwhile = if schedule.eager { 1 } else { self.log.segment_bytes.into() };
            (schedule.freed_bytes >= worthwhile).then_some(schedule.time + RECLAIM_MILLISECONDS)
        }
    }

    /// `clean` promises that nothing is delivered and unsettled, and that nothing more will happen.
    pub fn start_checkpoint(&mut self, now: u64, clean: bool) {
        assert!(!self.is_checkpointing(), "checkpoints are written one at a time");
        let mut live = BTreeMap::<u32, u64>::new();
        for lane in self.lanes.values_mut() {
            if lane.tail.len() > self.page_entries / 64 {
                lane.spill(&mut self.log);
            }
            lane.sweep();
            lane.holdings().for_each(|(segment, bytes)| *live.entry(segment).or_default() += bytes);
        }
        self.seal();

        let (position, segment_bytes) = (self.log.end(), self.log.segment_bytes);
        let durable: Vec<_> = self.lanes.iter().filter(|(_, lane)| !lane.transient).collect();
        let mut lanes = Vec::new();
        put(&(Summary { position, segment_bytes, salt: self.log.reader.salt, clean }, durable), &mut lanes);
        let catalog = self.schedule.encoded_catalog.take().unwrap_or_else(|| {
            let mut catalog = Vec::new();
            put(&self.catalog, &mut catalog);
            Arc::new(catalog)
        });

        let (dead, spares) = self.retire(&live, clean);
        self.schedule = Schedule {
            encoded_catalog: Some(catalog.clone()),
            eager: self.schedule.eager,
            appended_bytes: self.log.appended_bytes,
            size: (lanes.len() + catalog.len()) as u64,
            time: now,
            pending: Some(Pending { ticket: self.log.ticket(), chore: Some(Chore { lanes, catalog, dead }), spares }),
            ..Schedule::default()
        };
        if self.compaction.is_none() {
            self.compaction = Compaction::plan(&self.log, &self.lanes, &live, self.schedule.eager);
        }
    }

    /// Sorts the segments that hold nothing live into those to remove and those to keep as spares.
    fn retire(&mut self, live: &BTreeMap<u32, u64>, stopping: bool) -> (Vec<u32>, Vec<u32>) {
        let pinned = self.compaction.as_ref().map_or(u32::MAX, |compaction| compaction.first_segment);
        let wanted = if self.schedule.eager || stopping { 0 } else { SPARES };
        let mut dead = self.log.spares.split_off(self.log.spares.len().min(wanted));
        let mut spares = Vec::new();
        for (segment, size) in self.log.segments.extract_if(..pinned, |segment, _| !live.contains_key(segment)) {
            self.log.reader.forget(segment);
            let keep = self.log.spares.len() + spares.len() < wanted && size <= 2 * u64::from(self.log.segment_bytes);
            if keep { &mut spares } else { &mut dead }.push(segment);
        }
        (dead, spares)
    }
}
