//! The seam between the library and a broker. A link only carries: confirm tracking, retries and
//! reconnection are written once, above it.

#[cfg(feature = "broker")]
pub(crate) mod embedded;
#[cfg(feature = "broker")]
mod hosted;
mod remote;
mod retries;

use async_trait::async_trait;

#[cfg(feature = "broker")]
pub(crate) use hosted::HostedLink;
pub(crate) use remote::RemoteLink;
#[cfg(feature = "diagnosis")]
pub(crate) use remote::address::Address;
pub(crate) use retries::{first_to_answer, later_tries};

use crate::topology::Declaration;
use crate::{Error, Message};

pub(crate) const NOT_FOUND: u16 = 404;
pub(crate) const PRECONDITION_FAILED: u16 = 406;

#[async_trait]
pub(crate) trait Link: Send + Sync {
    /// Opens a channel on a connection of its own, so that a blocked publisher never holds up acks,
    /// and one subscription's trouble never reaches another.
    async fn open(&self, purpose: &str) -> Result<Box<dyn Channel>, Error>;

    /// Like `open`, with a wish for the node.
    async fn open_moved(&self, purpose: &str, _wish: &Move) -> Result<Box<dyn Channel>, Error> {
        self.open(purpose).await
    }

    fn is_to_cluster(&self) -> bool {
        false
    }

    /// Ends every channel without warning.
    async fn interrupt(&self) -> Result<(), Error>;

    /// For a link that owns its broker, stops it.
    async fn stop(&self) -> Result<(), Error> {
        Ok(())
    }

    /// For a link that owns its broker, resolves if it stops by itself.
    async fn failed(&self) -> Error {
        std::future::pending().await
    }

    /// For a link that owns its broker, where that listens for AMQP.
    fn listens_on(&self) -> Option<std::net::SocketAddr> {
        None
    }
}

/// Each has a channel's [address](Channel::address).
#[derive(Debug, PartialEq)]
pub(crate) enum Move {
    /// To any other node that answers.
    From(String),
    /// To this node, if it answers.
    To(String),
}

/// Any error ends the channel. No call but `events` waits longer than the link's deadline.
#[async_trait]
pub(crate) trait Channel: Send {
    /// Host and port, for errors.
    fn address(&self) -> &str;

    /// The broker has missed a deadline, so later channels try another node first.
    fn note_unanswered(&self) {}

    async fn declare(&mut self, declaration: &Declaration) -> Result<QueueState, Error>;

    async fn delete_queue(&mut self, name: &str) -> Result<(), Error>;

    async fn enable_confirms(&mut self) -> Result<(), Error>;

    /// Adds a consumer. Deliveries of all of a channel's consumers share one series of tags.
    /// Not for a channel that publishes.
    async fn consume(&mut self, queue: &str, prefetch: u16, priority: Option<i32>) -> Result<(), Error>;

    /// Sends in order. Messages are numbered from 1. The caller bounds what is in flight.
    fn publish(&mut self, messages: &[Message]);

    fn ack(&mut self, acks: &[Ack]);

    /// Waits for at least one event and appends all that are ready. Cancel-safe.
    /// A return always comes before the confirm of the same message.
    async fn events(&mut self, events: &mut Vec<LinkEvent>) -> Result<(), Error>;

    /// Closes once the broker has taken the acks sent so far.
    async fn close(self: Box<Self>);
}

/// What a queue held when it was declared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueState {
    /// Messages waiting, not counting those delivered and not yet acked.
    pub messages: u32,
    /// Consumers attached.
    pub consumers: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Ack {
    pub tag: u64,
    pub multiple: bool,
}

#[derive(Debug)]
pub(crate) enum LinkEvent {
    Delivered { tag: u64, redelivered: bool, message: Message },
    Returned(Message),
    Confirmed { number: u64, multiple: bool, nacked: bool },
    Blocked(bool),
}

pub(crate) fn cancelled() -> Error {
    Error::Refused { code: NOT_FOUND, reason: "it cancelled the consumer, as it does when a queue is deleted".into() }
}

fn consumer_arguments(priority: Option<i32>) -> amq_protocol::types::FieldTable {
    let priority = priority.map(|priority| ("x-priority".into(), priority.into()));
    priority.into_iter().collect::<std::collections::BTreeMap<_, _>>().into()
}
