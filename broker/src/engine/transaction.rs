//! Transactions. A commit lies within one batch of the log, so it survives a crash whole or not at all.

use amq_protocol::protocol::{AMQPClass, tx};

use super::publish::Attributes;
use super::refusal::{Code, Refusal};
use super::route::Route;
use super::settlement::{Outcome, Unacked};
use super::{ChannelKey, Engine};
use crate::store::Message;

/// A message that does not borrow from the input or the store.
pub struct OwnedMessage {
    pub exchange: Vec<u8>,
    pub routing_key: Vec<u8>,
    pub properties: Vec<u8>,
    pub body: Vec<u8>,
    pub notes: Vec<u8>,
}

impl OwnedMessage {
    pub fn new(Message { exchange, routing_key, properties, body, notes }: &Message<'_>) -> Self {
        let [exchange, routing_key, properties, body, notes] =
            [exchange, routing_key, properties, body, notes].map(|part| part.to_vec());
        Self { exchange, routing_key, properties, body, notes }
    }

    pub fn borrow(&self) -> Message<'_> {
        Message {
            exchange: &self.exchange,
            routing_key: &self.routing_key,
            properties: &self.properties,
            body: &self.body,
            notes: &self.notes,
        }
    }
}

struct Staged {
    message: OwnedMessage,
    attributes: Attributes,
    route: Route,
    mandatory: bool,
}

#[derive(Default)]
pub struct Transaction {
    publishes: Vec<Staged>,
    pub settlements: Vec<(u64, Unacked, Outcome)>,
    pub bytes: usize,
}

fn not_transactional() -> Refusal {
    Code::PreconditionFailed.because("channel is not transactional")
}

impl Engine {
    pub(super) fn select_transactions(&mut self, key: ChannelKey) -> Result<(), Refusal> {
        let channel = &mut self.channels[key];
        if channel.confirms.is_some() {
            return Err(Code::PreconditionFailed.because("cannot switch from confirm to tx mode"));
        }
        channel.transaction.get_or_insert_default();
        self.send(key, AMQPClass::Tx(tx::AMQPMethod::SelectOk(tx::SelectOk {})));
        Ok(())
    }

    /// Keeps a publish for the commit. It is routed now, as RabbitMQ does.
    pub(super) fn stage(
        &mut self,
        key: ChannelKey,
        message: &Message<'_>,
        attributes: Attributes,
        route: Route,
        mandatory: bool,
    ) -> Result<(), Refusal> {
        let transaction = self.channels[key].transaction.as_mut().ok_or_else(not_transactional)?;
        let routing = message.exchange.len() + message.routing_key.len() + size_of_val(&route.queues[..]);
        transaction.bytes +=
            size_of::<Staged>() + routing + message.properties.len() + message.notes.len() + message.body.len();
        let most = self.config.max_transaction_bytes;
        if transaction.bytes > most as usize {
            return Err(
                Code::PreconditionFailed.because(format!("transaction is larger than configured max size {most}"))
            );
        }
        transaction.publishes.push(Staged { message: OwnedMessage::new(message), attributes, route, mandatory });
        Ok(())
    }

    pub(super) fn commit(&mut self, key: ChannelKey) -> Result<(), Refusal> {
        let transaction = self.channels[key].transaction.as_mut().ok_or_else(not_transactional)?;
        let Transaction { publishes, settlements, .. } = std::mem::take(&mut **transaction);
        let mut accepted = true;
        self.scratch.commit_room = Some(self.config.max_transaction_bytes);
        for Staged { message, attributes, mut route, mandatory } in publishes {
            route.queues.retain(|&queue| self.queues.contains_key(queue));
            accepted &= self.distribute(key, &message.borrow(), attributes, &route, mandatory).accepted;
            // Queues deliver, expire and drop after each publish, as they do outside a transaction.
            self.serve_queues();
        }
        self.scratch.commit_room = None;
        for (_, unacked, outcome) in settlements {
            self.settle(key, unacked, outcome);
        }
        let ticket = self.store.commit();
        self.hold(self.channels[key].connection, ticket);
        if !accepted {
            return Err(Code::PreconditionFailed.because("partial tx completion"));
        }
        self.send(key, AMQPClass::Tx(tx::AMQPMethod::CommitOk(tx::CommitOk {})));
        Ok(())
    }

    pub(super) fn roll_back(&mut self, key: ChannelKey) -> Result<(), Refusal> {
        self.channels[key].transaction.as_ref().ok_or_else(not_transactional)?;
        self.abandon_transaction(key);
        self.send(key, AMQPClass::Tx(tx::AMQPMethod::RollbackOk(tx::RollbackOk {})));
        Ok(())
    }

    /// Forgets the uncommitted publishes, and makes the uncommitted acks unacked again.
    pub(super) fn abandon_transaction(&mut self, key: ChannelKey) {
        let Some(transaction) = &mut self.channels[key].transaction else { return };
        let settlements = std::mem::take(&mut **transaction).settlements;
        self.track_again(key, &settlements);
    }
}
