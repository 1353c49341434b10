//! One delivery's turn: what follows from its claim, from its handler's answer and from its mark.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::sync::OwnedSemaphorePermit;
use tokio::time::Instant;

use super::delivery::Remedy;
use super::job::{Job, Next, Outcome, WAIT_ROUND};
use super::{Admission, Failure, Handled, Solitude, take};
use crate::dedup::{Claim, Found, History, Lease, Mark, Released, Rival, Vacancy, digest};

pub(super) struct Turn {
    pub job: Job,
    pub lease: Lease,
    /// What to write, once the handler has succeeded.
    pub mark: Mark,
    place: Option<OwnedSemaphorePermit>,
    paced: Option<OwnedSemaphorePermit>,
    /// Held until the outcome is in the store, so a crash repeats at most `concurrency` messages.
    slot: Option<OwnedSemaphorePermit>,
    alone: Option<Solitude>,
}

impl Turn {
    pub fn begin(job: Job, key: Arc<str>, admission: Admission, now: Instant) -> Next {
        let Admission { place, paced } = admission;
        let lease = job.from.consumer.ledger.propose(key, job.attempts, now);
        Next::Claim(Box::new(Self {
            job,
            lease,
            mark: Mark::default(),
            place: Some(place),
            paced,
            slot: None,
            alone: None,
        }))
    }

    fn end(self, outcome: Outcome) -> Next {
        self.job.follow_up(self.lease.key, outcome)
    }

    pub fn claimed(mut self: Box<Self>, found: Found) -> Next {
        self.paced = None;
        match self.lease.claimed(found) {
            Claim::Won => Next::Run(self),
            Claim::Done(mark) => self.duplicate(mark),
            Claim::Started => Next::aside(self.contend()),
        }
    }

    fn duplicate(self, mark: Mark) -> Next {
        let Job { from, message, attempts, .. } = &self.job;
        let differs = |known: &String| from.consumer.settings.check_bodies && digest(message.body()) != *known;
        if mark.body_digest.as_ref().is_some_and(differs) {
            let (attempts, reason) = (*attempts, "its key has been handled with a different body".into());
            return self.end(Outcome::Park { attempts, reason });
        }
        from.consumer.metrics.duplicate();
        self.end(Outcome::Done(mark))
    }

    async fn contend(self: Box<Self>) -> Option<Next> {
        match self.lease.rival(&self.job.from.ending).await? {
            Rival::Done(mark) => Some(self.duplicate(mark)),
            Rival::Busy => Some(self.end(Outcome::Busy)),
            Rival::Gone(vacancy) => self.take_over(vacancy).await,
        }
    }

    /// A crash counts against every handler that was running. So a message runs alone after its second, and before
    /// its last attempt, and is parked only for a crash that can have had no other cause.
    async fn take_over(mut self: Box<Self>, mut vacancy: Vacancy) -> Option<Next> {
        let from = self.job.from.clone();
        let History { attempts, crashes } = vacancy.history;
        let limit = from.consumer.settings.retry.len() as u32 + 1;
        let is_guilty = crashes >= 2 && attempts >= limit;
        let guilt = is_guilty.then(|| format!("the process died or froze {crashes} times while handling it"));
        let verdict = vacancy.verdict.take().or(guilt);
        if verdict.is_none() && (crashes >= 2 || (crashes == 1 && attempts + 1 >= limit)) {
            self.place = None;
            self.alone = Some(from.ending.run_until_cancelled(from.consumer.run_alone()).await?);
        }
        if !self.lease.take_over(vacancy, &from.consumer.runtime.stopping).await? {
            Some(self.end(Outcome::Busy))
        } else if let Some(reason) = verdict {
            self.release(Outcome::Park { attempts, reason }).await
        } else {
            Some(Next::Run(self))
        }
    }

    pub fn has_slot(&mut self) -> bool {
        if self.alone.is_none() && self.slot.is_none() {
            self.slot = self.job.from.consumer.slots.clone().try_acquire_owned().ok();
        }
        self.alone.is_some() || self.slot.is_some()
    }

    /// For a claim that has overtaken the mark before it.
    pub async fn await_slot(mut self: Box<Self>) -> Option<Next> {
        let from = &self.job.from;
        self.slot = from.ending.run_until_cancelled(take(&from.consumer.slots, 1)).await;
        Some(Next::Run(self))
    }

