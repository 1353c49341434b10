//! A subscription's settings, their defaults, and which combinations make no sense.

use std::time::Duration;

use humantime::format_duration;

use super::rate::RateLimit;

const MAX_CONCURRENCY: usize = 16_384;
const MAX_RETRIES: usize = 1000;
const MAX_TIME: Duration = Duration::from_secs(10 * 365 * 86_400);
/// What a queue's TTL can hold.
const MAX_DELAY: Duration = Duration::from_millis(u32::MAX as u64);

pub(super) struct Settings {
    pub concurrency: usize,
    pub prefetch: Option<u16>,
    pub prefetch_bytes: usize,
    pub lease: Duration,
    pub retention: Duration,
    pub timeout: Duration,
    pub retry: Vec<Duration>,
    pub hold_limit: Duration,
    pub breaker: usize,
    pub rate: Option<RateLimit>,
    pub allow_missing_id: bool,
    pub check_bodies: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            concurrency: 32,
            prefetch: None,
            prefetch_bytes: 256 << 20,
            lease: Duration::from_secs(30),
            retention: Duration::from_secs(24 * 3600),
            timeout: Duration::from_secs(300),
            retry: [1, 10, 60, 300, 1800].map(Duration::from_secs).into(),
            hold_limit: Duration::from_secs(15 * 60),
            breaker: 20,
            rate: None,
            allow_missing_id: false,
            check_bodies: false,
        }
    }
}

impl Settings {
    /// Enough to refill every slot during a round trip, and too little for a slow worker to hoard.
    /// An ordered subscription looks further ahead, past the messages of a key that is held up.
    pub fn prefetch(&self, is_ordered: bool) -> u16 {
        let wanted = match self.concurrency {
            slots if is_ordered => (slots * 8).max(256),
            slots @ ..32 => slots * 2,
            // One lot is being marked, one claimed, and one is on its way.
            slots => slots * 3,
        };
        self.prefetch.unwrap_or(wanted.try_into().unwrap_or(u16::MAX))
    }

    pub fn validate(&self) -> Result<(), String> {
        let times = [
            ("lease", self.lease, Duration::from_millis(100)),
            ("retention", self.retention, Duration::from_secs(1)),
            ("timeout", self.timeout, Duration::from_millis(1)),
            ("hold limit", self.hold_limit, Duration::from_millis(100)),
        ];
        if let Some((what, _, least)) = times.into_iter().find(|(_, time, least)| !(*least..=MAX_TIME).contains(time)) {
            return Err(format!("the {what} must be between {} and ten years", format_duration(least)));
        }
        if !(1..=MAX_CONCURRENCY).contains(&self.concurrency) {
            return Err(format!("the concurrency must be between 1 and {MAX_CONCURRENCY}"));
        }
        if self.prefetch == Some(0) || self.prefetch_bytes == 0 || self.rate.is_some_and(|rate| rate.per_second == 0) {
            return Err("a prefetch or a rate must be at least 1".into());
        }
        if self.retry.len() > MAX_RETRIES || self.retry.iter().any(|delay| *delay > MAX_DELAY) {
            return Err(format!("a retry schedule has at most {MAX_RETRIES} delays of at most 49 days"));
        }
        let schedule: Duration = self.retry.iter().sum();
        if schedule > self.retention {
            let (schedule, retention) = (format_duration(schedule), format_duration(self.retention));
            return Err(format!(
                "the retry schedule ({schedule}) is longer than the retention ({retention}), so a late retry could \
                 repeat a message that another copy has finished; shorten the one or lengthen the other"
            ));
        }
        Ok(())
    }
}
