//! Ackord's tables, and creating them safely.

use sqlx::Pool;

use super::Sql;
use crate::Error;
use crate::bus::Access;

const VERSION: i64 = 1;

/// The statements that create Ackord's tables, for a team's own migration tool.
///
/// ```
/// # #[cfg(feature = "postgres")]
/// assert!(ackord::schema::<sqlx::Postgres>().contains("CREATE TABLE ackord_outbox"));
/// ```
pub fn schema<D: Sql>() -> String {
    let (serial_key, bytes, random_text) = (D::SERIAL_KEY, D::BYTES, D::RANDOM_TEXT);
    let (outbox_options, dedup_options) = (D::OUTBOX_OPTIONS, D::DEDUP_OPTIONS);
    format!(
        "\
-- Ackord's tables, version {VERSION}. Times are milliseconds since 1970.
CREATE TABLE ackord_schema (version BIGINT NOT NULL, identity TEXT NOT NULL);
INSERT INTO ackord_schema VALUES ({VERSION}, {random_text});

CREATE TABLE ackord_outbox (
    number {serial_key},
    state BIGINT NOT NULL, -- 0 ready, 1 scheduled, 2 retrying, 3 parked, 4 behind an earlier row of its key
    due BIGINT NOT NULL, -- when a scheduled or retrying row becomes ready, else 0
    since BIGINT NOT NULL, -- when the row was first due
    attempts BIGINT NOT NULL,
    id TEXT NOT NULL,
    ordering_key TEXT,
    error TEXT,
    content {bytes} NOT NULL
){outbox_options};
CREATE INDEX ackord_outbox_due ON ackord_outbox (state, due, number);
CREATE INDEX ackord_outbox_held ON ackord_outbox (ordering_key, number) WHERE state >= 2;
CREATE INDEX ackord_outbox_scheduled ON ackord_outbox (id) WHERE state = 1;

CREATE TABLE ackord_relay (relay TEXT NOT NULL, held_until BIGINT NOT NULL);
INSERT INTO ackord_relay VALUES ('', 0);

CREATE TABLE ackord_dedup (key TEXT PRIMARY KEY, value {bytes} NOT NULL, expires BIGINT NOT NULL){dedup_options};
CREATE INDEX ackord_dedup_expires ON ackord_dedup (expires);
"
    )
}

/// Checks the tables, or creates them, and returns their identity.
pub(super) async fn prepare<D: Sql>(pool: &Pool<D>, access: Access) -> Result<String, Error> {
    let name = D::NAME;
    let prepared = async {
        let mut transaction = pool.begin_with(D::BEGIN_WRITE).await?;
        if let Some(take_turns) = D::TAKE_TURNS {
            D::execute(&mut transaction, take_turns.into(), &["schema".into()]).await?;
        }
        let mut holds =
            async |query: &str| D::count(&D::fetch(&mut transaction, query.into(), &[]).await?[0], 0).map(|n| n > 0);
        if access != Access::Inspect && !holds(D::IS_DURABLE).await? {
            return Ok(Err(format!(
                "this {name} connection does not sync its commits, so a power cut could lose or repeat a message; \
                 set SQLite's `synchronous` to FULL, or PostgreSQL's `synchronous_commit` to on"
            )));
        }
        if !holds(D::HAS_SCHEMA).await? {
            if access != Access::Create {
                return Ok(Err(format!(
                    "this {name} database has no Ackord tables; `ackord outbox schema` prints them"
                )));
            }
            D::script(&mut transaction, schema::<D>()).await?;
        }
        let rows = D::fetch(&mut transaction, "SELECT version, identity FROM ackord_schema".into(), &[]).await?;
        transaction.commit().await?;
        let row = rows.first().ok_or(sqlx::Error::RowNotFound)?;
        Ok::<_, sqlx::Error>(match D::count(row, 0)? {
            VERSION => Ok(D::text(row, 1)?.unwrap_or_default()),
            other => Err(format!("Ackord's {name} tables have version {other}, and this release reads {VERSION}")),
        })
    };
    prepared.await.map_err(|error| Error::store("SQL database", error))?.map_err(Error::Config)
}
