//! The worker processes of a run.

use std::fs::File;
use std::path::PathBuf;

use ackord_test_servers::Daemon;

use crate::worker::{Job, Role, STARTED, Shift};

pub struct Worker {
    /// Each start of a process has a new one.
    pub number: u32,
    pub role: Role,
    pub process: Daemon,
}

pub struct Crew {
    pub workers: Vec<Worker>,
    program: PathBuf,
    template: Shift,
}

impl Crew {
    pub fn start(program: PathBuf, mut template: Shift, roles: &[Role]) -> Self {
        template.rate /= roles.iter().filter(|role| role.publishes()).count() as u32;
        let mut crew = Self { workers: Vec::new(), program, template };
        crew.workers = roles.iter().map(|role| crew.hire(*role)).collect();
        crew
    }

    fn hire(&mut self, role: Role) -> Worker {
        self.template.worker += 1;
        // Each starts with another node, as behind a load balancer.
        let first = usize::from(!self.template.brokers.is_empty());
        self.template.brokers.rotate_left(first);
        let process = Daemon::start(&Job::Orders(Shift { role, ..self.template.clone() }).command(&self.program));
        let number = self.template.worker;
        process.keep_log(&self.template.journal.with_file_name(format!("worker{number}-{role:?}.log")));
        Worker { number, role, process }
    }

    /// Kills a worker if it runs, and starts another in its place.
    pub fn replace(&mut self, index: usize) {
        self.workers[index].process.kill();
        self.workers[index] = self.hire(self.workers[index].role);
    }

    pub fn await_start(&mut self) {
        self.workers.iter_mut().for_each(|worker| worker.process.await_output(STARTED));
    }

    /// Replaces the workers that have ended, as a service manager would, and says how many there were.
    pub fn revive(&mut self) -> usize {
        let ended: Vec<_> =
            (0..self.workers.len()).filter(|index| self.workers[*index].process.pid().is_none()).collect();
        ended.iter().for_each(|index| self.replace(*index));
        ended.len()
    }

    /// Stops the workers of a role in good order, for good.
    pub fn retire(&mut self, role: Role) {
        while let Some(index) = self.workers.iter().position(|worker| worker.role == role) {
            self.workers.remove(index).process.terminate();
        }
    }

    /// Has the publishers make no more orders.
    pub fn close_tills(&self) {
        File::create(self.template.closing_sign()).expect("creating a file");
    }
}
