//! One delivery outside a turn: before its first attempt, between attempts, and on its way to another queue.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::copies::{self, Epitaph};
use super::turn::Turn;
use super::{Admission, Consumer};
use crate::Message;
use crate::backoff::Backoff;
use crate::dedup::Mark;
use crate::message::headers;
use crate::publisher::Origin;
use crate::topology::{Declaration, dead_queue, retry_queue};

/// A copy that meets another's claim looks again after 10, 20, 40, 80 and 160 ms, and then goes round this
/// retry queue, so that waiting copies cannot fill the prefetch.
const LOOKS: u32 = 5;
pub(super) const WAIT_ROUND: Duration = Duration::from_secs(1);

/// What a job knows of the channel that delivered its message.
pub(super) struct Source {
    pub consumer: Arc<Consumer>,
    pub queue: String,
    /// No handler is to start any more.
    pub ending: CancellationToken,
    /// No ack can be sent any more, so the broker has the original back.
    pub closed: AtomicBool,
    /// How many jobs are pausing before a retry in place.
    pub resting: AtomicUsize,
}

/// What the session needs to know of a delivery when it is settled.
pub(super) struct Ticket {
    pub tag: u64,
    pub bytes: usize,
    pub lane: Option<String>,
}

/// What a job needs next. The first three are the usual way, which jobs go together.
pub(super) enum Next {
    Claim(Box<Turn>),
    Run(Box<Turn>),
    Mark(Box<Turn>),
    /// Any other wait, which the job does alone.
    Aside(BoxFuture<'static, Option<Next>>),
    /// The message is done, or a copy of it is confirmed in a retry or dead-letter queue.
    Ack(Ticket),
}

impl Next {
    /// The wait gives `None` when the delivery must be left unacked, for the broker to deliver again.
    pub fn aside(wait: impl Future<Output = Option<Self>> + Send + 'static) -> Self {
        Self::Aside(Box::pin(wait))
    }
}

/// How a turn has ended.
pub(super) enum Outcome {
    Done(Mark),
    Busy,
    Retry { attempts: u32, delay: Duration },
    Park { attempts: u32, reason: String },
}

pub(super) struct Job {
    pub from: Arc<Source>,
    pub message: Message,
    pub redelivered: bool,
    /// Attempts spent, as far as this copy knows.
    pub attempts: u32,
    looks: u32,
    ticket: Ticket,
}

impl Job {
    pub fn new(from: Arc<Source>, ticket: Ticket, message: Message, redelivered: bool) -> Self {
        let attempts = message.0.number_header(headers::ATTEMPTS).map_or(0, |count| count.min(1 << 20) as u32);
        Self { from, message, redelivered, attempts, looks: 0, ticket }
    }

    pub fn begin(mut self, admission: Admission, now: Instant) -> Next {
        let (key, is_anonymous) = match self.from.consumer.identify(&mut self.message) {
            Ok(identified) => identified,
            Err(reason) => return Next::aside(self.park(reason)),
        };
        // Without an ID the store cannot say whether an attempt started, so the broker's word is taken.
        self.redelivered &= is_anonymous;
        if let Some(millis) = self.message.0.number_header(headers::DELAY).filter(|_| !self.from.consumer.is_ordered) {
            let delay_left = Duration::from_millis(millis).min(self.from.consumer.ledger.retention);
            Next::aside(self.retry_later(delay_left))
        } else if copies::is_forgotten(&self.message) && self.message.header(headers::ALLOW_REPEAT).is_none() {
            Next::aside(self.refuse_replay())
        } else {
            Turn::begin(self, key, admission, now)
        }
    }

    pub fn follow_up(mut self, key: Arc<str>, outcome: Outcome) -> Next {
        let consumer = &self.from.consumer;
        let pause = match outcome {
            Outcome::Done(mark) => {
                return match mark.reply.and_then(|body| copies::reply(&self.message, body)) {
                    Some(reply) => Next::aside(self.send(reply, None)),
                    None => Next::Ack(self.ticket),
                };
            }
            Outcome::Park { attempts, reason } => return Next::aside(Self { attempts, ..self }.park(reason)),
            Outcome::Retry { attempts, delay } if !consumer.is_ordered => {
                return Next::aside(Self { attempts, ..self }.retry_later(delay));
            }
            Outcome::Retry { attempts, delay } => {
                (self.attempts, self.looks) = (attempts, 0);
                delay
            }
            Outcome::Busy if self.looks == LOOKS && !consumer.is_ordered => {
                return Next::aside(self.retry_later(WAIT_ROUND));
            }
            Outcome::Busy => {
                consumer.metrics.waits.increment(u64::from(self.looks == 0));
                self.looks += 1;
                (Duration::from_millis(5) * (1 << self.looks.min(8))).min(WAIT_ROUND)
            }
        };
        Next::aside(self.retry_in_place(key, pause))
    }

    async fn retry_in_place(self, key: Arc<str>, pause: Duration) -> Option<Next> {
        let again = async {
            self.from.resting.fetch_add(1, Ordering::Relaxed);
            sleep(pause).await;
            self.from.resting.fetch_sub(1, Ordering::Relaxed);
            self.from.consumer.admit().await
        };
        let admission = self.from.ending.run_until_cancelled(again).await?;
        Some(Turn::begin(self, key, admission, Instant::now()))
    }

    async fn retry_later(self, delay: Duration) -> Option<Next> {
        let consumer = &self.from.consumer;
        if self.from.closed.load(Ordering::Relaxed) {
            return None;
        }
        let (hop, delay_left) = copies::first_hop(delay, &consumer.settings.retry);
        let queue = retry_queue(&consumer.name, hop);
        let copy = copies::retry(&self.message, queue.name(), self.attempts, delay_left);
        self.send(copy, Some(queue)).await
    }

    async fn park(self, reason: String) -> Option<Next> {
        let (consumer, attempts) = (self.from.consumer.clone(), self.attempts);
        tracing::error!(queue = consumer.name, id = self.message.id(), attempts, reason, "a message is parked");
        let epitaph =
            Epitaph { source_queue: &self.from.queue, reason: &reason, attempts, retention: consumer.ledger.retention };
        let letter = copies::dead_letter(&self.message, dead_queue(&consumer.name).name(), &epitaph);
        self.send(letter, None).await.inspect(|_| consumer.metrics.parked())
    }

    async fn refuse_replay(self) -> Option<Next> {
        let consumer = &self.from.consumer;
        tracing::warn!(
            queue = consumer.name,
            id = self.message.id(),
            "a replay past the retention must be allowed explicitly"
        );
        consumer.metrics.parked();
        let letter = copies::copy(&self.message, dead_queue(&consumer.name).name(), true);
        self.send(letter, None).await
    }

    /// Sends until the broker confirms, or the channel ends. `queue` is declared first if it is new.
    async fn send(self, message: Message, queue: Option<Declaration>) -> Option<Next> {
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
        Some(Next::Ack(self.ticket))
    }
}
