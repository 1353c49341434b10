//! From a delivery to its ack: `session` reads a channel, `stages` moves its messages along, `job` and `turn` decide
//! each one's next step, and `run` runs the handler.

mod acks;
mod batch;
mod breaker;
mod builder;
pub(crate) mod copies;
pub(crate) mod delivery;
pub(crate) mod handler;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
mod inbox;
mod job;
mod lanes;
mod prefetch;
mod rate;
mod run;
mod session;
mod settings;
mod stages;
mod turn;
mod vigil;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::OptionFuture;
use tokio::sync::{Mutex, OwnedMutexGuard, OwnedSemaphorePermit, Semaphore, watch};
use tokio::task::coop::unconstrained;
use tokio::time::Instant;

pub(crate) use acks::Acks;
pub use batch::BatchResult;
pub use builder::SubscribeBuilder;
pub use delivery::{Delivery, Failure, Handled};
pub use handler::Next;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
pub use inbox::InboxHandler;

use crate::backoff::Backoff;
use crate::bus::Runtime;
use crate::dedup::{Ledger, Mark, digest};
use crate::error::describe;
use crate::link::{Channel, Move, first_to_answer};
use crate::telemetry::ConsumerMetrics;
use crate::topology::{Declaration, OnConflict, declare_all};
use crate::{Error, Message};
use breaker::Breaker;
use handler::{ByKind, Handler, KeyFunction};
use prefetch::Prefetch;
use rate::Rate;
use settings::Settings;
use vigil::Vigil;

/// A running subscription. Dropping this handle does not stop it.
#[derive(Clone)]
pub struct Subscriber(Arc<Consumer>);

impl Subscriber {
    /// Starts no more handlers, and gives the prefetched messages back to the broker, for other replicas.
    pub fn pause(&self) {
        self.0.paused.send_replace(true);
    }

    /// Goes on after [`pause`](Self::pause).
    pub fn resume(&self) {
        self.0.paused.send_replace(false);
    }

    /// The queues that it has declared: its own, its retry queues and its dead letters.
    pub async fn queues(&self) -> Vec<String> {
        let further = self.0.further_queues.lock().await;
        let queues =
            self.0.topology.iter().chain(&*further).filter(|declared| matches!(declared, Declaration::Queue { .. }));
        queues.map(|queue| queue.name().into()).collect()
    }
}

/// One of a subscription's queues.
struct Feed {
    name: String,
    priority: Option<i32>,
}

impl Feed {
    /// The consumer with the highest priority is a queue's active one. Each replica ranks the partitions in a
    /// random order of its own, which deals them out without any agreement.
    fn all(mut queues: Vec<String>) -> Vec<Self> {
        fastrand::shuffle(&mut queues);
        let is_partitioned = queues.len() > 1;
        let feed = |(name, rank)| Self { name, priority: is_partitioned.then(|| rank * 1000 + fastrand::i32(0..1000)) };
        queues.into_iter().zip(0..).map(feed).collect()
    }
}

/// What a subscription's channels and jobs share.
pub(crate) struct Consumer {
    name: String,
    is_ordered: bool,
    settings: Settings,
    handlers: ByKind<Handler>,
    dedup_keys: ByKind<KeyFunction>,
    ordering_keys: ByKind<KeyFunction>,
    /// The subscription's queues, its dead letters and the retry queues of its schedule.
    topology: Vec<Declaration>,
    is_declared: AtomicBool,
    /// Retry queues that were declared when first needed.
    further_queues: Mutex<Vec<Declaration>>,
    runtime: Arc<Runtime>,
    ledger: Arc<Ledger>,
    /// A job holds a place from its claim until its handler has succeeded, and a slot from the start of its handler
    /// until the outcome is in the store. So the next job's claim travels with its mark, and waits for it.
    places: Arc<Semaphore>,
    slots: Arc<Semaphore>,
    breaker: Breaker,
    rate: Option<Rate>,
    paused: watch::Sender<bool>,
    /// Queues without a working channel.
    interrupted: AtomicUsize,
    metrics: ConsumerMetrics,
}

/// Leave to claim a message.
struct Admission {
    place: OwnedSemaphorePermit,
    /// Under a rate limit, held until the claim is answered.
    paced: Option<OwnedSemaphorePermit>,
}

