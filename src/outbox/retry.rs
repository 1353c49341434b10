//! When a refused row is tried again, and when it is parked.

use std::time::Duration;

use crate::PublishErrorKind;
use crate::publisher::Refusal;

const FIRST: Duration = Duration::from_secs(1);
const LONGEST: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub(crate) struct RetryPolicy {
    /// Measured as the sum of a row's backoffs, so that an outage does not use it up.
    pub park_after: Duration,
}

impl RetryPolicy {
    /// The row's new count of attempts, and its wait; no wait parks it.
    pub fn after(self, attempts: u32, refusal: &Refusal) -> (u32, Option<Duration>) {
        let jittered = |wait: Duration| Some(wait.mul_f32(1.0 - fastrand::f32() / 4.0));
        if !matches!(refusal.kind, PublishErrorKind::Unroutable | PublishErrorKind::Rejected) {
            // Not the message's fault. It steps aside briefly, in case only its own queue is down.
            return (attempts, jittered(FIRST));
        }
        let backoff = |attempt: u32| (FIRST * (1 << attempt.min(6))).min(LONGEST);
        let waited = (0..attempts.min(6)).map(backoff).sum::<Duration>() + LONGEST * attempts.saturating_sub(6);
        (attempts + 1, if waited < self.park_after { jittered(backoff(attempts)) } else { None })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refusals_back_off_to_a_minute_and_park_on_time() {
        let policy = RetryPolicy { park_after: Duration::from_secs(3600) };
        let unroutable = Refusal::new(PublishErrorKind::Unroutable, "");
        let waits: Vec<_> = (0..).map_while(|attempts| policy.after(attempts, &unroutable).1).collect();
        assert!((FIRST * 3 / 4..=FIRST).contains(&waits[0]));
        assert!((LONGEST * 3 / 4..=LONGEST).contains(waits.last().unwrap()));
        assert_eq!(waits.len(), 6 + 59, "63 seconds of doubling, then 59 minutes");
    }

    #[test]
    fn an_outage_spends_no_attempt_and_never_parks() {
        let policy = RetryPolicy { park_after: Duration::ZERO };
        assert!(matches!(policy.after(9, &Refusal::new(PublishErrorKind::Unknown, "")), (9, Some(_))));
    }
}
