//! Gathers one subscription's steps into batches, and repeats a batch until the store takes it.
//! That is all it takes to pause consuming while the store is down: no claim or mark returns.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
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

/// Steps that are applied, or given up on, together.
struct Request {
    steps: Vec<Step>,
    waiter: Waiter,
}

struct Waiter {
    count: usize,
    reply: oneshot::Sender<Vec<Found>>,
    give_up: Option<CancellationToken>,
}

pub(crate) struct Pipeline {
    requests: mpsc::UnboundedSender<Request>,
    /// The most steps in one request, and in one batch.
    pub batch_size: usize,
    pub healthy: watch::Receiver<bool>,
}

impl Pipeline {
    /// The task ends when the pipeline is dropped. The queue is bounded by the subscription's concurrency.
    pub fn new(store: Arc<dyn DedupStore>, subscription: String) -> (Self, impl Future<Output = ()>) {
        let (requests, mut incoming) = mpsc::unbounded_channel();
        let (health, healthy) = watch::channel(true);
        let batch_size = store.batch_size().max(1);
        let task = async move {
            let most_in_flight = STEPS_IN_FLIGHT.div_ceil(batch_size);
            let carrier = Carrier { metrics: StoreMetrics::new(&subscription), store, subscription, health };
            let (mut in_flight, mut next) = (FuturesUnordered::new(), None);
            loop {
                while in_flight.len() < most_in_flight
                    && let Some(Request { mut steps, waiter }) = next.take()
                {
                    let mut waiters = vec![waiter];
                    next = incoming.try_recv().ok();
                    while let Some(mut request) = next.take_if(|next| steps.len() + next.steps.len() <= batch_size) {
                        steps.append(&mut request.steps);
                        waiters.push(request.waiter);
                        next = incoming.try_recv().ok();
                    }
                    in_flight.push(carrier.carry(steps, waiters));
                }
                select! {
                    biased;
                    Some(()) = in_flight.next() => {}
                    request = incoming.recv(), if next.is_none() => match request {
                        None => return,
                        request => next = request,
                    }
                }
            }
        };
        (Self { requests, batch_size, healthy }, task)
    }

    /// Returns at once unless the last call failed; then, when the store takes writes again.
    pub async fn wait_for_store(&self) {
        if !*self.healthy.borrow() {
            let action = Action::Put { value: "0".into(), keep: Duration::from_secs(1) };
            self.step(Step { key: "ackord::probe".into(), action }, None).await;
        }
    }

    /// Gives what each step found; or `None` if the store is failing and `give_up` is cancelled, or the bus is gone.
    pub fn steps(
        &self,
        steps: Vec<Step>,
        give_up: Option<&CancellationToken>,
    ) -> impl Future<Output = Option<Vec<Found>>> + use<> {
        let (reply, found) = oneshot::channel();
        let waiter = Waiter { count: steps.len(), reply, give_up: give_up.cloned() };
        _ = self.requests.send(Request { steps, waiter });
        found.map(Result::ok)
    }

    pub async fn step(&self, step: Step, give_up: Option<&CancellationToken>) -> Option<Found> {
        self.steps(vec![step], give_up).await?.pop()
    }
}

struct Carrier {
    store: Arc<dyn DedupStore>,
    subscription: String,
    metrics: StoreMetrics,
    health: watch::Sender<bool>,
}

impl Carrier {
    async fn carry(&self, mut steps: Vec<Step>, mut waiters: Vec<Waiter>) {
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
                    let mut found = entries.into_iter().map(|entry| Found { entry, resent: backoff.is_some() });
                    for Waiter { count, reply, .. } in waiters {
                        _ = reply.send(found.by_ref().take(count).collect());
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
            let mut start = 0;
            waiters.retain(|Waiter { count, reply, give_up }| {
                let is_wanted = !reply.is_closed() && !give_up.as_ref().is_some_and(|token| token.is_cancelled());
                match is_wanted {
                    true => start += count,
                    false => drop(steps.drain(start..start + count)),
                }
                is_wanted
            });
        }
    }

    fn set_health(&self, healthy: bool) -> bool {
        self.metrics.up.set(u8::from(healthy));
        self.health.send_if_modified(|known| std::mem::replace(known, healthy) != healthy)
    }
}
