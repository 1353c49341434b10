//! Running a handler: in a task of its own, under a timeout, while its lease is renewed.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::select;
use tokio::sync::SetOnce;
use tokio::task::JoinError;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::delivery::{Attempt, Remedy};
use super::job::Next;
use super::turn::Turn;
use super::{Failure, Handled, copies};
use crate::error::describe_panic;

/// How long shutdown waits for a handler that it has cut short to actually stop.
const LAST_WAIT: Duration = Duration::from_secs(1);

pub(super) type Answer = Result<Handled, Failure>;

pub(super) struct Run {
    turn: Box<Turn>,
    attempt: Arc<Attempt>,
    task: AbortOnDropHandle<Answer>,
    started: Instant,
}

impl Run {
    /// The error is what the job must do instead.
    pub fn start(mut turn: Box<Turn>, now: Instant) -> Result<Self, Next> {
        if turn.job.from.ending.is_cancelled() {
            return Err(Next::aside(turn.undo()));
        } else if !turn.has_slot() {
            return Err(Next::aside(turn.await_slot()));
        } else if now >= turn.lease.renewal_due() {
            return Err(Next::aside(turn.renew()));
        }
        let Turn { job, lease, .. } = &*turn;
        let (consumer, message) = (&job.from.consumer, &job.message);
        let Some(handler) = consumer.handler_for(message) else {
            let reason = match message.kind() {
                Some(kind) => format!("no handler takes the type {kind:?}"),
                None => "it names no type, and the subscription has several".into(),
            };
            return Err(turn.ran(Err(Failure::park(reason)), Duration::ZERO));
        };
        let attempt = Arc::new(Attempt {
            consumer: consumer.clone(),
            message: message.clone(),
            key: lease.key.clone(),
            #[cfg(any(feature = "sqlite", feature = "postgres"))]
            claim: lease.value.clone(),
            number: lease.history.attempts + 1,
            possible_repeat: lease.is_takeover
                || lease.history.attempts > 0
                || job.redelivered
                || copies::is_forgotten(message),
            lease_lost: SetOnce::new(),
        });
        let span = tracing::info_span!("handle", queue = consumer.name, id = message.id(), attempt = attempt.number);
        crate::telemetry::continue_trace(&span, message);
        let task = AbortOnDropHandle::new(tokio::spawn(handler(attempt.clone()).instrument(span)));
        Ok(Self { turn, attempt, task, started: now })
    }

    fn deadline(&self) -> Instant {
        self.started + self.attempt.consumer.settings.timeout
    }

    /// A handler that is still running then must be supervised.
    pub fn first_duty(&self) -> Instant {
        self.deadline().min(self.turn.lease.renewal_due())
    }

    pub fn poll(&mut self, context: &mut Context<'_>) -> Poll<Answer> {
        Poll::Ready(answer(ready!(self.task.poll_unpin(context)), ""))
    }

    pub fn end(self, answer: Answer, now: Instant) -> Next {
        self.turn.ran(answer, now - self.started)
    }

    /// Returns only when the handler has stopped, or has been abandoned.
    pub async fn supervise(mut self) -> Option<Next> {
        let answer = self.await_answer().await;
        Some(self.end(answer, Instant::now()))
    }

    async fn await_answer(&mut self) -> Answer {
        let deadline = self.deadline();
        let Self { turn, attempt, task, .. } = self;
        let consumer = &attempt.consumer;
        let out_of_grace = &consumer.runtime.out_of_grace;
        let mut renewals = pin!(async {
            loop {
                turn.lease.keep().await;
                _ = attempt.lease_lost.set(());
                // If the store was only slow, the lease may still be ours.
                if turn.lease.renew().await != Some(true) {
                    std::future::pending::<!>().await;
                }
            }
        });
        let why = select! {
            biased;
            joined = &mut *task => return answer(joined, ""),
            () = sleep_until(deadline) => format!("the handler timed out after {}", humantime::format_duration(consumer.settings.timeout)),
            () = out_of_grace.cancelled() => "the handler was cut short by shutdown".into(),
            never = &mut renewals => match never {},
        };
        // A handler that blocks its thread stops only at its next await, and the lease stays ours until then.
        task.abort();
        select! {
            biased;
            joined = task => answer(joined, &why),
            () = async { out_of_grace.cancelled().await; sleep(LAST_WAIT).await } => Err(Failure::new(Remedy::Abandon, why)),
            never = renewals => match never {},
        }
    }
}

fn answer(joined: Result<Answer, JoinError>, why_aborted: &str) -> Answer {
    joined.unwrap_or_else(|error| match error.try_into_panic() {
        Ok(panic) => Err(Failure::retry(format!("the handler panicked: {}", describe_panic(&*panic)))),
        Err(_) => Err(Failure::retry(why_aborted)),
    })
}
