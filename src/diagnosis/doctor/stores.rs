//! Whether the dedup store keeps its marks, and the outbox moves.

use std::time::Duration;

use humantime::format_duration;

use super::{Finding, Load};
use crate::bus::Access;
use crate::dedup::{Dedup, StoreReport};
use crate::diagnosis::{Checked, Deployment, given};
use crate::outbox::Outbox;
use crate::{DedupSource, Error, OutboxSource};

/// What Redis takes for a done key with a UUID.
const MARK_BYTES: f64 = 140.0;
/// The share of `maxmemory` past which too little is left for a busy day.
const NEARLY_FULL: f64 = 0.8;
/// Longer than a relay's takeover and a row's longest backoff together.
const STUCK_AFTER: Duration = Duration::from_secs(120);

/// The refusal that a service would meet at its start.
fn refusal<T>(check: &'static str, opened: Result<T, Error>) -> Option<Finding> {
    let Err(Error::Config(reason)) = opened else { return None };
    Some(Finding::problem(check, "a service would refuse to start on it", reason))
}

pub(super) async fn check_dedup(deployment: &Deployment, load: Load) -> Checked<Vec<Finding>> {
    let url = given(&deployment.dedup, "dedup URL")?;
    let dedup = Dedup::open(url).await?;
    let report = dedup.report().await?;
    let refused = refusal("dedup", DedupSource::from(url).open(Access::Existing).await);
    let mut findings = vec![match (refused, dedup.forget("", &["doctor"]).await) {
        (Some(refused), _) if report.eviction.is_none() => refused,
        (_, Err(error)) => Finding::of_gap("dedup", error.into()),
        (_, Ok(())) => Finding::ok("dedup", "it accepts writes"),
    }];
    let Some(used) = report.used_bytes else { return Ok(findings) };
    findings.push(match &report.eviction {
        Some(policy) => Finding::problem(
            "eviction",
            format!("when full, Redis evicts marks by {policy}, and their messages can be handled twice"),
            "set `maxmemory-policy noeviction`",
        ),
        None => Finding::ok("eviction", "Redis evicts no mark"),
    });
    findings.push(match report.forgets_on_restart {
        true => Finding::warning(
            "persistence",
            "a restart of Redis loses marks, and their messages can be handled twice",
            "run `CONFIG SET appendonly yes`, and put the same in redis.conf",
        ),
        false => Finding::ok("persistence", "Redis keeps an append-only file"),
    });
    findings.push(check_memory(&report, used as f64, load));
    Ok(findings)
}

fn check_memory(report: &StoreReport, used: f64, Load { per_second, retention }: Load) -> Finding {
    let megabytes = |bytes: f64| format!("{:.0} MB", (bytes / 1e6).ceil());
    let projected = per_second.map(|rate| rate * retention.as_secs_f64() * MARK_BYTES);
    let needed = projected.unwrap_or_default().max(used);
    let limit = report.limit_bytes.map(|bytes| bytes as f64);

    let of_limit = limit.map_or(" and has no maxmemory".into(), |limit| format!(" of {}", megabytes(limit)));
    let outlook =
        per_second.zip(projected).map_or("there is no rate of messages to project from".into(), |(rate, bytes)| {
            format!("{rate:.1} marks a second for {} take {}", format_duration(retention), megabytes(bytes))
        });
    let text = format!("Redis uses {}{of_limit}; {outlook}", megabytes(used));
    let raise = format!("raise `maxmemory` to {} or more, or shorten the retention", megabytes(needed * 1.5));
    match limit {
        None => {
            Finding::warning("memory", text, "set `maxmemory`, so that a full Redis pauses consumers and is not killed")
        }
        Some(limit) if needed >= limit => Finding::problem("memory", text, raise),
        Some(limit) if needed >= limit * NEARLY_FULL => Finding::warning("memory", text, raise),
        Some(_) if projected.is_none() => Finding::not_checked("memory", text),
        Some(_) => Finding::ok("memory", text),
    }
}

pub(super) async fn check_outbox(deployment: &Deployment) -> Checked<Vec<Finding>> {
    let url = given(&deployment.outbox, "outbox URL")?;
    let backlog = Outbox::open(url).await?.backlog().await?;
    let mut findings = Vec::from_iter(refusal("outbox", OutboxSource::from(url).open(Access::Existing).await));
    if backlog.parked > 0 {
        findings.push(Finding::problem(
            "outbox",
            format!("{} row(s) are parked, and will not be sent", backlog.parked),
            "see why with `ackord outbox list --parked`, mend the cause, and run `ackord outbox retry`",
        ));
    }
    if backlog.oldest > STUCK_AFTER {
        findings.push(Finding::problem(
            "outbox",
            format!("a row has been due for {}", format_duration(Duration::from_secs(backlog.oldest.as_secs()))),
            "see why with `ackord outbox list --older-than 2m`; a row with no error needs a relay and the broker",
        ));
    }
    if findings.is_empty() {
        findings.push(Finding::ok("outbox", format!("it holds {} row(s), none parked or overdue", backlog.rows)));
    }
    Ok(findings)
}
