//! What a consumer does when its channel has been idle for a while, since RabbitMQ can stop serving one in silence.
//!
//! It can accept a consumer on a quorum queue that is being deleted, and never say that it is gone. A roll call shows
//! that. In a cluster, a quorum queue delivers through the replica on the consumer's own node. If that replica is
//! down, is behind, or catches up by a snapshot, the leader counts a whole prefetch as delivered and none of it
//! arrives. No AMQP call tells that from an empty queue, so there the consumer visits another node, which gives the
//! messages back. It stays only if that node delivers, since it may be the broken one.

use std::time::Duration;

use crate::Error;
use crate::link::{Channel, Move, cancelled};
use crate::topology::Declaration;

const FIRST_PATIENCE: Duration = Duration::from_secs(2);
const LONGEST_PATIENCE: Duration = Duration::from_secs(60);
const VISIT: Duration = Duration::from_secs(2);

/// Lasts from one failure to the next. Its patience grows with each silence, so a quiet queue costs little.
pub(super) struct Vigil {
    may_move: bool,
    patience: Duration,
    /// During a visit, the address to go back to.
    home: Option<String>,
    /// Where the next channel is to be, if this one should close.
    pub next: Option<Move>,
}

impl Vigil {
    pub fn new(may_move: bool) -> Self {
        Self { may_move, patience: FIRST_PATIENCE, home: None, next: None }
    }

    /// How long a channel may be idle before `check` is due.
    pub fn patience(&self) -> Duration {
        if self.home.is_some() { VISIT } else { self.patience }
    }

    pub fn note_delivery(&mut self) {
        self.home = None;
    }

    /// Fails if the consumer is gone, or sets `next`.
    pub async fn check(&mut self, channel: &mut dyn Channel, queue: &str) -> Result<(), Error> {
        self.note_silence(channel.address());
        let roll_call = Declaration::ExistingQueue { name: queue.into() };
        if !self.may_move && channel.declare(&roll_call).await?.consumers == 0 {
            return Err(cancelled());
        }
        Ok(())
    }

    fn note_silence(&mut self, address: &str) {
        if let Some(home) = self.home.take() {
            self.next = Some(Move::To(home));
        } else {
            self.patience = (self.patience * 2).min(LONGEST_PATIENCE);
            self.home = self.may_move.then(|| address.into());
            self.next = self.home.clone().map(Move::From);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_visit_is_short_unless_the_node_delivers() {
        let mut vigil = Vigil::new(true);
        let silence_at = |vigil: &mut Vigil, address| {
            let waited = vigil.patience().as_secs();
            vigil.note_silence(address);
            (waited, vigil.next.take().unwrap())
        };
        for wait in [2, 4, 8, 16, 32, 60, 60] {
            assert_eq!(silence_at(&mut vigil, "a"), (wait, Move::From("a".into())));
            assert_eq!(silence_at(&mut vigil, "b"), (2, Move::To("a".into())));
        }
        silence_at(&mut vigil, "a");
        vigil.note_delivery();
        assert_eq!(silence_at(&mut vigil, "b"), (60, Move::From("b".into())));
    }
}
