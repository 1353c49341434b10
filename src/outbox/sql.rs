//! The outbox in SQLite or PostgreSQL.
//!
//! A row that goes straight through is written once and deleted once, and is in no index by ID or key.

use std::time::Duration;

use async_trait::async_trait;

use super::{Backlog, NewRow, OutboxStore, Outlook, ROWS_PER_KEY, ReadyRow, RowState, Settlement, StoredRow};
use crate::Error;
use crate::sql::dialect::Param::{self, Bytes, Number, Text};
use crate::sql::{Database, Sql, Work, duration, list, millis};

const COLUMNS: &str = "INSERT INTO ackord_outbox (state, due, since, attempts, id, ordering_key, error, content)";
/// To be followed by a comparison.
const READY: &str = "FROM ackord_outbox AS ready WHERE state = 0 AND due = 0 AND number";
const LONG_RUN: usize = 256;
const STATES: [RowState; 5] =
    [RowState::Ready, RowState::Scheduled, RowState::Retrying, RowState::Parked, RowState::Behind];

pub(crate) struct SqlOutbox<D: Sql>(pub Database<D>);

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

/// The lowest ready row that is not among the sorted `except`. Those come in runs, so it looks once behind each.
async fn first_ready<D: Sql>(work: &mut Work<D>, except: &[i64]) -> sqlx::Result<Option<i64>> {
    let ends = runs(except).map(|run| run[run.len() - 1]);
    let ends: Vec<_> = [i64::MIN].into_iter().chain(ends).collect();
    let sql = format!(
        "SELECT (SELECT number {READY} > CAST(value AS BIGINT) ORDER BY due, number LIMIT 1) FROM {}",
        D::VALUES
    );
    let rows = work.fetch(sql, &[(*list(&ends)).into()]).await?;
    let nexts: Vec<_> = rows.iter().map(|row| D::number(row, 0)).collect::<Result<_, _>>()?;
    Ok(nexts.into_iter().flatten().filter(|number| except.binary_search(number).is_err()).min())
}

async fn read_ready<D: Sql>(
    work: &mut Work<D>,
    except: &[i64],
    limit: usize,
    limit_bytes: usize,
) -> sqlx::Result<Vec<ReadyRow>> {
    let Some(first) = first_ready(work, except).await? else { return Ok(Vec::new()) };
    let except = list(&except[except.partition_point(|number| *number < first)..]);
    let any_held = "(SELECT state FROM ackord_outbox WHERE state >= 2 ORDER BY state, due LIMIT 1)";
    let sql = format!(
        "SELECT number, CAST(length(content) AS BIGINT), CASE WHEN length(content) <= $4 THEN content END, attempts, \
         CASE WHEN ordering_key IS NOT NULL AND {any_held} IS NOT NULL \
         THEN (SELECT number FROM ackord_outbox WHERE ordering_key = ready.ordering_key AND state >= 2 \
         ORDER BY number LIMIT 1) END \
         {READY} >= $2 AND number NOT IN ({}) ORDER BY due, number LIMIT $3",
        listed_numbers::<D>()
    );
    let params = |limit: usize, longest| [(*except).into(), Number(first), Number(limit as i64), Number(longest)];

    // The first reading leaves out any content over its share of the bytes, and tells how many rows fit.
    let share = (limit_bytes / limit.max(1)) as i64;
    let mut rows = work.fetch(&sql, &params(limit, share)).await?;
    let sizes: Vec<_> = rows.iter().map(|row| D::count(row, 1)).collect::<Result<_, _>>()?;
    if sizes.iter().any(|size| *size > share) {
        let mut bytes = 0;
        let fitting = sizes.into_iter().take_while(|size| {
            bytes += *size as usize;
            bytes <= limit_bytes
        });
        rows = work.fetch(&sql, &params(fitting.count().max(1), i64::MAX)).await?;
    }
    let read = |row: D::Row| {
        Ok(ReadyRow {
            number: D::count(&row, 0)?,
            content: D::bytes(&row, 2)?,
            attempts: D::count(&row, 3)? as u32,
            first_held: D::number(&row, 4)?,
        })
    };
    rows.into_iter().map(read).collect()
}

async fn run<T>(work: impl Future<Output = sqlx::Result<T>>) -> Result<T, Error> {
    work.await.map_err(|error| Error::store("outbox", error))
}

impl<D: Sql> SqlOutbox<D> {
    async fn change(&self, sql: String, params: &[Param<'_>]) -> Result<u64, Error> {
        run(async {
            let mut work = self.0.write().await?;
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
            let mut work = self.0.read().await?;
            let rows = work.fetch(sql, params).await?;
            work.commit().await?;
            rows.iter().map(read).collect()
        })
        .await
    }
}

#[async_trait]
impl<D: Sql> OutboxStore for SqlOutbox<D> {
    async fn insert(&self, rows: &[NewRow]) -> Result<(), Error> {
        run(async {
            let mut work = self.0.write().await?;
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
        let sql = format!("SELECT {}, {} - {now}, {} - {now}", first(0), first(1), first(2), now = D::NOW);
        let read = |row: &D::Row| {
            let next_due = [D::number(row, 1)?, D::number(row, 2)?].into_iter().flatten().min().map(duration);
            Ok(Outlook { ready: D::number(row, 0)?.is_some(), next_due })
        };
        Ok(self.query(sql, &[], read).await?[0])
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
        Ok(())
    }

    async fn ready(&self, except: &[i64], limit: usize, limit_bytes: usize) -> Result<Vec<ReadyRow>, Error> {
        let mut except = except.to_vec();
        except.sort_unstable();
        run(async {
            let mut work = self.0.read().await?;
            let rows = read_ready(&mut work, &except, limit, limit_bytes).await?;
            work.commit().await.map(|()| rows)
        })
        .await
    }

    async fn settle(&self, relay: &str, time: Duration, settlement: &Settlement) -> Result<bool, Error> {
        let Settlement { sent, setbacks, behind, keys } = settlement;
        let now = D::NOW;
        run(async {
            let mut work = self.0.write().await?;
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
            let mut work = self.0.write().await?;
            work.execute("UPDATE ackord_relay SET relay = relay", &[]).await?;
            let sql = format!("DELETE FROM ackord_outbox WHERE {} RETURNING ordering_key", numbered::<D>());
            let rows = work.fetch(sql, &[(*list(numbers)).into()]).await?;
            let mut keys: Vec<_> =
                rows.iter().filter_map(|row| D::text(row, 0).transpose()).collect::<Result<_, _>>()?;
            keys.sort();
            keys.dedup();
            advance(&mut work, &keys).await?;
            work.commit().await.map(|()| rows.len() as u64)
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
        Some(&self.0.identity)
    }
}
