//! Finds the ready rows with the lowest numbers.
//!
//! A row can commit late, or be set free, below those already sent, so the search starts from the lowest number of all.
//! In PostgreSQL that walks past every row deleted since the last vacuum, which makes a backlog cost its square.
//! A [`Stretch`] saves most of those walks.

use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

use super::{listed_numbers, runs};
use crate::outbox::ReadyRow;
use crate::sql::dialect::Param::Number;
use crate::sql::{Sql, Work, list};

/// To be followed by a comparison.
pub(super) const READY: &str = "FROM ackord_outbox AS ready WHERE state = 0 AND due = 0 AND number";
const ANY_HELD: &str = "(SELECT state FROM ackord_outbox WHERE state >= 2 ORDER BY state, due LIMIT 1)";
/// The longest that a backlog hides a row below its stretch.
const STRETCH_LASTS: Duration = Duration::from_secs(1);

/// The lowest and highest ready rows of a snapshot in which no row held a key.
///
/// A row in between was numbered before the snapshot, so whatever committed before it was handed over is in between
/// too, or gone. They can therefore be sent in order without a look below them.
#[derive(Clone, Copy)]
struct Stretch {
    first: i64,
    last: i64,
    seen_at: Instant,
}

#[derive(Default)]
pub(super) struct Reader(Mutex<Option<Stretch>>);

impl Reader {
    fn stretch(&self) -> Option<Stretch> {
        self.0.lock().unwrap().filter(|stretch| stretch.seen_at.elapsed() < STRETCH_LASTS)
    }

    /// A number from which the search for a ready row is quick, though it may miss one.
    pub fn hint(&self) -> i64 {
        self.stretch().map_or(i64::MAX, |stretch| stretch.first)
    }

    /// Has the next reading start from the lowest number.
    pub fn rewind(&self) {
        *self.0.lock().unwrap() = None;
    }

    /// `except` is sorted.
    pub async fn read<D: Sql>(
        &self,
        work: &mut Work<D>,
        except: &[i64],
        limit: usize,
        limit_bytes: usize,
    ) -> sqlx::Result<Vec<ReadyRow>> {
        let is_wanted = |number: &i64| except.binary_search(number).is_err();
        if let Some(Stretch { first, last, .. }) = self.stretch()
            && let Some(first) = candidates(work, first, except).await?.into_iter().find(is_wanted)
            && last - first >= limit as i64
        {
            return read_between(work, first, last, except, limit, limit_bytes).await;
        }
        self.rewind();
        let (seen_at, candidates) = (Instant::now(), candidates(work, i64::MIN, except).await?);
        let Some(first) = candidates.iter().copied().find(is_wanted) else { return Ok(Vec::new()) };
        let rows = read_between(work, first, i64::MAX, except, limit, limit_bytes).await?;
        if rows.len() == limit {
            let sql =
                format!("SELECT number {READY} >= $1 AND {ANY_HELD} IS NULL ORDER BY due DESC, number DESC LIMIT 1");
            if let Some(row) = work.fetch(sql, &[Number(first)]).await?.first() {
                *self.0.lock().unwrap() = Some(Stretch { first: candidates[0], last: D::count(row, 0)?, seen_at });
            }
        }
        Ok(rows)
    }
}

/// In order: the lowest ready row from `start` on, and the lowest behind each run of `except`.
async fn candidates<D: Sql>(work: &mut Work<D>, start: i64, except: &[i64]) -> sqlx::Result<Vec<i64>> {
    let behind_runs = runs(except).map(|run| run[run.len() - 1] + 1).filter(|next| *next > start);
    let starts: Vec<_> = [start].into_iter().chain(behind_runs).collect();
    let sql = format!(
        "SELECT (SELECT number {READY} >= CAST(value AS BIGINT) ORDER BY due, number LIMIT 1) FROM {}",
        D::VALUES
    );
    let found = work.map(sql, &[(*list(&starts)).into()], |row| D::number(row, 0)).await?;
    let mut numbers: Vec<_> = found.into_iter().flatten().collect();
    numbers.sort_unstable();
    Ok(numbers)
}

async fn read_between<D: Sql>(
    work: &mut Work<D>,
    first: i64,
    last: i64,
    except: &[i64],
    limit: usize,
    limit_bytes: usize,
) -> sqlx::Result<Vec<ReadyRow>> {
    let except = list(&except[except.partition_point(|number| *number < first)..]);
    let sql = format!(
        "SELECT number, CAST(length(content) AS BIGINT), CASE WHEN length(content) <= $4 THEN content END, attempts, \
         CASE WHEN ordering_key IS NOT NULL AND {ANY_HELD} IS NOT NULL \
         THEN (SELECT number FROM ackord_outbox WHERE ordering_key = ready.ordering_key AND state >= 2 \
         ORDER BY number LIMIT 1) END \
         {READY} BETWEEN $2 AND $5 AND number NOT IN ({}) ORDER BY due, number LIMIT $3",
        listed_numbers::<D>()
    );
    let params =
        |limit: usize, longest| [(*except).into(), Number(first), Number(limit as i64), Number(longest), Number(last)];

    let read = |row: &D::Row| {
        let (number, attempts) = (D::count(row, 0)?, D::count(row, 3)? as u32);
        let ready = ReadyRow { number, content: D::bytes(row, 2)?, attempts, first_held: D::number(row, 4)? };
        Ok((D::count(row, 1)? as usize, ready))
    };

    // The first reading leaves out any content over its share of the bytes, and tells how many rows fit.
    let share = limit_bytes / limit.max(1);
    let mut rows = work.map(&sql, &params(limit, share as i64), read).await?;
    if rows.iter().any(|(size, _)| *size > share) {
        let mut bytes = 0;
        let fitting = rows.into_iter().take_while(|(size, _)| {
            bytes += size;
            bytes <= limit_bytes
        });
        rows = work.map(&sql, &params(fitting.count().max(1), i64::MAX), read).await?;
    }
    Ok(rows.into_iter().map(|(_, row)| row).collect())
}
