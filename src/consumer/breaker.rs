//! When many different messages fail in a row, the fault is downstream. The breaker then lets one probe through
//! at a time, so that an outage does not move the whole queue to the dead letters.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use metrics::Gauge;
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, timeout};

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// After this, probes spend attempts again, so that a queue that holds only bad messages still empties.
const PATIENCE: Duration = Duration::from_secs(3600);

#[derive(Default)]
struct State {
    failed_in_a_row: HashSet<Arc<str>>,
    open_since: Option<Instant>,
}

pub(super) struct Breaker {
    queue: String,
    /// Zero never opens.
    threshold: usize,
    state: watch::Sender<State>,
    next_probe: Mutex<()>,
    gauge: Gauge,
}

impl Breaker {
    pub fn new(queue: String, threshold: usize, gauge: Gauge) -> Self {
        Self { queue, threshold, state: watch::Sender::default(), next_probe: Mutex::new(()), gauge }
    }

    pub fn is_closed(&self) -> bool {
        self.state.borrow().open_since.is_none()
    }

    pub async fn pass(&self) {
        if !self.is_closed() {
            let _turn = self.next_probe.lock().await;
            _ = timeout(PROBE_INTERVAL, self.state.subscribe().wait_for(|state| state.open_since.is_none())).await;
        }
    }

    pub fn succeeded(&self) {
        if !self.state.borrow().failed_in_a_row.is_empty()
            && self.state.send_replace(State::default()).open_since.is_some()
        {
            self.gauge.set(0);
            tracing::info!(queue = self.queue, "a probe succeeded, and consuming resumes");
        }
    }

    /// True if the failure is put down to the outage, and spends no attempt.
    pub fn failed(&self, key: &Arc<str>) -> bool {
        let mut excused = false;
        self.state.send_if_modified(|state| {
            if let Some(since) = state.open_since {
                excused = since.elapsed() < PATIENCE;
            } else if self.threshold > 0
                && state.failed_in_a_row.insert(key.clone())
                && state.failed_in_a_row.len() >= self.threshold
            {
                state.open_since = Some(Instant::now());
                self.gauge.set(1);
                tracing::warn!(
                    queue = self.queue,
                    "{} messages failed in a row; only probes run until one succeeds",
                    self.threshold
                );
            }
            false
        });
        excused
    }
}
