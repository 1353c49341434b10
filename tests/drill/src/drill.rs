//! One run: start everything, strike fault after fault, let the work drain, and hand the records to the checker.

use std::collections::HashSet;
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;

use crate::checker::{Strike, check};
use crate::crew::Crew;
use crate::journal::{Deed, Journal, now};
use crate::operator::Operator;
use crate::order::Desk;
use crate::plan::{Fault, Marks, Plan};
use crate::progress::Progress;
use crate::report::{Recovery, Report};
use crate::rig::{Brokers, Rig};
use crate::worker::{POISONS, RETRY, Role, Shift};

const POLL: Duration = Duration::from_millis(100);
/// RabbitMQ saves the record of a new quorum queue late, and cannot bring the queue back if it is killed before then.
const WARM_UP: Duration = Duration::from_secs(2);
pub const PATIENCE: Duration = Duration::from_secs(60);
/// How long to wait for the next of some orders, when part of them are known to be gone.
pub const SHORT_PATIENCE: Duration = Duration::from_secs(3);

/// Runs a plan. The journal and logs of a run that fails are kept, and the error or report says where.
pub fn run(plan: &Plan) -> Result<Report> {
    with_drill(plan, Duration::from_secs(24 * 3600), |drill| {
        for _ in 0..plan.rounds {
            let mut faults = plan.faults.clone();
            drill.rng.shuffle(&mut faults);
            faults.into_iter().try_for_each(|fault| drill.strike(fault))?;
        }
        Ok(())
    })
}

pub(crate) fn with_drill(
    plan: &Plan,
    retention: Duration,
    script: impl FnOnce(&mut Drill) -> Result<()>,
) -> Result<Report> {
    let folder = tempfile::Builder::new().prefix("ackord-drill-").tempdir()?.keep();
    let about = format!("{} with seed {}, whose records are in {}", plan.setup.name, plan.seed, folder.display());
    eprintln!("starting {about}");
    let finished = Drill::start(plan, folder.clone(), retention).and_then(|mut drill| {
        script(&mut drill)?;
        drill.finish()
    });
    let report = finished.context(about)?;
    if plan.setup.is_control || report.verdict.is_clean() && report.late().next().is_none() {
        std::fs::remove_dir_all(folder)?;
    }
    Ok(report)
}

pub struct Drill<'a> {
    pub plan: &'a Plan,
    pub rng: Rng,
    pub crew: Crew,
    pub operator: Operator,
    pub rig: Rig,
    pub progress: Progress,
    /// The fault that is under way is the last.
    pub strikes: Vec<Strike>,
    /// How many entries there were when it struck.
    entries_before: usize,
    recoveries: Vec<Recovery>,
    /// Workers that ended though nothing killed them, during this fault.
    pub restarts: usize,
    journal: Journal,
    log: File,
    started: Instant,
}

impl<'a> Drill<'a> {
    fn start(plan: &'a Plan, folder: PathBuf, retention: Duration) -> Result<Self> {
        let (setup, rig) = (plan.setup, Rig::start(plan, &folder));
        let operator = Operator::new(&rig, setup.marks == Marks::Inbox)?;
        let shift = Shift {
            role: Role::Service,
            worker: 0,
            journal: folder.join("journal"),
            brokers: rig.broker_urls(),
            embedded: if let Brokers::Embedded(data, port) = &rig.brokers { Some((data.clone(), *port)) } else { None },
            redis: rig.redis_url(),
            outbox: rig.outbox_url(),
            inbox: setup.marks == Marks::Inbox,
            is_control: setup.is_control,
            rate: setup.rate,
            retention,
        };
        let roles = match (shift.embedded.is_some(), setup.is_control) {
            (true, _) => vec![Role::Service],
            (_, true) => [Role::Consumer, Role::Publisher].repeat(2),
            _ => [Role::Consumer, Role::Relay, Role::Publisher].repeat(2),
        };
        if setup.is_control {
            operator.declare()?;
        }
        let mut drill = Self {
            plan,
            rng: Rng::with_seed(plan.seed),
            journal: Journal::open(&shift.journal, 0),
            crew: Crew::start(plan.program.clone(), shift, &roles),
            operator,
            rig,
            progress: Progress::default(),
            strikes: Vec::new(),
            entries_before: 0,
            recoveries: Vec::new(),
            restarts: 0,
            log: File::create(folder.join("faults.log"))?,
            started: Instant::now(),
        };
        let began = now();
        let at_work = |drill: &mut Self| drill.progress.resumed(0, 0, began, &drill.crew.workers);
        drill.watch(PATIENCE * 3, at_work).context("the workers did not start")?;
        drill.pass(WARM_UP);
        Ok(drill)
    }

