//! The outbox in SQLite or PostgreSQL.
//!
//! A row that goes straight through is written once and deleted once, and is in no index by ID or key.

mod reader;

use std::time::Duration;

use async_trait::async_trait;

use super::{Backlog, NewRow, OutboxStore, Outlook, ROWS_PER_KEY, ReadyRow, RowState, Settlement, StoredRow};
use crate::Error;
use crate::sql::dialect::Param::{self, Bytes, Number, Text};
use crate::sql::{Database, Sql, Work, duration, list, millis};
use reader::{READY, Reader};

const COLUMNS: &str = "INSERT INTO ackord_outbox (state, due, since, attempts, id, ordering_key, error, content)";
const LONG_RUN: usize = 256;
const STATES: [RowState; 5] =
    [RowState::Ready, RowState::Scheduled, RowState::Retrying, RowState::Parked, RowState::Behind];

pub(crate) struct SqlOutbox<D: Sql> {
    database: Database<D>,
    reader: Reader,
}

fn params(row: &NewRow) -> [Param<'_>; 7] {
    [
        Number(row.state as i64),
        Number(millis(row.wait)),
        Number(row.attempts.into()),
        Text(Some(&row.id)),
        Text(row.ordering_key.as_deref()),
        Text(row.error.as_deref()),
        Bytes(&row.content),
    ]
}

fn values<D: Sql>([state, wait, attempts, id, key, error, content]: [String; 7]) -> String {
    let now = D::NOW;
    format!(
        "{state}, CASE WHEN {state} = 0 THEN 0 ELSE {now} + {wait} END, {now} + CASE WHEN {state} = 1 THEN {wait} ELSE 0 END, \
         {attempts}, {id}, {key}, {error}, {content}"
    )
}

/// Adds a row inside the caller's transaction. In another database's tables it might never meet a relay.
pub(crate) async fn insert_in<D: Sql>(
    connection: &mut D::Connection,
    row: &NewRow,
    identity: &str,
) -> Result<(), Error> {
    let values = values::<D>(["$1", "$2", "$3", "$4", "$5", "$6", "$7"].map(Into::into));
    let sql = format!("{COLUMNS} SELECT {values} FROM ackord_schema WHERE identity = $8");
    match run(D::execute(connection, sql, &[&params(row)[..], &[identity.into()]].concat())).await? {
        0 => Err(Error::store("outbox", "the transaction is on another database than the bus's outbox")),
        _ => Ok(()),
    }
}

fn listed_numbers<D: Sql>() -> String {
    format!("SELECT CAST(value AS BIGINT) FROM {}", D::VALUES)
}

fn numbered<D: Sql>() -> String {
    format!("number {}", D::among(&listed_numbers::<D>()))
}

fn runs(sorted: &[i64]) -> impl Iterator<Item = &[i64]> {
    sorted.chunk_by(|one, next| one + 1 == *next)
}

/// A long run of numbers goes as a range, which is one walk of the index in place of a search for each.
async fn delete<D: Sql>(work: &mut Work<D>, numbers: &[i64]) -> sqlx::Result<()> {
    let (mut numbers, mut scattered) = (numbers.to_vec(), Vec::<i64>::new());
    numbers.sort_unstable();
    for run in runs(&numbers).collect::<Vec<_>>() {
        if run.len() < LONG_RUN {
            scattered.extend(run);
        } else {
            let range = [Number(run[0]), Number(run[run.len() - 1])];
            work.execute("DELETE FROM ackord_outbox WHERE number BETWEEN $1 AND $2", &range).await?;
        }
    }
    if !scattered.is_empty() {
        let sql = format!("DELETE FROM ackord_outbox WHERE {}", numbered::<D>());
        work.execute(sql, &[(*list(&scattered)).into()]).await?;
    }
    Ok(())
}

async fn advance<D: Sql>(work: &mut Work<D>, keys: &[String]) -> sqlx::Result<()> {
    if keys.is_empty() {
        return Ok(());
    }
    let held = "FROM ackord_outbox WHERE ordering_key = listed.value AND state >= 2 ORDER BY number";
    let next = format!(
        "SELECT next.number FROM {values} AS listed CROSS JOIN ackord_outbox AS next \
         WHERE (SELECT state {held} LIMIT 1) = 4 AND next.number {first}",
        values = D::VALUES,
        first = D::among(&format!("SELECT number {held} LIMIT {ROWS_PER_KEY}")),
    );
    // `state + 0` keeps the planner from walking every behind row instead.
    let sql = format!("UPDATE ackord_outbox SET state = 0 WHERE number {} AND state + 0 = 4", D::among(&next));
    work.execute(sql, &[(*list(keys)).into()]).await.map(drop)
}

