//! The seam between the consumer and the place where its marks are kept.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;

use crate::Error;

/// A map from keys to values that expire. Leases and takeovers are built on top, the same for every store.
#[async_trait]
pub trait DedupStore: Send + Sync + 'static {
    /// Applies each step atomically, in order, and returns what each found under its key **before** it wrote.
    ///
    /// All steps belong to `subscription`. After an error any of them may have been applied, and the caller sends
    /// them again. A call must end within a few seconds. Times are the store's own.
    async fn apply(&self, subscription: &str, steps: &[Step]) -> Result<Vec<Option<Entry>>, Error>;

    /// The most steps to give to one `apply`. Several calls may be under way at once.
    fn batch_size(&self) -> usize {
        1024
    }

    /// How the store is set up.
    async fn report(&self) -> Result<StoreReport, Error> {
        Ok(StoreReport::default())
    }
}

/// One operation on one key.
#[derive(Clone, Debug)]
pub struct Step {
    /// At most 1,000 bytes, without NUL.
    pub key: Arc<str>,
    /// What to do.
    pub action: Action,
}

/// What a step does. `keep` is how long the new value lives.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the fields are explained with their variants")]
pub enum Action {
    /// Writes if there is no value.
    Claim { value: Bytes, keep: Duration },
    /// Writes whatever is there.
    Put { value: Bytes, keep: Duration },
    /// Writes if the value is `expected` and has `at_most` left to live. A `keep` of zero deletes.
    Swap { expected: Bytes, at_most: Duration, value: Bytes, keep: Duration },
    /// Writes nothing.
    Read,
}

/// A value that has not expired.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    /// The value.
    pub value: Bytes,
    /// How long it has to live. Required in answer to `Swap` and `Read`.
    pub remaining: Option<Duration>,
}

impl Action {
    /// The value to write over `found` and how long to keep it, if this action writes.
    pub fn writes(&self, found: Option<&Entry>) -> Option<(&Bytes, Duration)> {
        match self {
            Self::Claim { value, keep } => found.is_none().then_some((value, *keep)),
            Self::Put { value, keep } => Some((value, *keep)),
            Self::Swap { expected, at_most, value, keep } => found
                .is_some_and(|found| found.value == expected && found.remaining.is_some_and(|left| left <= *at_most))
                .then_some((value, *keep)),
            Self::Read => None,
        }
    }
}

/// What a store says of itself. For a cluster, the worst or the sum over its primaries.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct StoreReport {
    /// The policy by which it would evict keys early, if it would.
    pub eviction: Option<String>,
    /// A restart would lose recent marks.
    pub forgets_on_restart: bool,
    /// Memory in use, for a store that lives in memory.
    pub used_bytes: Option<u64>,
    /// The memory at which it stops taking writes.
    pub limit_bytes: Option<u64>,
}
