//! The brokers that a link has URLs for, and the order to try them in.

use std::collections::HashSet;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;

use super::address::Address;
use crate::link::Move;

/// A node that has just come back takes consumers before its replicas have caught up, and delivers nothing until then.
const SHUNNED_FOR: Duration = Duration::from_secs(30);

pub(super) struct Node {
    pub address: Address,
    down_at: Mutex<Option<Instant>>,
    /// The queues for which it has refused `x-cancel-on-ha-failover`, so that its log gets that error only once.
    pub refusals: Mutex<HashSet<String>>,
}

impl Node {
    pub fn note_down(&self) {
        *self.down_at.lock().unwrap() = Some(Instant::now());
        // It may come back as another version.
        self.refusals.lock().unwrap().clear();
    }
}

pub(super) struct Nodes {
    all: Vec<Arc<Node>>,
    preferred: AtomicUsize,
}

impl Nodes {
    pub fn new(addresses: Vec<Address>) -> Self {
        let node = |address| Arc::new(Node { address, down_at: Mutex::default(), refusals: Mutex::default() });
        Self { all: addresses.into_iter().map(node).collect(), preferred: AtomicUsize::new(0) }
    }

    /// From the preferred one on.
    pub fn in_order(&self) -> Vec<&Arc<Node>> {
        self.starting_at(self.preferred.load(Ordering::Relaxed))
    }

    pub fn for_move(&self, wish: &Move) -> Vec<&Arc<Node>> {
        let (Move::From(address) | Move::To(address)) = wish;
        let mut order = self.starting_at(self.index_of(address));
        order.sort_by_key(|node| match wish {
            Move::From(_) => node.address.label == *address,
            Move::To(_) => node.address.label != *address,
        });
        order
    }

    /// Those seen down lately go last, and the latest of them at the end.
    fn starting_at(&self, index: usize) -> Vec<&Arc<Node>> {
        let mut order: Vec<_> = self.all.iter().collect();
        order.rotate_left(index);
        order.sort_by_cached_key(|node| node.down_at.lock().unwrap().filter(|at| at.elapsed() < SHUNNED_FOR));
        order
    }

    fn index_of(&self, address: &str) -> usize {
        self.all.iter().position(|node| node.address.label == address).expect("it is one of these nodes")
    }

    pub fn prefer(&self, address: &str) {
        self.preferred.store(self.index_of(address), Ordering::Relaxed);
    }

    pub fn are_several(&self) -> bool {
        self.all.len() > 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn three() -> Nodes {
        Nodes::new(Address::parse_list("amqp://a:1,amqp://b:1,amqp://c:1").unwrap())
    }

    fn hosts(order: Vec<&Arc<Node>>) -> String {
        order.iter().map(|node| &node.address.label[..1]).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn a_node_that_was_down_goes_last_for_a_while() {
        let nodes = three();
        nodes.prefer("b:1");
        assert_eq!(hosts(nodes.in_order()), "bca");
        for index in [2, 1] {
            nodes.all[index].note_down();
            tokio::time::advance(SHUNNED_FOR / 3).await;
        }
        assert_eq!(hosts(nodes.in_order()), "acb");
        tokio::time::advance(SHUNNED_FOR).await;
        assert_eq!(hosts(nodes.in_order()), "bca");
    }

    #[tokio::test]
    async fn a_move_outweighs_which_nodes_were_down() {
        let (nodes, from) = (three(), Move::From("b:1".into()));
        assert_eq!(hosts(nodes.for_move(&from)), "cab");
        nodes.all[2].note_down();
        assert_eq!(hosts(nodes.for_move(&from)), "acb");
        assert_eq!(hosts(nodes.for_move(&Move::To("c:1".into()))), "cab");
    }
}
