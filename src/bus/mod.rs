//! The handle that a service keeps.

mod builder;
mod runtime;
mod source;

use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;

pub(crate) use builder::Broker;
pub use builder::BusBuilder;
pub(crate) use runtime::Runtime;
pub(crate) use source::Access;
pub use source::{DedupSource, OutboxSource};

use crate::outbox::Outbox;
use crate::topology::Declaration;
use crate::{
    Accepted, DeadLetters, Error, Message, PublishError, QueueState, Receipt, RequestError, SubscribeBuilder,
    Subscription, Topology,
};

/// A connection to a broker, with its dedup store and outbox. Clones are cheap and share everything.
///
/// End it with [`close`](Self::close) or [`run_until`](Self::run_until). Dropping the last clone stops it at once,
/// as a crash would: nothing that was accepted is lost, but running handlers are cut short.
#[derive(Clone)]
pub struct Bus(Arc<Owner>);

struct Owner(Arc<Runtime>);

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.killed.cancel();
        self.0.stopping.cancel();
    }
}

impl Bus {
    /// A bus on RabbitMQ, `ackord broker` or any AMQP 0-9-1 broker. Several URLs, separated by commas, are tried in turn.
    pub fn connect(urls: impl Into<String>) -> BusBuilder {
        BusBuilder::new(Broker::Remote(urls.into()))
    }

    /// A bus with a broker of its own in this process, which opens no port. The folder holds the broker's data and,
    /// unless others are given, a SQLite dedup store and outbox.
    #[cfg(feature = "broker")]
    pub fn embedded(folder: impl Into<std::path::PathBuf>) -> BusBuilder {
        Self::embedded_with(ackord_broker::Config::new(folder))
    }

    /// Like [`embedded`](Self::embedded), in the folder `config.data` and with the broker's own settings,
    /// such as a port for other processes.
    #[cfg(feature = "broker")]
    pub fn embedded_with(mut config: ackord_broker::Config) -> BusBuilder {
        let [dedup, outbox] =
            ["dedup.db", "outbox.db"].map(|name| format!("sqlite://{}", config.data.join(name).display()));
        config.data.push("broker");
        let bus = BusBuilder::new(Broker::Embedded(Box::new(config)));
        if cfg!(feature = "sqlite") { bus.dedup(dedup).outbox(outbox) } else { bus }
    }

    fn new(runtime: Arc<Runtime>) -> Self {
        Self(Arc::new(Owner(runtime)))
    }

    pub(crate) fn runtime(&self) -> &Arc<Runtime> {
        &self.0.0
    }

    /// Publishes a [`Message`], or a reference to an [`Event`](crate::Event), and waits until it is safe: confirmed
    /// and not returned, or in the outbox. If this future is dropped, the message may still be sent.
    pub async fn publish(&self, message: impl Into<Message>) -> Result<Accepted, PublishError> {
        self.send(message).await.await
    }

    /// Hands a message over as soon as the window has room, and gives a receipt to await later.
    pub async fn send(&self, message: impl Into<Message>) -> Receipt {
        self.runtime().publisher.accept(message.into()).await
    }

    /// Publishes many messages without waiting for one another, and gives their results in the same order.
    pub async fn publish_all(
        &self,
        messages: impl IntoIterator<Item: Into<Message>>,
    ) -> Vec<Result<Accepted, PublishError>> {
        let mut receipts = Vec::new();
        for message in messages {
            receipts.push(self.send(message).await);
        }
        let mut results = Vec::with_capacity(receipts.len());
        for receipt in receipts {
            results.push(receipt.await);
        }
        results
    }

    /// Adds a message to the caller's transaction: it is sent if and only if that commits.
    /// The transaction must be on the outbox's database.
    #[cfg(any(feature = "sqlite", feature = "postgres"))]
    pub async fn publish_in<D: crate::Sql>(
        &self,
        transaction: &mut sqlx::Transaction<'_, D>,
        message: impl Into<Message>,
    ) -> Result<Accepted, PublishError> {
        use crate::PublishErrorKind::{Invalid, Outbox};
        use crate::publisher::{Refusal, Safe};

        let Runtime { publisher, intake, .. } = &**self.runtime();
        let (message, valid) = publisher.prepare(message.into());
        let store = async {
            valid?;
            let sql = intake.as_ref().and_then(|intake| Some((intake, intake.outbox.0.identity()?)));
            let (intake, identity) =
                sql.ok_or_else(|| Refusal::new(Invalid, "`publish_in` needs a bus with a SQL outbox"))?;
            let row = crate::outbox::NewRow::of(&message);
            let added = intake.add(1, crate::outbox::sql::insert_in::<D>(transaction, &row, identity)).await;
            added.map(|()| Safe::Stored).map_err(|error| Refusal::new(Outbox, crate::error::describe(&error)))
        };
        let verdict = store.await;
        publisher.metrics.count(&verdict);
        verdict.map(|safe| Accepted::new(message.clone(), safe)).map_err(|refusal| refusal.of(message))
    }

