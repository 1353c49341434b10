//! Claiming an ID, keeping the claim, and ending it. Every method gives `None` if it gave up on the store.
//!
//! A `0` outlives its lease on purpose: the lease has lapsed once the key has only the retention left to live,
//! which needs no clock but the store's, and the `0` that remains shows that an attempt started.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, sleep_until, timeout_at};
use tokio_util::sync::CancellationToken;

use super::record::{self, History, Mark, Record};
use super::{Action, Entry, Pipeline, Step};

/// For a swap that does not depend on the time left.
const ANY_TIME: Duration = Duration::from_millis(1 << 52);

/// One subscription's part of the store.
pub(crate) struct Ledger {
    pub pipeline: Pipeline,
    pub lease: Duration,
    pub retention: Duration,
    prefix: String,
    process: String,
    claims: AtomicU64,
}

pub(crate) enum Claim<'a> {
    Won(Lease<'a>),
    Done(Mark),
    /// Another attempt is running, or the next one is not due.
    Busy,
    /// An earlier attempt has ended without success, and its key can be taken over.
    Vacant(Vacancy),
}

pub(crate) struct Vacancy {
    /// Includes the earlier attempt.
    pub history: History,
    value: Bytes,
    retention: Duration,
}

#[derive(PartialEq)]
pub(crate) enum Released {
    Yes,
    /// The store no longer had the key.
    Forgotten,
    /// Another attempt holds or has finished the message.
    Superseded,
}

impl Ledger {
    pub fn new(pipeline: Pipeline, subscription: &str, lease: Duration, retention: Duration) -> Self {
        let process = format!("{:012x}-", uuid::Uuid::now_v7().as_u128() & ((1 << 48) - 1));
        Self { pipeline, lease, retention, prefix: record::prefix(subscription), process, claims: AtomicU64::new(0) }
    }

    pub fn key(&self, id: &str) -> Arc<str> {
        record::key(&self.prefix, id)
    }

    /// `attempts` is what the message itself says it has spent.
    pub async fn claim(&self, key: &Arc<str>, attempts: u32, give_up: &Arc<CancellationToken>) -> Option<Claim<'_>> {
        let lease = self.new_lease(key, History { attempts, crashes: 0 }, false);
        let claim = Action::Claim { value: lease.value.clone(), keep: self.lease + self.retention };
        let found = match self.step(key, claim, Some(give_up)).await? {
            // A claim that was sent twice meets its own value.
            Some(found) if found.value != lease.value => found,
            _ => return Some(Claim::Won(lease)),
        };
        if let Record::Done(mark) = Record::read(&found.value) {
            return Some(Claim::Done(mark));
        }
        let Some(Entry { value, remaining }) = self.step(key, Action::Read, Some(give_up)).await? else {
            return Some(Claim::Busy);
        };
        Some(match Record::read(&value) {
            Record::Done(mark) => Claim::Done(mark),
            Record::Started(start) if remaining.is_some_and(|left| left <= start.retention) => {
                let crashed = u32::from(start.owned);
                let history = History {
                    attempts: start.history.attempts.max(attempts).saturating_add(crashed),
                    crashes: start.history.crashes.saturating_add(crashed),
                };
                Claim::Vacant(Vacancy { history, value, retention: start.retention })
            }
            Record::Started(_) => Claim::Busy,
        })
    }

    /// The inner `None` means that another copy was quicker.
    pub async fn take_over(
        &self,
        key: &Arc<str>,
        vacancy: Vacancy,
        give_up: &Arc<CancellationToken>,
    ) -> Option<Option<Lease<'_>>> {
        let lease = self.new_lease(key, vacancy.history, true);
        let (value, keep) = (lease.value.clone(), self.lease + self.retention);
        let swap = Action::Swap { expected: vacancy.value, at_most: vacancy.retention, value, keep };
        let found = self.step(key, swap.clone(), Some(give_up)).await?;
        let won = swap.writes(found.as_ref()).is_some() || found.is_some_and(|found| found.value == lease.value);
        Some(won.then_some(lease))
    }

    fn new_lease(&self, key: &Arc<str>, history: History, is_takeover: bool) -> Lease<'_> {
        let owner = (&*self.process, self.claims.fetch_add(1, Ordering::Relaxed));
        let value = record::started(Some(owner), history, self.retention);
        Lease { ledger: self, key: key.clone(), value, history, is_takeover, since: Instant::now() }
    }

    async fn step(
        &self,
        key: &Arc<str>,
        action: Action,
        give_up: Option<&Arc<CancellationToken>>,
    ) -> Option<Option<Entry>> {
        Some(self.pipeline.step(Step { key: key.clone(), action }, give_up).await?.entry)
    }
}

pub(crate) struct Lease<'a> {
    ledger: &'a Ledger,
    pub key: Arc<str>,
    /// What the store holds while this lease is ours.
    pub value: Bytes,
    pub history: History,
    pub is_takeover: bool,
    /// No later than when the store last started the lease.
    since: Instant,
}

impl Lease<'_> {
    pub fn renewal_due(&self) -> Instant {
        self.since + self.ledger.lease / 3
    }

    /// False if the lease has passed to another.
    pub async fn renew(&mut self) -> Option<bool> {
        let asked_at = Instant::now();
        let found = self.swap(self.value.clone(), self.ledger.lease + self.ledger.retention).await?;
        self.since = asked_at;
        Some(found.is_some_and(|found| found.value == self.value))
    }

    /// Renews until the lease is lost, or may be because the store has not answered in time.
    pub async fn keep(&mut self) {
        loop {
            sleep_until(self.renewal_due()).await;
            if timeout_at(self.since + self.ledger.lease, self.renew()).await != Ok(Some(true)) {
                return;
            }
        }
    }

    /// Writes `1` whoever owns the key, because the effect has happened. False if the lease had been lost.
    pub async fn finish(self, mark: &Mark) -> Option<bool> {
        let value = mark.value();
        let put = Action::Put { value: value.clone(), keep: self.ledger.retention };
        let found = self.ledger.pipeline.step(Step { key: self.key, action: put }, None).await?;
        Some(found.entry.is_some_and(|entry| entry.value == self.value || (found.resent && entry.value == value)))
    }

    /// Ends an attempt that did not succeed. No copy can take over before `delay` has passed.
    pub async fn release(self, history: History, delay: Duration) -> Option<Released> {
        let released = record::started(None, history, self.ledger.retention);
        Some(match self.swap(released.clone(), self.ledger.retention + delay).await? {
            Some(found) if found.value == self.value || found.value == released => Released::Yes,
            Some(_) => Released::Superseded,
            None => Released::Forgotten,
        })
    }

    /// Ends a lease whose handler never started, leaving no more trace than there was before.
    pub async fn undo(self) -> Option<()> {
        match self.is_takeover {
            true => {
                let history = self.history;
                self.release(history, Duration::ZERO).await.map(drop)
            }
            false => self.swap(Bytes::new(), Duration::ZERO).await.map(drop),
        }
    }

    async fn swap(&self, value: Bytes, keep: Duration) -> Option<Option<Entry>> {
        self.ledger
            .step(&self.key, Action::Swap { expected: self.value.clone(), at_most: ANY_TIME, value, keep }, None)
            .await
    }
}
