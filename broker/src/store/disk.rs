//! The data folder as the store sees it, and its implementation on a real file system.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, IoSlice};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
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

/// A folder that this process has locked.
pub struct Folder {
    path: PathBuf,
    handle: File,
}

impl Folder {
    /// Creates the folder if it is missing, and locks it.
    pub fn create(path: &Path) -> Result<Self, Error> {
        let create = || {
            let path = std::path::absolute(path)?;
            let missing = path.ancestors().take_while(|ancestor| !ancestor.exists()).count();
            fs::DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
            path.ancestors().skip(1).take(missing).try_for_each(|parent| File::open(parent)?.sync_all())
        };
        create().map_err(|source| Error::File { action: "create", path: path.into(), source: Arc::new(source) })?;
        Self::open(path)
    }

    /// Locks a folder that exists.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let failure = |action, source| Error::File { action, path: path.into(), source: Arc::new(source) };
        let absolute = std::path::absolute(path).map_err(|source| failure("open", source))?;
        let handle = File::open(&absolute).map_err(|source| failure("open", source))?;
        match handle.try_lock() {
            Ok(()) => Ok(Self { path: absolute, handle }),
            Err(TryLockError::WouldBlock) => Err(Error::Locked(path.into())),
            Err(TryLockError::Error(source)) => Err(failure("lock", source)),
        }
    }

    pub fn free_bytes(&self) -> io::Result<u64> {
        let system = rustix::fs::fstatvfs(&self.handle)?;
        Ok(system.f_bavail.saturating_mul(system.f_frsize))
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        // Closing alone would leave the lock with any child process that is between fork and exec.
        let _ = self.handle.unlock();
    }
}

impl Disk for Folder {
    fn list(&self) -> io::Result<Vec<String>> {
        fs::read_dir(&self.path)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn DiskFile>> {
        Ok(Box::new(OpenOptions::new().read(true).write(true).open(self.path(name))?))
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn DiskFile>> {
        let mut options = OpenOptions::new();
        Ok(Box::new(options.read(true).write(true).create(true).truncate(true).mode(0o600).open(self.path(name))?))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.path(from), self.path(to))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        fs::remove_file(self.path(name))
    }

    fn sync(&self) -> io::Result<()> {
        self.handle.sync_all()
    }

    fn path(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }
}

impl DiskFile for File {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let mut filled = 0;
        while filled < buffer.len() {
            match FileExt::read_at(self, &mut buffer[filled..], offset + filled as u64) {
                Ok(0) => break,
                Ok(count) => filled += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(filled)
    }

    fn write_at(&mut self, mut parts: &mut [IoSlice<'_>], mut offset: u64) -> io::Result<()> {
        while !parts.is_empty() {
            let count = rustix::io::retry_on_intr(|| rustix::io::pwritev(&*self, parts, offset))?;
            IoSlice::advance_slices(&mut parts, count);
            offset += count as u64;
        }
        Ok(())
    }

    fn length(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn truncate(&mut self, length: u64) -> io::Result<()> {
        self.set_len(length)
    }

    fn sync(&mut self) -> io::Result<()> {
        self.sync_data()
    }
}
