//! Describing a subscription and starting it.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde::Serialize;
use tokio::sync::{Mutex, Semaphore, watch};

use super::breaker::Breaker;
use super::handler::{ByKind, Handler, KeyFunction, Middleware, handler, key_function, middleware};
use super::rate::{Rate, RateLimit};
use super::{BatchResult, Consumer, Delivery, Failure, Feed, Handled, Next, Settings, Subscriber, batch};
use crate::dedup::{DedupStore, Ledger, Pipeline};
use crate::telemetry::ConsumerMetrics;
use crate::topology::{dead_queue, retry_queue};
use crate::{Binding, Bus, Error, Message, Payload, Subscription};

/// The store behind an inbox, the identity of its database, and how many transactions it can run at once.
type Inbox = (Arc<dyn DedupStore>, String, usize);

/// A subscription being described. Give it at least one handler, and `.await` it to start.
#[must_use = "a subscription starts when it is awaited"]
pub struct SubscribeBuilder {
    bus: Bus,
    subscription: Subscription,
    settings: Settings,
    handlers: ByKind<Handler>,
    middleware: Vec<Middleware>,
    dedup_keys: ByKind<KeyFunction>,
    ordering_keys: ByKind<KeyFunction>,
    inboxes: Vec<BoxFuture<'static, Result<Inbox, Error>>>,
    largest_batch: usize,
    mistake: Option<&'static str>,
}

impl SubscribeBuilder {
    pub(crate) fn new(bus: Bus, subscription: Subscription) -> Self {
        Self {
            bus,
            subscription,
            settings: Settings::default(),
            handlers: ByKind::default(),
            middleware: Vec::new(),
            dedup_keys: ByKind::default(),
            ordering_keys: ByKind::default(),
            inboxes: Vec::new(),
            largest_batch: 0,
            mistake: None,
        }
    }

    /// Adds a handler for one type of message. `Ok` marks the message done, and an error retries it.
    ///
    /// The handler is cloned for each message, so what it captures should be cheap to clone.
    pub fn handle<T, F, Done>(self, run: F) -> Self
    where
        T: Payload,
        F: FnOnce(Delivery<T>) -> Done + Clone + Send + Sync + 'static,
        Done: Future<Output = Result<(), Failure>> + Send,
    {
        self.add::<T>(handler(|delivery| run(delivery).map(|result| result.map(|()| Handled::default()))))
    }

