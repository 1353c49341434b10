//! Following one message ID through the outbox, the dedup stores and the dead letters.

use super::{Checked, Deployment, Gap, backlog, describe_held, given, held_letters, subscriptions_among};
use crate::dedup::{Dedup, Trace};
use crate::outbox::{Outbox, Row};
use crate::{Bus, DeadLetter, QueueState};

/// More rows than this with one ID tell nothing new.
const ROWS: usize = 1000;

/// What is known of one message ID.
#[derive(Debug)]
#[non_exhaustive]
pub struct Whereabouts {
    /// Its rows in the outbox.
    pub outbox: Checked<Vec<Row>>,
    /// What each subscription knows of it.
    pub subscriptions: Checked<Vec<Standing>>,
}

/// What one subscription knows of a message ID.
#[derive(Debug)]
#[non_exhaustive]
pub struct Standing {
    /// The subscription's name.
    pub subscription: String,
    /// Its entry in the dedup store or the inbox.
    pub mark: Checked<Option<Trace>>,
    /// Its parked copies.
    pub dead_letters: Checked<Vec<DeadLetter>>,
    /// The subscription's queue, where a message that nobody has seen may be waiting.
    pub queue: Checked<QueueState>,
}

impl Whereabouts {
    /// Whether any place knows the ID.
    pub fn is_found(&self) -> bool {
        let knows = |standing: &Standing| {
            matches!(standing.mark, Ok(Some(_))) || standing.dead_letters.iter().flatten().next().is_some()
        };
        self.outbox.iter().flatten().next().is_some() || self.subscriptions.iter().flatten().any(knows)
    }

    /// The reasons why places were not searched, each once.
    pub fn gaps(&self) -> Vec<&Gap> {
        let standings = self.subscriptions.iter().flatten();
        let within =
            standings.flat_map(|it| [it.mark.as_ref().err(), it.dead_letters.as_ref().err(), it.queue.as_ref().err()]);
        let mut gaps = Vec::new();
        for gap in [self.outbox.as_ref().err(), self.subscriptions.as_ref().err()].into_iter().chain(within).flatten() {
            if !gaps.contains(&gap) {
                gaps.push(gap);
            }
        }
        gaps
    }
}

impl Deployment {
    /// Looks for a message ID, in the order that a message travels, so that one on its way is not missed twice.
    ///
    /// It reads through every dead letter of each subscription, and hides them from other readers meanwhile.
    /// A subscription with a key function has its mark under that key, not under the ID.
    pub async fn trace(&self, id: &str) -> Whereabouts {
        let outbox =
            async { Ok(Outbox::open(given(&self.outbox, "outbox URL")?).await?.list(0, ROWS, Some(id)).await?) };
        Whereabouts { outbox: outbox.await, subscriptions: self.standings(id).await }
    }

    async fn standings(&self, id: &str) -> Checked<Vec<Standing>> {
        let subscriptions = match (&self.subscriptions[..], &self.management) {
            ([], None) => return Err(Gap::NotGiven("subscription or management URL")),
            ([], Some(_)) => subscriptions_among(&self.management()?.queues().await?),
            (named, _) => named.to_vec(),
        };
        let mut stores = vec![async { Ok(Dedup::open(given(&self.dedup, "dedup URL")?).await?) }.await];
        if let Some(inbox) = &self.outbox {
            stores.push(Dedup::open(inbox).await.map_err(Gap::from));
        }
        let bus = self.connect().await;
        let reach = || bus.as_ref().map_err(Gap::clone);
        let mut standings = Vec::new();
        for subscription in subscriptions {
            standings.push(Standing {
                queue: async { backlog(reach()?, &subscription).await }.await,
                mark: find_mark(&stores, &subscription, id).await,
                dead_letters: async { self.find_letters(reach()?, &subscription, id).await }.await,
                subscription,
            });
        }
        if let Ok(bus) = bus {
            bus.close().await?;
        }
        Ok(standings)
    }

    /// "None" is the answer only if every letter has been read.
    async fn find_letters(&self, bus: &Bus, subscription: &str, id: &str) -> Checked<Vec<DeadLetter>> {
        // A subscription that a publisher requires, and that has never run, has no queue for them yet.
        let Some(before) = bus.queue(&format!("{subscription}.dead")).await? else { return Ok(Vec::new()) };
        let (mut letters, mut found) = (bus.dead_letters(subscription).await?, Vec::new());
        let mut unread = letters.total();
        while let Some(letter) = letters.next().await? {
            unread -= 1;
            if letter.id() == Some(id) {
                found.push(letter);
            }
        }
        letters.close().await?;
        if found.is_empty() && (before.consumers > 0 || unread > 0) {
            let listed = async { self.management()?.queues().await }.await.unwrap_or_default();
            return Err(Gap::Failed(describe_held(subscription, held_letters(&listed, subscription))));
        }
        Ok(found)
    }
}

/// "Not seen" is the answer only if every store has said so.
async fn find_mark(stores: &[Checked<Dedup>], subscription: &str, id: &str) -> Checked<Option<Trace>> {
    let mut answer = Ok(None);
    for store in stores {
        match async { Ok(store.clone()?.trace(subscription, id).await?) }.await {
            Ok(Some(mark)) => return Ok(Some(mark)),
            nothing => answer = answer.and(nothing),
        }
    }
    answer
}
