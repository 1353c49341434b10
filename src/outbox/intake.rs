//! Puts messages into the outbox, many to a commit, and keeps count of what is there.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep, timeout};

use super::{NewRow, Outbox, RetryPolicy, RowState};
use crate::error::{abridge, describe};
use crate::publisher::{Diverted, Publisher, Refusal, Safe};
use crate::telemetry::OutboxMetrics;
use crate::{Error, PublishErrorKind};

const BATCH: usize = 2048;
const STORE_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct Intake {
    pub outbox: Outbox,
    pub policy: RetryPolicy,
    /// Tells this process's relay that a row has been, or is about to be, committed.
    pub wake: Notify,
    pub metrics: OutboxMetrics,
    /// Every row comes through here, so there is nothing to poll for.
    pub sole_writer: bool,
    limit: u64,
    /// The last count, plus what this process has added and less what it has relayed since.
    rows: AtomicU64,
}

impl Intake {
    pub fn new(outbox: Outbox, policy: RetryPolicy, limit: u64, sole_writer: bool) -> Self {
        Self {
            outbox,
            policy,
            wake: Notify::new(),
            metrics: OutboxMetrics::new(),
            sole_writer,
            limit,
            rows: AtomicU64::new(0),
        }
    }

    pub async fn run(self: Arc<Self>, publisher: Arc<Publisher>, mut diverted: mpsc::UnboundedReceiver<Diverted>) {
        let mut batch = Vec::new();
        while diverted.recv_many(&mut batch, BATCH).await > 0 {
            let rows: Vec<_> = batch.iter().map(|diverted| self.row(diverted)).collect();
            let stored = self.add(rows.len(), self.outbox.0.insert(&rows)).await.map_err(|error| describe(&error));
            for (outgoing, refusal) in batch.drain(..) {
                let verdict = match (&stored, refusal) {
                    (Ok(()), _) => Ok(Safe::Stored),
                    (Err(error), Some(Refusal { kind, reason })) => {
                        Err(Refusal::new(kind, format!("{reason}, and {error}")))
                    }
                    (Err(error), None) => Err(Refusal::new(PublishErrorKind::Outbox, error)),
                };
                outgoing.finish(verdict, &publisher.metrics);
            }
        }
    }

    fn row(&self, (outgoing, refusal): &Diverted) -> NewRow {
        let mut row = NewRow::of(&outgoing.message);
        if let Some(refusal) = refusal {
            row.error = Some(abridge(&refusal.to_string()));
            if let (attempts @ 1.., wait) = self.policy.after(0, refusal) {
                (row.state, row.attempts, row.wait) = (RowState::Retrying, attempts, wait.unwrap_or_default());
            }
        }
        row
    }

    /// Runs an insert of `count` rows, if they fit.
    pub async fn add(&self, count: usize, insert: impl Future<Output = Result<(), Error>>) -> Result<(), Error> {
        if self.rows.load(Ordering::Relaxed) >= self.limit {
            return Err(Error::store("outbox", format!("it is full, at its limit of {} rows", self.limit)));
        }
        within_deadline(insert).await.inspect_err(|_| self.metrics.errors.increment(1))?;
        self.rows.fetch_add(count as u64, Ordering::Relaxed);
        self.wake.notify_one();
        Ok(())
    }

    pub fn removed(&self, count: usize) {
        self.rows.update(Ordering::Relaxed, Ordering::Relaxed, |rows| rows.saturating_sub(count as u64));
    }

    /// Counting reads the whole table, so it gets a fiftieth of the time at most.
    pub async fn keep_count(self: Arc<Self>) {
        loop {
            let started = Instant::now();
            let pause = match within_deadline(self.outbox.backlog()).await {
                Ok(backlog) => {
                    self.rows.store(backlog.rows, Ordering::Relaxed);
                    self.metrics.show(backlog);
                    started.elapsed() * 50
                }
                Err(_) => {
                    self.metrics.errors.increment(1);
                    Duration::ZERO
                }
            };
            sleep(pause.clamp(Duration::from_secs(1), Duration::from_secs(60))).await;
        }
    }
}

pub(super) async fn within_deadline<T>(call: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let late = |_| Err(Error::store("outbox", format!("no answer in {STORE_TIMEOUT:?}")));
    timeout(STORE_TIMEOUT, call).await.unwrap_or_else(late)
}
