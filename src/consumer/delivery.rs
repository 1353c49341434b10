//! What a handler receives, and what it answers.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::SetOnce;

use super::Consumer;
use crate::dedup::digest;
use crate::error::{Cause, abridge, describe};
use crate::{Message, Payload};

/// One attempt at one message. It dereferences to the payload.
pub struct Delivery<T> {
    payload: T,
    pub(crate) attempt: Arc<Attempt>,
}

pub(crate) struct Attempt {
    pub consumer: Arc<Consumer>,
    pub message: Message,
    pub key: Arc<str>,
    #[cfg(any(feature = "sqlite", feature = "postgres"))]
    pub claim: Bytes,
    pub number: u32,
    pub possible_repeat: bool,
    pub lease_lost: SetOnce<()>,
}

impl Attempt {
    pub fn decode<T: Payload>(self: Arc<Self>) -> Result<Delivery<T>, Failure> {
        let payload =
            T::decode(&self.message).map_err(|error| Failure::park(format!("the body cannot be decoded: {error}")))?;
        Ok(Delivery { payload, attempt: self })
    }
}

impl<T> Delivery<T> {
    /// The message ID, which is the same in every copy. Empty if a key function stands in for a missing one.
    pub fn id(&self) -> &str {
        self.attempt.message.senders_id().unwrap_or_default()
    }

    /// The message itself: its first route, headers, properties and raw body.
    pub fn message(&self) -> &Message {
        &self.attempt.message
    }

    /// 1 at first, and one more after each failure, timeout, panic or crash.
    pub fn attempt(&self) -> u32 {
        self.attempt.number
    }

    /// Whether an earlier attempt started, and so may already have taken effect.
    pub fn is_possible_repeat(&self) -> bool {
        self.attempt.possible_repeat
    }

    /// 32 hex digits that are the same for every attempt, copy and replay of this message in this subscription.
    /// Give it to a payment provider, and a repeat is harmless there too.
    pub fn idempotency_key(&self) -> String {
        digest(self.attempt.key.as_bytes())
    }

    /// Resolves when the lease is lost, so that another worker may be running the message, or when shutdown begins.
    /// A handler that then returns an error during shutdown spends no attempt.
    pub async fn cancelled(&self) {
        tokio::select! {
            _ = self.attempt.lease_lost.wait() => {}
            () = self.attempt.consumer.runtime.stopping.cancelled() => {}
        }
    }

    /// Whether [`cancelled`](Self::cancelled) has resolved.
    pub fn is_cancelled(&self) -> bool {
        self.attempt.lease_lost.initialized() || self.attempt.consumer.runtime.stopping.is_cancelled()
    }

    /// The payload alone.
    pub fn into_payload(self) -> T {
        self.payload
    }
}

impl<T> std::ops::Deref for Delivery<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.payload
    }
}

impl<T: std::fmt::Debug> std::fmt::Debug for Delivery<T> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = formatter.debug_struct("Delivery");
        fields.field("id", &self.id()).field("attempt", &self.attempt()).field("payload", &self.payload).finish()
    }
}

/// Why a handler did not finish. `?` turns any error into one that is retried by the schedule.
#[derive(Clone, Debug)]
pub struct Failure {
    pub(crate) reason: String,
    pub(crate) remedy: Remedy,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Remedy {
    Retry,
    RetryAfter(Duration),
    Park,
    /// The handler may still be running, so nothing is written or acked, as after a crash.
    Abandon,
}

impl Failure {
    pub(crate) fn new(remedy: Remedy, reason: impl Into<Cause>) -> Self {
        Self { reason: abridge(&describe(&*reason.into())), remedy }
    }

    /// Tries again by the subscription's schedule, and parks the message when that runs out.
    pub fn retry(reason: impl Into<Cause>) -> Self {
        Self::new(Remedy::Retry, reason)
    }

    /// Like [`retry`](Self::retry), with `delay` in place of the schedule's next one, up to half the retention.
    pub fn retry_after(delay: Duration, reason: impl Into<Cause>) -> Self {
        Self::new(Remedy::RetryAfter(delay), reason)
    }

    /// Moves the message to the dead letters at once, because no retry can help.
    pub fn park(reason: impl Into<Cause>) -> Self {
        Self::new(Remedy::Park, reason)
    }
}

impl<E: Into<Cause>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::retry(error)
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.reason)
    }
}

/// A handler's success, as middleware passes it on. The default marks the message done.
#[derive(Debug, Default)]
pub struct Handled {
    pub(crate) reply: Option<Bytes>,
    /// The handler's own transaction has written the mark.
    pub(crate) marked: bool,
}
