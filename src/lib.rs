//! Reliable delivery for order-processing services: a message is never lost, and takes effect once.
//!
//! ```no_run
//! use ackord::{Bus, Delivery, Event};
//!
//! #[derive(serde::Serialize, serde::Deserialize)]
//! struct OrderPlaced { order_id: u64, cents: u64 }
//!
//! impl Event for OrderPlaced {
//!     const NAME: &str = "order.placed";
//! }
//!
//! # async fn run() -> Result<(), Box<dyn std::error::Error>> {
//! let bus = Bus::connect("amqp://localhost").dedup("redis://localhost").await?;
//! bus.subscribe("billing").handle(async |order: Delivery<OrderPlaced>| {
//!     println!("charge {} cents under {}", order.cents, order.idempotency_key());
//!     Ok(())
//! }).await?;
//! bus.publish(&OrderPlaced { order_id: 7, cents: 1999 }).await?;
//! bus.run_until(ackord::shutdown_signal()).await?;
//! # Ok(()) }
//! ```
//!
//! Start at [`Bus`]. The default features build the `ackord` command and all that it needs. A service can switch
//! them off and choose among `redis`, `sqlite`, `postgres`, `broker`, `prometheus`, `opentelemetry`, `diagnosis` and
//! `testing`.

mod backoff;
mod bus;
mod consumer;
mod dead_letters;
pub mod dedup;
#[cfg(feature = "diagnosis")]
pub mod diagnosis;
mod error;
mod link;
mod message;
pub mod outbox;
mod publisher;
mod request;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
mod sql;
pub mod telemetry;
#[cfg(feature = "testing")]
pub mod testing;
mod tls;
mod topology;

#[cfg(feature = "broker")]
pub use ackord_broker as broker;
/// For implementing [`dedup::DedupStore`] and [`outbox::OutboxStore`].
pub use async_trait::async_trait;
#[cfg(unix)]
pub use bus::shutdown_signal;
pub use bus::{Bus, BusBuilder, DedupSource, OutboxSource};
pub use bytes::Bytes;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
pub use consumer::InboxHandler;
pub use consumer::{BatchResult, Delivery, Failure, Handled, Next, SubscribeBuilder, Subscriber};
pub use dead_letters::{DeadLetter, DeadLetters};
pub use error::Error;
pub use link::QueueState;
pub use message::{Event, Json, Message, Payload};
pub use publisher::{Accepted, PublishError, PublishErrorKind, Receipt};
pub use request::RequestError;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
pub use sql::{Sql, schema};
/// The version of sqlx whose pools and transactions Ackord takes.
#[cfg(any(feature = "sqlite", feature = "postgres"))]
pub use sqlx;
pub use topology::{Binding, Exchange, ExchangeKind, Queue, Subscription, Topology};

#[cfg(all(doctest, feature = "broker"))]
#[doc = include_str!("../README.md")]
struct Readme;