type Solitude = (OwnedMutexGuard<()>, OwnedSemaphorePermit, OwnedSemaphorePermit);

async fn take(permits: &Arc<Semaphore>, count: usize) -> OwnedSemaphorePermit {
    permits.clone().acquire_many_owned(count as u32).await.expect("it is never closed")
}

impl Consumer {
    pub fn is_ready(&self) -> bool {
        self.interrupted.load(Ordering::Relaxed) == 0 && *self.ledger.pipeline.healthy.borrow()
    }

    async fn open(&self, queue: &Feed, prefetch: u16) -> Result<Box<dyn Channel>, Error> {
        let on_conflict =
            if self.is_declared.load(Ordering::Relaxed) { OnConflict::LogAndGoOn } else { OnConflict::Fail };
        let mut channel = declare_all(&*self.runtime.publisher.link, &queue.name, &self.topology, on_conflict).await?;
        self.is_declared.store(true, Ordering::Relaxed);
        channel.consume(&queue.name, prefetch, queue.priority).await?;
        Ok(channel)
    }

    /// Nothing has failed, so nothing is declared.
    async fn open_moved(&self, wish: &Move, queue: &Feed, prefetch: u16) -> Result<Box<dyn Channel>, Error> {
        let mut channel = self.runtime.publisher.link.open_moved(&queue.name, wish).await?;
        channel.consume(&queue.name, prefetch, queue.priority).await?;
        Ok(channel)
    }

    /// `backoff` is given if the last channel failed, and `wish` if it was idle.
    async fn reopen(
        &self,
        queue: &Feed,
        prefetch: u16,
        backoff: Option<Duration>,
        wish: Option<Move>,
    ) -> Result<Box<dyn Channel>, Error> {
        tokio::time::sleep(backoff.unwrap_or_default()).await;
        // Deliveries that nothing can be done with would only count against the queue's limits.
        _ = self.paused.subscribe().wait_for(|paused| !paused).await;
        self.ledger.pipeline.wait_for_store().await;
        let attempt = || async {
            match &wish {
                Some(wish) => self.open_moved(wish, queue, prefetch).await,
                None => self.open(queue, prefetch).await,
            }
        };
        let channel = first_to_answer(&*self.runtime.publisher.link, attempt).await?;
        self.metrics.reconnects.increment(backoff.is_some().into());
        Ok(channel)
    }

    /// Consumes one queue until shutdown, on one channel after another.
    async fn consume(self: Arc<Self>, feed: Feed, mut first: Option<Box<dyn Channel>>) {
        let queue = &feed.name;
        let mut prefetch = Prefetch::new(self.settings.prefetch(self.is_ordered), self.settings.prefetch_bytes);
        let mut backoff = Backoff::new();
        // Someone else's queue may be deleted with its last consumer, or drop what is given back too often.
        let is_existing = self.topology.contains(&Declaration::ExistingQueue { name: queue.clone() });
        let may_move = self.runtime.publisher.link.is_to_cluster() && !is_existing;
        let (mut vigil, mut trouble) = (Vigil::new(may_move), None);
        self.note_trouble(queue, &mut trouble, first.is_none().then(|| "the broker is down".into()));
        loop {
            let delay = trouble.as_ref().map(|_| backoff.delay());
            let reopen = self.reopen(&feed, prefetch.count(), delay, vigil.next.take());
            let opened = match first.take() {
                Some(channel) => Ok(channel),
                None => match self.runtime.stopping.run_until_cancelled(reopen).await {
                    Some(opened) => opened,
                    None => return,
                },
            };
            let opened_at = Instant::now();
            let ended = match opened {
                Ok(channel) => {
                    self.note_trouble(queue, &mut trouble, None);
                    // The session polls many futures by hand, which tokio's budget would only make it poll twice.
                    unconstrained(session::run(&self, queue, channel, &mut prefetch, &mut vigil)).await
                }
                Err(error) => Err(error),
            };
            if opened_at.elapsed().as_secs() >= 1 {
                backoff = Backoff::new();
            }
            if ended.is_err() {
                vigil = Vigil::new(may_move);
            }
            self.note_trouble(queue, &mut trouble, ended.err().map(|error| describe(&error)));
        }
    }

