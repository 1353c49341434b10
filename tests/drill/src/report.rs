//! The outcome of a run, and the Markdown tables of several.

use std::time::Duration;

use clap::ValueEnum;

use crate::{Fault, Setup, Verdict};

#[derive(Debug)]
pub struct Recovery {
    pub fault: Fault,
    pub took: Duration,
    pub limit: Duration,
    /// Processes of ours that ended by themselves, and had to be started again.
    pub restarts: usize,
}

/// The outcome of one run.
#[derive(Debug)]
pub struct Report {
    /// What was drilled.
    pub setup: Setup,
    /// The seed that repeats its faults.
    pub seed: u64,
    /// The checker's counts.
    pub verdict: Verdict,
    pub(crate) recoveries: Vec<Recovery>,
    pub(crate) elapsed: Duration,
}

impl Report {
    pub(crate) fn late(&self) -> impl Iterator<Item = &Recovery> {
        self.recoveries.iter().filter(|recovery| recovery.took > recovery.limit || recovery.restarts > 0)
    }

    /// How many processes of ours ended though nothing killed them.
    pub fn restarts(&self) -> usize {
        self.recoveries.iter().map(|recovery| recovery.restarts).sum()
    }

    /// What went against expectation. The control is expected to fail the check.
    pub fn complaints(&self) -> Vec<String> {
        match (self.setup.is_control, self.verdict.is_clean()) {
            (true, true) => vec!["the checker found nothing wrong with the control".into()],
            (true, false) => Vec::new(),
            _ => self.verdict.examples.iter().cloned().chain(self.late().map(|late| format!("{late:.1?}"))).collect(),
        }
    }
}

fn row(title: &str, cells: impl Iterator<Item = String>) -> String {
    format!("| {title} | {} |\n", cells.collect::<Vec<_>>().join(" | "))
}

fn head(title: &str, reports: &[&Report]) -> String {
    row(title, reports.iter().map(|report| report.setup.name.into())) + "|---|" + &"--:|".repeat(reports.len()) + "\n"
}

/// The counts, and the slowest recovery from each fault, with a column for each run.
pub fn tables(reports: &[Report]) -> String {
    type Count = fn(&Report) -> usize;
    let counts: [(&str, Count); 12] = [
        ("faults", |report| report.recoveries.len()),
        ("orders accepted", |report| report.verdict.accepted),
        ("orders a second", |report| (report.verdict.accepted as f64 / report.elapsed.as_secs_f64()) as usize),
        ("**lost**", |report| report.verdict.lost),
        ("**stuck**", |report| report.verdict.stuck),
        ("**out of order**", |report| report.verdict.out_of_order),
        ("**rolled back, yet handled**", |report| report.verdict.invented),
        ("**repeated, unexplained or untold**", |report| report.verdict.repeated),
        ("repeated in the gap, and told", |report| report.verdict.repeated_and_told),
        ("repeated because Redis lost the write", |report| report.verdict.forgotten_by_redis),
        ("deleted with a queue or binding", |report| report.verdict.deleted),
        ("restarts of ours", Report::restarts),
    ];
    let mut reports: Vec<_> = reports.iter().collect();
    let mut text = head("", &reports);
    for (title, count) in counts {
        text += &row(title, reports.iter().map(|report| count(report).to_string()));
    }
    reports.retain(|report| !report.setup.is_control);
    text += &format!("\n{}", head("Slowest recovery, in seconds", &reports));
    for fault in Fault::value_variants() {
        let slowest = |report: &&Report| {
            report.recoveries.iter().filter(|recovery| recovery.fault == *fault).map(|recovery| recovery.took).max()
        };
        if reports.iter().any(|report| slowest(report).is_some()) {
            let cell =
                |took: Option<Duration>| took.map(|took| format!("{:.1}", took.as_secs_f64())).unwrap_or_default();
            text += &row(&fault.name(), reports.iter().map(slowest).map(cell));
        }
    }
    text
}
