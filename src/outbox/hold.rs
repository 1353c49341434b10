//! A relay's turn at the outbox, and the writes that it may make only during that turn.
//!
//! Relays take turns through a hold that lapses, which only saves duplicates. Whenever the hold is in doubt, the rows
//! that were confirmed are forgotten and go out again: another relay may have set them back since.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::intake::within_deadline;
use super::{Intake, Settlement};
use crate::Error;

const HOLD: Duration = Duration::from_secs(5);
/// Confirmed rows gather for this long, so that deleting them takes few commits from the writers.
pub(super) const DELETE_INTERVAL: Duration = Duration::from_millis(20);
/// This many are deleted at once, even if the relay must wait for the deletion before.
const MOST_GATHERED: usize = 4096;

pub(super) struct Hold {
    holder: Holder,
    held_since: Option<Instant>,
    /// Rows that the broker has confirmed and the store may still have.
    confirmed: Vec<i64>,
    deletion: Option<Deletion>,
    delete_at: Instant,
}

/// The first `rows` confirmed rows, on their way out of the store.
struct Deletion {
    rows: usize,
    task: AbortOnDropHandle<Result<Option<Instant>, Error>>,
}

#[derive(Clone)]
struct Holder {
    intake: Arc<Intake>,
    name: Arc<str>,
}

impl Holder {
    /// Gives the time from which the hold now counts, or `None` if another relay has taken it.
    async fn settle(self, settlement: Settlement) -> Result<Option<Instant>, Error> {
        let asked_at = Instant::now();
        let is_held = within_deadline(self.intake.outbox.0.settle(&self.name, HOLD, &settlement)).await?;
        if is_held {
            self.intake.removed(settlement.sent.len());
        }
        Ok(is_held.then_some(asked_at))
    }

    async fn hold(&self, time: Duration) -> Result<bool, Error> {
        within_deadline(self.intake.outbox.0.hold(&self.name, time)).await
    }
}

impl Hold {
    pub fn new(intake: Arc<Intake>) -> Self {
        let holder = Holder { intake, name: uuid::Uuid::now_v7().to_string().into() };
        Self { holder, held_since: None, confirmed: Vec::new(), deletion: None, delete_at: Instant::now() }
    }

    pub fn confirmed(&self) -> &[i64] {
        &self.confirmed
    }

    pub fn is_fresh(&self) -> bool {
        self.held_since.is_some_and(|since| since.elapsed() < HOLD / 2)
    }

    pub async fn take(&mut self) -> Result<bool, Error> {
        self.flush().await?;
        let asked_at = Instant::now();
        self.held_since = self.holder.hold(HOLD).await?.then_some(asked_at);
        Ok(self.held_since.is_some())
    }

    /// Renews the hold for as long as it is polled.
    pub async fn keep(&self) -> ! {
        loop {
            sleep(HOLD / 4).await;
            // Not `hold`: a hold that was lost and won back would let an outdated settlement through.
            _ = self.holder.clone().settle(Settlement::default()).await;
        }
    }

    pub async fn give_back(&mut self) {
        if self.held_since.is_some() {
            _ = timeout(HOLD, async { self.flush().await.and(self.holder.hold(Duration::ZERO).await) }).await;
            self.forget();
        }
    }

    /// Notes what came of a batch. Anything but deletions is in the store before this returns.
    pub async fn settle(&mut self, mut settlement: Settlement) -> Result<(), Error> {
        self.holder.intake.metrics.relayed.increment(settlement.sent.len() as u64);
        if self.confirmed.is_empty() {
            self.delete_at = Instant::now() + DELETE_INTERVAL;
        }
        self.confirmed.append(&mut settlement.sent);
        if settlement.only_deletes() { Ok(()) } else { self.write(settlement).await }
    }

    /// Takes note of a deletion that has ended, and starts the next when it is time.
    pub async fn tend(&mut self) -> Result<(), Error> {
        if let Some(Deletion { rows, task }) = &self.deletion {
            if !task.is_finished() && self.confirmed.len() - rows < MOST_GATHERED {
                return Ok(());
            }
            self.end_deletion().await?;
        }
        let rows = self.confirmed.len();
        if rows >= MOST_GATHERED || rows > 0 && Instant::now() >= self.delete_at {
            let settlement = Settlement { sent: self.confirmed.clone(), ..Settlement::default() };
            let task = AbortOnDropHandle::new(tokio::spawn(self.holder.clone().settle(settlement)));
            (self.deletion, self.delete_at) = (Some(Deletion { rows, task }), Instant::now() + DELETE_INTERVAL);
        }
        Ok(())
    }

    async fn flush(&mut self) -> Result<(), Error> {
        if self.confirmed.is_empty() { Ok(()) } else { self.write(Settlement::default()).await }
    }

    async fn write(&mut self, settlement: Settlement) -> Result<(), Error> {
        self.end_deletion().await?;
        if self.held_since.is_none() {
            return Ok(());
        }
        let sent = std::mem::take(&mut self.confirmed);
        let written = self.holder.clone().settle(Settlement { sent, ..settlement }).await;
        self.note(written)
    }

    async fn end_deletion(&mut self) -> Result<(), Error> {
        let Some(Deletion { rows, task }) = self.deletion.take() else { return Ok(()) };
        let written = task.await.unwrap_or_else(|error| Err(Error::store("outbox", error)));
        self.confirmed.drain(..rows);
        self.note(written)
    }

    fn note(&mut self, written: Result<Option<Instant>, Error>) -> Result<(), Error> {
        match written {
            Ok(Some(since)) => self.held_since = Some(since),
            Ok(None) | Err(_) => self.forget(),
        }
        written.map(drop)
    }

    fn forget(&mut self) {
        (self.held_since, self.deletion) = (None, None);
        self.confirmed.clear();
    }
}
