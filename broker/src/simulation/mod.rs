//! Runs the real engine and store on a simulated disk, against a model, and cuts the power anywhere.
//!
//! After each crash the broker must hold exactly what the model held at some atomic step, no earlier than the
//! last one that it confirmed. `ACKORD_SIMULATION_SEEDS=0..10000` chooses the seeds.

mod clients;
mod damage;
mod disk;
mod model;
mod protocol;

use std::sync::Arc;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::engine::Engine;
use crate::store::{self, Batch, Chore, Disk, Store, Ticket, Writer};
use crate::{Config, Error};
use clients::{Client, Work};
use disk::{SimulatedDisk, Synced};
use model::{Model, QUEUES};

const LIVES: usize = 4;

/// What the seeds have exercised, so that a simulation that has gone tame fails.
#[derive(Debug, Default)]
struct Coverage {
    power_cuts: u64,
    failures_in_recovery: u64,
    crashes_in_compaction: u64,
    crashes_in_checkpoint: u64,
    compactions: u64,
    reused_segments: u64,
    clean_stops: u64,
}

/// One run of the broker's process. The writers' work is done late and reported later, as threads would.
struct Process {
    engine: Engine,
    writer: Writer,
    unwritten: Vec<Arc<Batch>>,
    unreported: Option<Ticket>,
    chore: Option<Chore>,
    chore_done: bool,
}

struct Simulation<'a> {
    disk: SimulatedDisk,
    model: Model,
    random: StdRng,
    next_id: u64,
    coverage: &'a mut Coverage,
}

impl<'a> Simulation<'a> {
    fn new(seed: u64, skipped: Option<Synced>, coverage: &'a mut Coverage) -> Self {
        let (disk, random) = (SimulatedDisk::new(seed, skipped), StdRng::seed_from_u64(seed));
        Self { disk, model: Model::new(1000), random, next_id: 0, coverage }
    }

    fn run(&mut self) -> Result<(), String> {
        for _ in 0..LIVES {
            let mut process = self.recover()?;
            let fuel = self.random.random_bool(0.6).then(|| self.random.random_range(0..500));
            self.disk.fail_after(fuel, self.random.random());
            self.live(&mut process)?;
            self.coverage.crashes_in_compaction += u64::from(process.engine.store.is_compacting());
            self.coverage.crashes_in_checkpoint += u64::from(process.engine.store.is_checkpointing());
            drop(process);
            self.crash();
        }
        self.recover().map(drop)
    }

    /// Either the machine loses power, or only the process dies and the page cache lives on.
    fn crash(&mut self) {
        if self.random.random_bool(0.6) {
            self.disk.cut_power();
            self.coverage.power_cuts += 1;
        }
    }

    fn recover(&mut self) -> Result<Process, String> {
        let (store, writer) = loop {
            let fuel = self.random.random_bool(0.4).then(|| self.random.random_range(0..14));
            self.disk.fail_after(fuel, self.random.random());
            let segment_bytes = *[4096, 4096, 8192, 32768].choose(&mut self.random).unwrap();
            match Store::open(Arc::new(self.disk.clone()), segment_bytes, self.random.random()) {
                Ok(opened) => break opened,
                Err(error) => expect_injected(&error)?,
            }
            self.coverage.failures_in_recovery += 1;
            self.crash();
        };
        self.disk.fail_after(None, false);
        // Whatever recovery found is about to be served, so it must survive another cut.
        let copy = self.disk.duplicate();
        copy.cut_power();
        let report = store::check(Arc::new(copy.clone())).map_err(|error| error.to_string())?;
        report.damage.first().map_or(Ok(()), |damage| Err(damage.to_string()))?;
        self.model.restart(&protocol::observe(copy)?)?;

        let mut engine = Engine::new(Config::new(""), store, self.model.now, 0).map_err(|error| error.to_string())?;
        engine.advance();
        self.model.expire();
        Ok(Process { engine, writer, unwritten: Vec::new(), unreported: None, chore: None, chore_done: false })
    }

    /// Works until the disk fails, the process is killed, or it stops in good order.
    fn live(&mut self, process: &mut Process) -> Result<(), String> {
        let mut clients = [false, false, true].map(|transactional| Client::open(&mut process.engine, transactional));
        QUEUES.into_iter().rev().for_each(|queue| clients[0].declare(&mut self.work(process), queue));
        for _ in 0..self.random.random_range(1..400) {
            if self.random.random_bool(0.15) {
                self.model.now += self.random.random_range(0..60);
                process.engine.set_time(self.model.now);
                process.engine.advance();
                self.model.expire();
            } else {
                clients[self.random.random_range(0..3)].act(&mut self.work(process));
            }
            let outcome = self.turn(process, 0.5);
            clients.iter_mut().try_for_each(|client| client.receive(&mut process.engine, &mut self.model))?;
            if let Err(error) = outcome {
                return expect_injected(&error);
            }
        }
        if self.random.random_bool(0.2) {
            clients.iter_mut().for_each(|client| client.disconnect(&mut self.work(process)));
            return self.stop(process).or_else(|error| expect_injected(&error));
        }
        Ok(())
    }

