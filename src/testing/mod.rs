//! A bus with no servers, files or threads, for testing handlers.
//!
//! It runs the real broker core and the real consumer on tokio's clock. With the clock paused, time jumps ahead
//! whenever nothing else can happen, so a half-hour retry takes milliseconds.
//!
//! ```
//! use std::collections::HashSet;
//! use std::sync::{Arc, Mutex};
//! use ackord::testing::{Fault, Sandbox};
//! use ackord::{Bytes, Delivery, Message};
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! // In a #[tokio::test(start_paused = true)]:
//! for fault in Fault::ALL {
//!     let sandbox = Sandbox::with([fault]);
//!     let bus = sandbox.bus().await?;
//!     let charges = Arc::new(Mutex::new(HashSet::new()));
//!     let gateway = charges.clone();
//!     bus.subscribe("billing").handle(async move |order: Delivery<Bytes>| {
//!         gateway.lock().unwrap().insert(order.idempotency_key());
//!         Ok(())
//!     }).await?;
//!
//!     bus.publish(Message::to_queue("billing", "order 7")).await?;
//!     sandbox.settle().await;
//!     assert_eq!(charges.lock().unwrap().len(), 1, "{fault:?}");
//! }
//! # Ok(()) }
//! ```

mod crash;
mod dedup;
mod link;
mod outbox;

use std::sync::Arc;
use std::time::Duration;

pub use dedup::MemoryDedup;
pub use outbox::MemoryOutbox;

use crate::BusBuilder;
use crate::bus::Broker;
use link::FaultyLink;

/// Something that happens in production, made to happen to every message once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// The message reaches the broker twice.
    Duplicate,
    /// Messages that arrive together are shuffled, by this seed. An ordered subscription's are not.
    Reorder(u64),
    /// The worker dies after its claim, before the handler starts.
    CrashBeforeHandler,
    /// The worker dies when the handler has to wait for the nth time, counting from 1.
    /// A handler that waits less often is not affected.
    CrashInHandler(u32),
    /// The worker dies after the handler's effect, before the mark is written. The handler runs again.
    CrashAfterHandler,
    /// The worker dies after the mark is written, before the ack.
    CrashBeforeAck,
}

impl Fault {
    /// One of each, with a crash at each of a handler's first three waits.
    pub const ALL: [Self; 8] = [
        Self::Duplicate,
        Self::Reorder(0),
        Self::CrashBeforeHandler,
        Self::CrashInHandler(1),
        Self::CrashInHandler(2),
        Self::CrashInHandler(3),
        Self::CrashAfterHandler,
        Self::CrashBeforeAck,
    ];
}

/// A broker and a dedup store in memory. Its buses share them, as replicas would.
pub struct Sandbox {
    link: Arc<FaultyLink>,
    dedup: Arc<MemoryDedup>,
    crashes: Vec<crate::consumer::handler::Middleware>,
}

impl Sandbox {
    /// A sandbox in which nothing goes wrong. It must be made inside a tokio runtime.
    #[allow(clippy::new_without_default, reason = "it starts a task")]
    pub fn new() -> Self {
        Self::with([])
    }

    /// A sandbox in which each of these faults strikes each message once.
    pub fn with(faults: impl IntoIterator<Item = Fault>) -> Self {
        let faults: Vec<_> = faults.into_iter().collect();
        let crashes = faults.iter().filter_map(|fault| crash::middleware(*fault)).collect();
        Self { link: Arc::new(FaultyLink::new(faults)), dedup: Arc::default(), crashes }
    }

    /// One more bus, with an outbox of its own. Dropping every clone of it is a crash of that process.
    pub fn bus(&self) -> BusBuilder {
        let mut bus = BusBuilder::new(Broker::Simulated(self.link.clone()));
        (bus.middleware, bus.is_sole_writer) = (self.crashes.clone(), true);
        bus.dedup(self.dedup.clone()).outbox(Arc::new(MemoryOutbox::default()))
    }

    /// Lets an hour pass, which is longer than the default retry schedule. The clock should be paused.
    pub async fn settle(&self) {
        tokio::time::sleep(Duration::from_secs(3600)).await;
    }
}
