//! The data folder on a real file system.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind, IoSlice};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::{pwritev, retry_on_intr};

use super::disk::{Disk, DiskFile};
use crate::Error;

const RESERVE: &str = "reserve";
const RESERVE_BYTES: u64 = 32 << 20;
/// Half a minute in all.
const FULL_TRIES: u32 = 300;
const FULL_PAUSE: Duration = Duration::from_millis(100);

/// A folder that this process has locked.
pub struct Folder {
    path: PathBuf,
    handle: File,
    writable: bool,
    reserve: Arc<Reserve>,
}

/// Space that is held back in a file without a name. If another program fills the disk, it is what lets
/// consumers go on: acks and checkpoints have to be written before anything can be freed.
#[derive(Default)]
struct Reserve(Mutex<Option<File>>);

impl Reserve {
    fn file(&self) -> MutexGuard<'_, Option<File>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// If the disk is full, tries `work` again without the reserve, and then waits for space.
    fn backing<T>(&self, mut work: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        let is_full = |error: &io::Error| matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded);
        for _ in 0..FULL_TRIES {
            match work() {
                Err(error) if is_full(&error) => {}
                other => return other,
            }
            if self.file().take().is_none() {
                std::thread::sleep(FULL_PAUSE);
            }
        }
        work()
    }
}

struct FolderFile {
    file: File,
    reserve: Arc<Reserve>,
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
        Self::lock(path, true)
    }

    /// Locks a folder that exists, only to read it.
    pub fn open(path: &Path) -> Result<Self, Error> {
        Self::lock(path, false)
    }

    fn lock(path: &Path, writable: bool) -> Result<Self, Error> {
        let failure = |action, source| Error::File { action, path: path.into(), source: Arc::new(source) };
        let absolute = std::path::absolute(path).map_err(|source| failure("open", source))?;
        let handle = File::open(&absolute).map_err(|source| failure("open", source))?;
        match handle.try_lock() {
            Ok(()) => Ok(Self { path: absolute, handle, writable, reserve: Arc::default() }),
            Err(TryLockError::WouldBlock) => Err(Error::Locked(path.into())),
            Err(TryLockError::Error(source)) => Err(failure("lock", source)),
        }
    }

    pub fn free_bytes(&self) -> io::Result<u64> {
        let system = rustix::fs::fstatvfs(&self.handle)?;
        Ok(system.f_bavail.saturating_mul(system.f_frsize))
    }

    /// Holds back the reserve, unless that is done or `spare_bytes` does not cover it.
    pub fn keep_reserve(&self, spare_bytes: u64) {
        let mut reserve = self.reserve.file();
        if reserve.is_none() && spare_bytes > RESERVE_BYTES {
            *reserve = self.new_file(RESERVE).and_then(|file| self.remove(RESERVE).map(|()| file)).ok();
            // A file system that cannot hold space back leaves the broker with the alarm alone.
            _ = reserve.as_ref().map(|file| fallocate(file, FallocateFlags::empty(), 0, RESERVE_BYTES));
        }
    }

    fn new_file(&self, name: &str) -> io::Result<File> {
        OpenOptions::new().read(true).write(true).create(true).truncate(true).mode(0o600).open(self.path(name))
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
        let file = OpenOptions::new().read(true).write(self.writable).open(self.path(name))?;
        Ok(Box::new(FolderFile { file, reserve: self.reserve.clone() }))
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn DiskFile>> {
        let file = self.reserve.backing(|| self.new_file(name))?;
        Ok(Box::new(FolderFile { file, reserve: self.reserve.clone() }))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.reserve.backing(|| fs::rename(self.path(from), self.path(to)))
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

impl DiskFile for FolderFile {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let mut filled = 0;
        while filled < buffer.len() {
            match self.file.read_at(&mut buffer[filled..], offset + filled as u64) {
                Ok(0) => break,
                Ok(count) => filled += count,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(filled)
    }

    fn write_at(&mut self, mut parts: &mut [IoSlice<'_>], mut offset: u64) -> io::Result<()> {
        while !parts.is_empty() {
            let count = self.reserve.backing(|| Ok(retry_on_intr(|| pwritev(&self.file, parts, offset))?))?;
            IoSlice::advance_slices(&mut parts, count);
            offset += count as u64;
        }
        Ok(())
    }

    fn length(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    fn truncate(&mut self, length: u64) -> io::Result<()> {
        self.file.set_len(length)
    }

    fn sync(&mut self) -> io::Result<()> {
        self.file.sync_data()
    }
}

#[test]
fn a_full_disk_costs_the_reserve_and_no_other_failure_does() {
    let path = tempfile::tempdir().unwrap();
    let folder = Folder::create(path.path()).unwrap();
    let held = || folder.reserve.file().as_ref().map(|file| file.metadata().unwrap().len());
    folder.keep_reserve(RESERVE_BYTES);
    assert_eq!(held(), None);
    folder.keep_reserve(u64::MAX);
    assert_eq!((held(), folder.list().unwrap().len()), (Some(RESERVE_BYTES), 0));
    let fails_while_held = |kind: ErrorKind| folder.reserve.backing(|| held().map_or(Ok(()), |_| Err(kind.into())));
    assert!(fails_while_held(ErrorKind::PermissionDenied).is_err());
    assert!(fails_while_held(ErrorKind::StorageFull).is_ok());

    // The program that fills the disk may take what the reserve gave up, too.
    let mut refusals = 0..3;
    assert!(folder.reserve.backing(|| refusals.next().map_or(Ok(()), |_| Err(ErrorKind::StorageFull.into()))).is_ok());
}
