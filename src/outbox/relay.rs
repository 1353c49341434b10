//! Moves rows from the outbox to the broker: when to look, and what to read.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::coop::unconstrained;
use tokio::time::{Instant, sleep};
use tokio::{join, select};
use tokio_util::sync::CancellationToken;

use super::hold::{DELETE_INTERVAL, Hold};
use super::intake::within_deadline;
use super::{Intake, ReadyRow, batch};
use crate::Error;
use crate::backoff::Backoff;
use crate::error::describe;
use crate::publisher::Publisher;

const FIRST_BATCH: usize = 4096;
const LARGEST_BATCH: usize = 8192;
const BATCH_BYTES: usize = 16 << 20;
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
    hold: Hold,
    /// In a backlog, the batch that was read while the last one was being sent.
    ahead: Vec<ReadyRow>,
    /// How many rows to ask for: as many as take half of the bytes, if they are like the last ones.
    limit: usize,
    /// When a busy relay next asks whether a waiting row is due.
    look_at: Instant,
}

impl Relay {
    pub fn new(intake: Arc<Intake>, publisher: Arc<Publisher>) -> Self {
        Self {
            hold: Hold::new(intake.clone()),
            intake,
            publisher,
            ahead: Vec::new(),
            limit: FIRST_BATCH,
            look_at: Instant::now(),
        }
    }

    pub async fn run(mut self, closing: CancellationToken) {
        let mut available = self.publisher.available.subscribe();
        let mut backoff = Backoff::new();
        let mut active_at = Instant::now();
        while !closing.is_cancelled() {
            if !*available.borrow_and_update() {
                self.hold.give_back().await;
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
                self.hold.give_back().await;
            }
            select! {
                () = sleep(pause) => {}
                () = self.intake.wake.notified() => active_at = Instant::now(),
                () = closing.cancelled() => {}
            }
        }
        let deadline = Instant::now() + FLUSH;
        while *available.borrow() && Instant::now() < deadline && matches!(self.turn().await, Ok(None)) {}
        self.hold.give_back().await;
    }

    /// Sends one batch, or says how long it is until there may be one.
    async fn turn(&mut self) -> Result<Option<Duration>, Error> {
        let mut rows = std::mem::take(&mut self.ahead);
        self.hold.tend().await?;
        let mut is_due = false;
        if rows.is_empty() && (self.hold.confirmed().is_empty() || Instant::now() >= self.look_at) {
            let (is_ready, next_due) = self.look().await?;
            (is_due, self.look_at) = (next_due.is_zero(), Instant::now() + next_due.min(DELETE_INTERVAL));
            if !is_ready && !is_due {
                return Ok(Some(if self.hold.confirmed().is_empty() { next_due } else { SHORTEST_PAUSE }));
            }
        }
        if !self.hold.is_fresh() {
            // Another relay may have had the outbox since they were read.
            rows.clear();
            if !self.hold.take().await? {
                // Wake-ups are left waiting: asking again at each publish would only load the database.
                sleep(KEEP_HOLD / 4).await;
                return Ok(Some(Duration::MAX));
            }
        }
        if rows.is_empty() {
            rows = self.read(is_due, self.hold.confirmed()).await?;
        }
        if rows.is_empty() {
            return Ok(Some(self.look_at.duration_since(Instant::now()).min(DELETE_INTERVAL)));
        }

        let bytes: usize = rows.iter().map(|row| row.content.len()).sum();
        let is_full = rows.len() == self.limit || bytes > BATCH_BYTES / 2;
        if is_full {
            self.limit = (BATCH_BYTES / 2 * rows.len() / bytes.max(1)).clamp(1, LARGEST_BATCH);
        }
        let taken: Option<Vec<_>> =
            is_full.then(|| self.hold.confirmed().iter().copied().chain(rows.iter().map(|row| row.number)).collect());
        let read_ahead = async { self.read_ahead(&taken?).await.ok() };
        // It pauses by itself. Tokio's budget would cut the bursts short, and each costs the broker a sync.
        let send = unconstrained(batch::send(rows, &self.publisher, &self.intake.policy));
        let (settlement, ahead) = select! {
            both = async { join!(send, read_ahead) } => both,
            never = self.hold.keep() => match never {},
        };
        // After a setback, what was read ahead does not know that a key is held.
        if let Some(ahead) = ahead.filter(|_| settlement.only_deletes()) {
            (self.ahead, self.look_at) = ahead;
        }
        self.hold.settle(settlement).await.map(|()| None)
    }

    /// Whether some row is ready, and how long it is until a waiting one is due.
    async fn look(&self) -> Result<(bool, Duration), Error> {
        let outlook = within_deadline(self.intake.outbox.0.outlook()).await?;
        Ok((outlook.ready, outlook.next_due.unwrap_or(Duration::MAX)))
    }

    /// Also gives the time for the next look. In a backlog they are rare.
    async fn read_ahead(&self, except: &[i64]) -> Result<(Vec<ReadyRow>, Instant), Error> {
        let (mut is_due, mut look_at) = (false, self.look_at);
        if Instant::now() >= look_at {
            let (_, next_due) = self.look().await?;
            (is_due, look_at) = (next_due.is_zero(), Instant::now() + next_due.min(LONGEST_PAUSE));
        }
        Ok((self.read(is_due, except).await?, look_at))
    }

    async fn read(&self, is_due: bool, except: &[i64]) -> Result<Vec<ReadyRow>, Error> {
        let store = &self.intake.outbox.0;
        if is_due {
            within_deadline(store.promote(self.limit)).await?;
        }
        within_deadline(store.ready(except, self.limit, BATCH_BYTES)).await
    }
}
