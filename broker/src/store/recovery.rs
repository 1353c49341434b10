//! Rebuilds the store from its checkpoint and the log after it.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::checkpoint::{self, Checkpoint, Schedule, Summary};
use super::lane::{Lane, Lanes};
use super::log::Log;
use super::page::{Entry, State};
use super::reader::Reader;
use super::record::{
    BATCH_HEADER, BATCH_PATTERN, BatchHeader, Change, Location, Message, Placement, Position, RECORD_HEADER,
    SEGMENT_HEADER, Salt, kind, segment_header, segment_name, segment_number, values,
};
use super::{Disk, Store, Ticket, Writer};
use crate::Error;

const SCAN_BYTES: usize = 256 << 10;

/// Decides what damage means: an error ends recovery, and `Ok` steps over it.
pub type Tolerate<'a> = &'a mut dyn FnMut(Error) -> Result<(), Error>;

/// A store in the course of being rebuilt. Nothing here writes.
pub struct Replay<'a> {
    pub store: Store,
    /// The size of every segment file.
    pub files: BTreeMap<u32, u64>,
    pub tolerate: Tolerate<'a>,
    summary: Summary,
    /// Where the log ends, as far as it has been read.
    end: Position,
    tail: Option<Tail>,
}

/// The end of the last segment that was replayed.
struct Tail {
    /// Up to where it is known to be synced.
    proven: u32,
    end: Position,
}

type WholeBatch = (BatchHeader, Vec<Location>);

impl Store {
    /// Opens the store on `disk`, or makes a new one, and trims a torn tail.
    pub fn open(disk: Arc<dyn Disk>, segment_bytes: u32, salt: u32) -> Result<(Self, Writer), Error> {
        let mut refuse = Err;
        let mut replay = Replay::begin(disk.clone(), Salt(salt), &mut refuse)?;
        replay.run()?;
        let Replay { mut store, mut files, summary, end, tail, .. } = replay;
        store.lanes.values_mut().for_each(|lane| lane.reopen(summary.clean));
        let mut needed = store.lanes.iter().flat_map(|(_, lane)| lane.holdings());
        if let Some((segment, _)) = needed.find(|(segment, _)| !files.contains_key(segment)) {
            return Err(disk.damage(&segment_name(segment), 0, "the file is missing"));
        }
        drop(needed);

        // A killed broker may have left names that a power cut would still undo.
        disk.sync().map_err(|source| disk.failure("sync", "", source))?;
        let mut writer = Writer::new(disk.clone(), summary.salt, segment_bytes);
        if let Some(tail) = tail {
            writer.resume(tail.proven, tail.end)?;
        }
        files.remove(&end.segment);
        store.log = Log::new(Reader::new(disk, summary.salt), end, segment_bytes);
        store.log.segments = files;
        store.page_entries = (segment_bytes as usize / 256).min(4096);
        // The log that follows is read with this checkpoint's segment size, so nothing may be written before it.
        store.write_checkpoint(&mut writer, false)?;
        Ok((store, writer))
    }

    /// Takes a checkpoint and does its disk work on this thread. No other work may be outstanding.
    pub fn write_checkpoint(&mut self, writer: &mut Writer, clean: bool) -> Result<(), Error> {
        self.start_checkpoint(0, clean);
        self.write_batches(writer)?;
        self.next_chore().expect("the log is synced").run(&*self.log.reader.disk)?;
        self.finish_chore();
        Ok(())
    }

    /// Writes and syncs the sealed batches on this thread.
    pub fn write_batches(&mut self, writer: &mut Writer) -> Result<(), Error> {
        let batches: Vec<_> = std::iter::from_fn(|| self.next_batch()).collect();
        writer.write(&batches)?;
        if let Some(last) = batches.last() {
            self.mark_synced(last.ticket);
        }
        Ok(())
    }
}

