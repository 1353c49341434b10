//! Reads a stopped broker's folder to the last message, and can copy what is sound to a new one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::lane::Lane;
use super::log::Log;
use super::page::{Entry, Page, State};
use super::record::{Message, Placement, Position, RECORD_HEADER, Salt, kind};
use super::recovery::{Replay, survivors};
use super::{Disk, LaneId, Store, Writer, checkpoint};
use crate::{Damage, Error};

/// What a check of a data folder found.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// The sound persistent messages, counted once in each queue that holds them.
    pub messages: u64,
    /// Each place where data that the broker needs is damaged. The folder is sound if there is none.
    pub damage: Vec<Damage>,
}

/// Changes nothing.
pub fn check(disk: Arc<dyn Disk>) -> Result<Report, Error> {
    examine(disk, None).map_err(past_salvage)
}

/// `into` must be empty. It becomes a data folder only when all is copied.
pub fn salvage(disk: Arc<dyn Disk>, into: Arc<dyn Disk>, segment_bytes: u32, salt: u32) -> Result<Report, Error> {
    if !into.list().map_err(|source| into.failure("list", "", source))?.is_empty() {
        return Err(into.failure("salvage into", "", std::io::ErrorKind::DirectoryNotEmpty.into()));
    }
    let (mut store, mut writer) = Store::open(into.clone(), segment_bytes, salt)?;
    into.remove(checkpoint::NAME).map_err(|source| into.failure("remove", checkpoint::NAME, source))?;
    let report = examine(disk, Some((&mut store, &mut writer))).map_err(past_salvage)?;
    store.schedule.encoded_catalog = None;
    store.write_checkpoint(&mut writer, false)?;
    Ok(report)
}

/// An examination notes all the damage that it can go past.
fn past_salvage(error: Error) -> Error {
    match error {
        Error::Damaged(damage) => Error::Unsalvageable(damage),
        other => other,
    }
}

fn examine(disk: Arc<dyn Disk>, mut copy: Option<(&mut Store, &mut Writer)>) -> Result<Report, Error> {
    disk.open(checkpoint::NAME).map_err(|source| disk.failure("open", checkpoint::NAME, source))?;
    let (mut messages, mut damage) = (0, BTreeSet::new());
    let mut note = |error| match error {
        Error::Damaged(found) => {
            damage.insert(found);
            Ok(())
        }
        other => Err(other),
    };
    let mut replay = Replay::begin(disk, Salt(0), &mut note)?;
    replay.run()?;
    let live: BTreeSet<u32> =
        replay.store.lanes.iter().flat_map(|(_, lane)| lane.holdings()).map(|held| held.0).collect();
    for segment in live {
        replay.check_header(segment).or_else(&mut *replay.tolerate)?;
    }

    let Replay { store: Store { mut log, lanes, catalog, .. }, tolerate, .. } = replay;
    for (id, lane) in lanes.iter() {
        if let Some((store, _)) = &mut copy {
            store.lanes.insert(id, Lane::default());
        }
        let mut visit = |entries: &mut dyn Iterator<Item = &Entry>, log: &mut Log, tolerate: &mut dyn FnMut(_) -> _| {
            for entry in entries.filter(|entry| entry.persistent && entry.state != State::Settled) {
                match log.read(entry.location) {
                    Err(error) => tolerate(error)?,
                    Ok(payload) => {
                        messages += 1;
                        if let Some((store, writer)) = &mut copy {
                            store.adopt(id, entry, payload);
                            store.write_batches(writer)?;
                        }
                    }
                }
            }
            Ok::<_, Error>(())
        };
        visit(&mut lane.window.iter(), &mut log, tolerate)?;
        for page in &lane.pages {
            let entries = page.read(&mut log).map(Vec::from_iter);
            let entries = entries.or_else(|error| tolerate(error).map(|()| rebuild(&mut log, id, page)))?;
            visit(&mut entries.iter(), &mut log, tolerate)?;
        }
        visit(&mut lane.tail.iter(), &mut log, tolerate)?;
    }
    if let Some((store, _)) = copy {
        store.catalog = catalog;
    }
    Ok(Report { messages, damage: damage.into_iter().collect() })
}

/// Finds a damaged page's messages by searching the segments that it refers to. What cannot be read is left out.
pub fn rebuild(log: &mut Log, lane: LaneId, page: &Page) -> Vec<Entry> {
    let (mut entries, salt) = (BTreeMap::new(), log.reader.salt);
    let mut segments: Vec<u32> = page.usage.iter().map(|&(segment, _)| segment).collect();
    // A lane's number is used again after it is dropped, so the latest record must win.
    segments.sort_unstable();
    for start in segments.into_iter().map(|segment| Position { segment, offset: 0 }) {
        let Ok(bytes) = log.reader.whole(start.segment) else { continue };
        for location in survivors(salt, start, bytes) {
            let record = &bytes[location.at.offset as usize..][..location.length as usize];
            let is_message = matches!(record[RECORD_HEADER - 1], kind::MESSAGE | kind::MOVED);
            let Some((message, persistent, mut placements)) =
                Message::decode(&record[RECORD_HEADER..]).filter(|_| is_message)
            else {
                continue;
            };
            let belongs = |place: &Placement| place.lane == lane && (page.first..=page.last).contains(&place.sequence);
            if let Some(Placement { sequence, deadline, .. }) = placements.find(belongs) {
                let (body_bytes, state) = (message.body.len() as u32, State::Ready);
                entries.insert(
                    sequence,
                    Entry { sequence, location, body_bytes, deadline, returns: 0, persistent, state },
                );
            }
        }
    }
    entries.into_values().collect()
}

impl Store {
    /// Takes in a message of another folder, under its old lane and sequence number.
    fn adopt(&mut self, id: LaneId, entry: &Entry, payload: &[u8]) {
        let location = self.log.append(kind::MOVED, |out| out.extend_from_slice(payload));
        let lane = &mut self.lanes[id];
        lane.push(Entry { location, ..*entry });
        if lane.tail.len() >= self.page_entries {
            lane.spill(&mut self.log);
        }
        self.boundary();
    }
}
