//! An outbox in memory.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::Instant;

use crate::Error;
use crate::outbox::RowState::{Behind, Parked, Ready, Retrying, Scheduled};
use crate::outbox::{Backlog, NewRow, OutboxStore, Outlook, ROWS_PER_KEY, ReadyRow, Settlement, StoredRow};

/// An outbox on tokio's clock, for tests only: it is lost with the process, and made for few rows.
#[derive(Default)]
pub struct MemoryOutbox(Mutex<State>);

#[derive(Default)]
struct State {
    rows: BTreeMap<i64, Row>,
    last_number: i64,
    hold: Option<(String, Instant)>,
}

struct Row {
    row: NewRow,
    since: Instant,
    due: Instant,
}

impl Row {
    fn due(&self) -> Option<Instant> {
        matches!(self.row.state, Scheduled | Retrying).then_some(self.due)
    }

    fn holds(&self, key: &str) -> bool {
        matches!(self.row.state, Retrying | Parked | Behind) && self.row.ordering_key.as_deref() == Some(key)
    }
}

impl State {
    fn advance(&mut self, key: &str) {
        let mut held = self.rows.values_mut().filter(|row| row.holds(key)).take(ROWS_PER_KEY).peekable();
        if held.peek().is_some_and(|first| first.row.state == Behind) {
            held.filter(|held| held.row.state == Behind).for_each(|held| held.row.state = Ready);
        }
    }

    fn numbered<'a>(&'a mut self, numbers: &'a [i64]) -> impl Iterator<Item = &'a mut NewRow> {
        self.rows.iter_mut().filter(|(number, _)| numbers.contains(number)).map(|(_, row)| &mut row.row)
    }
}

impl MemoryOutbox {
    fn with<T>(&self, work: impl FnOnce(&mut State, Instant) -> T) -> Result<T, Error> {
        Ok(work(&mut self.0.lock().unwrap(), Instant::now()))
    }
}

#[async_trait]
impl OutboxStore for MemoryOutbox {
    async fn insert(&self, rows: &[NewRow]) -> Result<(), Error> {
        self.with(|state, now| {
            for row in rows {
                state.last_number += 1;
                let since = if row.state == Scheduled { now + row.wait } else { now };
                state.rows.insert(state.last_number, Row { row: row.clone(), since, due: now + row.wait });
            }
        })
    }

    async fn outlook(&self) -> Result<Outlook, Error> {
        self.with(|state, now| Outlook {
            ready: state.rows.values().any(|row| row.row.state == Ready),
            next_due: state.rows.values().filter_map(Row::due).min().map(|due| due - now),
        })
    }

    async fn hold(&self, relay: &str, time: Duration) -> Result<bool, Error> {
        self.with(|state, now| {
            let is_free = state.hold.as_ref().is_none_or(|(holder, until)| holder == relay || *until <= now);
            is_free.then(|| state.hold = Some((relay.into(), now + time))).is_some()
        })
    }

    async fn promote(&self, _limit: usize) -> Result<(), Error> {
        self.with(|state, now| {
            state
                .rows
                .values_mut()
                .filter(|row| row.due().is_some_and(|due| due <= now))
                .for_each(|row| row.row.state = Ready);
        })
    }

    async fn ready(&self, except: &[i64], limit: usize, limit_bytes: usize) -> Result<Vec<ReadyRow>, Error> {
        self.with(|state, _| {
            let mut bytes = 0;
            let ready = state.rows.iter().filter(|(number, row)| row.row.state == Ready && !except.contains(number));
            let fitting = ready.take(limit).enumerate().take_while(|(index, (_, row))| {
                bytes += row.row.content.len();
                *index == 0 || bytes <= limit_bytes
            });
            let first_held = |key: &str| state.rows.iter().find(|(_, row)| row.holds(key)).map(|(number, _)| *number);
            let read = |(_, (&number, Row { row, .. })): (usize, (&i64, &Row))| ReadyRow {
                number,
                content: row.content.clone(),
                attempts: row.attempts,
                first_held: row.ordering_key.as_deref().and_then(first_held),
            };
            fitting.map(read).collect()
        })
    }

    async fn settle(&self, relay: &str, time: Duration, settlement: &Settlement) -> Result<bool, Error> {
        self.with(|state, now| {
            let Some((_, until)) = state.hold.as_mut().filter(|(holder, _)| holder == relay) else { return false };
            *until = now + time;
            settlement.sent.iter().for_each(|number| _ = state.rows.remove(number));
            state.numbered(&settlement.behind).for_each(|row| row.state = Behind);
            for setback in &settlement.setbacks {
                if let Some(Row { row, due, .. }) = state.rows.get_mut(&setback.number) {
                    (row.attempts, row.error) = (setback.attempts, Some(setback.error.clone()));
                    (row.state, *due) = setback.wait.map_or((Parked, now), |wait| (Retrying, now + wait));
                }
            }
            settlement.keys.iter().for_each(|key| state.advance(key));
            true
        })
    }

    async fn cancel(&self, id: &str) -> Result<bool, Error> {
        self.with(|state, _| {
            state.rows.extract_if(.., |_, row| row.row.id == id && row.row.state == Scheduled).count() > 0
        })
    }

    async fn list(&self, after: i64, limit: usize, id: Option<&str>) -> Result<Vec<StoredRow>, Error> {
        self.with(|state, now| {
            let wanted = state.rows.range(after + 1..).filter(|(_, row)| id.is_none_or(|id| row.row.id == id));
            let read = |(&number, stored): (&i64, &Row)| {
                let NewRow { id, content, state, attempts, error, .. } = stored.row.clone();
                let wait = stored.due().map_or(Duration::ZERO, |due| due - now);
                StoredRow { number, id, content, state, age: now - stored.since, wait, attempts, error }
            };
            wanted.take(limit).map(read).collect()
        })
    }

    async fn retry(&self, numbers: &[i64]) -> Result<u64, Error> {
        self.with(|state, _| {
            let failed = state.numbered(numbers).filter(|row| matches!(row.state, Retrying | Parked));
            failed.map(|row| (row.state, row.attempts) = (Ready, 0)).count() as u64
        })
    }

    async fn discard(&self, numbers: &[i64]) -> Result<u64, Error> {
        self.with(|state, _| {
            let removed: Vec<_> = numbers.iter().filter_map(|number| state.rows.remove(number)).collect();
            removed.iter().filter_map(|row| row.row.ordering_key.as_deref()).for_each(|key| state.advance(key));
            removed.len() as u64
        })
    }

    async fn backlog(&self) -> Result<Backlog, Error> {
        self.with(|state, now| {
            let (parked, others): (Vec<_>, Vec<_>) = state.rows.values().partition(|row| row.row.state == Parked);
            let oldest = others.iter().map(|row| now - row.since).max().unwrap_or_default();
            Backlog { rows: state.rows.len() as u64, parked: parked.len() as u64, oldest }
        })
    }
}
