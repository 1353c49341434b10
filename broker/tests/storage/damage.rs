//! Damage to synced data is named, never delivered, and salvaged around.

use std::fs;
use std::path::Path;

use ackord_broker::{Damage, Error, check, salvage};
use tempfile::TempDir;

use crate::client::Delivery;
use crate::orders::{body, files, locate, overwrite, truncate};
use crate::server::{Process, connect, start};

const TINY_SEGMENTS: &str = "segment_bytes = 4096";

/// A cleanly stopped broker's folder, with a hundred orders in several files.
fn stopped_folder() -> TempDir {
    let data = tempfile::tempdir().unwrap();
    connect(&start(data.path(), TINY_SEGMENTS).unwrap()).place(0..100);
    data
}

fn refusal(data: &Path) -> Damage {
    let before = files(data);
    let Err(Error::Damaged(damage)) = start(data, "") else { panic!("the broker did not refuse the folder") };
    assert!(files(data) == before, "a refused folder is left as it is");
    damage
}

/// What a salvage reports, and the orders that a broker then finds in the new folder.
fn salvaged(data: &Path) -> (Vec<Damage>, Vec<u64>) {
    let (before, into) = (files(data), tempfile::tempdir().unwrap());
    let report = salvage(data, into.path()).unwrap();
    assert_eq!(check(data).unwrap().damage, report.damage);
    assert!(files(data) == before, "the damaged folder is left as it is");
    assert_eq!(check(into.path()).unwrap().damage, []);
    let numbers = connect(&start(into.path(), "").unwrap()).drain_numbers("orders");
    assert_eq!(numbers.len() as u64, report.messages);
    (report.damage, numbers)
}

fn assert_names(damage: &Damage, path: &Path, body_offset: u64) {
    // The offset is that of the record, whose header and routing come before the body.
    assert!(damage.path == path && (body_offset - 40..body_offset).contains(&damage.offset), "{damage}");
    assert!(damage.to_string().starts_with(&format!("{} is damaged at offset {}", path.display(), damage.offset)));
}

#[test]
fn damage_in_the_log_that_a_start_replays_refuses_the_start() {
    let data = tempfile::tempdir().unwrap();
    Process::start(data.path(), "").connect().place(0..5);
    let (path, offset) = locate(data.path(), 3);
    overwrite(&path, offset + 20, b"1");
    let damage = refusal(data.path());
    assert_names(&damage, &path, offset);
    assert_eq!(salvaged(data.path()), (vec![damage], vec![0, 1, 2, 4]));
}

#[test]
fn damage_to_the_very_last_message_is_not_taken_for_a_torn_tail() {
    let data = tempfile::tempdir().unwrap();
    let broker = Process::start(data.path(), "");
    broker.connect().place(0..2);
    let (path, offset) = locate(data.path(), 1);
    // The mark that the last sync ended follows the confirm.
    let is_marked = || fs::read(&path).unwrap()[offset as usize + 110..][..8].iter().any(|&byte| byte != 0);
    crate::server::await_condition("the log is marked", is_marked);
    drop(broker);
    overwrite(&path, offset + 20, b"1");
    assert_names(&refusal(data.path()), &path, offset);
}

#[tokio::test]
async fn damage_in_the_backlog_stops_the_broker_and_is_not_delivered() {
    let data = stopped_folder();
    let (path, offset) = locate(data.path(), 40);
    overwrite(&path, offset + 20, b"1");
    let broker = start(data.path(), "").unwrap();
    let (mut client, mut delivery) = (connect(&broker), Delivery::default());
    client.consume("orders", 1).unwrap();
    for number in 0..40 {
        client.receive(&mut delivery).unwrap();
        assert_eq!(delivery.body, body(number));
        client.ack(delivery.tag, false);
    }
    assert!(client.receive(&mut delivery).is_err());
    let Error::Damaged(damage) = broker.failed().await else { panic!("the broker did not report damage") };
    assert_names(&damage, &path, offset);
    assert!(broker.stop().is_err());

    let (reported, numbers) = salvaged(data.path());
    assert_eq!(reported, [damage]);
    assert_eq!(Vec::from_iter(numbers.into_iter().filter(|&number| number >= 40)), Vec::from_iter(41..100));
}