    /// Follows the journal until `find` gives something, or the time is up.
    pub fn watch<T>(&mut self, limit: Duration, mut find: impl FnMut(&mut Self) -> Option<T>) -> Option<T> {
        let deadline = Instant::now() + limit;
        loop {
            self.restarts += self.crew.revive();
            self.progress.add(self.journal.read_on());
            self.progress.add(self.operator.read_ledger().unwrap_or_default());
            let found = find(self);
            if found.is_some() || Instant::now() >= deadline {
                return found;
            }
            sleep(POLL);
        }
    }

    pub fn pass(&mut self, time: Duration) {
        self.watch(time, |_| None::<()>);
    }

    /// Waits until all is done that was accepted before a time, or for `patience` after the last of it.
    /// Gives when that last was done.
    pub fn catch_up(&mut self, before: u64, patience: Duration) -> u64 {
        let patience = if self.plan.setup.is_control { SHORT_PATIENCE } else { patience };
        self.watch(PATIENCE, |_| (now() > before).then_some(()));
        let mut open = self.progress.open_count(before);
        while open > 0
            && let Some(fewer) =
                self.watch(patience, |drill| Some(drill.progress.open_count(before)).filter(|now| *now < open))
        {
            open = fewer;
        }
        let last = self.progress.close(before);
        if open > 0 { now() } else { last }
    }

    /// How long after `back` all the workers and routes were moving new orders again.
    pub fn resumption(&mut self, back: u64) -> Result<Duration> {
        let (from, struck) = (self.entries_before, self.current().during.start);
        let resumed = self.watch(PATIENCE, |drill| drill.progress.resumed(from, struck, back, &drill.crew.workers));
        Ok(Duration::from_micros(resumed.context("work did not resume")? - back))
    }

    pub fn current(&mut self) -> &mut Strike {
        self.strikes.last_mut().expect("a fault is under way")
    }

    /// Strikes, mends, and waits until the backlog is gone.
    pub fn strike(&mut self, fault: Fault) -> Result<()> {
        let calm = Duration::from_millis(self.rng.u64(200..700));
        self.pass(calm);
        self.entries_before = self.progress.entries.len();
        self.strikes.push(Strike { fault, during: now()..u64::MAX, victim: None, exposed: None });
        writeln!(self.log, "{} {fault:?} begins", now())?;
        let (took, limit) = self.inflict(fault).with_context(|| format!("after {fault:?}"))?;
        self.catch_up(now(), PATIENCE);
        self.current().during.end = now();
        let recovery = Recovery { fault, took, limit, restarts: std::mem::take(&mut self.restarts) };
        writeln!(self.log, "{} {recovery:?} {:?}", now(), self.strikes.last())?;
        eprintln!(
            "{:>4} s  {}: {}, resumed in {took:.1?}",
            self.started.elapsed().as_secs(),
            self.plan.setup.name,
            fault.name()
        );
        self.recoveries.push(recovery);
        Ok(())
    }

    fn finish(mut self) -> Result<Report> {
        let (setup, elapsed) = (self.plan.setup, self.started.elapsed());
        self.crew.close_tills();
        self.pass(Duration::from_secs(1));
        self.crew.retire(Role::Publisher);
        self.catch_up(now(), PATIENCE);
        // A copy that met a dead worker's claim may still be going round, on its way to a repeat.
        self.pass(RETRY[0] * 2);
        self.crew.retire(Role::Consumer);
        self.pass(Duration::ZERO);

        let mut left = HashSet::new();
        if !setup.is_control {
            left.extend(self.operator.ids_in_outbox()?);
            for queue in ["billing.retry.1s", "billing.dead", "shipping.dead"] {
                left.extend(self.operator.ids_in(queue, true)?);
            }
        }
        for desk in Desk::ALL {
            left.extend(self.operator.ids_in(desk.name(), true)?);
        }
        let poisonings = self.strikes.iter().filter(|strike| strike.fault == Fault::Poison).count();
        let kept = left.iter().filter(|id| POISONS.iter().any(|kind| id.starts_with(kind))).count();
        ensure!(kept == poisonings * POISONS.len(), "{kept} poison messages are left of {poisonings} batches");

        let mut entries = self.progress.entries;
        if let Some(ledger) = self.operator.whole_ledger()? {
            entries.retain(|entry| !matches!(entry.deed, Deed::Effect { .. }));
            entries.extend(ledger);
        }
        let verdict = check(&entries, &self.strikes, &left, setup.marks);
        Ok(Report { setup, seed: self.plan.seed, verdict, recoveries: self.recoveries, elapsed })
    }
}
