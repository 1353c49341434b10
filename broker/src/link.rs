//! A client inside the broker's process: no socket and no frames.
//!
//! One link is one open connection to the virtual host `/`, with one open channel.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use amq_protocol::protocol::AMQPClass;
use bytes::Bytes;
use tokio::sync::mpsc;

use crate::engine::OUTBOX_BYTES;
use crate::server::{LinkRequest, Mailbox, Request, spawn_in_memory};

pub use crate::wire::Malformed;
pub use crate::wire::properties::Properties;

/// A message.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Content {
    /// The exchange that it is, or was, published to.
    pub exchange: Bytes,
    /// Its routing key.
    pub routing_key: Bytes,
    /// Its properties in wire form, from the flags word on. See [`Properties`].
    pub properties: Bytes,
    /// Its body.
    pub body: Bytes,
}

/// What a client asks of the broker.
#[derive(Debug)]
pub enum Command {
    /// Any method without content.
    Method(AMQPClass),
    /// `basic.publish` with its content.
    Publish {
        /// The message.
        content: Content,
        /// Return the message if no queue takes it.
        mandatory: bool,
    },
}

/// What the broker tells a client.
#[derive(Debug)]
pub enum Event {
    /// A method without content. Confirms come in order, and may be cumulative.
    /// `channel.close`, `channel.close-ok` and `connection.close` end the link, and need no answer.
    Method(AMQPClass),
    /// A delivery to a consumer, or the answer to `basic.get`.
    Deliver {
        /// The delivery tag.
        tag: u64,
        /// Whether it may have been delivered before.
        redelivered: bool,
        /// The message.
        content: Content,
    },
    /// A mandatory message that no queue took. It comes before its confirm.
    Return {
        /// The message.
        content: Content,
    },
}

/// The broker has stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the broker has stopped")]
pub struct Stopped;

/// Opens links to one broker.
#[derive(Clone)]
pub struct Connector {
    pub(crate) mailbox: Arc<Mailbox>,
    pub(crate) _owner: Option<Arc<Owner>>,
}

/// Stops an in-memory broker when it is dropped.
pub(crate) struct Owner(Arc<Mailbox>);

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.post(Request::Stop);
    }
}

/// The events of one turn, and their weight in bytes.
pub(crate) type Parcel = (Vec<Event>, usize);

/// What both ends of a link and the broker share.
pub(crate) struct Shared {
    pub id: u64,
    /// The weight of the events that were sent and not yet received.
    pub unread_bytes: AtomicUsize,
}

impl Connector {
    /// Starts a broker for tests, with no thread and no file, as a task on the current Tokio runtime.
    ///
    /// It follows Tokio's clock, so messages expire on virtual time when that is paused. It ends, and all in it
    /// is gone, when the last of its connectors and senders is dropped.
    ///
    /// # Panics
    /// Outside a Tokio runtime.
    pub fn in_memory() -> Self {
        let mailbox = spawn_in_memory();
        Self { _owner: Some(Arc::new(Owner(mailbox.clone()))), mailbox }
    }

    /// Opens a link. If the broker has stopped, the link is closed from the start.
    pub fn open(&self) -> (Sender, Receiver) {
        let shared = Arc::new(Shared { id: self.mailbox.next_link_id(), unread_bytes: AtomicUsize::new(0) });
        let (events, parcels) = mpsc::unbounded_channel();
        self.mailbox.post(Request::Link(LinkRequest::Open(shared.clone(), events)));
        (Sender { broker: self.clone(), id: shared.id }, Receiver { mailbox: self.mailbox.clone(), shared, parcels })
    }
}

/// The half of a link that sends. Dropping it loses the connection, once earlier commands are applied.
pub struct Sender {
    broker: Connector,
    id: u64,
}

impl Sender {
    /// Never blocks, so the caller must bound what it has in flight. A closed link ignores commands.
    pub fn send(&self, commands: Vec<Command>) -> Result<(), Stopped> {
        self.broker.mailbox.post(Request::Link(LinkRequest::Commands(self.id, commands))).ok_or(Stopped)
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        self.broker.mailbox.post(Request::Link(LinkRequest::Close(self.id)));
    }
}

/// The half of a link that receives. Deliveries pause while it is not read.
pub struct Receiver {
    mailbox: Arc<Mailbox>,
    shared: Arc<Shared>,
    parcels: mpsc::UnboundedReceiver<Parcel>,
}

impl Receiver {
    /// The next events, or nothing once the link is closed or the broker has stopped. Cancel-safe.
    pub async fn recv(&mut self) -> Option<Vec<Event>> {
        let (events, bytes) = self.parcels.recv().await?;
        if self.shared.unread_bytes.fetch_sub(bytes, Ordering::AcqRel) >= OUTBOX_BYTES {
            self.mailbox.post(Request::Link(LinkRequest::Read(self.shared.id)));
        }
        Some(events)
    }
}
