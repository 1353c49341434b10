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
const HEAD_START: Duration = Duration::from_secs(2);

/// The result of `attempt`, or of a later one on another node if that succeeds sooner.
pub(crate) async fn first_to_answer<T, F>(link: &dyn Link, attempt: impl Fn() -> F) -> Result<T, Error>
where
    F: Future<Output = Result<T, Error>>,
{
    select! { biased; first = attempt() => first, later = on_other_nodes(link, &attempt) => Ok(later) }
}

/// After a head start, tries again and again from the next node on, until an attempt succeeds. With one node it never
/// tries.
pub(crate) async fn on_other_nodes<T, F>(link: &dyn Link, attempt: impl Fn() -> F) -> T
where
    F: Future<Output = Result<T, Error>>,
{
    let mut turn = Instant::now() + HEAD_START;
    loop {
        sleep_until(turn).await;
        turn = Instant::now() + HEAD_START;
        if link.turn_to_next()
            && let Ok(Ok(done)) = timeout_at(turn, attempt()).await
        {
            return done;
        }
    }
}
