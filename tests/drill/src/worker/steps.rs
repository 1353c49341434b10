//! A process that commits events and relays them, and is killed at one chosen step on the way.

use std::sync::Arc;
use std::time::Duration;

use ackord::outbox::{Backlog, NewRow, Outbox, OutboxStore, Outlook, ReadyRow, Settlement, StoredRow};
use ackord::sqlx::Pool;
use ackord::{Bus, Error, Message, Sql, Subscription, async_trait};
use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{die, postgres, sqlite};

/// How many events each of the two transactions has. Their IDs are `committed-N` and `rolled-back-N`.
pub const EVENTS: usize = 20;

/// The moment of death.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Step {
    /// The events are written, and the transaction is open.
    Written,
    /// It has committed, and no relay has looked.
    Committed,
    /// The relay has taken its hold.
    Held,
    /// It has read the rows.
    Read,
    /// It has sent them, and has no confirm. It prints `sending` and waits for this step's file before it sends;
    /// holding back the confirms, and the kill, are left to the caller.
    Sent,
    /// The first confirm has come.
    FirstConfirmed,
    /// All are confirmed, and no row is removed.
    Confirmed,
    /// The rows are removed, and it still has the hold.
    Removed,
}

/// Where to publish, and when to die.
#[derive(Serialize, Deserialize)]
pub struct Errand {
    /// The broker's URL.
    pub broker: String,
    /// The outbox's URL.
    pub outbox: String,
    /// The queue that the events go to.
    pub queue: String,
    /// The moment of death.
    pub step: Step,
    /// The file that [`Step::Sent`] waits for.
    pub go_ahead: std::path::PathBuf,
}

impl Errand {
    pub(super) async fn run(self) -> Result<()> {
        match self.outbox.strip_prefix("sqlite://") {
            Some(path) => self.run_on(sqlite(path)).await,
            None => self.run_on(postgres(&self.outbox, 4)?).await,
        }
    }

    async fn run_on<D: Sql>(&self, pool: Pool<D>) -> Result<()> {
        let step = self.step;
        let connect = || Bus::connect(&self.broker).require(Subscription::new(&self.queue));
        let publisher = connect().outbox(pool.clone()).without_relay().await?;
        for fate in ["rolled-back", "committed"] {
            let mut transaction = pool.begin().await?;
            for number in 0..EVENTS {
                let event = Message::to_queue(&self.queue, "{}").with_id(format!("{fate}-{number}"));
                let event = if number % 2 == 0 { event.with_ordering_key("even") } else { event };
                publisher.publish_in(&mut transaction, event).await?;
            }
            if fate == "rolled-back" {
                transaction.rollback().await?;
            } else {
                reach(Step::Written, step);
                transaction.commit().await?;
            }
        }
        reach(Step::Committed, step);

        let store = Outbox::open(pool).await?.store().clone();
        let doomed = Arc::new(Doomed { store, step, go_ahead: self.go_ahead.clone() });
        let relay = connect().outbox(doomed).on_confirm(move |_| reach(Step::FirstConfirmed, step)).await?;
        Ok(relay.run_until(std::future::pending::<()>()).await?)
    }
}

fn reach(step: Step, fatal: Step) {
    if step == fatal {
        println!("dying at {step:?}");
        die();
    }
}

/// The real store, with the relay's steps marked.
struct Doomed {
    store: Arc<dyn OutboxStore>,
    step: Step,
    go_ahead: std::path::PathBuf,
}

#[async_trait]
impl OutboxStore for Doomed {
    async fn hold(&self, relay: &str, time: Duration) -> Result<bool, Error> {
        self.store.hold(relay, time).await.inspect(|_| reach(Step::Held, self.step))
    }

    async fn ready(&self, except: &[i64], limit: usize, limit_bytes: usize) -> Result<Vec<ReadyRow>, Error> {
        let rows = self.store.ready(except, limit, limit_bytes).await?;
        reach(Step::Read, self.step);
        if self.step == Step::Sent {
            println!("sending");
            while !self.go_ahead.exists() {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        }
        Ok(rows)
    }

    async fn settle(&self, relay: &str, time: Duration, settlement: &Settlement) -> Result<bool, Error> {
        // An empty settlement only renews the hold.
        if settlement.sent.is_empty() {
            return self.store.settle(relay, time, settlement).await;
        }
        reach(Step::Confirmed, self.step);
        self.store.settle(relay, time, settlement).await.inspect(|_| reach(Step::Removed, self.step))
    }

    async fn insert(&self, rows: &[NewRow]) -> Result<(), Error> {
        self.store.insert(rows).await
    }

    async fn outlook(&self) -> Result<Outlook, Error> {
        self.store.outlook().await
    }

    async fn promote(&self, limit: usize) -> Result<(), Error> {
        self.store.promote(limit).await
    }

    async fn cancel(&self, id: &str) -> Result<bool, Error> {
        self.store.cancel(id).await
    }

    async fn list(&self, after: i64, limit: usize, id: Option<&str>) -> Result<Vec<StoredRow>, Error> {
        self.store.list(after, limit, id).await
    }

    async fn retry(&self, numbers: &[i64]) -> Result<u64, Error> {
        self.store.retry(numbers).await
    }

    async fn discard(&self, numbers: &[i64]) -> Result<u64, Error> {
        self.store.discard(numbers).await
    }

    async fn backlog(&self) -> Result<Backlog, Error> {
        self.store.backlog().await
    }
}
