//! Messages that are safe on disk and not yet at the broker: the operator's view, and the seam for other stores.

mod batch;
mod content;
mod hold;
mod intake;
mod relay;
mod retry;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
pub(crate) mod sql;
mod store;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use intake::Intake;
pub(crate) use relay::Relay;
pub(crate) use retry::RetryPolicy;
pub use store::{
    Backlog, NewRow, OutboxStore, Outlook, ROWS_PER_KEY, ReadyRow, RowState, Setback, Settlement, StoredRow,
};

use crate::{Error, Message, OutboxSource};

/// An outbox, for looking into and repairing.
#[derive(Clone)]
pub struct Outbox(pub(crate) Arc<dyn OutboxStore>);

/// One message in an outbox.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Row {
    /// Names the row in [`Outbox::retry`] and [`Outbox::discard`].
    pub number: i64,
    /// The message ID.
    pub id: String,
    /// `None` if the row is damaged.
    pub message: Option<Message>,
    /// Where it stands.
    pub state: RowState,
    /// The time since it was first due.
    pub age: Duration,
    /// For a scheduled or retrying row, how long until it is sent.
    pub wait: Duration,
    /// Sends that the broker has refused.
    pub attempts: u32,
    /// Why the last send failed.
    pub error: Option<String>,
}

impl Outbox {
    /// Opens an outbox that exists, without a broker.
    pub async fn open(source: impl Into<OutboxSource>) -> Result<Self, Error> {
        source.into().open(crate::bus::Access::Inspect).await.map(Self)
    }

    /// Up to `limit` rows numbered above `after`, oldest first; only those with this ID, if one is given.
    pub async fn list(&self, after: i64, limit: usize, id: Option<&str>) -> Result<Vec<Row>, Error> {
        let read = |StoredRow { number, id, content, state, age, wait, attempts, error }| Row {
            number,
            id,
            message: content::decode(content),
            state,
            age,
            wait,
            attempts,
            error,
        };
        Ok(self.0.list(after, limit, id).await?.into_iter().map(read).collect())
    }

    /// Sends parked or retrying rows now, with a fresh allowance. Returns how many there were.
    pub async fn retry(&self, numbers: &[i64]) -> Result<u64, Error> {
        self.0.retry(numbers).await
    }

    /// Deletes rows for good, and lets the later rows of their keys go on. Returns how many there were.
    pub async fn discard(&self, numbers: &[i64]) -> Result<u64, Error> {
        self.0.discard(numbers).await
    }

    /// Counts the rows.
    pub async fn backlog(&self) -> Result<Backlog, Error> {
        self.0.backlog().await
    }

    /// The store underneath.
    pub fn store(&self) -> &Arc<dyn OutboxStore> {
        &self.0
    }
}
