//! What a consumer does when its channel has been idle for a while, since RabbitMQ can stop serving one in silence.
//!
//! It can accept a consumer on a quorum queue that is being deleted, and never say that it is gone. A roll call shows
//! that. In a cluster, a quorum queue delivers through the replica on the consumer's own node. If that replica is
//! down, is behind, or catches up by a snapshot, the leader counts a whole prefetch as delivered and none of it
//! arrives. No AMQP call tells that from an empty queue, so there the consumer moves to another node, which gives the
//! messages back.

use std::time::Duration;

use crate::Error;
use crate::link::{Channel, cancelled};
use crate::topology::Declaration;

const FIRST_PATIENCE: Duration = Duration::from_secs(2);
const LONGEST_PATIENCE: Duration = Duration::from_secs(60);

/// Lasts from one failure to the next. Its patience grows with each silence, so a quiet queue costs little.
pub(super) struct Vigil {
    may_move: bool,
    patience: Duration,
    /// The address of the node to move away from.
    pub leaving: Option<String>,
}

impl Vigil {
    pub fn new(may_move: bool) -> Self {
        Self { may_move, patience: FIRST_PATIENCE, leaving: None }
    }

    /// How long a channel may be idle before `check` is due.
    pub fn patience(&self) -> Duration {
        self.patience
    }

    /// Fails if the consumer is gone, or sets `leaving`.
    pub async fn check(&mut self, channel: &mut dyn Channel, queue: &str) -> Result<(), Error> {
        self.patience = (self.patience * 2).min(LONGEST_PATIENCE);
        if self.may_move {
            self.leaving = Some(channel.address().into());
        } else if channel.declare(&Declaration::ExistingQueue { name: queue.into() }).await?.consumers == 0 {
            return Err(cancelled());
        }
        Ok(())
    }
}
