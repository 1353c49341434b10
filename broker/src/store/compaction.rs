//! Copies the last live records out of mostly dead segments, a little between each two syncs.
//!
//! It logs no change: the copies count from the next checkpoint on, which is also what frees the old segments.
//! So a pass that is cut short or misses a record costs only space, and a later pass makes up for it.

use std::collections::{BTreeMap, BTreeSet};

use super::lane::{Lane, Lanes};
use super::log::Log;
use super::page::{Entry, Page};
use super::record::{Location, kind};
use super::{LaneId, Store, Ticket};
use crate::Error;

/// What one step may read or copy. A confirm can wait for two steps.
const STEP_BYTES: usize = 16 << 10;
/// What a read costs, however small, in bytes.
const READ_BYTES: usize = 1 << 10;

pub struct Compaction {
    /// Segments from this one on may hold copies that nothing refers to yet.
    pub first_segment: u32,
    victims: BTreeSet<u32>,
    /// Pages to search for records in the victims, by lane and first sequence number.
    unsearched: Vec<(LaneId, u64)>,
    uncopied: BTreeSet<Location>,
    /// Each record that was copied, in order, and its copy. A record that several lanes share is copied once.
    copies: Vec<(Location, Location)>,
    unpatched: Vec<(LaneId, u64)>,
    /// The next step waits for this, so that compaction never queues up ahead of publishers.
    ticket: Ticket,
}

impl Compaction {
    /// Picks the emptiest segments, if enough space is wasted.
    pub fn plan(log: &Log, lanes: &Lanes, live: &BTreeMap<u32, u64>, eager: bool) -> Option<Self> {
        let segment_bytes = u64::from(log.segment_bytes);
        let sizes = log.segments.iter().filter_map(|(segment, &size)| Some((*live.get(segment)?, size, *segment)));
        let mut sparse: Vec<_> = sizes.filter(|&(live, size, _)| live < size / 2).collect();
        // A queue that is being drained always has a half-empty segment or two, which will die by themselves.
        let tolerated = if eager { 0 } else { 2 * segment_bytes };
        if sparse.iter().map(|(live, size, _)| size - live).sum::<u64>() <= tolerated {
            return None;
        }
        sparse.sort_unstable();
        let mut total = 0;
        let chosen = sparse.into_iter().take_while(|(live, ..)| {
            let first = total == 0;
            total += live;
            first || total <= segment_bytes / 2
        });
        let victims: BTreeSet<u32> = chosen.map(|(.., segment)| segment).collect();

        let (mut unsearched, mut uncopied) = (Vec::new(), BTreeSet::new());
        for (id, lane) in lanes.iter() {
            let loose = lane.window.iter().chain(&lane.tail).map(|entry| entry.location);
            uncopied.extend(loose.filter(|location| victims.contains(&location.at.segment)));
            let pages = lane.pages.iter().filter(|page| page.holdings().any(|(segment, _)| victims.contains(&segment)));
            unsearched.extend(pages.map(|page| (id, page.first)));
        }
        let (first_segment, unpatched) = (log.end().segment, unsearched.clone());
        Some(Self { first_segment, victims, unsearched, uncopied, copies: Vec::new(), unpatched, ticket: log.ticket() })
    }

    /// Does one piece of work, and returns its cost, or nothing when the pass is over.
    fn work(&mut self, log: &mut Log, lanes: &mut Lanes) -> Result<Option<usize>, Error> {
        let mut cost = READ_BYTES;
        if let Some((lane, first)) = self.unsearched.pop() {
            if let Some(page) = find_page(lanes.get_mut(lane), first) {
                let locations = page.read(log)?.map(|entry| entry.location);
                self.uncopied.extend(locations.filter(|location| self.victims.contains(&location.at.segment)));
                cost += 4 * page.location.length as usize;
            }
        } else if let Some(old) = self.uncopied.pop_first() {
            if log.segments.contains_key(&old.at.segment) {
                let payload = log.read(old)?.to_vec();
                self.copies.push((old, log.append(kind::MOVED, |out| out.extend_from_slice(&payload))));
                cost = cost.max(payload.len());
            }
        } else if let Some((lane, first)) = self.unpatched.pop() {
            if let Some(page) = find_page(lanes.get_mut(lane), first) {
                let mut entries: Vec<_> = page.read(log)?.collect();
                entries.iter_mut().for_each(|entry| self.patch(entry));
                *page = Page::write(&entries, log);
                cost += 4 * page.location.length as usize;
            }
        } else {
            let loose = lanes.values_mut().flat_map(|lane| lane.window.iter_mut().chain(&mut lane.tail));
            loose.for_each(|entry| self.patch(entry));
            return Ok(None);
        }
        Ok(Some(cost))
    }

    fn patch(&self, entry: &mut Entry) {
        if let Ok(index) = self.copies.binary_search_by_key(&entry.location, |&(old, _)| old) {
            entry.location = self.copies[index].1;
        }
    }
}

fn find_page(lane: Option<&mut Lane>, first: u64) -> Option<&mut Page> {
    let pages = &mut lane?.pages;
    let index = pages.binary_search_by_key(&first, |page| page.first).ok()?;
    pages.get_mut(index)
}

impl Store {
    pub(super) fn is_compaction_due(&self) -> bool {
        self.compaction.as_ref().is_some_and(|compaction| compaction.ticket <= self.log.synced)
    }

    pub(super) fn compact(&mut self) -> Result<(), Error> {
        let Some(compaction) = self.compaction.as_mut().filter(|compaction| compaction.ticket <= self.log.synced)
        else {
            return Ok(());
        };
        let mut spent = 0;
        while spent < STEP_BYTES.min(self.log.segment_bytes as usize / 2) {
            let Some(cost) = compaction.work(&mut self.log, &mut self.lanes)? else {
                self.schedule.freed_bytes += u64::from(self.log.segment_bytes);
                self.compaction = None;
                return Ok(());
            };
            spent += cost;
        }
        compaction.ticket = self.log.ticket();
        self.urgent = true;
        Ok(())
    }

    /// Whether a pass is under way.
    pub fn is_compacting(&self) -> bool {
        self.compaction.is_some()
    }
}
