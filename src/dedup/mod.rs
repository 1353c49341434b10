//! Which messages each subscription has handled: the operator's view, and the seam for other stores.

mod lease;
mod pipeline;
mod record;
#[cfg(feature = "redis")]
pub(crate) mod redis;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
pub(crate) mod sql;
mod store;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use lease::{Claim, Lease, Ledger, Released, Rival, Vacancy};
pub(crate) use pipeline::{Found, Pipeline};
use record::Record;
pub(crate) use record::{History, Mark, digest};
pub use store::{Action, DedupStore, Entry, Step, StoreReport};

use crate::{DedupSource, Error};

/// A dedup store, for looking into.
#[derive(Clone)]
pub struct Dedup(pub(crate) Arc<dyn DedupStore>);

/// What a subscription knows of one ID.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Trace {
    /// How far it has come.
    pub progress: Progress,
    /// Attempts that failed or crashed since it was first seen or last parked. Not kept once it is done.
    pub attempts: u32,
    /// How long until the store forgets it.
    pub forgotten_in: Duration,
}

/// How far a message has come in one subscription.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Progress {
    /// A handler holds its lease.
    Running,
    /// Its handler stopped renewing the lease. The next copy takes over.
    Abandoned,
    /// An attempt failed. It is waiting for a retry, or parked.
    Failed,
    /// It has been handled, and copies are dropped.
    Done,
}

impl Dedup {
    /// Opens a dedup store that exists, without a broker.
    pub async fn open(source: impl Into<DedupSource>) -> Result<Self, Error> {
        source.into().open(crate::bus::Access::Inspect).await.map(Self)
    }

    /// `None` if the subscription has not seen the ID, or has forgotten it.
    /// With a key function, `id` is what that function returns.
    pub async fn trace(&self, subscription: &str, id: &str) -> Result<Option<Trace>, Error> {
        let step = Step { key: record::key(&record::prefix(subscription), id), action: Action::Read };
        let entry = self.0.apply(subscription, &[step]).await?.pop().flatten();
        Ok(entry.map(|entry| {
            let forgotten_in = entry.remaining.unwrap_or(Duration::MAX);
            let (progress, attempts) = match Record::read(&entry.value) {
                Record::Done(_) => (Progress::Done, 0),
                Record::Started(start) if !start.owned => (Progress::Failed, start.history.attempts),
                Record::Started(start) if forgotten_in > start.retention => (Progress::Running, start.history.attempts),
                Record::Started(start) => (Progress::Abandoned, start.history.attempts + 1),
            };
            Trace { progress, attempts, forgotten_in }
        }))
    }

    /// Drops what the subscription knows of these IDs, so that another copy of one would be handled again.
    pub async fn forget(&self, subscription: &str, ids: &[impl AsRef<str>]) -> Result<(), Error> {
        let prefix = record::prefix(subscription);
        let expire = Action::Put { value: "0".into(), keep: Duration::from_millis(1) };
        for ids in ids.chunks(1024) {
            let steps: Vec<_> =
                ids.iter().map(|id| Step { key: record::key(&prefix, id.as_ref()), action: expire.clone() }).collect();
            self.0.apply(subscription, &steps).await?;
        }
        Ok(())
    }

    /// How the store is set up, as far as that bears on the guarantees.
    pub async fn report(&self) -> Result<StoreReport, Error> {
        self.0.report().await
    }

    /// The store underneath.
    pub fn store(&self) -> &Arc<dyn DedupStore> {
        &self.0
    }
}
