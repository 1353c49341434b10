//! `ackord doctor`

use std::time::Duration;

use ackord::diagnosis::{Finding, Load, Severity};
use anyhow::{Result, bail};

use crate::deployment::Parts;
use crate::terminal;

/// Check a deployment for what would lose, repeat or strand a message, and say how to fix it
///
/// What no URL was given for is "not checked". The exit code is 1 if there is a problem, and 0 for mere warnings.
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  ackord doctor --broker amqp://localhost --management http://localhost:15672 \\\n    \
    --dedup redis://localhost --outbox postgres://localhost/shop --per-second 200"
)]
pub struct Arguments {
    #[command(flatten)]
    parts: Parts,
    /// Project Redis's memory for this many deliveries a second, over all subscriptions [default: the present rate]
    #[arg(long, value_name = "N", value_parser = parse_rate)]
    per_second: Option<f64>,
    /// Project it for this retention [default: 24h]
    #[arg(long, value_name = "D", value_parser = humantime::parse_duration)]
    retention: Option<Duration>,
    /// Print JSON Lines
    #[arg(long)]
    json: bool,
}

fn parse_rate(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|rate| *rate > 0.0 && *rate <= 1e9).ok_or("write a number above 0, such as 200 or 0.5")
}

fn rows(finding: &Finding) -> impl Iterator<Item = [String; 3]> {
    let result = match finding.severity {
        Severity::Ok => "ok",
        Severity::NotChecked => "not checked",
        Severity::Warning => "WARNING",
        Severity::Problem => "PROBLEM",
    };
    let fix = finding.fix.as_ref().map(|fix| [String::new(), String::new(), format!("fix: {fix}")]);
    std::iter::once([finding.check.into(), result.into(), finding.text.clone()]).chain(fix)
}

pub async fn run(Arguments { parts, per_second, retention, json }: Arguments) -> Result<()> {
    let load = Load { per_second, retention: retention.unwrap_or(Load::default().retention) };
    let findings = parts.deployment().doctor(load).await;
    match json {
        true => findings.iter().try_for_each(|finding| terminal::print_json(&serde_json::to_value(finding)?))?,
        false => terminal::print_table(["CHECK", "RESULT", "FINDING"], findings.iter().flat_map(rows))?,
    }
    match findings.iter().filter(|finding| finding.severity == Severity::Problem).count() {
        0 => Ok(()),
        problems => bail!("{problems} problem(s) found"),
    }
}
