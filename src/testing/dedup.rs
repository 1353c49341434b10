//! A dedup store in memory.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use bytes::Bytes;
use tokio::time::Instant;

use crate::Error;
use crate::dedup::{DedupStore, Entry, Step};

/// A dedup store on tokio's clock, for tests only: it is lost with the process and never frees a key.
#[derive(Default)]
pub struct MemoryDedup(Mutex<HashMap<Arc<str>, (Bytes, Instant)>>);

#[async_trait]
impl DedupStore for MemoryDedup {
    async fn apply(&self, _subscription: &str, steps: &[Step]) -> Result<Vec<Option<Entry>>, Error> {
        let (mut entries, now) = (self.0.lock().unwrap(), Instant::now());
        let apply = |Step { key, action }: &Step| {
            let live = entries.get(key).filter(|(_, expires)| *expires > now);
            let found = live.map(|(value, expires)| Entry { value: value.clone(), remaining: Some(*expires - now) });
            if let Some((value, keep)) = action.writes(found.as_ref()) {
                entries.insert(key.clone(), (value.clone(), now + keep));
            }
            found
        };
        Ok(steps.iter().map(apply).collect())
    }
}
