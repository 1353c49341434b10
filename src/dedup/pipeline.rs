//! Gathers one subscription's steps into batches, and repeats a batch until the store takes it.
//! That is all it takes to pause consuming while the store is down: no claim or mark returns.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::select;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{Action, DedupStore, Entry, Step};
use crate::backoff::Backoff;
use crate::error::describe;
use crate::telemetry::StoreMetrics;

/// Further batches keep the store busy while the first one's replies travel, up to about this many steps.
const STEPS_IN_FLIGHT: usize = 2048;

pub(crate) struct Found {
    pub entry: Option<Entry>,
    /// The step was sent more than once, so what it found may be its own write.
    pub resent: bool,
}

struct Waiter {
    reply: oneshot::Sender<Found>,
    give_up: Option<Arc<CancellationToken>>,
}

pub(crate) struct Pipeline {
    steps: mpsc::UnboundedSender<(Step, Waiter)>,
    pub healthy: watch::Receiver<bool>,
}

impl Pipeline {
    /// The task ends when the pipeline is dropped. The queue is bounded by the subscription's concurrency.
    pub fn new(store: Arc<dyn DedupStore>, subscription: String) -> (Self, impl Future<Output = ()>) {
        let (steps, mut incoming) = mpsc::unbounded_channel();
        let (health, healthy) = watch::channel(true);
        let task = async move {
            let size = store.batch_size().max(1);
            let most_in_flight = STEPS_IN_FLIGHT.div_ceil(size);
            let carrier = Carrier { metrics: StoreMetrics::new(&subscription), store, subscription, health };
            let (mut in_flight, mut waiting) = (FuturesUnordered::new(), Vec::new());
            loop {
                select! {
                    biased;
                    Some(()) = in_flight.next() => {}
                    count = incoming.recv_many(&mut waiting, size), if in_flight.len() < most_in_flight => match count {
                        0 => return,
                        _ => in_flight.push(carrier.carry(waiting.drain(..).unzip())),
                    }
                }
            }
        };
        (Self { steps, healthy }, task)
    }

    /// Returns at once unless the last call failed; then, when the store takes writes again.
    pub async fn wait_for_store(&self) {
        if !*self.healthy.borrow() {
            let action = Action::Put { value: "0".into(), keep: Duration::from_secs(1) };
            self.step(Step { key: "ackord::probe".into(), action }, None).await;
        }
    }

    /// `None` if the store is failing and `give_up` is cancelled, or the bus is gone.
    pub async fn step(&self, step: Step, give_up: Option<&Arc<CancellationToken>>) -> Option<Found> {
        let (reply, found) = oneshot::channel();
        self.steps.send((step, Waiter { reply, give_up: give_up.cloned() })).ok()?;
        found.await.ok()
    }
}

struct Carrier {
    store: Arc<dyn DedupStore>,
    subscription: String,
    metrics: StoreMetrics,
    health: watch::Sender<bool>,
}

impl Carrier {
    async fn carry(&self, (mut steps, mut waiters): (Vec<Step>, Vec<Waiter>)) {
        let mut backoff = None;
        while !steps.is_empty() {
            let started = Instant::now();
            match self.store.apply(&self.subscription, &steps).await {
                Ok(entries) => {
                    assert_eq!(entries.len(), steps.len(), "a dedup store answers every step");
                    self.metrics.seconds.record(started.elapsed());
                    if self.set_health(true) {
                        tracing::info!(queue = self.subscription, "consuming resumes");
                    }
                    for (waiter, entry) in waiters.into_iter().zip(entries) {
                        _ = waiter.reply.send(Found { entry, resent: backoff.is_some() });
                    }
                    return;
                }
                Err(error) => {
                    self.metrics.errors.increment(1);
                    if self.set_health(false) {
                        tracing::warn!(queue = self.subscription, error = describe(&error), "consuming is paused");
                    }
                }
            }
            backoff.get_or_insert_with(Backoff::new).wait().await;
            let wanted = |(_, waiter): &(Step, Waiter)| {
                !waiter.reply.is_closed() && !waiter.give_up.as_ref().is_some_and(|token| token.is_cancelled())
            };
            (steps, waiters) = steps.into_iter().zip(waiters).filter(wanted).unzip();
        }
    }

    fn set_health(&self, healthy: bool) -> bool {
        self.metrics.up.set(u8::from(healthy));
        self.health.send_if_modified(|known| std::mem::replace(known, healthy) != healthy)
    }
}
