//! Reads segment files, ahead of whoever goes through them in order.

use std::io::ErrorKind;
use std::sync::Arc;

use super::disk::{Disk, DiskFile};
use super::record::{Location, Position, Salt, segment_name};
use crate::Error;

const OPEN_FILES: usize = 16;
const BLOCKS: usize = 8;
const FIRST_READ: usize = 4 << 10;
const LONGEST_READ: usize = 256 << 10;

struct Block {
    at: Position,
    filled: usize,
    buffer: Vec<u8>,
}

/// Both lists are kept with the most recently used first.
pub struct Reader {
    pub disk: Arc<dyn Disk>,
    pub salt: Salt,
    files: Vec<(u32, Box<dyn DiskFile>)>,
    blocks: Vec<Block>,
}

impl Reader {
    pub fn new(disk: Arc<dyn Disk>, salt: Salt) -> Self {
        Self { disk, salt, files: Vec::new(), blocks: Vec::new() }
    }

    pub fn damage(&self, at: Position, problem: &'static str) -> Error {
        self.disk.damage(&segment_name(at.segment), at.offset, problem)
    }

    /// The verified record at `location`. Nothing at or after `horizon` is read ahead: it may yet be written.
    pub fn record(&mut self, location: Location, horizon: Option<Position>) -> Result<&[u8], Error> {
        let Location { at, length } = location;
        let end = horizon.filter(|horizon| horizon.segment == at.segment).map_or(u32::MAX, |horizon| horizon.offset);
        self.load(at, length as usize, end)?;
        let record = self.salt.verify(at, self.loaded(at, length as usize));
        record
            .filter(|record| record.len() == length as usize)
            .ok_or_else(|| self.damage(at, "the checksum does not match"))
    }

    /// Up to `length` bytes, fewer only where the file ends.
    pub fn bytes(&mut self, at: Position, length: usize) -> Result<&[u8], Error> {
        self.load(at, length, u32::MAX)?;
        Ok(self.loaded(at, length))
    }

    /// All of a segment's file.
    pub fn whole(&mut self, segment: u32) -> Result<&[u8], Error> {
        let length = self.file(segment)?.length();
        let length = length.map_err(|source| self.disk.failure("read", &segment_name(segment), source))?;
        self.bytes(Position { segment, offset: 0 }, length as usize)
    }

    /// Lets go of a segment, so that its space can come back.
    pub fn forget(&mut self, segment: u32) {
        self.files.retain(|(open, _)| *open != segment);
        self.blocks.retain(|block| block.at.segment != segment);
    }

    fn loaded(&self, at: Position, length: usize) -> &[u8] {
        let block = &self.blocks[0];
        let bytes = &block.buffer[(at.offset - block.at.offset) as usize..block.filled];
        &bytes[..length.min(bytes.len())]
    }

    /// Brings the block that holds the range to the front.
    fn load(&mut self, at: Position, length: usize, end: u32) -> Result<(), Error> {
        let skip = |block: &Block| {
            at.offset.checked_sub(block.at.offset).filter(|_| block.at.segment == at.segment).map(|skip| skip as usize)
        };
        if let Some(hit) =
            self.blocks.iter().position(|block| skip(block).is_some_and(|skip| skip + length <= block.filled))
        {
            self.blocks[..=hit].rotate_right(1);
            return Ok(());
        }
        let continued =
            self.blocks.iter().position(|block| skip(block).is_some_and(|skip| skip <= block.filled + FIRST_READ));
        let ahead = continued.map_or(FIRST_READ, |index| (self.blocks[index].filled * 2).min(LONGEST_READ));
        let wanted = length.max(ahead.min(end.saturating_sub(at.offset) as usize));
        let reused = continued.or((self.blocks.len() == BLOCKS).then_some(BLOCKS - 1));
        let mut buffer = reused.map_or_else(Vec::new, |index| self.blocks.remove(index).buffer);
        self.blocks.retain(|block| block.buffer.len() <= 4 * LONGEST_READ);
        if buffer.len() < wanted || buffer.len() > wanted.max(4 * LONGEST_READ) {
            buffer = vec![0; wanted];
        }
        let read = self.file(at.segment)?.read_at(&mut buffer[..wanted], at.offset.into());
        let filled = read.map_err(|source| self.disk.failure("read", &segment_name(at.segment), source))?;
        self.blocks.insert(0, Block { at, filled, buffer });
        Ok(())
    }

    fn file(&mut self, segment: u32) -> Result<&dyn DiskFile, Error> {
        if let Some(hit) = self.files.iter().position(|(open, _)| *open == segment) {
            self.files[..=hit].rotate_right(1);
        } else {
            let name = segment_name(segment);
            let file = self.disk.open(&name).map_err(|source| match source.kind() {
                ErrorKind::NotFound => self.disk.damage(&name, 0, "the file is missing"),
                _ => self.disk.failure("open", &name, source),
            })?;
            self.files.truncate(OPEN_FILES - 1);
            self.files.insert(0, (segment, file));
        }
        Ok(&*self.files[0].1)
    }
}
