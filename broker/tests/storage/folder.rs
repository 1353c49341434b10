//! The folder's version and modes, and backups of it.

use std::assert_matches;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use ackord_broker::{Error, check};

use crate::orders::{files, overwrite};
use crate::server::{Process, connect, start};

#[test]
fn a_newer_format_is_refused_and_left_as_it_is() {
    let data = tempfile::tempdir().unwrap();
    connect(&start(data.path(), "").unwrap()).place([1]);
    overwrite(&data.path().join("checkpoint"), 8, &2_u32.to_le_bytes());
    let before = files(data.path());
    for error in [start(data.path(), "").err().unwrap(), check(data.path()).unwrap_err()] {
        assert_matches!(error, Error::NewerFormat { found: 2, supported: 1, .. });
    }
    assert!(files(data.path()) == before);
}

#[test]
fn the_folder_and_its_files_are_private_whatever_the_umask() {
    let parent = tempfile::tempdir().unwrap();
    let data = parent.path().join("lib/ackord");
    Process::start_after("umask 0", &data, "segment_bytes = 4096").connect().place(0..60);
    let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    assert_eq!(mode(&data), 0o700);
    let modes = Vec::from_iter(files(&data).keys().map(|path| mode(path)));
    assert!(modes.len() > 2 && modes.iter().all(|&mode| mode == 0o600), "{modes:?}");
}

fn shell(line: &str, folder: &Path) {
    assert!(Command::new("sh").args(["-ec", line]).current_dir(folder).status().unwrap().success(), "{line}");
}

/// The commands are those of docs/storage.md.
#[test]
fn a_backup_of_a_stopped_broker_is_restored() {
    let parent = tempfile::tempdir().unwrap();
    let (data, restored) = (parent.path().join("ackord-data"), parent.path().join("restored"));
    let broker = start(&data, "segment_bytes = 4096").unwrap();
    connect(&broker).place(0..100);
    connect(&broker).bind("orders", "amq.topic", "order.#").unwrap();
    broker.stop().unwrap();
    shell("(umask 077; tar -C ackord-data -cf backup.tar .)", parent.path());

    connect(&start(&data, "").unwrap()).delete("orders").unwrap();
    shell("mkdir restored; tar -C restored -xpf backup.tar", parent.path());
    let report = check(&restored).unwrap();
    assert_eq!((report.messages, report.damage), (100, Vec::new()));
    let broker = start(&restored, "").unwrap();
    let mut client = connect(&broker);
    client.publish("amq.topic", "order.placed", crate::orders::PERSISTENT, &crate::orders::body(100)).unwrap();
    client.await_confirms(0).unwrap();
    assert_eq!(client.drain_numbers("orders"), Vec::from_iter(0..=100));
}

/// A copy that nothing writes to meanwhile is what a file system's snapshot gives.
#[test]
fn a_snapshot_of_a_running_broker_is_restored() {
    let parent = tempfile::tempdir().unwrap();
    let broker = start(&parent.path().join("ackord-data"), "").unwrap();
    connect(&broker).place(0..20);
    shell("cp -a ackord-data snapshot", parent.path());
    connect(&broker).place(20..30);
    let restored = start(&parent.path().join("snapshot"), "").unwrap();
    assert_eq!(connect(&restored).drain_numbers("orders"), Vec::from_iter(0..20));
}
