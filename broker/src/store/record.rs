//! The bytes of a segment file. docs/storage.md describes them; the two change together.

use std::num::NonZeroU64;

use serde::{Deserialize, Serialize};

use super::LaneId;

pub const VERSION: u32 = 1;
pub const SEGMENT_MAGIC: &[u8; 8] = b"ACKORDLG";
/// Magic, version and segment number.
pub const SEGMENT_HEADER: u32 = 16;
/// Checksum, length and kind.
pub const RECORD_HEADER: usize = 9;
/// The record that opens a batch.
pub const BATCH_HEADER: usize = RECORD_HEADER + 8;
/// The length and kind of every batch header.
pub const BATCH_PATTERN: [u8; 5] = [BATCH_HEADER as u8, 0, 0, 0, kind::BATCH];

pub mod kind {
    pub const BATCH: u8 = 1;
    pub const MESSAGE: u8 = 2;
    pub const CHANGES: u8 = 3;
    pub const PAGE: u8 = 4;
    /// A message that compaction copied. Only a checkpoint can refer to it.
    pub const MOVED: u8 = 5;
}

pub fn segment_name(segment: u32) -> String {
    format!("{segment:010}.log")
}

pub fn segment_number(name: &str) -> Option<u32> {
    name.strip_suffix(".log")?.parse().ok().filter(|&segment| segment_name(segment) == name)
}

pub fn segment_header(segment: u32) -> Vec<u8> {
    [&SEGMENT_MAGIC[..], &VERSION.to_le_bytes(), &segment.to_le_bytes()].concat()
}

pub fn u32_at(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Position {
    pub segment: u32,
    pub offset: u32,
}

impl Position {
    pub fn start_of(segment: u32) -> Self {
        Self { segment, offset: SEGMENT_HEADER }
    }

    pub fn plus(self, bytes: usize) -> Self {
        Self {
            offset: u32::try_from(self.offset as usize + bytes).expect("the limits keep a segment under 4 GiB"),
            ..self
        }
    }

    /// Where the next batch starts, when one ended here.
    pub fn rolled(self, segment_bytes: u32) -> Self {
        if self.offset >= segment_bytes { Self::start_of(self.segment + 1) } else { self }
    }
}

/// A whole record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Location {
    pub at: Position,
    pub length: u32,
}

/// A folder's secret. With the position it seeds each checksum, so that neither what a reused file held
/// before nor a message body can pass for a record.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Salt(pub u32);

impl Salt {
    fn checksum(self, at: Position, bytes: &[u8]) -> u32 {
        let mut hasher = crc32fast::Hasher::new_with_initial(self.0 ^ at.segment.wrapping_mul(0x9E37_79B1) ^ at.offset);
        hasher.update(bytes);
        hasher.finalize()
    }

    /// Fills in the header of a record whose payload is in place.
    pub fn finish(self, at: Position, kind: u8, record: &mut [u8]) {
        let length = record.len() as u32;
        record[4..8].copy_from_slice(&length.to_le_bytes());
        record[8] = kind;
        let checksum = self.checksum(at, &record[4..]);
        record[..4].copy_from_slice(&checksum.to_le_bytes());
    }

    /// The record that `bytes` starts with, if it is whole and belongs at `at`.
    pub fn verify(self, at: Position, bytes: &[u8]) -> Option<&[u8]> {
        let record = bytes.get(..u32_at(bytes, 4)? as usize).filter(|record| record.len() >= RECORD_HEADER)?;
        (u32_at(record, 0)? == self.checksum(at, &record[4..])).then_some(record)
    }
}

/// Opens a batch, whose records take effect together or not at all.
#[derive(Clone, Copy)]
pub struct BatchHeader {
    /// The batch's size, this header included.
    pub length: u32,
    /// Everything in the segment before this offset was synced before the batch was written.
    pub synced: u32,
}

impl BatchHeader {
    pub fn encode(self, salt: Salt, at: Position) -> [u8; BATCH_HEADER] {
        let mut record = [0; BATCH_HEADER];
        record[RECORD_HEADER..][..4].copy_from_slice(&self.length.to_le_bytes());
        record[RECORD_HEADER + 4..].copy_from_slice(&self.synced.to_le_bytes());
        salt.finish(at, kind::BATCH, &mut record);
        record
    }

