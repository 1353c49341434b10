//! How other threads reach the reactor.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use tokio::sync::Notify;

use super::LinkRequest;
use crate::Error;
use crate::engine::Engine;
use crate::store::Ticket;

pub enum Request {
    Link(LinkRequest),
    /// All up to the ticket is durable, and writing it took so long.
    Synced(Ticket, Duration),
    ChoreDone,
    Failed(Error),
    /// Work on the engine, for the HTTP port or a password check.
    Manage(Box<dyn FnOnce(&mut Engine) + Send>),
    Stop,
}

/// What wakes whoever owns the engine.
pub enum Bell {
    Reactor(mio::Waker),
    Task(Arc<Notify>),
}

pub struct Mailbox {
    requests: mpsc::Sender<Request>,
    bell: Bell,
    /// The reactor will look again without being woken.
    attended: AtomicBool,
    links: AtomicU64,
}

impl Mailbox {
    pub fn new(bell: Bell) -> (Arc<Self>, mpsc::Receiver<Request>) {
        let (requests, receiver) = mpsc::channel();
        (Arc::new(Self { requests, bell, attended: AtomicBool::new(true), links: AtomicU64::new(0) }), receiver)
    }

    /// Returns false if the reactor has stopped.
    pub fn post(&self, request: Request) -> bool {
        if self.requests.send(request).is_err() {
            return false;
        }
        match &self.bell {
            Bell::Reactor(waker) => self.attended.swap(true, Ordering::SeqCst) || waker.wake().is_ok(),
            Bell::Task(task) => {
                task.notify_one();
                true
            }
        }
    }

    /// After clearing this, the reactor looks for requests once more before it sleeps.
    pub fn set_attended(&self, attended: bool) {
        self.attended.swap(attended, Ordering::SeqCst);
    }

    pub fn next_link_id(&self) -> u64 {
        self.links.fetch_add(1, Ordering::Relaxed)
    }
}
