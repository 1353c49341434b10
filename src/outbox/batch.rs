//! Sends one batch of rows.
//!
//! Order rests on one rule that holds whoever sends: a row goes out only when every earlier row of its key is confirmed
//! or gone.

use std::collections::{HashMap, VecDeque};

use futures_util::FutureExt;

use super::{ROWS_PER_KEY, ReadyRow, RetryPolicy, Setback, Settlement, content};
use crate::error::abridge;
use crate::publisher::{Origin, Publisher};
use crate::{Accepted, Message, PublishError, Receipt};

/// After this many rows the sender and the sockets get a turn, so that the broker and the store work meanwhile.
const BURST: usize = 256;

#[derive(Clone, Copy)]
struct Item {
    number: i64,
    attempts: u32,
    chain: Option<usize>,
}

/// The rows of one key, which go out one after another.
#[derive(Default)]
struct Chain {
    taken: usize,
    /// One of its rows has been sent and is not confirmed.
    is_waiting: bool,
    unsent: VecDeque<(Item, Message)>,
    /// The key has rows that are not ready, before or after these.
    has_held_rows: bool,
}

struct Batch<'a> {
    publisher: &'a Publisher,
    policy: &'a RetryPolicy,
    chain_of: HashMap<String, usize>,
    chains: Vec<Chain>,
    in_flight: VecDeque<(Item, Receipt)>,
    settlement: Settlement,
}

/// Each row is decoded just before it is sent, and dropped once it is confirmed, so that few are in memory at once.
pub(super) async fn send(rows: Vec<ReadyRow>, publisher: &Publisher, policy: &RetryPolicy) -> Settlement {
    let (chains, in_flight, settlement) = Default::default();
    let chain_of = HashMap::with_capacity(rows.len());
    let mut batch = Batch { publisher, policy, chain_of, chains, in_flight, settlement };
    for (ReadyRow { number, content, attempts, first_held }, count) in rows.into_iter().zip(1..) {
        let Some(message) = content::decode(content) else {
            let error = "the row is damaged".into();
            batch.settlement.setbacks.push(Setback { number, attempts, error, wait: None });
            // Its key is unknown here, so no later row may go before the store has seen it parked.
            break;
        };
        batch.take(Item { number, attempts, chain: None }, message, first_held).await;
        while let Some(answer) = batch.in_flight.front_mut().and_then(|(_, receipt)| receipt.now_or_never()) {
            batch.answered(answer).await;
        }
        if count % BURST == 0 {
            tokio::task::yield_now().await;
        }
    }
    while let Some((_, receipt)) = batch.in_flight.front_mut() {
        let answer = receipt.await;
        batch.answered(answer).await;
    }
    batch.end()
}

impl Batch<'_> {
    async fn take(&mut self, mut item: Item, message: Message, first_held: Option<i64>) {
        if let Some(key) = message.ordering_key() {
            let index = *self.chain_of.entry(key.into()).or_insert(self.chains.len());
            self.chains.resize_with(self.chain_of.len(), Chain::default);
            let chain = &mut self.chains[index];
            let is_behind = first_held.is_some_and(|held| held < item.number) || chain.taken == ROWS_PER_KEY;
            chain.has_held_rows |= is_behind || first_held.is_some();
            if is_behind {
                return self.settlement.behind.push(item.number);
            }
            (item.chain, chain.taken) = (Some(index), chain.taken + 1);
            if std::mem::replace(&mut chain.is_waiting, true) {
                return chain.unsent.push_back((item, message));
            }
        }
        self.send(item, message).await;
    }

    async fn send(&mut self, item: Item, message: Message) {
        let receipt = self.publisher.send(message, Origin::Relay).await;
        self.in_flight.push_back((item, receipt));
    }

    /// Takes the answer for the first row in flight. A confirm frees the next row of its key.
    async fn answered(&mut self, answer: Result<Accepted, PublishError>) {
        let (Item { number, attempts, chain }, _) = self.in_flight.pop_front().expect("it has been answered");
        if let Err(error) = answer {
            let (attempts, wait) = self.policy.after(attempts, &error.refusal);
            if wait.is_none() {
                tracing::error!(id = error.message().id(), %error, "an outbox row is parked");
            }
            let error = abridge(&error.to_string());
            return self.settlement.setbacks.push(Setback { number, attempts, wait, error });
        }
        self.settlement.sent.push(number);
        if let Some(chain) = chain.map(|index| &mut self.chains[index]) {
            match chain.unsent.pop_front() {
                Some((item, message)) => self.send(item, message).await,
                None => chain.is_waiting = false,
            }
        }
    }

    fn end(mut self) -> Settlement {
        for (key, index) in self.chain_of {
            let Chain { unsent, has_held_rows, .. } = &self.chains[index];
            if *has_held_rows || !unsent.is_empty() {
                self.settlement.keys.push(key);
            }
            self.settlement.behind.extend(unsent.iter().map(|(item, _)| item.number));
        }
        self.settlement
    }
}
