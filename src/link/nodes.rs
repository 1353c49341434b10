//! The brokers that a link has URLs for, and the order to try them in.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;

use super::address::Address;
use crate::Error;

/// A node that has just come back takes consumers before its replicas have caught up, and delivers nothing until then.
const SHUNNED_FOR: Duration = Duration::from_secs(30);

pub(super) struct Node {
    pub address: Address,
    down_at: Mutex<Option<Instant>>,
}

impl Node {
    pub fn note_down(&self) {
        *self.down_at.lock().unwrap() = Some(Instant::now());
    }

    pub fn unanswered(&self, reason: String) -> Error {
        self.note_down();
        Error::Unreachable { address: self.address.label.clone(), source: reason.into() }
    }
}

pub(super) struct Nodes {
    all: Vec<Arc<Node>>,
    preferred: AtomicUsize,
}

impl Nodes {
    pub fn new(addresses: Vec<Address>) -> Self {
        let all = addresses.into_iter().map(|address| Arc::new(Node { address, down_at: Mutex::default() })).collect();
        Self { all, preferred: AtomicUsize::new(0) }
    }

    /// From the preferred one on, except that those seen down lately go last, and the latest of them at the end.
    pub fn in_order(&self) -> Vec<(usize, &Arc<Node>)> {
        let mut order: Vec<_> = self.all.iter().enumerate().collect();
        order.rotate_left(self.preferred.load(Ordering::Relaxed));
        order.sort_by_cached_key(|(_, node)| node.down_at.lock().unwrap().filter(|at| at.elapsed() < SHUNNED_FOR));
        order
    }

    pub fn prefer(&self, index: usize) {
        self.preferred.store(index, Ordering::Relaxed);
    }

    pub fn are_several(&self) -> bool {
        self.all.len() > 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_node_that_was_down_goes_last_for_a_while() {
        let nodes = Nodes::new(Address::parse_list("amqp://a,amqp://b,amqp://c").unwrap());
        let order = || nodes.in_order().into_iter().map(|(index, _)| index).collect::<Vec<_>>();
        nodes.prefer(1);
        assert_eq!(order(), [1, 2, 0]);
        for index in [2, 1] {
            nodes.all[index].note_down();
            tokio::time::advance(SHUNNED_FOR / 3).await;
        }
        assert_eq!(order(), [0, 2, 1]);
        tokio::time::advance(SHUNNED_FOR).await;
        assert_eq!(order(), [1, 2, 0]);
    }
}
