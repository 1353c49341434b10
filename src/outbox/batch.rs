//! Sends one batch of rows.
//!
//! Order rests on one rule that holds whoever sends: a row goes out only when every earlier row of its key is confirmed
//! or gone.

use std::collections::{HashMap, VecDeque};

use super::{ROWS_PER_KEY, ReadyRow, RetryPolicy, Setback, Settlement, content};
use crate::Message;
use crate::error::abridge;
use crate::publisher::{Origin, Publisher};

struct Item {
    number: i64,
    attempts: u32,
    message: Message,
}

/// The rows of one key, which go out one after another.
#[derive(Default)]
struct Chain {
    items: Vec<Item>,
    /// The key has rows that are not ready, before or after these.
    has_held_rows: bool,
}

pub(super) async fn send(rows: Vec<ReadyRow>, publisher: &Publisher, policy: &RetryPolicy) -> Settlement {
    let mut settlement = Settlement::default();
    let (unkeyed, chains) = sort(rows, &mut settlement);
    let mut chains: Vec<_> =
        chains.into_iter().map(|(key, chain)| (key, chain.has_held_rows, chain.items.into_iter())).collect();

    // The rows without a key and the first of each key go at once; each confirm then frees the next of its key.
    let mut round: Vec<_> = unkeyed.into_iter().map(|item| (item, None)).collect();
    round.extend(chains.iter_mut().enumerate().filter_map(|(index, (.., items))| Some((items.next()?, Some(index)))));
    round.sort_by_key(|(item, _)| item.number);
    let mut receipts = VecDeque::new();
    loop {
        for (Item { number, attempts, message }, chain) in round.drain(..) {
            receipts.push_back((number, attempts, chain, publisher.send(message, Origin::Relay).await));
        }
        let Some((number, attempts, chain, receipt)) = receipts.pop_front() else { break };
        match receipt.await {
            Ok(_) => {
                settlement.sent.push(number);
                round.extend(chain.and_then(|index| Some((chains[index].2.next()?, chain))));
            }
            Err(error) => {
                let (attempts, wait) = policy.after(attempts, &error.refusal);
                if wait.is_none() {
                    tracing::error!(id = error.message().id(), %error, "an outbox row is parked");
                }
                settlement.setbacks.push(Setback { number, attempts, wait, error: abridge(&error.to_string()) });
            }
        }
    }

    for (key, has_held_rows, unsent) in chains {
        if has_held_rows || unsent.len() > 0 {
            settlement.keys.push(key);
        }
        settlement.behind.extend(unsent.map(|item| item.number));
    }
    settlement
}

/// Groups rows by key, and settles those that cannot go out in this batch.
fn sort(rows: Vec<ReadyRow>, settlement: &mut Settlement) -> (Vec<Item>, HashMap<String, Chain>) {
    let (mut unkeyed, mut chains) = (Vec::new(), HashMap::<_, Chain>::new());
    for ReadyRow { number, content, attempts, first_held } in rows {
        let Some(message) = content::decode(content) else {
            settlement.setbacks.push(Setback { number, attempts, error: "the row is damaged".into(), wait: None });
            // Its key is unknown here, so no later row may go before the store has seen it parked.
            break;
        };
        let Some(key) = message.ordering_key() else {
            unkeyed.push(Item { number, attempts, message });
            continue;
        };
        let chain = chains.entry(key.to_owned()).or_default();
        let waits = first_held.is_some_and(|held| held < number) || chain.items.len() == ROWS_PER_KEY;
        chain.has_held_rows |= waits || first_held.is_some();
        if waits {
            settlement.behind.push(number);
        } else {
            chain.items.push(Item { number, attempts, message });
        }
    }
    (unkeyed, chains)
}
