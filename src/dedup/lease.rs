//! Claiming an ID, keeping the claim, and ending it. Every wait gives `None` if it gave up on the store.
//!
//! A `0` outlives its lease on purpose: the lease has lapsed once the key has only the retention left to live,
//! which needs no clock but the store's, and the `0` that remains shows that an attempt started.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use tokio::time::{Instant, sleep_until, timeout_at};
use tokio_util::sync::CancellationToken;

use super::record::{self, History, Mark, Record};
use super::{Action, Entry, Found, Pipeline, Step};

/// For a swap that does not depend on the time left.
const ANY_TIME: Duration = Duration::from_millis(1 << 52);

/// One subscription's part of the store.
pub(crate) struct Ledger {
    pub pipeline: Pipeline,
    pub lease: Duration,
    pub retention: Duration,
    prefix: String,
    process: String,
    /// How many claims this process has made, and room for the values of the next ones.
    claims: Mutex<(u64, BytesMut)>,
}

/// What a claim has found.
pub(crate) enum Claim {
    Won,
    Done(Mark),
    /// Another attempt's `0`.
    Started,
}

/// What has become of that other attempt.
pub(crate) enum Rival {
    Done(Mark),
    /// Another attempt is running, or the next one is not due.
    Busy,
    /// An earlier attempt has ended without success, and its key can be taken over.
    Gone(Vacancy),
}

pub(crate) struct Vacancy {
    /// Includes the earlier attempt.
    pub history: History,
    pub verdict: Option<String>,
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
        let claims = Mutex::new((0, BytesMut::with_capacity(4096)));
        Self { pipeline, lease, retention, prefix: record::prefix(subscription), process, claims }
    }

    pub fn key(&self, id: &str) -> Arc<str> {
        record::key(&self.prefix, id)
    }

    /// A lease that is still to be claimed. `attempts` is what the message itself says it has spent.
    pub fn propose(self: &Arc<Self>, key: Arc<str>, attempts: u32, now: Instant) -> Lease {
        let history = History { attempts, crashes: 0 };
        Lease { ledger: self.clone(), key, value: self.owned(history), history, is_takeover: false, since: now }
    }

    fn owned(&self, history: History) -> Bytes {
        let (count, buffer) = &mut *self.claims.lock().unwrap();
        *count += 1;
        record::started(buffer, Some((&self.process, *count)), history, self.retention)
    }
}

pub(crate) struct Lease {
    ledger: Arc<Ledger>,
    pub key: Arc<str>,
    /// What the store holds while this lease is ours.
    pub value: Bytes,
    pub history: History,
    pub is_takeover: bool,
    /// No later than when the store last started the lease.
    since: Instant,
}

impl Lease {
    pub fn claim(&self) -> Step {
        self.step(Action::Claim { value: self.value.clone(), keep: self.full_life() })
    }

    pub fn claimed(&self, found: Found) -> Claim {
        // A claim that was sent twice meets its own value.
        match found.entry.filter(|entry| entry.value != self.value).map(|entry| Record::read(&entry.value)) {
            None => Claim::Won,
            Some(Record::Done(mark)) => Claim::Done(mark),
            Some(Record::Started(_)) => Claim::Started,
        }
    }

    /// Looks closer at the attempt that a claim has met.
    pub async fn rival(&self, give_up: &CancellationToken) -> Option<Rival> {
        let Some(Entry { value, remaining }) = self.apply(Action::Read, Some(give_up)).await? else {
            return Some(Rival::Busy);
        };
        Some(match Record::read(&value) {
            Record::Done(mark) => Rival::Done(mark),
            Record::Started(start) if remaining.is_some_and(|left| left <= start.retention) => {
                let crashed = u32::from(start.owned);
                let history = History {
                    attempts: start.history.attempts.max(self.history.attempts).saturating_add(crashed),
                    crashes: start.history.crashes.saturating_add(crashed),
                };
                Rival::Gone(Vacancy { history, verdict: start.verdict, value, retention: start.retention })
            }
            Record::Started(_) => Rival::Busy,
        })
    }

    /// False if another copy was quicker.
    pub async fn take_over(&mut self, vacancy: Vacancy, give_up: &CancellationToken) -> Option<bool> {
        let Vacancy { history, value: expected, retention: at_most, .. } = vacancy;
        (self.value, self.history) = (self.ledger.owned(history), history);
        (self.is_takeover, self.since) = (true, Instant::now());
        let swap = Action::Swap { expected, at_most, value: self.value.clone(), keep: self.full_life() };
        let found = self.apply(swap.clone(), Some(give_up)).await?;
        Some(swap.writes(found.as_ref()).is_some() || found.is_some_and(|found| found.value == self.value))
    }

    pub fn renewal_due(&self) -> Instant {
        self.since + self.ledger.lease / 3
    }

    /// False if the lease has passed to another.
    pub async fn renew(&mut self) -> Option<bool> {
        let asked_at = Instant::now();
        let found = self.swap(self.value.clone(), self.full_life()).await?;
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

    /// Writes `1` whoever owns the key, because the effect has happened.
    pub fn finish(&self, mark: &Mark) -> Step {
        self.step(Action::Put { value: mark.value(), keep: self.ledger.retention })
    }

    /// False if the lease had been lost.
    pub fn finished(&self, mark: &Mark, found: Found) -> bool {
        found.entry.is_some_and(|entry| entry.value == self.value || (found.resent && entry.value == mark.value()))
    }

    /// Ends an attempt that did not succeed. No copy can take over before `delay` has passed.
    pub async fn release(&self, history: History, delay: Duration) -> Option<Released> {
        self.leave(record::released(history, self.ledger.retention, None), delay).await
    }

    /// Ends an attempt with the word that the next copy is to be parked.
    pub async fn condemn(&self, attempts: u32, reason: &str) -> Option<Released> {
        let history = History { attempts, ..self.history };
        self.leave(record::released(history, self.ledger.retention, Some(reason)), Duration::ZERO).await
    }

    async fn leave(&self, released: Bytes, delay: Duration) -> Option<Released> {
        Some(match self.swap(released.clone(), self.ledger.retention + delay).await? {
            Some(found) if found.value == self.value || found.value == released => Released::Yes,
            Some(_) => Released::Superseded,
            None => Released::Forgotten,
        })
    }

    /// Ends a lease whose handler never started, leaving no more trace than there was before.
    pub async fn undo(&self) -> Option<()> {
        match self.is_takeover {
            true => self.release(self.history, Duration::ZERO).await.map(drop),
            false => self.swap(Bytes::new(), Duration::ZERO).await.map(drop),
        }
    }

    fn full_life(&self) -> Duration {
        self.ledger.lease + self.ledger.retention
    }

    async fn swap(&self, value: Bytes, keep: Duration) -> Option<Option<Entry>> {
        self.apply(Action::Swap { expected: self.value.clone(), at_most: ANY_TIME, value, keep }, None).await
    }

    async fn apply(&self, action: Action, give_up: Option<&CancellationToken>) -> Option<Option<Entry>> {
        Some(self.ledger.pipeline.step(self.step(action), give_up).await?.entry)
    }

    fn step(&self, action: Action) -> Step {
        Step { key: self.key.clone(), action }
    }
}