    fn stop(&mut self, process: &mut Process) -> Result<(), Error> {
        while process.engine.store.is_writing() || process.engine.store.is_checkpointing() {
            self.turn(process, 1.0)?;
        }
        process.engine.store.write_checkpoint(&mut process.writer, true)?;
        let step = self.model.step();
        self.model.promise(step);
        self.coverage.clean_stops += 1;
        Ok(())
    }

    fn work<'b>(&'b mut self, process: &'b mut Process) -> Work<'b> {
        Work {
            engine: &mut process.engine,
            model: &mut self.model,
            random: &mut self.random,
            next_id: &mut self.next_id,
        }
    }

    /// Lets each of the broker's threads take a step, each with the given chance.
    fn turn(&mut self, process: &mut Process, chance: f64) -> Result<(), Error> {
        let Process { engine, writer, unwritten, unreported, chore, chore_done } = process;
        if self.random.random_bool(chance) {
            let was_compacting = engine.store.is_compacting();
            engine.advance();
            self.coverage.compactions += u64::from(was_compacting && !engine.store.is_compacting());
        }
        engine.store.failure().map_or(Ok(()), |error| Err(error.clone()))?;
        unwritten.extend(std::iter::from_fn(|| engine.store.next_batch()));
        *chore = chore.take().or_else(|| engine.store.next_chore());
        if !unwritten.is_empty() && self.random.random_bool(chance) {
            let group: Vec<_> = unwritten.drain(..self.random.random_range(1..=unwritten.len())).collect();
            writer.write(&group)?;
            self.coverage.reused_segments += group.iter().filter(|batch| batch.reuse.is_some()).count() as u64;
            *unreported = group.last().map(|batch| batch.ticket);
            if self.random.random() {
                writer.mark()?;
            }
        }
        if let Some(ticket) = unreported.take_if(|_| self.random.random_bool(chance)) {
            engine.mark_synced(ticket);
        }
        if let Some(chore) = chore.take_if(|_| self.random.random_bool(chance)) {
            chore.run(&self.disk as &dyn Disk)?;
            *chore_done = true;
        }
        if self.random.random_bool(chance) && std::mem::take(chore_done) {
            engine.store.finish_chore();
        }
        Ok(())
    }
}

/// Only the failure that the simulation caused may stop the broker: no crash may look like damage.
fn expect_injected(error: &Error) -> Result<(), String> {
    match error {
        Error::File { source, .. } if source.kind() == std::io::ErrorKind::Other => Ok(()),
        _ => Err(format!("{error:?}")),
    }
}

#[test]
fn every_confirmed_change_survives_any_crash() {
    let seeds = std::env::var("ACKORD_SIMULATION_SEEDS").unwrap_or_else(|_| "0..200".into());
    let (first, end) = seeds.split_once("..").expect("the seeds are a range, such as 0..10000");
    let mut coverage = Coverage::default();
    for seed in first.parse().unwrap()..end.parse().unwrap() {
        let run = std::panic::AssertUnwindSafe(|| Simulation::new(seed, None, &mut coverage).run());
        if let Err(problem) = std::panic::catch_unwind(run).unwrap_or_else(|_| Err("it panicked".into())) {
            panic!("seed {seed}: {problem}");
        }
    }
    println!("seeds {seeds}: {coverage:?}");
    let Coverage { power_cuts, failures_in_recovery, compactions, reused_segments, clean_stops, .. } = coverage;
    let crashes = coverage.crashes_in_compaction.min(coverage.crashes_in_checkpoint);
    assert!(![power_cuts, failures_in_recovery, compactions, reused_segments, clean_stops, crashes].contains(&0));
}

#[test]
fn the_simulation_fails_when_a_sync_is_left_out() {
    for skipped in [Synced::Segment, Synced::Checkpoint, Synced::Names] {
        let fails = |&seed: &u64| Simulation::new(seed, Some(skipped), &mut Coverage::default()).run().is_err();
        let failures = (0..10).filter(fails).count();
        assert!(failures >= 7, "only {failures} of 10 seeds noticed that {skipped:?} was not synced");
    }
}
