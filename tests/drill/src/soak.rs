//! A long run in which no process of ours restarts, to see whether anything grows.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::drill::{Drill, with_drill};
use crate::journal::Deed;
use crate::rig::Brokers;
use crate::{Plan, Report};

/// Short, so that marks expire as fast as they are made for most of the run.
const RETENTION: Duration = Duration::from_secs(60);
const SAMPLES_BETWEEN_FAULTS: usize = 10;
const BETWEEN_SAMPLES: Duration = Duration::from_secs(2);

/// A name, and the growth that is too small to mean anything.
type Gauge = (String, u64);

/// Runs for `time`, with the plan's faults in turn. Gives the run's report, a table of each gauge's median in each
/// quarter, and the gauges whose last quarter is more than a tenth above their second.
pub fn soak(plan: &Plan, time: Duration) -> Result<(Report, String, Vec<String>)> {
    let mut gauges = BTreeMap::<Gauge, [Vec<u64>; 4]>::new();
    let report = with_drill(plan, RETENTION, |drill| {
        let (started, mut faults) = (Instant::now(), plan.faults.iter().cycle());
        for samples in 1.. {
            drill.pass(BETWEEN_SAMPLES);
            let quarter @ 0..4 = (started.elapsed().div_duration_f64(time) * 4.0) as usize else { break };
            for (gauge, value) in sample(drill)? {
                gauges.entry(gauge).or_default()[quarter].push(value);
            }
            if samples % SAMPLES_BETWEEN_FAULTS == 0 {
                faults.next().into_iter().try_for_each(|fault| drill.strike(*fault))?;
            }
        }
        Ok(())
    })?;

    let mut table = String::from("| Median in each quarter | 1 | 2 | 3 | 4 |\n|---|--:|--:|--:|--:|\n");
    let mut growing = Vec::new();
    for ((name, noise), quarters) in gauges {
        let [first, second, third, last] = quarters.map(|mut values| {
            values.sort_unstable();
            values.get(values.len() / 2).copied().unwrap_or(0)
        });
        table += &format!("| {name} | {first} | {second} | {third} | {last} |\n");
        if last > second + (second / 10).max(noise) {
            growing.push(format!("{name} grew from {second} to {last}"));
        }
    }
    Ok((report, table, growing))
}

fn sample(drill: &mut Drill) -> Result<BTreeMap<Gauge, u64>> {
    let mut values = BTreeMap::new();
    let mut add = |name: String, noise, value| *values.entry((name, noise)).or_default() += value;
    let mut processes = Vec::new();
    for worker in &mut drill.crew.workers {
        processes.extend(worker.process.pid().map(|pid| (format!("{:?}s", worker.role).to_lowercase(), pid)));
        let is_count = |entry: &&crate::journal::Entry| entry.worker == worker.number && entry.deed == Deed::Tasks;
        let tasks = drill.progress.entries.iter().rfind(is_count).map_or(0, |entry| entry.order.number);
        add("tasks".into(), 20, tasks.into());
    }
    if let Brokers::Bundled(process, _) = &mut drill.rig.brokers {
        processes.extend(process.pid().map(|pid| ("broker".to_owned(), pid)));
    }
    for (name, pid) in processes {
        let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
        let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.split_whitespace().next());
        add(format!("memory of the {name}, KiB"), 1024, resident.unwrap_or_default().parse()?);
        add("file descriptors".into(), 4, fs::read_dir(format!("/proc/{pid}/fd"))?.count() as u64);
        add("threads".into(), 4, fs::read_dir(format!("/proc/{pid}/task"))?.count() as u64);
    }
    if let Some(redis) = &mut drill.rig.redis {
        add("Redis keys".into(), 0, redis.keys());
    }
    add("outbox rows".into(), u64::from(drill.plan.setup.rate) / 5, drill.operator.ids_in_outbox()?.len() as u64);
    // The bundled broker's log comes and goes in segments of this size.
    add("disk, KiB".into(), 32 << 10, drill.rig.disks.iter().map(|disk| bytes_in(&disk.path)).sum::<u64>() / 1024);
    Ok(values)
}

/// Files that go while they are being counted are left out.
fn bytes_in(folder: &Path) -> u64 {
    let size = |entry: fs::DirEntry| {
        let metadata = entry.metadata().ok()?;
        Some(if metadata.is_dir() { bytes_in(&entry.path()) } else { metadata.len() })
    };
    fs::read_dir(folder).into_iter().flatten().flatten().filter_map(size).sum()
}
