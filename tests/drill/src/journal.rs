//! One file that all workers append to. A line is with the kernel before its writer goes on, so a kill loses none.

use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use crate::order::{Desk, Order};

/// A kill can cut a write short only at the end of a page, so lines of this length are never torn.
const LINE_BYTES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Deed {
    /// `publish` gave `Ok`, or the order's transaction committed.
    Accepted,
    RolledBack,
    /// A handler took effect. `told` is its `is_possible_repeat()`.
    Effect {
        desk: Desk,
        told: bool,
    },
    /// This relay is the one at work.
    Relayed,
    /// The order's number is how many tasks the worker has.
    Tasks,
}

const CODES: [(&str, Deed); 8] = [
    ("A", Deed::Accepted),
    ("X", Deed::RolledBack),
    ("B", Deed::Effect { desk: Desk::Billing, told: false }),
    ("B!", Deed::Effect { desk: Desk::Billing, told: true }),
    ("S", Deed::Effect { desk: Desk::Shipping, told: false }),
    ("S!", Deed::Effect { desk: Desk::Shipping, told: true }),
    ("R", Deed::Relayed),
    ("T", Deed::Tasks),
];

#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub at: u64,
    pub worker: u32,
    pub deed: Deed,
    pub order: Order,
}

impl Entry {
    pub fn line(&self) -> String {
        let Self { at, worker, deed, order: Order { publisher, number, born } } = self;
        let (code, _) = CODES.iter().find(|(_, known)| known == deed).expect("every deed has a code");
        format!("{:1$}\n", format!("{at} {worker} {code} {publisher}-{number} {born}"), LINE_BYTES - 1)
    }

    pub fn parse(line: &str) -> Self {
        let read = || {
            let [at, worker, code, publisher, number, born] =
                line.trim_end().split([' ', '-']).collect::<Vec<_>>().try_into().ok()?;
            let order =
                Order { publisher: publisher.parse().ok()?, number: number.parse().ok()?, born: born.parse().ok()? };
            let &(_, deed) = CODES.iter().find(|(known, _)| *known == code)?;
            Some(Self { at: at.parse().ok()?, worker: worker.parse().ok()?, deed, order })
        };
        read().unwrap_or_else(|| panic!("a damaged entry: {line:?}"))
    }
}

/// Microseconds since 1970.
pub fn now() -> u64 {
    micros(SystemTime::UNIX_EPOCH.elapsed().expect("a clock past 1970"))
}

pub const fn micros(time: Duration) -> u64 {
    time.as_micros() as u64
}

#[derive(Clone)]
pub struct Journal {
    file: Arc<File>,
    worker: u32,
}

impl Journal {
    pub fn open(path: &Path, worker: u32) -> Self {
        let file = File::options().read(true).append(true).create(true).open(path).expect("opening the journal");
        Self { file: Arc::new(file), worker }
    }

    pub fn entry(&self, deed: Deed, order: Order) -> Entry {
        Entry { at: now(), worker: self.worker, deed, order }
    }

    pub fn write(&self, deed: Deed, orders: &[Order]) {
        let lines: String = orders.iter().map(|order| self.entry(deed, *order).line()).collect();
        (&*self.file).write_all(lines.as_bytes()).expect("writing the journal");
    }

    /// What has been written since the last call.
    pub fn read_on(&self) -> Vec<Entry> {
        let mut text = String::new();
        (&*self.file).read_to_string(&mut text).expect("reading the journal");
        text.lines().map(Entry::parse).collect()
    }
}
