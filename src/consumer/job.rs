//! One delivery, from its claim to the point where it may be acked.
//!
//! Every step gives `None` when the delivery must be left unacked, for the broker to deliver again.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, SetOnce};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::copies::{self, Epitaph};
use super::delivery::{Attempt, Remedy};
use super::run::run_handler;
use super::{Consumer, Failure, Handled};
use crate::Message;
use crate::backoff::Backoff;
use crate::dedup::{Claim, History, Lease, Mark, Released, digest};
use crate::message::headers;
use crate::publisher::Origin;
use crate::topology::{Declaration, dead_queue, retry_queue};

/// A copy that meets another's claim looks again after 10, 20, 40, 80 and 160 ms, and then goes round this
/// retry queue, so that waiting copies cannot fill the prefetch.
const LOOKS: u32 = 5;
const WAIT_ROUND: Duration = Duration::from_secs(1);

/// What a job knows of the channel that delivered its message.
pub(super) struct Source {
    pub consumer: Arc<Consumer>,
    pub queue: String,
    /// No handler is to start any more.
    pub ending: Arc<CancellationToken>,
    /// No ack can be sent any more, so the broker has the original back.
    pub closed: AtomicBool,
}

pub(super) struct Job {
    pub from: Arc<Source>,
    pub message: Message,
    pub redelivered: bool,
}

enum Outcome {
    Done(Mark),
    Busy,
    Retry { attempts: u32, delay: Duration },
    Park { attempts: u32, reason: String },
}

impl Job {
    /// `Some` once the message is done, or a copy of it is confirmed in a retry or dead-letter queue.
    pub async fn settle(mut self, slot: OwnedSemaphorePermit) -> Option<()> {
        let attempts = self.message.0.number_header(headers::ATTEMPTS).map_or(0, |count| count.min(1 << 20) as u32);
        let (key, is_anonymous) = match self.from.consumer.identify(&mut self.message) {
            Ok(identified) => identified,
            Err(reason) => {
                drop(slot);
                return Box::pin(self.park(attempts, &reason)).await;
            }
        };
        // Without an ID the store cannot say whether an attempt started, so the broker's word is taken.
        self.redelivered &= is_anonymous;
        let forgotten = copies::is_forgotten(&self.message);
        let delay = self.message.0.number_header(headers::DELAY).filter(|_| !self.from.consumer.is_ordered);
        if delay.is_some() || (forgotten && self.message.header(headers::ALLOW_REPEAT).is_none()) {
            drop(slot);
            return Box::pin(self.put_back(attempts, delay)).await;
        }
        match self.attempt(&key, attempts, slot).await? {
            Outcome::Done(Mark { reply: None, .. }) => Some(()),
            outcome => Box::pin(self.follow_up(&key, attempts, outcome)).await,
        }
    }

    /// For a message that came out of a retry queue with time still to wait, or a replay that was not allowed.
    async fn put_back(&self, attempts: u32, delay_millis: Option<u64>) -> Option<()> {
        let consumer = &self.from.consumer;
        if let Some(millis) = delay_millis {
            return self.retry_later(attempts, Duration::from_millis(millis).min(consumer.ledger.retention)).await;
        }
        tracing::warn!(
            queue = consumer.name,
            id = self.message.id(),
            "a replay past the retention must be allowed explicitly"
        );
        consumer.metrics.parked();
        let queue = dead_queue(&consumer.name);
        self.send(copies::copy(&self.message, queue.name(), true), None).await
    }

    async fn follow_up(&self, key: &Arc<str>, mut attempts: u32, mut outcome: Outcome) -> Option<()> {
        let consumer = &self.from.consumer;
        let mut looks = 0;
        loop {
            let pause = match outcome {
                Outcome::Done(mark) => {
                    let Some(reply) = mark.reply.and_then(|body| copies::reply(&self.message, body)) else {
                        return Some(());
                    };
                    return self.send(reply, None).await;
                }
                Outcome::Park { attempts, reason } => return self.park(attempts, &reason).await,
                Outcome::Retry { attempts, delay } if !consumer.is_ordered => {
                    return self.retry_later(attempts, delay).await;
                }
                Outcome::Retry { attempts: spent, delay } => {
                    (attempts, looks) = (spent, 0);
                    delay
                }
                Outcome::Busy if looks == LOOKS && !consumer.is_ordered => {
                    return self.retry_later(attempts, WAIT_ROUND).await;
                }
                Outcome::Busy => {
                    consumer.metrics.waits.increment(u64::from(looks == 0));
                    looks += 1;
                    (Duration::from_millis(5) * (1 << looks.min(8))).min(WAIT_ROUND)
                }
            };
            let again = async {
                sleep(pause).await;
                consumer.admit().await
            };
            let slot = self.from.ending.run_until_cancelled(again).await?;
            outcome = self.attempt(key, attempts, slot).await?;
        }
    }

