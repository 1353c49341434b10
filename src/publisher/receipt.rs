//! What a publish comes to.

use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::sync::oneshot;

use crate::Message;

/// A message that is safe: confirmed by the broker and not returned, or durably in the outbox.
#[derive(Clone, Debug)]
pub struct Accepted {
    message: Message,
    stored: bool,
}

impl Accepted {
    pub(crate) fn new(message: Message, safe: Safe) -> Self {
        Self { message, stored: safe == Safe::Stored }
    }

    /// The ID that the message keeps through every resend.
    pub fn id(&self) -> &str {
        self.message.id().expect("a published message has an ID")
    }

    /// True if the message went to the outbox, from where the relay sends it.
    pub fn is_stored(&self) -> bool {
        self.stored
    }
}

/// Why a message was not accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PublishErrorKind {
    /// No queue matched. The message is nowhere.
    Unroutable,
    /// The broker nacked the message, or closed the channel because of it. Some of its queues may have it.
    Rejected,
    /// No answer came, so the message may or may not arrive. Sending it again with its ID is safe.
    Unknown,
    /// The message breaks a limit or needs an outbox. It was neither sent nor stored.
    Invalid,
    /// The message had to go through the outbox, which is full or failing.
    Outbox,
    /// The bus is closed. The message was neither sent nor stored.
    Closed,
}

#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    pub kind: PublishErrorKind,
    pub reason: String,
}

impl Refusal {
    pub fn new(kind: PublishErrorKind, reason: impl Into<String>) -> Self {
        Self { kind, reason: reason.into() }
    }

    pub fn of(self, message: Message) -> PublishError {
        PublishError { refusal: self, message }
    }
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let verdict = match self.kind {
            PublishErrorKind::Unroutable => "unroutable",
            PublishErrorKind::Rejected => "rejected",
            PublishErrorKind::Unknown => "outcome unknown",
            PublishErrorKind::Invalid => "invalid",
            PublishErrorKind::Outbox => "not stored",
            PublishErrorKind::Closed => "not sent",
        };
        write!(formatter, "{verdict}: {}", self.reason)
    }
}

/// A message that was not accepted, handed back with its ID.
#[derive(thiserror::Error)]
#[error("{refusal}")]
pub struct PublishError {
    pub(crate) refusal: Refusal,
    message: Message,
}

/// Leaves out the body, which `unwrap` and `?` in `main` would print.
impl std::fmt::Debug for PublishError {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "PublishError(message {:?}, {})", self.message.id().unwrap_or_default(), self.refusal)
    }
}

impl PublishError {
    /// What happened to the message.
    pub fn kind(&self) -> PublishErrorKind {
        self.refusal.kind
    }

    /// The message.
    pub fn message(&self) -> &Message {
        &self.message
    }

    /// The message, to publish again under the same ID.
    pub fn into_message(self) -> Message {
        self.message
    }
}

/// Where a safe message is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Safe {
    Confirmed,
    Stored,
}

pub(crate) type Verdict = Result<Safe, Refusal>;

/// The pending result of [`Bus::send`](crate::Bus::send). Dropping it does not stop the message.
#[derive(Debug)]
#[must_use = "only the receipt says whether the message is safe"]
pub struct Receipt {
    message: Option<Message>,
    verdict: oneshot::Receiver<Verdict>,
}

impl Receipt {
    pub(crate) fn new(message: Message) -> (oneshot::Sender<Verdict>, Self) {
        let (sender, verdict) = oneshot::channel();
        (sender, Self { message: Some(message), verdict })
    }
}

impl Future for Receipt {
    type Output = Result<Accepted, PublishError>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let verdict = std::task::ready!(Pin::new(&mut self.verdict).poll(context));
        let message = self.message.take().expect("a receipt is awaited once");
        Poll::Ready(match verdict {
            Ok(Ok(safe)) => Ok(Accepted::new(message, safe)),
            Ok(Err(refusal)) => Err(refusal.of(message)),
            Err(_) => Err(Refusal::new(PublishErrorKind::Unknown, "the bus stopped first").of(message)),
        })
    }
}
