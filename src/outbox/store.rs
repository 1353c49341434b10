//! The seam between the relay and the place where rows are kept.

use std::time::Duration;

use async_trait::async_trait;

use crate::Error;

/// How many rows of one ordering key the relay takes at a time, so that a busy key does not crowd out the others.
pub const ROWS_PER_KEY: usize = 64;

/// Where a row stands. Only ready rows are sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum RowState {
    /// To be sent now.
    Ready = 0,
    /// Not due yet. It can be cancelled, and does not hold its ordering key.
    Scheduled = 1,
    /// Failed, and backing off. It holds its key.
    Retrying = 2,
    /// Given up on until an operator retries or discards it. It holds its key.
    Parked = 3,
    /// Waiting for an earlier row with its key.
    Behind = 4,
}

/// A row to add.
#[derive(Clone, Debug)]
pub struct NewRow {
    /// The message ID.
    pub id: String,
    /// The ordering key.
    pub ordering_key: Option<String>,
    /// The whole message, opaque to the store.
    pub content: Vec<u8>,
    /// Ready, scheduled or retrying.
    pub state: RowState,
    /// For a scheduled or retrying row, how long until it is ready.
    pub wait: Duration,
    /// Sends that the broker has refused.
    pub attempts: u32,
    /// Why the last send failed.
    pub error: Option<String>,
}

/// A ready row.
#[derive(Clone, Debug)]
pub struct ReadyRow {
    /// Rises in the order of adding, and is never used twice.
    pub number: i64,
    /// As in [`NewRow`].
    pub content: Vec<u8>,
    /// As in [`NewRow`].
    pub attempts: u32,
    /// The lowest number among the retrying, parked and behind rows with the same ordering key.
    pub first_held: Option<i64>,
}

/// A row, for an operator.
#[derive(Clone, Debug)]
pub struct StoredRow {
    /// As in [`ReadyRow`].
    pub number: i64,
    /// The message ID.
    pub id: String,
    /// As in [`NewRow`].
    pub content: Vec<u8>,
    /// Where it stands.
    pub state: RowState,
    /// The time since it was first due.
    pub age: Duration,
    /// For a scheduled or retrying row, how long until it is ready.
    pub wait: Duration,
    /// As in [`NewRow`].
    pub attempts: u32,
    /// As in [`NewRow`].
    pub error: Option<String>,
}

/// A row that was not sent.
#[derive(Clone, Debug)]
pub struct Setback {
    /// Which row.
    pub number: i64,
    /// Its new count of attempts.
    pub attempts: u32,
    /// Why.
    pub error: String,
    /// How long it is retrying; `None` parks it.
    pub wait: Option<Duration>,
}

/// What came of one batch.
#[derive(Clone, Debug, Default)]
pub struct Settlement {
    /// Rows to delete.
    pub sent: Vec<i64>,
    /// Rows that become retrying or parked.
    pub setbacks: Vec<Setback>,
    /// Rows that become behind.
    pub behind: Vec<i64>,
    /// Keys to advance, after all of the above: if the first of a key's retrying, parked and behind rows is a
    /// behind row, the behind rows among its first [`ROWS_PER_KEY`] become ready.
    pub keys: Vec<String>,
}

impl Settlement {
    pub(super) fn only_deletes(&self) -> bool {
        self.setbacks.is_empty() && self.behind.is_empty() && self.keys.is_empty()
    }
}

/// Whether there is work.
#[derive(Clone, Copy, Debug, Default)]
pub struct Outlook {
    /// Some row is ready.
    pub ready: bool,
    /// How long until the first scheduled or retrying row is due.
    pub next_due: Option<Duration>,
}

/// The size of an outbox.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Backlog {
    /// Rows in any state.
    pub rows: u64,
    /// Parked rows.
    pub parked: u64,
    /// The greatest age among rows that are due and not parked.
    pub oldest: Duration,
}

/// Durable storage for messages on their way to the broker.
///
/// Each call is atomic, and durable when it returns. Times are the store's own. Apart from `list` and `backlog`,
/// a call must cost no more when there are a million rows that it does not touch.
#[async_trait]
pub trait OutboxStore: Send + Sync + 'static {
    /// Adds rows, numbered in this order.
    async fn insert(&self, rows: &[NewRow]) -> Result<(), Error>;

    /// Looks for work without writing. An idle relay calls this a few times a second.
    async fn outlook(&self) -> Result<Outlook, Error>;

    /// Gives `relay` the outbox for `time`, unless another relay has it. Zero gives it back.
    async fn hold(&self, relay: &str, time: Duration) -> Result<bool, Error>;

    /// Makes due rows ready, earliest first: up to `limit` scheduled ones, and as many retrying ones.
    async fn promote(&self, limit: usize) -> Result<(), Error>;

    /// The ready rows with the lowest numbers but for `except`, in order, from one snapshot: at most `limit`, and at
    /// most `limit_bytes` of content unless there is only one. A row that commits late must still be found:
    /// within a second, and before any row that was added after that commit.
    async fn ready(&self, except: &[i64], limit: usize, limit_bytes: usize) -> Result<Vec<ReadyRow>, Error>;

    /// Applies the settlement and extends the hold by `time`, or does nothing and returns false if another
    /// relay has taken the hold since.
    async fn settle(&self, relay: &str, time: Duration, settlement: &Settlement) -> Result<bool, Error>;

    /// Deletes the scheduled rows with this ID, and says whether there were any.
    async fn cancel(&self, id: &str) -> Result<bool, Error>;

    /// Up to `limit` rows numbered above `after`, in order; only those with this ID, if one is given.
    async fn list(&self, after: i64, limit: usize, id: Option<&str>) -> Result<Vec<StoredRow>, Error>;

    /// Makes those of the rows that are retrying or parked ready, with no attempts. Returns how many.
    async fn retry(&self, numbers: &[i64]) -> Result<u64, Error>;

    /// Deletes rows and advances their keys, never at the same time as a `settle`. Returns how many.
    async fn discard(&self, numbers: &[i64]) -> Result<u64, Error>;

    /// Counts the rows.
    async fn backlog(&self) -> Result<Backlog, Error>;

    /// For a SQL outbox, the `identity` in its `ackord_schema` table, by which `publish_in` knows its database.
    fn identity(&self) -> Option<&str> {
        None
    }
}
