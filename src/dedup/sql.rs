//! Dedup marks in SQLite or PostgreSQL: one transaction for a batch of steps.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use tokio::time::{sleep, timeout};

use super::{DedupStore, Entry, Step};
use crate::Error;
use crate::sql::dialect::Param;
use crate::sql::{Database, Sql, duration, list, millis};

const CALL_TIMEOUT: Duration = Duration::from_secs(15);
const SWEEP_ROWS: u64 = 1000;
const SWEEP_INTERVAL: Duration = Duration::from_secs(2);

pub(crate) struct SqlDedup<D: Sql>(pub Database<D>);

impl<D: Sql> SqlDedup<D> {
    pub fn new(database: Database<D>) -> Arc<Self> {
        let store = Arc::new(Self(database));
        tokio::spawn(Self::keep_sweeping(Arc::downgrade(&store)));
        store
    }

    /// Batches of one subscription take turns, and an inbox transaction locks one mark as its last act,
    /// so no two transactions wait for each other.
    async fn apply_together(&self, subscription: &str, steps: &[Step]) -> sqlx::Result<Vec<Option<Entry>>> {
        let (now, for_update) = (D::NOW, D::FOR_UPDATE);
        let mut work = self.0.write().await?;
        if let Some(take_turns) = D::TAKE_TURNS {
            work.execute(take_turns, &[subscription.into()]).await?;
        }
        let keys = list(&steps.iter().map(|step| &*step.key).collect::<Vec<_>>());
        let among = D::among(&format!("SELECT value FROM {}", D::VALUES));
        let read = format!("SELECT key, value, expires - {now} FROM ackord_dedup WHERE key {among} {for_update}");
        let mut entries = HashMap::new();
        for row in work.fetch(read, &[(*keys).into()]).await? {
            if let left @ 1.. = D::count(&row, 2)? {
                let entry = Entry { value: D::bytes(&row, 1)?.into(), remaining: Some(duration(left)) };
                entries.insert(Arc::from(D::text(&row, 0)?.unwrap_or_default()), entry);
            }
        }

        let mut changed = BTreeSet::new();
        let found = steps.iter().map(|Step { key, action }| {
            let found = entries.get(key).filter(|entry| entry.remaining != Some(Duration::ZERO)).cloned();
            if let Some((value, keep)) = action.writes(found.as_ref()) {
                entries.insert(key.clone(), Entry { value: value.clone(), remaining: Some(keep) });
                changed.insert(key);
            }
            found
        });
        let found = found.collect();

        let rows: Vec<_> = (changed.into_iter().map(|key| (key, &entries[key])))
            .map(|(key, entry)| {
                [(**key).into(), Param::Bytes(&entry.value), Param::Number(entry.remaining.map_or(0, millis))]
            })
            .collect();
        let upsert = |[key, value, keep]: [String; 3], rows: &str| {
            // SQLite needs a WHERE to tell this ON from a join's.
            format!(
                "INSERT INTO ackord_dedup (key, value, expires) SELECT {key}, {value}, {now} + {keep} FROM {rows} WHERE true \
                 ON CONFLICT (key) DO UPDATE SET value = excluded.value, expires = excluded.expires"
            )
        };
        work.insert(upsert, &rows).await?;
        work.commit().await.map(|()| found)
    }

    async fn keep_sweeping(store: Weak<Self>) {
        let mut more = false;
        loop {
            // Even between full sweeps, others get the writer's turn.
            sleep(if more { Duration::from_millis(1) } else { SWEEP_INTERVAL }).await;
            let Some(store) = store.upgrade() else { return };
            more = matches!(store.sweep().await, Ok(SWEEP_ROWS));
        }
    }

    /// Skips what others have locked, so it waits for no one.
    async fn sweep(&self) -> sqlx::Result<u64> {
        let (now, skip_locked) = (D::NOW, D::SKIP_LOCKED);
        let expired = format!(
            "SELECT key FROM ackord_dedup WHERE expires <= {now} ORDER BY expires LIMIT {SWEEP_ROWS} {skip_locked}"
        );
        let mut work = self.0.write().await?;
        let removed = work.execute(format!("DELETE FROM ackord_dedup WHERE key {}", D::among(&expired)), &[]).await?;
        work.commit().await.map(|()| removed)
    }
}

#[async_trait]
impl<D: Sql> DedupStore for SqlDedup<D> {
    async fn apply(&self, subscription: &str, steps: &[Step]) -> Result<Vec<Option<Entry>>, Error> {
        let applied = timeout(CALL_TIMEOUT, self.apply_together(subscription, steps)).await;
        applied.unwrap_or(Err(sqlx::Error::PoolTimedOut)).map_err(|error| Error::store("dedup store", error))
    }
}

/// Turns a claim into its mark inside the handler's transaction. False if the claim is no longer there.
pub(crate) async fn mark_in<D: Sql>(
    connection: &mut D::Connection,
    key: &str,
    claim: &Bytes,
    mark: &Bytes,
    retention: Duration,
) -> sqlx::Result<bool> {
    D::script(connection, D::END_HANDLER.into()).await?;
    let sql = format!("UPDATE ackord_dedup SET value = $3, expires = {} + $4 WHERE key = $1 AND value = $2", D::NOW);
    let params = [key.into(), Param::Bytes(claim), Param::Bytes(mark), Param::Number(millis(retention))];
    Ok(D::execute(connection, sql, &params).await? == 1)
}