    pub fn decode(salt: Salt, at: Position, bytes: &[u8]) -> Option<Self> {
        let record = salt.verify(at, bytes).filter(|record| record[4..RECORD_HEADER] == BATCH_PATTERN)?;
        Some(Self { length: u32_at(record, RECORD_HEADER)?, synced: u32_at(record, RECORD_HEADER + 4)? })
    }
}

/// A message as it was published: wire bytes, never parsed here.
#[derive(Clone, Copy, Debug)]
pub struct Message<'a> {
    pub exchange: &'a [u8],
    pub routing_key: &'a [u8],
    pub properties: &'a [u8],
    pub body: &'a [u8],
    /// What the engine keeps beside a message and shows to no client. Mostly empty, and then not stored.
    pub notes: &'a [u8],
}

const PERSISTENT: u8 = 1;
const HAS_NOTES: u8 = 2;

impl<'a> Message<'a> {
    pub fn encode(&self, persistent: bool, out: &mut Vec<u8>) {
        let flags = (u8::from(persistent) * PERSISTENT) | (u8::from(!self.notes.is_empty()) * HAS_NOTES);
        let mut head = [flags, self.exchange.len() as u8, self.routing_key.len() as u8, 0, 0, 0, 0, 0, 0, 0, 0];
        head[3..7].copy_from_slice(&(self.properties.len() as u32).to_le_bytes());
        head[7..].copy_from_slice(&(self.body.len() as u32).to_le_bytes());
        for part in [&head[..], self.exchange, self.routing_key, self.properties, self.body] {
            out.extend_from_slice(part);
        }
        if !self.notes.is_empty() {
            put(&self.notes, out);
        }
    }

    /// The message, whether it is persistent, and the placements that follow it.
    pub fn decode(payload: &'a [u8]) -> Option<(Self, bool, impl Iterator<Item = Placement> + use<'a>)> {
        let (head, rest) = payload.split_first_chunk::<11>()?;
        let (exchange, rest) = rest.split_at_checked(head[1].into())?;
        let (routing_key, rest) = rest.split_at_checked(head[2].into())?;
        let (properties, rest) = rest.split_at_checked(u32_at(head, 3)? as usize)?;
        let (body, rest) = rest.split_at_checked(u32_at(head, 7)? as usize)?;
        let (notes, rest) =
            if head[0] & HAS_NOTES == 0 { (&[][..], rest) } else { postcard::take_from_bytes(rest).ok()? };
        Some((Self { exchange, routing_key, properties, body, notes }, head[0] & PERSISTENT != 0, values(rest)))
    }
}

/// A message's place in one durable lane.
#[derive(Serialize, Deserialize)]
pub struct Placement {
    pub lane: LaneId,
    pub sequence: u64,
    pub deadline: Option<NonZeroU64>,
}

/// What happened to a lane or a definition. New variants go at the end.
#[derive(Serialize, Deserialize)]
pub enum Change<'a> {
    Settle(Run),
    Requeue(Run),
    Purge { lane: LaneId, from: u64 },
    OpenLane(LaneId),
    DropLane(LaneId),
    Define { key: &'a [u8], value: &'a [u8] },
    Undefine { key: &'a [u8] },
}

/// Consecutive sequence numbers of one lane.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Run {
    pub lane: LaneId,
    pub first: u64,
    pub count: u64,
}

pub fn put(value: &impl Serialize, out: &mut Vec<u8>) {
    postcard::to_extend(value, out).expect("a vector takes any value");
}

/// The values that `put` wrote one after another.
pub fn values<'a, T: Deserialize<'a>>(mut bytes: &'a [u8]) -> impl Iterator<Item = T> + use<'a, T> {
    std::iter::from_fn(move || {
        let (value, rest) = postcard::take_from_bytes(bytes).ok()?;
        bytes = rest;
        Some(value)
    })
}