    /// For a claim that has waited for the store, and may have little of its lease left.
    pub async fn renew(mut self: Box<Self>) -> Option<Next> {
        Some(if self.lease.renew().await? { Next::Run(self) } else { self.end(Outcome::Busy) })
    }

    pub async fn undo(self: Box<Self>) -> Option<Next> {
        self.lease.undo().await.and(None)
    }

    /// For a handler that has failed during shutdown, which spends no attempt.
    async fn hand_back(self: Box<Self>) -> Option<Next> {
        self.lease.release(self.lease.history, Duration::ZERO).await.and(None)
    }

    pub fn ran(mut self: Box<Self>, answer: Result<Handled, Failure>, took: Duration) -> Next {
        let consumer = &self.job.from.consumer;
        consumer.metrics.handler_seconds.record(took);
        let Handled { reply, marked } = match answer {
            Ok(handled) => handled,
            Err(failure) => return self.failed(failure),
        };
        // The breaker must hear successes and failures in their order, so neither waits for the store.
        consumer.breaker.succeeded();
        self.mark = consumer.mark(&self.job.message, reply);
        self.place = None;
        if marked { self.done() } else { Next::Mark(self) }
    }

    pub fn marked(self: Box<Self>, found: Found) -> Next {
        if !self.lease.finished(&self.mark, found) {
            self.lost_lease();
        }
        self.done()
    }

    fn done(mut self) -> Next {
        self.job.from.consumer.metrics.done(&self.job.message);
        let mark = std::mem::take(&mut self.mark);
        self.end(Outcome::Done(mark))
    }

    fn failed(self: Box<Self>, Failure { reason, remedy }: Failure) -> Next {
        let consumer = &self.job.from.consumer;
        let (schedule, history) = (&consumer.settings.retry, self.lease.history);
        if remedy == Remedy::Abandon {
            return Next::aside(async { None });
        } else if remedy == Remedy::Park {
            return Next::aside(self.release(Outcome::Park { attempts: history.attempts + 1, reason }));
        } else if consumer.runtime.stopping.is_cancelled() {
            return Next::aside(self.hand_back());
        }
        tracing::warn!(
            queue = consumer.name,
            id = self.job.message.id(),
            attempt = history.attempts + 1,
            reason,
            "a handler failed"
        );
        let (attempts, scheduled) = match consumer.breaker.failed(&self.lease.key) {
            true => (history.attempts, Some(schedule.first().unwrap_or(&WAIT_ROUND))),
            false => (history.attempts + 1, schedule.get(history.attempts as usize)),
        };
        let outcome = match (scheduled, remedy) {
            (None, _) => Outcome::Park { attempts, reason },
            (Some(_), Remedy::RetryAfter(delay)) => {
                Outcome::Retry { attempts, delay: delay.min(consumer.ledger.retention / 2) }
            }
            (Some(&delay), _) => Outcome::Retry { attempts, delay },
        };
        Next::aside(self.release(outcome))
    }

    /// Records a retry, or wipes the count for a message that is parked. If the lease has passed to another
    /// attempt, that one decides, and this delivery is just a copy again.
    async fn release(self: Box<Self>, outcome: Outcome) -> Option<Next> {
        let (from, lease) = (&self.job.from, &self.lease);
        let is_closed = from.closed.load(Ordering::Relaxed);
        let released = match &outcome {
            &Outcome::Retry { attempts, delay } => {
                // Where no retry queue keeps the time, the store does.
                let delay = if from.consumer.is_ordered || is_closed { delay } else { Duration::ZERO };
                lease.release(History { attempts, ..lease.history }, delay).await?
            }
            // The broker has the original back, and with its count wiped that would run again.
            Outcome::Park { attempts, reason } if is_closed => return lease.condemn(*attempts, reason).await.and(None),
            _ => lease.release(History::default(), Duration::ZERO).await?,
        };
        if released != Released::Yes {
            self.lost_lease();
        }
        if released == Released::Superseded {
            return Some(self.end(Outcome::Busy));
        }
        if matches!(outcome, Outcome::Retry { .. }) {
            from.consumer.metrics.retried();
        }
        Some(self.end(outcome))
    }

    fn lost_lease(&self) {
        let consumer = &self.job.from.consumer;
        consumer.metrics.lost_leases.increment(1);
        tracing::warn!(
            queue = consumer.name,
            id = self.job.message.id(),
            "a handler outlived its lease; another may have run too"
        );
    }
}
