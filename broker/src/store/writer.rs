//! Writes and syncs batches. It runs beside the engine, so that the next group gathers during each sync.

use std::io::{self, IoSlice};
use std::sync::Arc;

use super::disk::{Disk, DiskFile};
use super::log::Batch;
use super::record::{BATCH_HEADER, BatchHeader, Position, Salt, segment_header, segment_name};
use crate::Error;

const UNNAMED: &str = "segment.new";
/// A small write that grows its file is followed by this many zeros, so that the next syncs commit no metadata.
static ZEROS: [u8; 256 << 10] = [0; 256 << 10];

struct Segment {
    file: Box<dyn DiskFile>,
    length: u64,
    end: Position,
}

/// After an error it must not be used again: what a failed sync left on the disk is unknown.
pub struct Writer {
    disk: Arc<dyn Disk>,
    salt: Salt,
    segment_bytes: u32,
    segment: Option<Segment>,
}

impl Writer {
    pub fn new(disk: Arc<dyn Disk>, salt: Salt, segment_bytes: u32) -> Self {
        Self { disk, salt, segment_bytes, segment: None }
    }

    /// Takes up the last segment: cuts off what follows `end`, and makes what precedes it durable.
    pub fn resume(&mut self, proven: u32, end: Position) -> Result<(), Error> {
        let name = segment_name(end.segment);
        let resume = || {
            let mut file = self.disk.open(&name)?;
            // After a failed sync the page cache can hold bytes that it takes to be on the disk, and that are not.
            let mut unproven = vec![0; (end.offset - proven) as usize];
            file.read_at(&mut unproven, proven.into())?;
            file.write_at(&mut [IoSlice::new(&unproven)], proven.into())?;
            file.truncate(end.offset.into())?;
            file.sync()?;
            Ok(Segment { file, length: end.offset.into(), end })
        };
        self.segment = Some(resume().map_err(|source| self.disk.failure("trim", &name, source))?);
        Ok(())
    }

    /// Returns once all of `batches` are durable. A segment is synced before the next one exists.
    pub fn write(&mut self, batches: &[Arc<Batch>]) -> Result<(), Error> {
        batches.chunk_by(|a, b| a.at.segment == b.at.segment).try_for_each(|group| {
            self.write_group(group)
                .map_err(|source| self.disk.failure("write", &segment_name(group[0].at.segment), source))
        })
    }

    /// Records that all so far is synced, so that later damage to it cannot pass for a torn tail.
    /// The mark is an empty batch, which the next batch overwrites.
    pub fn mark(&mut self) -> Result<(), Error> {
        let Some(Segment { file, end, .. }) = &mut self.segment else { return Ok(()) };
        let mark = BatchHeader { length: BATCH_HEADER as u32, synced: end.offset }.encode(self.salt, *end);
        let written = file.write_at(&mut [IoSlice::new(&mark)], end.offset.into());
        written.map_err(|source| self.disk.failure("write", &segment_name(end.segment), source))
    }

    fn write_group(&mut self, group: &[Arc<Batch>]) -> io::Result<()> {
        let start = group[0].at;
        let segment = match self.segment.take().filter(|segment| segment.end.segment == start.segment) {
            Some(segment) => segment,
            None => self.begin(&group[0])?,
        };
        let segment = self.segment.insert(segment);
        assert_eq!(segment.end, start, "batches are written in order");
        let header = |batch: &Arc<Batch>| {
            BatchHeader { length: batch.bytes.len() as u32, synced: start.offset }.encode(self.salt, batch.at)
        };
        let headers: Vec<_> = group.iter().map(header).collect();
        let pairs = headers.iter().zip(group).flat_map(|(header, batch)| [&header[..], &batch.bytes[BATCH_HEADER..]]);
        let mut parts: Vec<_> = pairs.map(IoSlice::new).collect();
        let bytes: usize = group.iter().map(|batch| batch.bytes.len()).sum();
        segment.end = start.plus(bytes);
        if u64::from(segment.end.offset) > segment.length {
            let room = self.segment_bytes.saturating_sub(segment.end.offset) as usize;
            let zeros = if bytes < ZEROS.len() / 4 { &ZEROS[..room.min(ZEROS.len())] } else { &[] };
            parts.push(IoSlice::new(zeros));
            segment.length = segment.end.plus(zeros.len()).offset.into();
        }
        segment.file.write_at(&mut parts, start.offset.into())?;
        segment.file.sync()
    }

    /// The header is durable before the name is, so a segment that exists has a whole header.
    fn begin(&self, batch: &Batch) -> io::Result<Segment> {
        let old_name = batch.reuse.map_or_else(|| UNNAMED.to_owned(), segment_name);
        let mut file = if batch.reuse.is_some() { self.disk.open(&old_name)? } else { self.disk.create(&old_name)? };
        file.write_at(&mut [IoSlice::new(&segment_header(batch.at.segment))], 0)?;
        file.sync()?;
        self.disk.rename(&old_name, &segment_name(batch.at.segment))?;
        self.disk.sync()?;
        Ok(Segment { length: file.length()?, file, end: batch.at })
    }
}