    fn note_trouble(&self, queue: &str, known: &mut Option<String>, now: Option<String>) {
        match (&*known, &now) {
            (None, Some(_)) => _ = self.interrupted.fetch_add(1, Ordering::Relaxed),
            (Some(_), None) => _ = self.interrupted.fetch_sub(1, Ordering::Relaxed),
            _ => {}
        }
        if let Some(reason) = now.as_ref().filter(|_| *known != now) {
            tracing::warn!(queue, reason, "consuming is interrupted");
        }
        *known = now;
    }

    /// Waits for a free place, a closed breaker or a turn to probe, and the rate limit.
    async fn admit(&self) -> Admission {
        let place = take(&self.places, 1).await;
        self.breaker.pass().await;
        let paced = OptionFuture::from(self.rate.as_ref().map(|rate| rate.wait(&self.ledger.pipeline))).await;
        Admission { place, paced }
    }

    fn admit_now(&self) -> Option<Admission> {
        let is_free = self.rate.is_none() && self.breaker.is_closed();
        let place = is_free.then(|| self.places.clone().try_acquire_owned().ok())??;
        Some(Admission { place, paced: None })
    }

    /// Waits for the turn among the bus's subscriptions to run a suspect, and for every place and slot.
    async fn run_alone(&self) -> Solitude {
        let (turn, all) = (self.runtime.suspects.clone().lock_owned().await, self.settings.concurrency);
        (turn, take(&self.places, all).await, take(&self.slots, all).await)
    }

    fn mark(&self, message: &Message, reply: Option<Bytes>) -> Mark {
        Mark { body_digest: self.settings.check_bodies.then(|| digest(message.body())), reply }
    }

    fn handler_for(&self, message: &Message) -> Option<&Handler> {
        self.handlers.get(message, self.handlers.len() == 1)
    }

    fn key_from(&self, functions: &ByKind<KeyFunction>, message: &Message) -> Result<Option<String>, String> {
        let key = functions.get(message, self.handlers.len() == 1).map_or(Ok(None), |function| function(message))?;
        Ok(key.filter(|key| !key.is_empty()))
    }

    /// The message's key in the store, and whether its ID had to be made up. An error is a reason to park it.
    fn identify(&self, message: &mut Message) -> Result<(Arc<str>, bool), String> {
        if let Some(defect) = &message.0.rare.defect {
            return Err(defect.to_string());
        }
        let business_key = match self.key_from(&self.dedup_keys, message) {
            // The NUL may come from a property that a copy has a stand-in for, and both must get one key.
            Ok(Some(key)) if key.contains('\0') => {
                self.key_from(&self.dedup_keys, &message.clone().edit(crate::message::Parts::make_sendable))
            }
            other => other,
        };
        let business_key = business_key.map_err(|reason| crate::error::abridge(&reason))?;
        if let Some(id) = business_key.as_deref().or(message.senders_id()) {
            return Ok((self.ledger.key(id), false));
        }
        if !self.settings.allow_missing_id {
            return Err("it has no message ID, so a repeat could not be recognised; give the subscription a key \
                function with `dedup_key` (--dedup-field), or accept repeats with `allow_missing_id` \
                (--allow-missing-id)"
                .into());
        }
        let id = uuid::Uuid::now_v7().to_string();
        *message = message.clone().with_id(&id);
        Ok((self.ledger.key(&id), true))
    }

    /// In an ordered subscription, messages without a key share one lane.
    fn lane(&self, message: &Message) -> Option<String> {
        let key =
            || self.key_from(&self.ordering_keys, message).ok().flatten().or(message.ordering_key().map(Into::into));
        self.is_ordered.then(|| key().unwrap_or_default())
    }

    async fn ensure(&self, queue: &Declaration) -> Result<(), Error> {
        if !self.topology.contains(queue) {
            let mut declared = self.further_queues.lock().await;
            if !declared.contains(queue) {
                self.runtime.publisher.declare(std::slice::from_ref(queue)).await?;
                declared.push(queue.clone());
            }
        }
        Ok(())
    }
}
