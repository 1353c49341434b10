//! The data folder as the store sees it.

use std::io::{self, IoSlice};
use std::path::PathBuf;
use std::sync::Arc;

use crate::{Damage, Error};

/// One flat folder. A created, renamed or removed name may be undone by a power cut until `sync` returns.
pub trait Disk: Send + Sync {
    fn list(&self) -> io::Result<Vec<String>>;
    fn open(&self, name: &str) -> io::Result<Box<dyn DiskFile>>;
    /// Creates an empty file, or empties the one of that name.
    fn create(&self, name: &str) -> io::Result<Box<dyn DiskFile>>;
    /// Replaces `to` atomically.
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    fn remove(&self, name: &str) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
    /// How errors name a file.
    fn path(&self, name: &str) -> PathBuf;
}

/// Any part of a write may be undone by a power cut until `sync` returns.
pub trait DiskFile: Send {
    /// Fills `buffer` unless the file ends first, and returns the count.
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize>;
    /// Writes all of `parts`, one after the other.
    fn write_at(&mut self, parts: &mut [IoSlice<'_>], offset: u64) -> io::Result<()>;
    fn length(&self) -> io::Result<u64>;
    fn truncate(&mut self, length: u64) -> io::Result<()>;
    fn sync(&mut self) -> io::Result<()>;
}

impl dyn Disk {
    pub fn failure(&self, action: &'static str, name: &str, source: io::Error) -> Error {
        Error::File { action, path: self.path(name), source: Arc::new(source) }
    }

    pub fn damage(&self, name: &str, offset: u32, problem: &'static str) -> Error {
        Error::Damaged(Damage { path: self.path(name), offset: offset.into(), problem })
    }
}
