//! Spaces out the starts of handlers, in one process or across all replicas.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep, sleep_until};

use crate::dedup::{Action, Pipeline, Step};

/// Timers fire a little late, and this much of the lateness is made up for.
const CATCH_UP: Duration = Duration::from_millis(10);
const SLICES_PER_SECOND: u32 = 10;

#[derive(Clone, Copy)]
pub(super) struct RateLimit {
    pub per_second: u32,
    pub shared: bool,
}

impl RateLimit {
    fn per_slice(self) -> u32 {
        self.per_second.div_ceil(SLICES_PER_SECOND)
    }
}

pub(super) struct Rate {
    limit: RateLimit,
    /// No subscription has an empty name, so this is no message's key.
    key: Arc<str>,
    pace: Mutex<Pace>,
    /// Claims that pile up at a stalled store would all start at once, so only a slice's worth may be under way.
    claims: Arc<Semaphore>,
}

struct Pace {
    next: Instant,
    left_in_slice: u32,
}

impl Rate {
    pub fn new(subscription: &str, limit: RateLimit) -> Self {
        let pace = Mutex::new(Pace { next: Instant::now(), left_in_slice: 0 });
        let claims = Arc::new(Semaphore::new(limit.per_slice() as usize));
        Self { limit, key: format!("ackord::rate:{subscription}").into(), pace, claims }
    }

    pub async fn wait(&self, pipeline: &Pipeline) -> OwnedSemaphorePermit {
        let claim = super::take(&self.claims, 1).await;
        let spacing = Duration::from_secs(1) / self.limit.per_second;
        let mut pace = self.pace.lock().await;
        if self.limit.shared {
            if pace.left_in_slice == 0 {
                let starts = self.limit.per_slice();
                self.win_slice(pipeline, spacing * starts).await;
                pace.left_in_slice = starts;
            }
            pace.left_in_slice -= 1;
        }
        let now = Instant::now();
        if pace.next > now {
            sleep_until(pace.next).await;
        }
        pace.next = pace.next.max(now - CATCH_UP) + spacing;
        claim
    }

    /// Replicas take turns at one key, whose life is a slice of time. Its holder may make that slice's starts.
    async fn win_slice(&self, pipeline: &Pipeline, slice: Duration) {
        let step = async |action| pipeline.step(Step { key: self.key.clone(), action }, None).await?.entry;
        while step(Action::Claim { value: "0".into(), keep: slice }).await.is_some() {
            sleep(step(Action::Read).await.and_then(|entry| entry.remaining).unwrap_or_default().min(slice)).await;
        }
    }
}
