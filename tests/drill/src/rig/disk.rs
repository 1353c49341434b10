//! A folder for a server's data, which may be a small file system of its own that can be filled.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use ackord_test_servers::output_of;
use rustix::fs::{FallocateFlags, fallocate, statvfs};

const BYTES: u64 = 512 << 20;

pub struct Disk {
    pub path: PathBuf,
    is_mounted: bool,
}

impl Disk {
    pub fn new(path: PathBuf, mount: bool) -> Self {
        fs::create_dir(&path).expect("creating a data folder");
        if mount {
            output_of(Command::new("mount").args(["-t", "tmpfs", "-o", &format!("size={BYTES}"), "drill"]).arg(&path));
        }
        Self { path, is_mounted: mount }
    }

    /// Takes up space until only this much is free.
    pub fn fill(&self, leave_bytes: u64) {
        let space = || statvfs(&self.path).expect("measuring a disk");
        assert!(self.is_mounted && space().f_blocks * space().f_frsize == BYTES, "only the drill's own disk is filled");
        let ballast =
            File::options().append(true).create(true).open(self.path.join("ballast")).expect("creating a file");
        // The server is writing too, so a request for all that is free may be refused.
        while let excess @ 1.. = (space().f_bavail * space().f_frsize).saturating_sub(leave_bytes) {
            let end = ballast.metadata().expect("measuring a file").len();
            _ = fallocate(&ballast, FallocateFlags::empty(), end, excess.min(16 << 20));
        }
    }

    pub fn free(&self) {
        fs::remove_file(self.path.join("ballast")).expect("removing the ballast");
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        if self.is_mounted {
            _ = Command::new("umount").arg("--lazy").arg(&self.path).status();
        }
    }
}
