//! Running a handler: in a task of its own, under a timeout, while its lease is renewed.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::select;
use tokio::task::JoinError;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::delivery::{Attempt, Remedy};
use super::{Failure, Handled};
use crate::dedup::Lease;
use crate::error::describe_panic;

/// How long shutdown waits for a handler that it has cut short to actually stop.
const LAST_WAIT: Duration = Duration::from_secs(1);

type Task = AbortOnDropHandle<Result<Handled, Failure>>;

/// Returns only when the handler has stopped, or with [`Remedy::Abandon`].
pub(super) async fn run_handler(
    attempt: &Arc<Attempt>,
    lease: &mut Lease<'_>,
    started: Instant,
) -> Result<Handled, Failure> {
    let (consumer, message) = (&attempt.consumer, &attempt.message);
    let Some(handler) = consumer.handler_for(message) else {
        return Err(Failure::park(match message.kind() {
            Some(kind) => format!("no handler takes the type {kind:?}"),
            None => "it names no type, and the subscription has several".into(),
        }));
    };
    let span = tracing::info_span!("handle", queue = consumer.name, id = message.id(), attempt = attempt.number);
    crate::telemetry::continue_trace(&span, message);
    let mut task = AbortOnDropHandle::new(tokio::spawn(handler(attempt.clone()).instrument(span)));
    let deadline = started + consumer.settings.timeout;
    // Most handlers are done before anything is due, and cost one timer.
    select! {
        biased;
        joined = &mut task => return result(joined, ""),
        () = sleep_until(deadline.min(lease.renewal_due())) => {}
        () = consumer.runtime.out_of_grace.cancelled() => {}
    }
    Box::pin(supervise(task, attempt, lease, deadline)).await
}

async fn supervise(
    mut task: Task,
    attempt: &Attempt,
    lease: &mut Lease<'_>,
    deadline: Instant,
) -> Result<Handled, Failure> {
    let consumer = &attempt.consumer;
    let out_of_grace = &consumer.runtime.out_of_grace;
    let mut renewals = pin!(async {
        loop {
            lease.keep().await;
            _ = attempt.lease_lost.set(());
            // If the store was only slow, the lease may still be ours.
            if lease.renew().await != Some(true) {
                return std::future::pending::<Infallible>().await;
            }
        }
    });
    let why = select! {
        biased;
        joined = &mut task => return result(joined, ""),
        () = sleep_until(deadline) => format!("the handler timed out after {}", humantime::format_duration(consumer.settings.timeout)),
        () = out_of_grace.cancelled() => "the handler was cut short by shutdown".into(),
        never = &mut renewals => match never {},
    };
    // A handler that blocks its thread stops only at its next await, and the lease stays ours until then.
    task.abort();
    select! {
        biased;
        joined = &mut task => result(joined, &why),
        () = async { out_of_grace.cancelled().await; sleep(LAST_WAIT).await } => Err(Failure::new(Remedy::Abandon, why)),
        never = renewals => match never {},
    }
}

fn result(joined: Result<Result<Handled, Failure>, JoinError>, why_aborted: &str) -> Result<Handled, Failure> {
    joined.unwrap_or_else(|error| match error.try_into_panic() {
        Ok(panic) => Err(Failure::retry(format!("the handler panicked: {}", describe_panic(&*panic)))),
        Err(_) => Err(Failure::retry(why_aborted)),
    })
}
