//! Getting past a call or a publish that a cluster has lost.
//!
//! One that reaches a quorum queue during an election can be lost inside RabbitMQ, which then waits up to 30 s for it,
//! while a new one would succeed at once. A slow broker looks the same, so the first try is never given up early:
//! further ones run beside it. They ask the same node, since another may have just restarted.

use std::time::Duration;

use tokio::select;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::Link;
use crate::Error;

const HEAD_START: Duration = Duration::from_secs(2);

/// The result of `attempt`, or of a later one if that succeeds sooner.
pub(crate) async fn first_to_answer<T, F>(link: &dyn Link, attempt: impl Fn() -> F) -> Result<T, Error>
where
    F: Future<Output = Result<T, Error>>,
{
    select! { biased; first = attempt() => first, later = later_tries(link, &attempt) => Ok(later) }
}

/// After a head start, makes one attempt after another until one succeeds. For a lone broker it makes none.
pub(crate) async fn later_tries<T, F>(link: &dyn Link, attempt: impl Fn() -> F) -> T
where
    F: Future<Output = Result<T, Error>>,
{
    if !link.is_to_cluster() {
        return std::future::pending().await;
    }
    let mut turn = Instant::now() + HEAD_START;
    loop {
        sleep_until(turn).await;
        turn = Instant::now() + HEAD_START;
        if let Ok(Ok(done)) = timeout_at(turn, attempt()).await {
            return done;
        }
    }
}