impl<'a> Replay<'a> {
    /// Loads the checkpoint. `salt` is used if the folder is new.
    pub fn begin(disk: Arc<dyn Disk>, salt: Salt, tolerate: Tolerate<'a>) -> Result<Self, Error> {
        let names = disk.list().map_err(|source| disk.failure("list", "", source))?;
        let mut files = BTreeMap::new();
        for (name, segment) in names.iter().filter_map(|name| Some((name, segment_number(name)?))) {
            let length = disk.open(name).and_then(|file| file.length());
            files.insert(segment, length.map_err(|source| disk.failure("open", name, source))?);
        }
        let Checkpoint { summary, lanes, catalog } = if names.iter().any(|name| name == checkpoint::NAME) {
            Checkpoint::read(&*disk, &mut *tolerate)?
        } else if files.is_empty() {
            let summary = Summary { position: Position::start_of(1), segment_bytes: u32::MAX, salt, clean: true };
            Checkpoint { summary, lanes: Vec::new(), catalog: BTreeMap::new() }
        } else {
            return Err(disk.damage(checkpoint::NAME, 0, "the file is missing"));
        };
        let end = summary.position;
        let unwritten = Position::start_of(u32::MAX);
        let mut store = Store {
            log: Log::new(Reader::new(disk, summary.salt), unwritten, summary.segment_bytes),
            lanes: Lanes::default(),
            catalog,
            runs: Vec::new(),
            page_entries: usize::MAX,
            urgent: false,
            lazy_deadline: None,
            defined: Ticket::default(),
            schedule: Schedule::default(),
            compaction: None,
            failure: None,
        };
        lanes.into_iter().for_each(|(id, lane)| store.lanes.insert(id, lane));
        Ok(Self { store, files, tolerate, summary, end, tail: None })
    }

    /// Applies every whole batch after the checkpoint.
    pub fn run(&mut self) -> Result<(), Error> {
        loop {
            let segment = self.end.segment;
            let later = self.files.range(segment + 1..).next().map(|(&later, _)| later);
            match self.files.get(&segment) {
                Some(&length) if length >= self.end.offset.into() => self.replay_segment(later.is_some())?,
                Some(&length) => self.report(Position { segment, offset: length as u32 }, "the file ends too soon")?,
                None if later.is_none() && self.end.offset == SEGMENT_HEADER => {}
                None => self.report(Position { segment, offset: 0 }, "the file is missing")?,
            }
            match later {
                _ if self.end.segment != segment => {}
                Some(later) => self.end = Position::start_of(later),
                None => return Ok(()),
            }
        }
    }

    pub fn check_header(&mut self, segment: u32) -> Result<(), Error> {
        let start = Position { segment, offset: 0 };
        let header = self.store.log.reader.bytes(start, SEGMENT_HEADER as usize)?;
        if header == segment_header(segment) { Ok(()) } else { self.report(start, "the file's header is wrong") }
    }

    fn report(&mut self, at: Position, problem: &'static str) -> Result<(), Error> {
        (self.tolerate)(self.store.log.reader.damage(at, problem))
    }

    /// Leaves `end` at the start of the next segment if this one is full, and otherwise at its tail.
    fn replay_segment(&mut self, has_successor: bool) -> Result<(), Error> {
        let (segment, salt) = (self.end.segment, self.summary.salt);
        self.check_header(segment)?;
        let (mut bytes, mut tail) = (Vec::new(), Tail { proven: self.end.offset, end: self.end });
        while self.end.segment == segment {
            let start = self.end;
            let records = match self.read_batch(start, &mut bytes)? {
                Ok((header, records)) => {
                    tail.proven = tail.proven.max(header.synced);
                    records
                }
                Err(flaw) => {
                    let (synced, next) = self.scan_after(start)?;
                    if !synced && !has_successor {
                        break;
                    }
                    self.report(flaw, "the checksum does not match")?;
                    let length = next.map_or(self.files[&segment], u64::from) - u64::from(start.offset);
                    bytes = self.store.log.reader.bytes(start, length as usize)?.to_vec();
                    survivors(salt, start, &bytes)
                }
            };
            for location in records {
                self.apply(
                    location,
                    &bytes[(location.at.offset - start.offset) as usize..][..location.length as usize],
                )?;
            }
            tail.end = start.plus(bytes.len());
            self.end = tail.end.rolled(self.summary.segment_bytes);
            if bytes.is_empty() {
                break;
            }
        }
        self.tail = Some(tail);
        Ok(())
    }

    /// The batch at `start` and its records, or the first place where it is not whole.
    fn read_batch(&mut self, start: Position, bytes: &mut Vec<u8>) -> Result<Result<WholeBatch, Position>, Error> {
        let (reader, salt) = (&mut self.store.log.reader, self.summary.salt);
        let Some(header) = BatchHeader::decode(salt, start, reader.bytes(start, BATCH_HEADER)?) else {
            return Ok(Err(start));
        };
        bytes.clear();
        bytes.extend_from_slice(reader.bytes(start, header.length as usize)?);
        let (mut records, mut done) = (Vec::new(), BATCH_HEADER);
        while done < header.length as usize {
            let at = start.plus(done);
            let Some(record) = salt.verify(at, &bytes[done..]) else { return Ok(Err(at)) };
            records.push(Location { at, length: record.len() as u32 });
            done += record.len();
        }
        Ok(Ok((header, records)))
    }