    /// The slot is held until the outcome is in the store, so a crash repeats at most `concurrency` messages.
    async fn attempt(&self, key: &Arc<str>, attempts: u32, slot: OwnedSemaphorePermit) -> Option<Outcome> {
        let (consumer, ending) = (&self.from.consumer, &self.from.ending);
        match consumer.ledger.claim(key, attempts, ending).await? {
            Claim::Won(lease) => self.run(lease).await,
            Claim::Busy => Some(Outcome::Busy),
            Claim::Done(mark) if mark.body_digest.as_ref().is_some_and(|known| self.differs_from(known)) => {
                Some(Outcome::Park { attempts, reason: "its key has been handled with a different body".into() })
            }
            Claim::Done(mark) => {
                consumer.metrics.duplicate();
                Some(Outcome::Done(mark))
            }
            Claim::Vacant(vacancy) => {
                Box::pin(async {
                    // A crash counts against every handler that was running. So a message runs alone after its second,
                    // and before its last attempt, and is parked only for a crash that can have had no other cause.
                    let History { attempts, crashes } = vacancy.history;
                    let limit = consumer.settings.retry.len() as u32 + 1;
                    let is_guilty = crashes >= 2 && attempts >= limit;
                    let _alone = match !is_guilty && (crashes >= 2 || (crashes == 1 && attempts + 1 >= limit)) {
                        true => Some(ending.run_until_cancelled(consumer.run_alone(slot)).await?),
                        false => None,
                    };
                    match consumer.ledger.take_over(key, vacancy, ending).await? {
                        None => Some(Outcome::Busy),
                        Some(lease) if is_guilty => {
                            let reason = format!("the process died or froze {crashes} times while handling it");
                            self.release(lease, Outcome::Park { attempts, reason }).await
                        }
                        Some(lease) => self.run(lease).await,
                    }
                })
                .await
            }
        }
    }

    fn differs_from(&self, body_digest: &str) -> bool {
        self.from.consumer.settings.check_bodies && digest(self.message.body()) != body_digest
    }

    async fn run(&self, mut lease: Lease<'_>) -> Option<Outcome> {
        let consumer = &self.from.consumer;
        let mut started = Instant::now();
        // A claim that waited for the store may have little of its lease left.
        while started >= lease.renewal_due() && !self.from.ending.is_cancelled() {
            if !Box::pin(lease.renew()).await? {
                return Some(Outcome::Busy);
            }
            started = Instant::now();
        }
        if self.from.ending.is_cancelled() {
            return Box::pin(lease.undo()).await.and(None);
        }
        let attempt = Arc::new(Attempt {
            consumer: consumer.clone(),
            message: self.message.clone(),
            key: lease.key.clone(),
            #[cfg(any(feature = "sqlite", feature = "postgres"))]
            claim: lease.value.clone(),
            number: lease.history.attempts + 1,
            possible_repeat: lease.is_takeover
                || lease.history.attempts > 0
                || self.redelivered
                || copies::is_forgotten(&self.message),
            lease_lost: SetOnce::new(),
        });
        let ran = run_handler(&attempt, &mut lease, started).await;
        consumer.metrics.handler_seconds.record(started.elapsed());
        match ran {
            Ok(Handled { reply, marked }) => {
                // Before the mark is written, as a failure is noted before its release.
                consumer.breaker.succeeded();
                let mark = attempt.mark(reply);
                if !marked && !lease.finish(&mark).await? {
                    self.lost_lease();
                }
                consumer.metrics.done(&self.message);
                Some(Outcome::Done(mark))
            }
            Err(failure) => Box::pin(self.failed(lease, failure)).await,
        }
    }

