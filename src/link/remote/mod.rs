//! The link to any AMQP URL, through lapin.

pub(super) mod address;
mod channel;
mod confirms;
mod nodes;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::Notify;

use super::{Channel, Link, Move};
use crate::Error;
use address::Address;
use channel::{Dial, RemoteChannel};
use nodes::{Node, Nodes};

pub(crate) struct RemoteLink {
    nodes: Nodes,
    connect_timeout: Duration,
    interruptions: Arc<Notify>,
}

impl RemoteLink {
    pub fn new(urls: &str, connect_timeout: Duration) -> Result<Self, Error> {
        Ok(Self { nodes: Nodes::new(Address::parse_list(urls)?), connect_timeout, interruptions: Arc::default() })
    }

    async fn open_first(&self, purpose: &str, nodes: Vec<&Arc<Node>>) -> Result<RemoteChannel, Error> {
        let mut failure = None;
        for node in nodes {
            let (limit, interruptions) = (self.connect_timeout, self.interruptions.clone());
            match (Dial { node: node.clone(), purpose: purpose.into(), limit, interruptions }).open().await {
                Ok(channel) => return Ok(channel),
                Err(error @ Error::Login { .. }) => failure = Some(error),
                Err(error) => _ = failure.get_or_insert(error),
            }
        }
        Err(failure.expect("there is at least one address"))
    }
}

#[async_trait]
impl Link for RemoteLink {
    async fn open(&self, purpose: &str) -> Result<Box<dyn Channel>, Error> {
        let channel = self.open_first(purpose, self.nodes.in_order()).await?;
        self.nodes.prefer(channel.address());
        Ok(Box::new(channel))
    }

    async fn open_moved(&self, purpose: &str, wish: &Move) -> Result<Box<dyn Channel>, Error> {
        Ok(Box::new(self.open_first(purpose, self.nodes.for_move(wish)).await?))
    }

    fn is_to_cluster(&self) -> bool {
        self.nodes.are_several()
    }

    async fn interrupt(&self) -> Result<(), Error> {
        self.interruptions.notify_waiters();
        Ok(())
    }
}
