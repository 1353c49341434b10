//! A single-node AMQP 0-9-1 broker that syncs before it confirms.
//!
//! [`Broker::start`] runs one on its own threads. Clients reach it over TCP, or through a [`link`] from the
//! same process.
//!
//! ```
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! let mut config = ackord_broker::Config::new(folder.path());
//! config.amqp = Some("127.0.0.1:0".parse()?);
//! let broker = ackord_broker::Broker::start(config)?;
//! println!("listening on {:?}", broker.amqp_address());
//! broker.stop()?;
//! # Ok(())
//! # }
//! ```

mod access;
mod config;
mod console;
mod engine;
mod error;
pub mod link;
mod management;
mod routing;
mod server;
#[cfg(test)]
mod simulation;
mod store;
#[doc(hidden)]
pub mod wire;

pub use amq_protocol;
pub use config::{Administrator, Config, Tls};
pub use error::{Damage, Error};
pub use server::{Broker, check, salvage};
pub use store::Report;
