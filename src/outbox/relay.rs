//! Moves rows from the outbox to the broker.
//!
//! Relays take turns through a hold that lapses, which only saves duplicates. Order rests on one rule that holds
//! whoever sends: a row goes out only when every earlier row of its key is confirmed or gone.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::select;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::intake::within_deadline;
use super::{Intake, ROWS_PER_KEY, ReadyRow, Setback, Settlement, content};
use crate::backoff::Backoff;
use crate::error::{abridge, describe};
use crate::publisher::{Origin, Publisher};
use crate::{Error, Message};

const BATCH: usize = 4096;
const BATCH_BYTES: usize = 16 << 20;
const HOLD: Duration = Duration::from_secs(5);
/// A relay with nothing to do gives the hold back after this long, so that another can start at once.
const KEEP_HOLD: Duration = Duration::from_millis(100);
/// A commit cannot be seen from outside without slowing the writer, so the relay looks often after a sign of
/// activity, and ever less often without one.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// How long a closing bus goes on sending what is ready.
const FLUSH: Duration = Duration::from_secs(2);

pub(crate) struct Relay {
    intake: Arc<Intake>,
    publisher: Arc<Publisher>,
    name: String,
    held_since: Option<Instant>,
}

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

impl Relay {
    pub fn new(intake: Arc<Intake>, publisher: Arc<Publisher>) -> Self {
        Self { intake, publisher, name: uuid::Uuid::now_v7().to_string(), held_since: None }
    }

    pub async fn run(mut self, closing: CancellationToken) {
        let mut available = self.publisher.available.subscribe();
        let mut backoff = Backoff::new();
        let mut active_at = Instant::now();
        while !closing.is_cancelled() {
            if !*available.borrow_and_update() {
                self.give_back().await;
                select! { _ = available.changed() => continue, () = closing.cancelled() => return }
            }
            let pause = match self.turn().await {
                Ok(None) => {
                    (active_at, backoff) = (Instant::now(), Backoff::new());
                    continue;
                }
                Ok(Some(next_due)) if self.intake.sole_writer => next_due,
                Ok(Some(next_due)) => (active_at.elapsed() / 4).min(next_due).clamp(SHORTEST_PAUSE, LONGEST_PAUSE),
                Err(error) => {
                    self.intake.metrics.errors.increment(1);
                    tracing::warn!(error = describe(&error), "the relay cannot use the outbox");
                    backoff.wait().await;
                    continue;
                }
            };
            if active_at.elapsed() > KEEP_HOLD {
                self.give_back().await;
            }
            select! {
                () = sleep(pause) => {}
                () = self.intake.wake.notified() => active_at = Instant::now(),
                () = closing.cancelled() => {}
            }
        }
        let deadline = Instant::now() + FLUSH;
        while *available.borrow() && Instant::now() < deadline && matches!(self.turn().await, Ok(None)) {}
        self.give_back().await;
    }

    /// Sends one batch, or says how long it is until there may be one.
    async fn turn(&mut self) -> Result<Option<Duration>, Error> {
        let store = self.intake.outbox.0.clone();
        let outlook = within_deadline(store.outlook()).await?;
        let is_due = outlook.next_due == Some(Duration::ZERO);
        if !outlook.ready && !is_due {
            return Ok(Some(outlook.next_due.unwrap_or(Duration::MAX)));
        }
        if self.held_since.is_none_or(|since| since.elapsed() > HOLD / 2) {
            let asked_at = Instant::now();
            self.held_since = within_deadline(store.hold(&self.name, HOLD)).await?.then_some(asked_at);
            if self.held_since.is_none() {
                // Wake-ups are left waiting: asking again at each publish would only load the database.
                sleep(KEEP_HOLD / 4).await;
                return Ok(Some(Duration::MAX));
            }
        }
        if is_due {
            within_deadline(store.promote(BATCH)).await?;
        }
        let rows = within_deadline(store.ready(BATCH, BATCH_BYTES)).await?;
        let settlement = self.send_holding(rows).await;
        let asked_at = Instant::now();
        self.held_since = within_deadline(store.settle(&self.name, HOLD, &settlement)).await?.then_some(asked_at);
        self.intake.metrics.relayed.increment(settlement.sent.len() as u64);
        self.intake.removed(settlement.sent.len());
        Ok(None)
    }

    async fn send_holding(&self, rows: Vec<ReadyRow>) -> Settlement {
        let renew = async {
            loop {
                sleep(HOLD / 4).await;
                // Not `hold`: a hold that was lost and won back would let an outdated settlement through.
                _ = self.intake.outbox.0.settle(&self.name, HOLD, &Settlement::default()).await;
            }
        };
        select! { settlement = self.send(rows) => settlement, never = renew => never }
    }

    async fn send(&self, rows: Vec<ReadyRow>) -> Settlement {
        let mut settlement = Settlement::default();
        let (unkeyed, chains) = sort(rows, &mut settlement);
        let mut chains: Vec<_> =
            chains.into_iter().map(|(key, chain)| (key, chain.has_held_rows, chain.items.into_iter())).collect();

        // The rows without a key and the first of each key go at once; each confirm then frees the next of its key.
        let mut round: Vec<_> = unkeyed.into_iter().map(|item| (item, None)).collect();
        round.extend(
            chains.iter_mut().enumerate().filter_map(|(index, (.., items))| Some((items.next()?, Some(index)))),
        );
        round.sort_by_key(|(item, _)| item.number);
        let mut receipts = FuturesUnordered::new();
        loop {
            for (Item { number, attempts, message }, chain) in round.drain(..) {
                let receipt = self.publisher.send(message, Origin::Relay).await;
                receipts.push(async move { (number, attempts, chain, receipt.await) });
            }
            let Some((number, attempts, chain, result)) = receipts.next().await else { break };
            match result {
                Ok(_) => {
                    settlement.sent.push(number);
                    round.extend(chain.and_then(|index| Some((chains[index].2.next()?, chain))));
                }
                Err(error) => {
                    let (attempts, wait) = self.intake.policy.after(attempts, &error.refusal);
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

    async fn give_back(&mut self) {
        if self.held_since.take().is_some() {
            _ = timeout(HOLD, self.intake.outbox.0.hold(&self.name, Duration::ZERO)).await;
        }
    }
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
