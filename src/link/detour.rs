//! Getting past a node that has gone silent.
//!
//! A call or a publish that reaches a quorum queue during an election can be lost inside RabbitMQ, which then waits up
//! to 30 s for it, while a new one would succeed at once. A slow broker looks the same, so the first try is never given
//! up early: further ones run beside it.

use std::time::Duration;

use tokio::select;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::Link;
use crate::Error;

/// How long a try has to itself before another node is asked.
pub(crate) const HEAD_START: Duration = Duration::from_secs(2);

/// The result of `attempt`, or of a later one on another node if that succeeds sooner.
pub(crate) async fn first_to_answer<T, F>(link: &dyn Link, attempt: impl Fn() -> F) -> Result<T, Error>
where
    F: Future<Output = Result<T, Error>>,
{
    let later = async {
        tokio::time::sleep(HEAD_START).await;
        on_other_nodes(link, &attempt).await
    };
    select! { biased; first = attempt() => first, later = later => Ok(later) }
}

/// Tries again and again, each time from the next node on, until an attempt succeeds. With one node it never tries.
pub(crate) async fn on_other_nodes<T, F>(link: &dyn Link, attempt: impl Fn() -> F) -> T
where
    F: Future<Output = Result<T, Error>>,
{
    while link.turn_to_next() {
        let next_turn = Instant::now() + HEAD_START;
        match timeout_at(next_turn, attempt()).await {
            Ok(Ok(done)) => return done,
            _ => sleep_until(next_turn).await,
        }
    }
    std::future::pending().await
}