#[test]
fn a_missing_file_refuses_the_start_and_the_rest_is_salvaged() {
    let data = stopped_folder();
    let (path, _) = locate(data.path(), 50);
    let rest = Vec::from_iter((0..100).filter(|&number| locate(data.path(), number).0 != path));
    fs::remove_file(&path).unwrap();
    let damage = refusal(data.path());
    assert_eq!((&damage.path, damage.problem), (&path, "the file is missing"));
    assert_eq!(salvaged(data.path()), (vec![damage], rest));
}

#[test]
fn a_last_file_that_was_cut_short_after_a_clean_stop_refuses_the_start() {
    let data = tempfile::tempdir().unwrap();
    connect(&start(data.path(), "").unwrap()).place(0..5);
    let (path, offset) = locate(data.path(), 4);
    truncate(&path, offset);
    let damage = refusal(data.path());
    assert_eq!((&damage.path, damage.offset), (&path, offset));
    assert_eq!(salvaged(data.path()).1, [0, 1, 2, 3]);
}

#[test]
fn a_damaged_checkpoint_refuses_the_start_and_is_salvaged_from_its_other_copy() {
    for copy in 0..2 {
        let data = stopped_folder();
        let path = data.path().join("checkpoint");
        let start_of_copy = copy * fs::metadata(&path).unwrap().len() / 2;
        overwrite(&path, start_of_copy + 30, b"rot");
        let damage = refusal(data.path());
        assert_eq!((&damage.path, damage.offset), (&path, start_of_copy));
        assert_eq!(salvaged(data.path()), (vec![damage], Vec::from_iter(0..100)));
    }
}

#[test]
fn a_folder_that_lost_its_checkpoint_is_not_taken_for_a_new_one() {
    let data = stopped_folder();
    fs::remove_file(data.path().join("checkpoint")).unwrap();
    assert_eq!(refusal(data.path()).path, data.path().join("checkpoint"));
}

#[test]
fn a_salvage_overwrites_nothing() {
    let (data, into) = (stopped_folder(), stopped_folder());
    let before = files(into.path());
    let error = salvage(data.path(), into.path()).unwrap_err();
    assert!(error.to_string().starts_with("cannot salvage into"), "{error}");
    assert!(files(into.path()) == before);
}

#[test]
fn a_checkpoint_of_the_wrong_length_is_salvaged_from_the_copy_that_is_whole() {
    let changes: [fn(&mut Vec<u8>); 4] = [
        |bytes| bytes.truncate(bytes.len() - 1),
        |bytes| bytes.truncate(bytes.len() / 2),
        |bytes| bytes.extend([0; 512]),
        |bytes| _ = bytes.remove(30),
    ];
    for change in changes {
        let data = stopped_folder();
        let path = data.path().join("checkpoint");
        let mut bytes = fs::read(&path).unwrap();
        change(&mut bytes);
        fs::write(&path, bytes).unwrap();
        let damage = refusal(data.path());
        assert_eq!(salvaged(data.path()), (vec![damage], Vec::from_iter(0..100)));
    }
}

#[test]
fn a_salvage_that_fails_advises_a_backup_and_leaves_no_folder() {
    let (data, parent) = (stopped_folder(), tempfile::tempdir().unwrap());
    truncate(&data.path().join("checkpoint"), 20);
    let into = parent.path().join("new");
    for error in [check(data.path()).unwrap_err(), salvage(data.path(), &into).unwrap_err()] {
        assert!(error.to_string().ends_with("nothing can be salvaged, so restore a backup"), "{error}");
    }
    assert!(!into.exists());
}
