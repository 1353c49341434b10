//! Flips bytes in folders that the simulation has made.

use std::sync::Arc;

use rand::RngExt;
use rand::seq::IndexedRandom;

use super::disk::SimulatedDisk;
use super::model::View;
use super::protocol::observe;
use super::{Coverage, Simulation};
use crate::store::{self, Disk};

/// A folder with pages, moved records and a log to replay, all of it synced, as a kill leaves it.
fn used_folder(simulation: &mut Simulation<'_>) -> SimulatedDisk {
    let mut process = simulation.recover().unwrap();
    simulation.live(&mut process).unwrap();
    process.writer.write(&process.unwritten).unwrap();
    process.writer.mark().unwrap();
    simulation.disk.duplicate()
}

fn count(view: &View) -> usize {
    view.values().map(|(_, messages)| messages.len()).sum()
}

#[test]
fn a_flipped_byte_is_harmless_or_is_reported_and_the_rest_salvaged() {
    let (mut reported, mut lost) = (0, 0);
    for seed in 0..12 {
        let mut coverage = Coverage::default();
        let mut simulation = Simulation::new(seed, None, &mut coverage);
        let sound = used_folder(&mut simulation);
        let whole = observe(sound.duplicate()).unwrap();
        for _ in 0..25 {
            let (disk, random) = (sound.duplicate(), &mut simulation.random);
            let name = disk.list().unwrap().choose(random).unwrap().clone();
            let offset = random.random_range(0..disk.open(&name).unwrap().length().unwrap());
            // A changed version is refused as a newer format.
            if name == "checkpoint" && (8..12).contains(&offset) {
                continue;
            }
            disk.corrupt(&name, offset as usize);
            let place = format!("seed {seed}, {name} at {offset}");

            let into = SimulatedDisk::new(0, None);
            let report = store::salvage(Arc::new(disk.clone()), Arc::new(into.clone()), 8192, 1).expect(&place);
            match observe(disk) {
                Ok(view) => assert_eq!(view, whole, "{place}"),
                Err(error) => {
                    assert!(error.starts_with(&format!("{name} is damaged at offset")), "{place}: {error}");
                    assert!(!report.damage.is_empty(), "{place}");
                }
            }
            for damage in &report.damage {
                assert!(damage.path.ends_with(&name) && damage.offset <= offset, "{place}: {damage}");
            }
            into.cut_power();
            assert_eq!(store::check(Arc::new(into.clone())).expect(&place).damage, [], "{place}");
            let salvaged = observe(into).expect(&place);
            if report.damage.is_empty() {
                assert_eq!(salvaged, whole, "{place}");
            }
            // One record is one message, which is in at most every queue.
            assert!(report.messages as usize + whole.len() >= count(&whole), "{place}: {report:?}");
            reported += usize::from(!report.damage.is_empty());
            lost += usize::from(count(&salvaged) < count(&whole));
        }
    }
    assert!(reported > 30 && lost > 5, "{reported} flips were reported, and {lost} lost a message");
}
