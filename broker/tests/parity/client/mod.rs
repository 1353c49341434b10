//! A blocking AMQP client that hides nothing, and shares no code with the broker's own reader of content.

mod channel;
mod connection;
mod methods;
mod tables;

use std::thread::sleep;
use std::time::{Duration, Instant};

pub use channel::{Channel, Delivery};
pub use connection::{Connection, Login, Received, Refusal, Refused, encode};
pub use methods::{Method, consume, content, durable_queue, exchange, publish};
pub use tables::{json, table};

/// How long a broker may take over anything, on a machine that is badly overloaded.
pub const PATIENCE: Duration = Duration::from_secs(60);

#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "the condition never held");
        sleep(Duration::from_millis(10));
    }
}
