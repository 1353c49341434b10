//! Which of a channel's deliveries to ack, with as few frames as possible and no tag named twice.

use std::collections::BTreeMap;

use tokio::time::Instant;

use crate::link::Ack;

#[derive(Default)]
pub(crate) struct Acks {
    /// When each unsettled delivery arrived.
    open: BTreeMap<u64, Instant>,
    /// Settled, and not yet acked.
    settled: Vec<u64>,
}

impl Acks {
    pub fn open(&mut self, tag: u64, now: Instant) {
        self.open.insert(tag, now);
    }

    pub fn settle(&mut self, tag: u64) {
        assert!(self.open.remove(&tag).is_some(), "delivery {tag} is settled once");
        self.settled.push(tag);
    }

    pub fn unsettled(&self) -> usize {
        self.open.len()
    }

    pub fn held_back(&self) -> usize {
        self.settled.len()
    }

    pub fn oldest(&self) -> Option<Instant> {
        self.open.values().next().copied()
    }

    /// One cumulative ack for all that is settled before the first open delivery. Those behind it are acked
    /// singly, if there are more than `may_hold_back`; fewer will probably soon join a cumulative one.
    pub fn take(&mut self, may_hold_back: usize) -> Vec<Ack> {
        let first_open = self.open.keys().next().copied().unwrap_or(u64::MAX);
        let prefix_end = self.settled.extract_if(.., |tag| *tag < first_open).max();
        let mut acks: Vec<_> = prefix_end.map(|tag| Ack { tag, multiple: true }).into_iter().collect();
        if self.settled.len() > may_hold_back {
            acks.extend(self.settled.drain(..).map(|tag| Ack { tag, multiple: false }));
        }
        acks
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_broker_sees_each_settled_tag_acked_once_and_no_other() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut acks = Acks::default();
            let (mut unacked, mut open) = (BTreeSet::new(), Vec::new());
            let mut tags = 1..=60;
            while !tags.is_empty() || !open.is_empty() {
                if let Some(tag) = random.bool().then(|| tags.next()).flatten() {
                    acks.open(tag, Instant::now());
                    unacked.insert(tag);
                    open.push(tag);
                } else if !open.is_empty() {
                    acks.settle(open.swap_remove(random.usize(..open.len())));
                }
                for Ack { tag, multiple } in acks.take(random.usize(0..4)) {
                    assert!(unacked.remove(&tag), "seed {seed}: tag {tag} is unknown to the broker");
                    unacked.retain(|other| !multiple || *other > tag);
                }
                assert!(open.iter().all(|tag| unacked.contains(tag)), "seed {seed}: an open delivery was acked");
            }
            assert!(unacked.is_empty(), "seed {seed}: {unacked:?} were never acked");
        }
    }
}