async fn run<T>(work: impl Future<Output = sqlx::Result<T>>) -> Result<T, Error> {
    work.await.map_err(|error| Error::store("outbox", error))
}

impl<D: Sql> SqlOutbox<D> {
    pub fn new(database: Database<D>) -> Self {
        Self { database, reader: Reader::default() }
    }

    async fn change(&self, sql: String, params: &[Param<'_>]) -> Result<u64, Error> {
        run(async {
            let mut work = self.database.write().await?;
            let changed = work.execute(sql, params).await?;
            work.commit().await.map(|()| changed)
        })
        .await
    }

    async fn query<T>(
        &self,
        sql: String,
        params: &[Param<'_>],
        read: fn(&D::Row) -> sqlx::Result<T>,
    ) -> Result<Vec<T>, Error> {
        run(async {
            let mut work = self.database.read().await?;
            let rows = work.map(sql, params, read).await?;
            work.commit().await.map(|()| rows)
        })
        .await
    }
}

#[async_trait]
impl<D: Sql> OutboxStore for SqlOutbox<D> {
    async fn insert(&self, rows: &[NewRow]) -> Result<(), Error> {
        run(async {
            let mut work = self.database.write().await?;
            let rows: Vec<_> = rows.iter().map(params).collect();
            work.insert(|columns, rows| format!("{COLUMNS} SELECT {} FROM {rows}", values::<D>(columns)), &rows)
                .await?;
            work.commit().await
        })
        .await
    }

    async fn outlook(&self) -> Result<Outlook, Error> {
        let first =
            |state: u8| format!("(SELECT due FROM ackord_outbox WHERE state = {state} ORDER BY due, number LIMIT 1)");
        let hinted = format!("(SELECT due {READY} >= $1 ORDER BY due, number LIMIT 1)");
        let (ready, scheduled, retrying, now) = (first(0), first(1), first(2), D::NOW);
        let sql = format!("SELECT coalesce({hinted}, {ready}), {scheduled} - {now}, {retrying} - {now}");
        let read = |row: &D::Row| {
            let next_due = [D::number(row, 1)?, D::number(row, 2)?].into_iter().flatten().min().map(duration);
            Ok(Outlook { ready: D::number(row, 0)?.is_some(), next_due })
        };
        Ok(self.query(sql, &[Number(self.reader.hint())], read).await?[0])
    }

    async fn hold(&self, relay: &str, time: Duration) -> Result<bool, Error> {
        let now = D::NOW;
        let sql = format!(
            "UPDATE ackord_relay SET relay = $1, held_until = {now} + $2 WHERE relay = $1 OR held_until <= {now}"
        );
        Ok(self.change(sql, &[relay.into(), Number(millis(time))]).await? > 0)
    }

    async fn promote(&self, limit: usize) -> Result<(), Error> {
        for state in [RowState::Scheduled, RowState::Retrying].map(|state| state as u8) {
            let (now, skip_locked) = (D::NOW, D::SKIP_LOCKED);
            let due = format!(
                "SELECT number FROM ackord_outbox WHERE state = {state} AND due <= {now} \
                 ORDER BY due, number LIMIT $1 {skip_locked}"
            );
            let sql = format!("UPDATE ackord_outbox SET state = 0, due = 0 WHERE number {}", D::among(&due));
            self.change(sql, &[Number(limit as i64)]).await?;
        }
        self.reader.rewind();
        Ok(())
    }

    async fn ready(&self, except: &[i64], limit: usize, limit_bytes: usize) -> Result<Vec<ReadyRow>, Error> {
        let mut except = except.to_vec();
        except.sort_unstable();
        run(async {
            let mut work = self.database.read().await?;
            let rows = self.reader.read(&mut work, &except, limit, limit_bytes).await?;
            work.commit().await.map(|()| rows)
        })
        .await
    }

    async fn settle(&self, relay: &str, time: Duration, settlement: &Settlement) -> Result<bool, Error> {
        let Settlement { sent, setbacks, behind, keys } = settlement;
        let now = D::NOW;
        run(async {
            let mut work = self.database.write().await?;
            let extend = format!("UPDATE ackord_relay SET held_until = {now} + $2 WHERE relay = $1");
            if work.execute(extend, &[relay.into(), Number(millis(time))]).await? == 0 {
                return Ok(false);
            }
            delete(&mut work, sent).await?;
            if !behind.is_empty() {
                let sql = format!("UPDATE ackord_outbox SET state = 4 WHERE {}", numbered::<D>());
                work.execute(sql, &[(*list(behind)).into()]).await?;
            }
            if !setbacks.is_empty() {
                let tuples: Vec<_> =
                    setbacks.iter().map(|row| (row.number, row.attempts, row.wait.map(millis), &row.error)).collect();
                let sql = format!(
                    "UPDATE ackord_outbox SET attempts = CAST(value ->> 1 AS BIGINT), error = value ->> 3, \
                     state = CASE WHEN value ->> 2 IS NULL THEN 3 ELSE 2 END, \
                     due = coalesce({now} + CAST(value ->> 2 AS BIGINT), 0) \
                     FROM {} WHERE number = CAST(value ->> 0 AS BIGINT)",
                    D::TUPLES
                );
                work.execute(sql, &[(*list(&tuples)).into()]).await?;
            }
            advance(&mut work, keys).await?;
            work.commit().await.map(|()| true)
        })
        .await
    }

    async fn cancel(&self, id: &str) -> Result<bool, Error> {
        // The state is checked again, for a promotion that wins the race.
        let scheduled = "SELECT number FROM ackord_outbox WHERE id = $1 AND state = 1 ORDER BY id";
        let sql = format!("DELETE FROM ackord_outbox WHERE number {} AND state + 0 = 1", D::among(scheduled));
        Ok(self.change(sql, &[id.into()]).await? > 0)
    }

    async fn list(&self, after: i64, limit: usize, id: Option<&str>) -> Result<Vec<StoredRow>, Error> {
        let sql = format!(
            "SELECT number, id, content, state, {now} - since, due - {now}, attempts, error FROM ackord_outbox \
             WHERE number > $1 AND ($3 IS NULL OR id = $3) ORDER BY number LIMIT $2",
            now = D::NOW
        );
        let read = |row: &D::Row| {
            Ok(StoredRow {
                number: D::count(row, 0)?,
                id: D::text(row, 1)?.unwrap_or_default(),
                content: D::bytes(row, 2)?,
                state: STATES.get(D::count(row, 3)? as usize).copied().unwrap_or(RowState::Parked),
                age: duration(D::count(row, 4)?),
                wait: duration(D::count(row, 5)?),
                attempts: D::count(row, 6)? as u32,
                error: D::text(row, 7)?,
            })
        };
        self.query(sql, &[Number(after), Number(limit as i64), Text(id)], read).await
    }

    async fn retry(&self, numbers: &[i64]) -> Result<u64, Error> {
        let sql = format!(
            "UPDATE ackord_outbox SET state = 0, due = 0, attempts = 0 WHERE {} AND state + 0 IN (2, 3)",
            numbered::<D>()
        );
        self.change(sql, &[(*list(numbers)).into()]).await
    }

    async fn discard(&self, numbers: &[i64]) -> Result<u64, Error> {
        run(async {
            let mut work = self.database.write().await?;
            work.execute("UPDATE ackord_relay SET relay = relay", &[]).await?;
            let sql = format!("DELETE FROM ackord_outbox WHERE {} RETURNING ordering_key", numbered::<D>());
            let rows = work.map(sql, &[(*list(numbers)).into()], |row| D::text(row, 0)).await?;
            let (count, mut keys) = (rows.len() as u64, Vec::from_iter(rows.into_iter().flatten()));
            keys.sort();
            keys.dedup();
            advance(&mut work, &keys).await?;
            work.commit().await.map(|()| count)
        })
        .await
    }

    async fn backlog(&self) -> Result<Backlog, Error> {
        let sql = format!(
            "SELECT count(*), count(*) FILTER (WHERE state = 3), {} - min(since) FILTER (WHERE state <> 3) FROM ackord_outbox",
            D::NOW
        );
        let read = |row: &D::Row| {
            Ok(Backlog {
                rows: D::count(row, 0)? as u64,
                parked: D::count(row, 1)? as u64,
                oldest: duration(D::count(row, 2)?),
            })
        };
        Ok(self.query(sql, &[], read).await?[0])
    }

    fn identity(&self) -> Option<&str> {
        Some(&self.database.identity)
    }
}