    async fn failed(&self, lease: Lease<'_>, Failure { reason, remedy }: Failure) -> Option<Outcome> {
        let consumer = &self.from.consumer;
        let (schedule, history) = (&consumer.settings.retry, lease.history);
        if remedy == Remedy::Abandon {
            return None;
        } else if remedy == Remedy::Park {
            return self.release(lease, Outcome::Park { attempts: history.attempts + 1, reason }).await;
        } else if consumer.runtime.stopping.is_cancelled() {
            return lease.release(history, Duration::ZERO).await.and(None);
        }
        tracing::warn!(
            queue = consumer.name,
            id = self.message.id(),
            attempt = history.attempts + 1,
            reason,
            "a handler failed"
        );
        let (attempts, scheduled) = match consumer.breaker.failed(&lease.key) {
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
        self.release(lease, outcome).await
    }

    /// Records a retry, or wipes the count for a message that is parked. If the lease has passed to another
    /// attempt, that one decides, and this delivery is just a copy again.
    async fn release(&self, lease: Lease<'_>, outcome: Outcome) -> Option<Outcome> {
        let consumer = &self.from.consumer;
        let (history, delay) = match outcome {
            Outcome::Retry { attempts, delay } => {
                // Where no retry queue keeps the time, the store does.
                let in_store = consumer.is_ordered || self.from.closed.load(Ordering::Relaxed);
                (History { attempts, ..lease.history }, if in_store { delay } else { Duration::ZERO })
            }
            _ => (History::default(), Duration::ZERO),
        };
        let released = lease.release(history, delay).await?;
        if released != Released::Yes {
            self.lost_lease();
        }
        if released == Released::Superseded {
            return Some(Outcome::Busy);
        }
        if matches!(outcome, Outcome::Retry { .. }) {
            consumer.metrics.retried();
        }
        Some(outcome)
    }

    fn lost_lease(&self) {
        let consumer = &self.from.consumer;
        consumer.metrics.lost_leases.increment(1);
        tracing::warn!(
            queue = consumer.name,
            id = self.message.id(),
            "a handler outlived its lease; another may have run too"
        );
    }

    async fn retry_later(&self, attempts: u32, delay: Duration) -> Option<()> {
        let consumer = &self.from.consumer;
        if self.from.closed.load(Ordering::Relaxed) {
            return None;
        }
        let (hop, delay_left) = copies::first_hop(delay, &consumer.settings.retry);
        let queue = retry_queue(&consumer.name, hop);
        self.send(copies::retry(&self.message, queue.name(), attempts, delay_left), Some(queue)).await
    }

    /// The copy is made even if the channel has closed: the store has wiped the count, and a message that outlasts
    /// its channel every time would otherwise never be parked.
    async fn park(&self, attempts: u32, reason: &str) -> Option<()> {
        let consumer = &self.from.consumer;
        tracing::error!(queue = consumer.name, id = self.message.id(), attempts, reason, "a message is parked");
        let epitaph =
            Epitaph { source_queue: &self.from.queue, reason, attempts, retention: consumer.ledger.retention };
        self.send(copies::dead_letter(&self.message, dead_queue(&consumer.name).name(), &epitaph), None).await?;
        consumer.metrics.parked();
        Some(())
    }

    /// Sends until the broker confirms, or the channel ends. `queue` is declared first if it is new.
    async fn send(&self, message: Message, queue: Option<Declaration>) -> Option<()> {
        let consumer = &self.from.consumer;
        let publisher = &consumer.runtime.publisher;
        let mut backoff = Backoff::new();
        for tries in 0u64.. {
            let sent = async {
                if let Some(queue) = &queue {
                    consumer.ensure(queue).await.map_err(|error| crate::error::describe(&error))?;
                }
                publisher.send(message.clone(), Origin::Runtime).await.await.map_err(|error| error.to_string())
            };
            match sent.await {
                Ok(_) => break,
                Err(error) if tries == 0 => {
                    tracing::warn!(queue = consumer.name, id = message.id(), error, "a copy is held up")
                }
                Err(_) => {}
            }
            self.from.ending.run_until_cancelled(backoff.wait()).await?;
        }
        Some(())
    }
}
