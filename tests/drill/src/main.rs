//! The drill's command line. `tests/drill/run` provides its servers and starts it.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;
use std::{env, panic};

use ackord_drill::worker::Job;
use ackord_drill::{Fault, Plan, Report, SETUPS, Setup, run, soak, tables};
use anyhow::{Context, Result, ensure};
use clap::Parser;

const HAS_OWN_MOUNTS: &str = "DRILL_HAS_OWN_MOUNTS";
/// Those that restart no process of ours, which would hide a leak.
const SOAK_FAULTS: [Fault; 7] = {
    use Fault::*;
    [ResetBroker, ResetStore, CutBroker, StallStore, RedisRestart, FreezeConsumer, DeleteOnlyBinding]
};

/// Moves orders through real processes while faults strike, and counts what is lost or repeated
#[derive(Parser)]
enum Arguments {
    /// Strike the set-ups, one after another, with each fault that applies to them
    Faults {
        /// Only these set-ups
        #[arg(long, value_delimiter = ',', value_parser = Setup::named)]
        setups: Vec<Setup>,
        /// Only these faults
        #[arg(long, value_delimiter = ',')]
        only: Vec<Fault>,
        /// How often each fault strikes
        #[arg(long, default_value_t = 3)]
        rounds: u32,
        /// Decides the order, timing and targets of the faults
        #[arg(long, default_value_t = 1)]
        seed: u64,
        /// Orders a second, in place of each set-up's own rate
        #[arg(long, value_parser = clap::value_parser!(u32).range(20..=2500))]
        rate: Option<u32>,
    },
    /// Run one set-up for a long time, and watch for growth
    Soak {
        /// The set-up
        #[arg(long, default_value = "bundled", value_parser = Setup::named)]
        setup: Setup,
        /// For how long
        #[arg(long, default_value = "20m", value_parser = humantime::parse_duration)]
        time: Duration,
    },
    #[command(hide = true)]
    Work { job: String },
}

fn main() -> Result<()> {
    let program = env::current_exe()?;
    let plan = |setup: Setup, only: &[Fault], rounds, seed| {
        let faults = setup.faults().into_iter().filter(|fault| only.is_empty() || only.contains(fault)).collect();
        Plan { program: program.clone(), setup, faults, rounds, seed }
    };
    match Arguments::parse() {
        Arguments::Work { job } => serde_json::from_str::<Job>(&job)?.run(),
        Arguments::Soak { setup, time } => {
            let (report, gauges, growing) = soak(&plan(setup, &SOAK_FAULTS, 1, 1), time)?;
            println!("{gauges}");
            conclude(&[report], growing)
        }
        Arguments::Faults { setups, only, rounds, seed, rate } => {
            let setups = if setups.is_empty() { SETUPS.into() } else { setups };
            let paced = |setup: Setup| Setup { rate: rate.unwrap_or(setup.rate), ..setup };
            let plans: Vec<_> = setups.into_iter().map(|setup| plan(paced(setup), &only, rounds, seed)).collect();
            if plans.iter().any(Plan::fills_disks) && env::var_os(HAS_OWN_MOUNTS).is_none() {
                return Err(with_own_mounts(&program)).context("cannot run unshare");
            }
            let (mut reports, mut failures) = (Vec::new(), Vec::new());
            // Side by side, the set-ups would starve each other's servers, and the recovery times would measure that.
            for plan in &plans {
                match panic::catch_unwind(|| run(plan)) {
                    Ok(Ok(report)) => reports.push(report),
                    Ok(Err(error)) => failures.push(format!("{error:#}")),
                    Err(_) => failures.push(format!("{} ended with the panic above", plan.setup.name)),
                }
            }
            conclude(&reports, failures)
        }
    }
}

/// Starts again in a mount namespace, so that the small disks are seen by nobody else and end with the drill.
fn with_own_mounts(program: &std::path::Path) -> std::io::Error {
    let mut command = Command::new("unshare");
    if !rustix::process::geteuid().is_root() {
        command.args(["--map-current-user", "--keep-caps"]);
    }
    command.arg("--mount").arg(program).args(env::args_os().skip(1)).env(HAS_OWN_MOUNTS, "1").exec()
}

fn conclude(reports: &[Report], mut failures: Vec<String>) -> Result<()> {
    println!("{}", tables(reports));
    for report in reports {
        let about = |complaint| format!("{} with seed {}: {complaint}", report.setup.name, report.seed);
        failures.extend(report.complaints().into_iter().map(about));
    }
    ensure!(failures.is_empty(), "\n{}", failures.join("\n"));
    Ok(())
}
