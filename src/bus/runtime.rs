//! What a bus's tasks share, and the order in which they stop.

use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::{OnceCell, SetOnce};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::Error;
use crate::consumer::Consumer;
use crate::consumer::handler::Middleware;
use crate::dedup::DedupStore;
use crate::error::describe_panic;
use crate::outbox::Intake;
use crate::publisher::Publisher;
use crate::request::Replies;

/// After the grace period: the time to release the claims of handlers that were cut short, and close channels.
const CLEAN_UP: Duration = Duration::from_secs(3);

/// Tasks that are asked to stop together, and waited for.
#[derive(Default)]
pub(super) struct Stage {
    pub stop: CancellationToken,
    pub tasks: TaskTracker,
}

impl Stage {
    async fn finish(&self, limit: Duration) {
        self.stop.cancel();
        self.tasks.close();
        _ = timeout(limit, self.tasks.wait()).await;
    }
}

pub(crate) struct Runtime {
    pub publisher: Arc<Publisher>,
    pub intake: Option<Arc<Intake>>,
    pub dedup: Option<Arc<dyn DedupStore>>,
    #[cfg(any(feature = "sqlite", feature = "postgres"))]
    pub access: super::Access,
    /// Wraps the handlers of every subscription.
    pub middleware: Vec<Middleware>,
    pub replies: Replies,
    /// Held by the one message that runs alone because it may be crashing the process.
    pub suspects: Arc<tokio::sync::Mutex<()>>,
    /// Shutdown has begun, and no handler starts.
    pub stopping: CancellationToken,
    /// Handlers that are still running are cut short.
    pub out_of_grace: CancellationToken,
    pub(super) grace: Duration,
    pub(super) consumers: Mutex<Vec<Weak<Consumer>>>,
    pub(super) consuming: TaskTracker,
    pub(super) relaying: Stage,
    pub(super) sending: Stage,
    /// Drops every task where it stands, which is as safe as a crash.
    pub(super) killed: CancellationToken,
    pub(super) closed: OnceCell<()>,
    /// What the first of the bus's own tasks to panic said. Nothing takes over its work, so the bus has failed.
    pub panic: Arc<SetOnce<String>>,
}

impl Runtime {
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let (task, first_panic) = (self.killed.clone().run_until_cancelled_owned(task), self.panic.clone());
        tokio::spawn(async move {
            // The task is dropped only after this, so a `close` that waits for it also sees its panic.
            let mut task = std::pin::pin!(task);
            if let Err(panic) = AssertUnwindSafe(&mut task).catch_unwind().await {
                let reason = describe_panic(&*panic);
                _ = first_panic.set(reason.into());
                tracing::error!(reason, "a task of the bus panicked");
            }
        });
    }

    /// For a task that shutdown waits for during the grace period.
    pub fn spawn_consuming(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.spawn(self.consuming.track_future(task));
    }

    pub fn register(&self, consumer: &Arc<Consumer>) {
        self.consumers.lock().unwrap().push(Arc::downgrade(consumer));
    }

    pub fn is_ready(&self) -> bool {
        !self.stopping.is_cancelled()
            && !self.panic.initialized()
            && *self.publisher.available.borrow()
            && self.consumers.lock().unwrap().iter().filter_map(Weak::upgrade).all(|consumer| consumer.is_ready())
    }

    /// Handlers go first, since they publish; then what they and the callers have handed over; then the relay.
    pub(super) async fn close(&self) -> Result<(), Error> {
        let stop = async || {
            self.stopping.cancel();
            self.consuming.close();
            if timeout(self.grace, self.consuming.wait()).await.is_err() {
                self.out_of_grace.cancel();
                _ = timeout(CLEAN_UP, self.consuming.wait()).await;
            }
            let confirm_timeout = self.publisher.settings.confirm_timeout;
            _ = timeout(confirm_timeout * 2 + CLEAN_UP, self.publisher.close()).await;
            self.relaying.finish(confirm_timeout + CLEAN_UP).await;
            self.sending.finish(CLEAN_UP).await;
            self.killed.cancel();
            self.publisher.link.stop().await
        };
        self.closed.get_or_try_init(stop).await?;
        self.panic.get().map_or(Ok(()), |reason| Err(Error::Panicked(reason.clone())))
    }
}