    /// Adds a handler whose writes commit together with the dedup mark, so that they happen exactly once.
    /// What it sends with [`Bus::publish_in`] is part of that commit too.
    ///
    /// The subscription then keeps its marks in this database. Its concurrency is held to 1 on SQLite,
    /// and to two less than the pool's size on PostgreSQL.
    #[cfg(any(feature = "sqlite", feature = "postgres"))]
    pub fn handle_in<T, D, F>(mut self, pool: &sqlx::Pool<D>, run: F) -> Self
    where
        T: Payload,
        D: crate::Sql,
        F: AsyncFnOnce(Delivery<T>, &mut sqlx::Transaction<'static, D>) -> Result<(), Failure>,
        F: for<'a> super::InboxHandler<'a, T, D> + Clone + Send + Sync + 'static,
    {
        let spare = pool.options().get_max_connections().saturating_sub(2).max(1) as usize;
        let database = crate::sql::Database::open(pool.clone(), self.bus.runtime().access);
        self.inboxes.push(Box::pin(async move {
            let database = database.await?;
            let identity = database.identity.clone();
            Ok((crate::dedup::sql::SqlDedup::new(database) as _, identity, if D::ONE_WRITER { 1 } else { spare }))
        }));
        self.add::<T>(super::inbox::transactional(pool.clone(), run))
    }

    /// Adds a handler that takes up to `size` messages at once, and gives a result for each.
    /// A batch that is not full starts after `wait`. The concurrency is raised to `size` if it is less.
    pub fn handle_batch<T, F, Done>(mut self, size: usize, wait: Duration, run: F) -> Self
    where
        T: Payload,
        F: FnOnce(Vec<Delivery<T>>) -> Done + Clone + Send + Sync + 'static,
        Done: Future<Output = BatchResult> + Send + 'static,
    {
        self.largest_batch = self.largest_batch.max(size);
        self.require(size > 0, "a batch needs a size of at least 1").add::<T>(batch::batching(size, wait, run))
    }

    /// Adds a handler whose result answers a [`Bus::request`], as JSON. The reply is stored with the dedup mark,
    /// so a repeated request gets the same reply without running the handler again.
    pub fn respond<T, Reply, F, Done>(self, run: F) -> Self
    where
        T: Payload,
        Reply: Serialize,
        F: FnOnce(Delivery<T>) -> Done + Clone + Send + Sync + 'static,
        Done: Future<Output = Result<Reply, Failure>> + Send,
    {
        let encode = |reply: Result<Reply, Failure>| {
            let reply = serde_json::to_vec(&reply?)
                .map_err(|error| Failure::park(format!("its reply is not JSON: {error}")))?;
            Ok(Handled { reply: Some(reply.into()), marked: false })
        };
        self.add::<T>(handler(move |delivery| run(delivery).map(encode)))
    }

    /// Wraps every handler. The first middleware added is the outermost. It runs inside the claim and the timeout.
    pub fn wrap<F, Done>(mut self, wrap: F) -> Self
    where
        F: FnOnce(Delivery<Message>, Next) -> Done + Clone + Send + Sync + 'static,
        Done: Future<Output = Result<Handled, Failure>> + Send,
    {
        self.middleware.push(middleware(wrap));
        self
    }

    /// Recognises repeats by a key taken from the message, such as `capture:<order id>`, in place of its ID.
    /// `None` or an empty key falls back on the ID. Each type can have its own function.
    pub fn dedup_key<T: Payload, K: Into<Option<String>>>(self, key: impl Fn(&T) -> K + Send + Sync + 'static) -> Self {
        self.try_dedup_key(move |payload| Ok::<_, String>(key(payload)))
    }

    /// Like [`dedup_key`](Self::dedup_key), for a function that can fail. An error parks the message.
    pub fn try_dedup_key<T: Payload, K: Into<Option<String>>, E: std::fmt::Display>(
        mut self,
        key: impl Fn(&T) -> Result<K, E> + Send + Sync + 'static,
    ) -> Self {
        let is_new = self.dedup_keys.insert::<T>(key_function(key));
        self.require(is_new, "two dedup keys are given for one type")
    }

    /// Makes the subscription ordered by a key taken from the message, for publishers that set no ordering key.
    pub fn ordered_by<T: Payload, K: Into<Option<String>>>(
        mut self,
        key: impl Fn(&T) -> K + Send + Sync + 'static,
    ) -> Self {
        let is_new = self.ordering_keys.insert::<T>(key_function(move |payload| Ok::<_, String>(key(payload))));
        self.require(is_new, "two ordering keys are given for one type").ordered()
    }

    /// See [`Subscription::bind`].
    pub fn bind(self, exchange: impl Into<String>, key: impl Into<String>) -> Self {
        Self { subscription: self.subscription.bind(exchange, key), ..self }
    }

    /// See [`Subscription::binding`].
    pub fn binding(self, binding: Binding) -> Self {
        Self { subscription: self.subscription.binding(binding), ..self }
    }

    /// See [`Subscription::ordered`].
    pub fn ordered(self) -> Self {
        Self { subscription: self.subscription.ordered(), ..self }
    }

    /// See [`Subscription::partitions`].
    pub fn partitions(self, count: u16) -> Self {
        Self { subscription: self.subscription.partitions(count), ..self }
    }

    /// See [`Subscription::existing_queue`].
    pub fn existing_queue(self) -> Self {
        Self { subscription: self.subscription.existing_queue(), ..self }
    }

    /// How many messages this process handles at once. The default is 32.
    pub fn concurrency(self, handlers: usize) -> Self {
        self.set(|settings| settings.concurrency = handlers)
    }

    /// How many unacked messages the broker may send. The default is three times the concurrency, twice below 32,
    /// or for an ordered subscription eight times and at least 256.
    pub fn prefetch(self, messages: u16) -> Self {
        self.set(|settings| settings.prefetch = Some(messages))
    }

    /// How many bytes of unacked bodies to hold before the prefetch is cut. The default is 256 MiB.
    pub fn prefetch_bytes(self, bytes: usize) -> Self {
        self.set(|settings| settings.prefetch_bytes = bytes)
    }

    /// How long a dead worker's messages wait before another takes over. The default is 30 seconds.
    /// A running handler's lease is renewed, however long it takes.
    pub fn lease(self, lease: Duration) -> Self {
        self.set(|settings| settings.lease = lease)
    }

    /// How long a handled ID is remembered. The default is 24 hours.
    pub fn retention(self, retention: Duration) -> Self {
        self.set(|settings| settings.retention = retention)
    }

    /// How long a handler may run before it is dropped and the attempt fails. The default is 5 minutes.
    pub fn timeout(self, timeout: Duration) -> Self {
        self.set(|settings| settings.timeout = timeout)
    }

    /// The delay before each retry; after the last, the message is parked. The default is 1 s, 10 s, 1, 5 and 30 min.
    pub fn retry(self, delays: impl IntoIterator<Item = Duration>) -> Self {
        // An endless schedule becomes a clear error, and a broker counts in whole milliseconds.
        let millis = |delay: Duration| Duration::from_millis(delay.as_millis().clamp(1, u64::MAX.into()) as u64);
        self.set(|settings| settings.retry = delays.into_iter().take(10_000).map(millis).collect())
    }

    /// How long a delivery may stay unacked before the channel is reopened. The default is 15 minutes.
    /// It must be less than the broker's consumer timeout, which is 30 minutes unless changed.
    pub fn hold_limit(self, limit: Duration) -> Self {
        self.set(|settings| settings.hold_limit = limit)
    }

    /// How many different messages must fail in a row to pause all but one probe a second.
    /// The default is 20, and 0 never pauses.
    pub fn breaker(self, failures: usize) -> Self {
        self.set(|settings| settings.breaker = failures)
    }

    /// Starts at most this many messages a second in this process.
    pub fn rate(self, per_second: u32) -> Self {
        self.set(|settings| settings.rate = Some(RateLimit { per_second, shared: false }))
    }

    /// Starts at most this many messages a second over all replicas, which agree through the dedup store.
    pub fn shared_rate(self, per_second: u32) -> Self {
        self.set(|settings| settings.rate = Some(RateLimit { per_second, shared: true }))
    }

    /// Handles messages that have no ID in place of parking them. A redelivery of one runs the handler again.
    pub fn allow_missing_id(self) -> Self {
        self.set(|settings| settings.allow_missing_id = true)
    }

    /// Parks a message whose key has been handled with a different body, in place of dropping it as a duplicate.
    pub fn park_changed_bodies(self) -> Self {
        self.set(|settings| settings.check_bodies = true)
    }

    fn set(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(&mut self.settings);
        self
    }

    fn require(self, holds: bool, mistake: &'static str) -> Self {
        Self { mistake: self.mistake.or((!holds).then_some(mistake)), ..self }
    }

    fn add<T: Payload>(mut self, handler: Handler) -> Self {
        let is_new = self.handlers.insert::<T>(handler);
        let this = self.require(is_new, "two handlers are given for one type");
        match T::ROUTE {
            // Nothing can be bound to the default exchange, which needs no binding.
            Some((exchange, kind)) if !exchange.is_empty() => this.bind(exchange, kind),
            _ => this,
        }
    }

    async fn start(self) -> Result<Subscriber, Error> {
        let Self { bus, subscription, mut settings, handlers, mut middleware, inboxes, .. } = self;
        let (runtime, name) = (bus.runtime().clone(), subscription.name.clone());
        let invalid = |mistake: &str| Error::Config(format!("subscription {name}: {mistake}"));
        if let Some(mistake) = self.mistake.or((handlers.len() == 0).then_some("it has no handler")) {
            return Err(invalid(mistake));
        }
        if runtime.stopping.is_cancelled() {
            return Err(Error::Closed);
        }
        settings.concurrency = settings.concurrency.max(self.largest_batch);
        settings.validate().map_err(|mistake| invalid(&mistake))?;
        let (queues, is_ordered) = (Feed::all(subscription.queues()), subscription.is_ordered());
        let mut topology = subscription.declarations()?;
        topology.push(dead_queue(&name));
        for queue in settings.retry.iter().filter(|_| !is_ordered).map(|delay| retry_queue(&name, *delay)) {
            if !topology.contains(&queue) {
                topology.push(queue);
            }
        }

        let (mut store, mut database) = (runtime.dedup.clone(), None);
        for inbox in inboxes {
            let (inbox, identity, transactions) = inbox.await?;
            if *database.get_or_insert(identity.clone()) != identity {
                return Err(invalid("its inbox handlers must all use one database"));
            }
            (store, settings.concurrency) = (Some(inbox), settings.concurrency.min(transactions));
        }
        let store = store
            .ok_or_else(|| invalid("the bus has no dedup store; give it one that all replicas share with `dedup`"))?;
        let (pipeline, carrier) = Pipeline::new(store, name.clone());
        middleware.splice(..0, runtime.middleware.clone());
        let metrics = ConsumerMetrics::new(&name);
        let consumer = Arc::new(Consumer {
            handlers: handlers.map(|handler| middleware.iter().rev().fold(handler, |inner, wrap| wrap(inner))),
            dedup_keys: self.dedup_keys,
            ordering_keys: self.ordering_keys,
            further_queues: Mutex::default(),
            ledger: Ledger::new(pipeline, &name, settings.lease, settings.retention).into(),
            places: Arc::new(Semaphore::new(settings.concurrency)),
            slots: Arc::new(Semaphore::new(settings.concurrency)),
            breaker: Breaker::new(name.clone(), settings.breaker, metrics.breaker_open.clone()),
            rate: settings.rate.map(|limit| Rate::new(&name, limit)),
            paused: watch::Sender::new(false),
            interrupted: AtomicUsize::new(0),
            is_declared: false.into(),
            runtime: runtime.clone(),
            name,
            is_ordered,
            settings,
            topology,
            metrics,
        });

        let mut channels = Vec::new();
        for queue in &queues {
            match consumer.open(queue, consumer.settings.prefetch(is_ordered)).await {
                Ok(channel) => channels.push(channel),
                // A bus with an outbox starts while the broker is down, and so do its subscriptions.
                Err(Error::Unreachable { .. }) if runtime.intake.is_some() => break,
                Err(error) => return Err(error),
            }
        }
        runtime.publisher.remember(&consumer.topology);
        runtime.spawn(carrier);
        runtime.register(&consumer);
        let mut channels = channels.into_iter();
        for queue in queues {
            runtime.spawn_consuming(consumer.clone().consume(queue, channels.next()));
        }
        Ok(Subscriber(consumer))
    }
}

impl IntoFuture for SubscribeBuilder {
    type Output = Result<Subscriber, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.start())
    }
}
