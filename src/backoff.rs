//! How long to wait before trying a server again.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// Never more than two seconds, so that work resumes soon after a server is back.
pub(crate) struct Backoff(ExponentialBackoff);

impl Backoff {
    pub fn new() -> Self {
        let delays = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(25))
            .with_max_delay(Duration::from_secs(1))
            .with_jitter()
            .without_max_times();
        Self(delays.build())
    }

    pub fn delay(&mut self) -> Duration {
        self.0.next().expect("the delays never end")
    }

    pub async fn wait(&mut self) {
        tokio::time::sleep(self.delay()).await;
    }
}