    /// Whether a later batch proves that the one at `start` was synced, and where the next batch begins.
    fn scan_after(&mut self, start: Position) -> Result<(bool, Option<u32>), Error> {
        let (mut from, mut next) = (start.plus(1), None);
        loop {
            let bytes = self.store.log.reader.bytes(from, SCAN_BYTES)?;
            for found in memchr::memmem::find_iter(bytes, &BATCH_PATTERN).filter_map(|found| found.checked_sub(4)) {
                if let Some(header) = BatchHeader::decode(self.summary.salt, from.plus(found), &bytes[found..]) {
                    next = next.or(Some(from.plus(found).offset));
                    if header.synced > start.offset {
                        return Ok((true, next));
                    }
                }
            }
            if bytes.len() < SCAN_BYTES {
                return Ok((false, next));
            }
            from = from.plus(SCAN_BYTES - BATCH_HEADER);
        }
    }

    fn apply(&mut self, location: Location, record: &[u8]) -> Result<(), Error> {
        let payload = &record[RECORD_HEADER..];
        match record[RECORD_HEADER - 1] {
            kind::MESSAGE => {
                let Some((message, persistent, placements)) = Message::decode(payload) else {
                    return self.report(location.at, "the record is not a message");
                };
                let (body_bytes, state) = (message.body.len() as u32, State::Ready);
                for Placement { lane, sequence, deadline } in placements {
                    // A lane is missing, or is ahead, only after damage was stepped over.
                    if self.store.lanes.get_mut(lane).is_none() {
                        self.store.lanes.insert(lane, Lane::default());
                    }
                    let lane = &mut self.store.lanes[lane];
                    let sequence = sequence.max(lane.next_sequence);
                    lane.push(Entry { sequence, location, body_bytes, deadline, returns: 0, persistent, state });
                }
                Ok(())
            }
            kind::CHANGES => values(payload).try_for_each(|change| self.change(change)),
            _ => Ok(()),
        }
    }

    fn change(&mut self, change: Change<'_>) -> Result<(), Error> {
        let Store { lanes, log, catalog, .. } = &mut self.store;
        let mut load_through = |id, lane: &mut Lane, sequence| loop {
            match lane.load_through(sequence, log) {
                Ok(()) => return Ok::<_, Error>(()),
                Err(error) => (self.tolerate)(error)?,
            }
            let page = lane.pages.pop_front().expect("only a page can fail to load");
            lane.window.extend(super::check::rebuild(log, id, &page));
        };
        match change {
            Change::Settle(run) | Change::Requeue(run) => {
                let Some(lane) = lanes.get_mut(run.lane) else { return Ok(()) };
                for sequence in run.first..run.first + run.count {
                    load_through(run.lane, lane, sequence)?;
                    match change {
                        Change::Settle(_) => drop(lane.settle(sequence)),
                        _ => lane.count_return(sequence),
                    }
                }
            }
            Change::Purge { lane: id, from } => {
                let Some(lane) = lanes.get_mut(id) else { return Ok(()) };
                if let Some(last_kept) = from.checked_sub(1) {
                    load_through(id, lane, last_kept)?;
                }
                lane.truncate(from);
            }
            Change::OpenLane(id) => lanes.insert(id, Lane::default()),
            Change::DropLane(id) => drop(lanes.remove(id)),
            Change::Define { key, value } => drop(catalog.insert(key.into(), value.into())),
            Change::Undefine { key } => drop(catalog.remove(key)),
        }
        Ok(())
    }
}

/// The whole records in a stretch of a segment that may be damaged anywhere.
pub fn survivors(salt: Salt, start: Position, bytes: &[u8]) -> Vec<Location> {
    let (mut records, mut done) = (Vec::new(), 0);
    while let Some(kind) = bytes.get(done + RECORD_HEADER - 1) {
        let at = start.plus(done);
        let record = (kind::BATCH..=kind::MOVED).contains(kind).then(|| salt.verify(at, &bytes[done..])).flatten();
        records.extend(record.map(|record| Location { at, length: record.len() as u32 }));
        done += record.map_or(1, <[u8]>::len);
    }
    records
}