    /// Withdraws the delayed messages with this ID. True means that they will never be sent;
    /// false, that there are none, or that their time has come.
    pub async fn cancel(&self, id: &str) -> Result<bool, Error> {
        self.outbox()
            .ok_or_else(|| Error::Config("only a bus with an outbox has delayed messages".into()))?
            .0
            .cancel(id)
            .await
    }

    /// Sends a request to a [`respond`](SubscribeBuilder::respond) handler, and waits for its JSON reply.
    /// A request is never stored in the outbox, and expires in the queue when its time is up.
    pub async fn request<Reply: DeserializeOwned>(
        &self,
        message: impl Into<Message>,
        timeout: Duration,
    ) -> Result<Reply, RequestError> {
        crate::request::request(self.runtime(), message.into(), timeout).await
    }

    /// Begins a subscription, given its name or a [`Subscription`].
    pub fn subscribe(&self, subscription: impl Into<Subscription>) -> SubscribeBuilder {
        SubscribeBuilder::new(self.clone(), subscription.into())
    }

    /// Declares now, and again after each reconnect.
    pub async fn declare(&self, topology: &Topology) -> Result<(), Error> {
        self.runtime().publisher.declare(&topology.declarations()?).await
    }

    /// Opens a subscription's dead letters, to read, replay or discard.
    pub async fn dead_letters(&self, subscription: &str) -> Result<DeadLetters, Error> {
        DeadLetters::open(self.clone(), subscription).await
    }

    /// How many messages and consumers a queue has, or `None` if there is no such queue.
    pub async fn queue(&self, name: &str) -> Result<Option<QueueState>, Error> {
        let queue = Declaration::ExistingQueue { name: name.into() };
        queue.validate()?;
        let mut channel = self.runtime().publisher.link.open("inspection").await?;
        match channel.declare(&queue).await {
            Ok(state) => {
                channel.close().await;
                Ok(Some(state))
            }
            Err(Error::Refused { code: crate::link::NOT_FOUND, .. }) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Deletes a queue with its messages. A bus that uses or requires the queue declares it again, empty.
    pub async fn delete_queue(&self, name: &str) -> Result<(), Error> {
        Declaration::ExistingQueue { name: name.into() }.validate()?;
        let mut channel = self.runtime().publisher.link.open("topology").await?;
        channel.delete_queue(name).await?;
        channel.close().await;
        Ok(())
    }

    /// The bus's dedup store.
    pub fn dedup(&self) -> Option<crate::dedup::Dedup> {
        self.runtime().dedup.clone().map(crate::dedup::Dedup)
    }

    /// The bus's outbox.
    pub fn outbox(&self) -> Option<&Outbox> {
        self.runtime().intake.as_ref().map(|intake| &intake.outbox)
    }

    /// Where the embedded broker listens for AMQP, if it was asked to.
    pub fn broker_address(&self) -> Option<std::net::SocketAddr> {
        self.runtime().publisher.link.listens_on()
    }

    /// Whether the broker takes publishes, every subscription is consuming or paused, their stores answer,
    /// and none of the bus's own tasks has panicked.
    pub fn is_ready(&self) -> bool {
        self.runtime().is_ready()
    }

    /// For drills: restarts the embedded broker, or cuts the connections to a remote one. The bus recovers by itself.
    pub async fn interrupt(&self) -> Result<(), Error> {
        self.runtime().publisher.link.interrupt().await
    }

    /// Starts no more handlers, lets the running ones finish within the grace period, confirms or stores every
    /// message in flight, and disconnects. It is an error if one of the bus's own tasks has panicked.
    pub async fn close(&self) -> Result<(), Error> {
        self.runtime().close().await
    }

    /// Runs until `signal` resolves, then closes. It closes early and ends with an error if the embedded broker
    /// fails, or one of the bus's own tasks panics.
    pub async fn run_until(&self, signal: impl Future) -> Result<(), Error> {
        let runtime = self.runtime();
        let failure = tokio::select! {
            biased;
            _ = signal => None,
            () = runtime.stopping.cancelled() => None,
            _ = runtime.panic.wait() => None,
            error = runtime.publisher.link.failed() => Some(error),
        };
        let closed = self.close().await;
        failure.map_or(closed, Err)
    }
}

impl std::fmt::Debug for Bus {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Bus").field("is_ready", &self.is_ready()).finish_non_exhaustive()
    }
}

/// Resolves at Ctrl-C or SIGTERM. The signals are caught from this call on.
///
/// # Panics
/// Outside a tokio runtime.
#[cfg(unix)]
pub fn shutdown_signal() -> impl Future<Output = ()> + Send {
    let [mut interrupt, mut terminate] = {
        use tokio::signal::unix::{SignalKind, signal};
        [SignalKind::interrupt(), SignalKind::terminate()]
            .map(|kind| signal(kind).expect("these signals can be caught"))
    };
    async move {
        tokio::select! { _ = interrupt.recv() => {} _ = terminate.recv() => {} }
    }
}
