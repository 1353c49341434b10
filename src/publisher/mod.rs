//! From `publish` to a confirm, or to the outbox.

mod probe;
mod receipt;
mod sender;
mod window;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot, watch};

pub use receipt::{Accepted, PublishError, PublishErrorKind, Receipt};
pub(crate) use receipt::{Refusal, Safe, Verdict};
pub(crate) use sender::Sender;

use crate::link::{Channel, Link};
use crate::telemetry::PublisherMetrics;
use crate::topology::{Declaration, OnConflict, declare_all};
use crate::{Error, Message};

/// The window bounds bytes too: a message takes one place, and one more for each of these in its body.
const BYTES_PER_PLACE: usize = 32 * 1024;

pub(crate) type Hook = Box<dyn Fn(&Message) + Send + Sync>;

pub(crate) struct Settings {
    pub window: u32,
    pub confirm_timeout: Duration,
    pub max_body_bytes: usize,
    pub on_confirm: Option<Hook>,
    pub on_nack: Option<Hook>,
    pub on_return: Option<Hook>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Origin {
    /// The application. What the broker does not take goes to the outbox.
    Caller,
    /// The outbox, which keeps the row.
    Relay,
    /// A retry, dead letter, replay, request or reply, whose sender tries again by itself.
    Runtime,
}

/// A message that holds a place in the window until it has a verdict.
pub(crate) struct Outgoing {
    pub message: Message,
    pub origin: Origin,
    verdict: oneshot::Sender<Verdict>,
    _place: OwnedSemaphorePermit,
}

impl Outgoing {
    pub fn finish(self, verdict: Verdict, metrics: &PublisherMetrics) {
        if self.origin == Origin::Caller {
            metrics.count(&verdict);
        }
        _ = self.verdict.send(verdict);
    }
}

/// A message for the outbox, with the broker's refusal if it has been tried.
pub(crate) type Diverted = (Outgoing, Option<Refusal>);

/// The way in to the sender, shared by callers, the relay and the consumers.
pub(crate) struct Publisher {
    pub link: Arc<dyn Link>,
    pub settings: Settings,
    pub metrics: PublisherMetrics,
    /// Whether a message sent now would be tried at once.
    pub available: watch::Sender<bool>,
    places: Arc<Semaphore>,
    is_closed: AtomicBool,
    to_sender: mpsc::UnboundedSender<Outgoing>,
    to_outbox: Option<mpsc::UnboundedSender<Diverted>>,
    /// Everything that is declared again after a reconnect or a return.
    topology: Mutex<Vec<Declaration>>,
}

impl Publisher {
    pub fn new(
        link: Arc<dyn Link>,
        settings: Settings,
        topology: Vec<Declaration>,
        to_outbox: Option<mpsc::UnboundedSender<Diverted>>,
    ) -> (Arc<Self>, Sender) {
        let (to_sender, incoming) = mpsc::unbounded_channel();
        let publisher = Arc::new(Self {
            link,
            places: Arc::new(Semaphore::new(settings.window as usize)),
            settings,
            is_closed: AtomicBool::new(false),
            metrics: PublisherMetrics::new(),
            available: watch::Sender::new(false),
            to_sender,
            to_outbox,
            topology: Mutex::new(topology),
        });
        (publisher.clone(), Sender::new(publisher, incoming))
    }

    /// Takes a message from the application.
    pub async fn accept(&self, message: Message) -> Receipt {
        match self.prepare(message) {
            (message, Ok(())) => self.send(message, Origin::Caller).await,
            (message, Err(refusal)) => self.refuse(message, refusal),
        }
    }

    /// Gives a message its ID and trace context, and checks it.
    pub fn prepare(&self, message: Message) -> (Message, Result<(), Refusal>) {
        let message = crate::telemetry::carry_trace(message.stamped());
        let valid = match message.0.rare.delay {
            Some(_) if self.to_outbox.is_none() => Err("a delayed message needs a bus with an outbox".into()),
            _ => message.validate(self.settings.max_body_bytes),
        };
        (message, valid.map_err(|defect| Refusal::new(PublishErrorKind::Invalid, defect)))
    }

    /// Waits for a place in the window. Cancel-safe: until it returns, nothing has been sent.
    pub async fn send(&self, message: Message, origin: Origin) -> Receipt {
        if origin != Origin::Relay && self.is_closed.load(Ordering::SeqCst) {
            return self.refuse(message, Refusal::new(PublishErrorKind::Closed, Error::Closed.to_string()));
        }
        let places = (1 + message.body().len() / BYTES_PER_PLACE).min(self.settings.window as usize);
        let _place = self.places.clone().acquire_many_owned(places as u32).await.expect("the window is never closed");
        let (verdict, receipt) = Receipt::new(message.clone());
        let needs_outbox =
            origin == Origin::Caller && (message.0.rare.delay.is_some() || message.ordering_key().is_some());
        let outgoing = Outgoing { message, origin, verdict, _place };
        // If the task is gone, the dropped sender tells the receipt.
        match &self.to_outbox {
            Some(outbox) if needs_outbox => _ = outbox.send((outgoing, None)),
            _ => _ = self.to_sender.send(outgoing),
        }
        receipt
    }

    fn refuse(&self, message: Message, refusal: Refusal) -> Receipt {
        let (sender, receipt) = Receipt::new(message);
        let verdict = Err(refusal);
        self.metrics.count(&verdict);
        _ = sender.send(verdict);
        receipt
    }

    /// Declares now, and from now on after each reconnect.
    pub async fn declare(&self, declarations: &[Declaration]) -> Result<(), Error> {
        declare_all(&*self.link, "topology", declarations, OnConflict::Fail).await?.close().await;
        self.remember(declarations);
        Ok(())
    }

    pub fn remember(&self, declarations: &[Declaration]) {
        let mut known = self.topology.lock().unwrap();
        for declaration in declarations {
            if !known.contains(declaration) {
                known.push(declaration.clone());
            }
        }
    }

    /// A channel to publish on, with all that is known declared.
    async fn open(&self, on_conflict: OnConflict) -> Result<Box<dyn Channel>, Error> {
        let mut channel = declare_all(&*self.link, "publisher", &self.known_topology(), on_conflict).await?;
        channel.enable_confirms().await?;
        Ok(channel)
    }

    fn known_topology(&self) -> Vec<Declaration> {
        self.topology.lock().unwrap().clone()
    }

    /// Refuses the application's further messages, and waits until each one so far has its verdict.
    pub async fn close(&self) {
        self.is_closed.store(true, Ordering::SeqCst);
        _ = self.places.acquire_many(self.settings.window).await;
    }
}
