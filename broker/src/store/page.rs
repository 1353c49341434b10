//! Index entries, and the pages that hold them on disk.

use std::num::NonZeroU64;

use serde::{Deserialize, Serialize};

use super::log::Log;
use super::record::{Location, kind, put, values};
use crate::Error;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    #[default]
    Ready,
    /// Delivered, and not yet settled.
    Out,
    Settled,
}

/// One message in one lane.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub sequence: u64,
    pub location: Location,
    pub body_bytes: u32,
    /// When it expires, in milliseconds since 1970.
    pub deadline: Option<NonZeroU64>,
    /// How often it has been requeued.
    pub returns: u32,
    pub persistent: bool,
    #[serde(skip)]
    pub state: State,
}

/// A count of messages and of their bodies' bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    pub messages: u64,
    pub bytes: u64,
}

impl Tally {
    pub fn add(&mut self, entry: &Entry) {
        self.messages += 1;
        self.bytes += u64::from(entry.body_bytes);
    }

    pub fn subtract(&mut self, entry: &Entry) {
        self.messages -= 1;
        self.bytes -= u64::from(entry.body_bytes);
    }
}

impl std::iter::Sum for Tally {
    fn sum<I: Iterator<Item = Self>>(tallies: I) -> Self {
        tallies.fold(Self::default(), |a, b| Self { messages: a.messages + b.messages, bytes: a.bytes + b.bytes })
    }
}

/// What memory keeps of a run of entries that were never delivered and now lie in the log.
#[derive(Serialize, Deserialize)]
pub struct Page {
    pub location: Location,
    pub first: u64,
    pub last: u64,
    pub persistent: Tally,
    /// Emptied by a restart, after which the transient entries in the record no longer count.
    pub transient: Tally,
    pub earliest_deadline: Option<NonZeroU64>,
    /// The bytes that the entries keep alive, by segment.
    pub usage: Box<[(u32, u64)]>,
}

impl Page {
    /// Appends `entries`, of which there is at least one, to the log.
    pub fn write(entries: &[Entry], log: &mut Log) -> Self {
        let (mut persistent, mut transient, mut usage) = (Tally::default(), Tally::default(), Vec::new());
        for entry in entries {
            if entry.persistent { &mut persistent } else { &mut transient }.add(entry);
            let Location { at, length } = entry.location;
            match usage.iter_mut().rev().find(|(segment, _)| *segment == at.segment) {
                Some((_, bytes)) => *bytes += u64::from(length),
                None => usage.push((at.segment, length.into())),
            }
        }
        Self {
            location: log.append(kind::PAGE, |out| entries.iter().for_each(|entry| put(entry, out))),
            first: entries[0].sequence,
            last: entries[entries.len() - 1].sequence,
            persistent,
            transient,
            earliest_deadline: entries.iter().filter_map(|entry| entry.deadline).min(),
            usage: usage.into(),
        }
    }

    pub fn read<'a>(&self, log: &'a mut Log) -> Result<impl Iterator<Item = Entry> + use<'a>, Error> {
        let has_transient = self.transient.messages > 0;
        Ok(values(log.read(self.location)?).filter(move |entry: &Entry| entry.persistent || has_transient))
    }

    /// The bytes that the page keeps alive by segment, its own record included.
    pub fn holdings(&self) -> impl Iterator<Item = (u32, u64)> {
        self.usage.iter().copied().chain([(self.location.at.segment, self.location.length.into())])
    }
}
