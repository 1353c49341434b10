//! How other threads reach the reactor.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use tokio::sync::oneshot;

use crate::Error;
use crate::link::{Command, Parcel, Shared};
use crate::store::Ticket;

pub enum Request {
    OpenLink(Arc<Shared>, tokio::sync::mpsc::UnboundedSender<Parcel>),
    Commands(u64, Vec<Command>),
    /// A link that was full has been read.
    LinkRead(u64),
    CloseLink(u64),
    /// All up to the ticket is durable, and writing it took so long.
    Synced(Ticket, Duration),
    ChoreDone,
    Failed(Error),
    Metrics(oneshot::Sender<String>),
    Stop,
}

pub struct Mailbox {
    requests: mpsc::Sender<Request>,
    waker: mio::Waker,
    /// The reactor will look again without being woken.
    attended: AtomicBool,
    links: AtomicU64,
}

impl Mailbox {
    pub fn new(waker: mio::Waker) -> (Arc<Self>, mpsc::Receiver<Request>) {
        let (requests, receiver) = mpsc::channel();
        (Arc::new(Self { requests, waker, attended: AtomicBool::new(true), links: AtomicU64::new(0) }), receiver)
    }

    /// Returns false if the reactor has stopped.
    pub fn post(&self, request: Request) -> bool {
        self.requests.send(request).is_ok() && (self.attended.swap(true, Ordering::SeqCst) || self.waker.wake().is_ok())
    }

    /// After clearing this, the reactor looks for requests once more before it sleeps.
    pub fn set_attended(&self, attended: bool) {
        self.attended.swap(attended, Ordering::SeqCst);
    }

    pub fn next_link_id(&self) -> u64 {
        self.links.fetch_add(1, Ordering::Relaxed)
    }
}
