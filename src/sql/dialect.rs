//! Where SQLite and PostgreSQL differ.

use std::time::Duration;

use async_trait::async_trait;
use futures_util::TryStreamExt;
use futures_util::stream::BoxStream;
use sqlx::{AssertSqlSafe, Row};

/// Every value travels as a parameter; statements are built from constants alone.
#[derive(Clone, Copy)]
pub enum Param<'a> {
    Number(i64),
    Text(Option<&'a str>),
    Bytes(&'a [u8]),
}

impl<'a> From<&'a str> for Param<'a> {
    fn from(text: &'a str) -> Self {
        Self::Text(Some(text))
    }
}

pub trait Dialect: Driver {
    /// The database's clock, in milliseconds since 1970. Replicas' own clocks are never compared.
    const NOW: &str;
    const ONE_WRITER: bool;
    /// All of its statements see one snapshot.
    const BEGIN_READ: &str;
    const BEGIN_WRITE: &str;
    /// Makes transactions that give the same text in `$1` take turns.
    const TAKE_TURNS: Option<&str>;
    const FOR_UPDATE: &str;
    const SKIP_LOCKED: &str;
    /// A table of the JSON list in `$1`, with a column `value`.
    const VALUES: &str;
    /// The same for a list of lists, whose items are `value ->> 0` and so on.
    const TUPLES: &str;
    /// Counts the tables named `ackord_schema`.
    const HAS_SCHEMA: &str;
    /// Gives 0 if a commit is not synced.
    const IS_DURABLE: &str;
    const SERIAL_KEY: &str;
    const BYTES: &str;
    const RANDOM_TEXT: &str;
    const OUTBOX_OPTIONS: &str;
    const DEDUP_OPTIONS: &str;
    /// Runs after an inbox handler. It fails if the transaction is no longer the one that was begun.
    const END_HANDLER: &str;

    /// A condition that looks each of the query's results up in an index.
    fn among(query: &str) -> String;

    /// For a statement that uses each parameter once, in order.
    fn placeholder(position: usize) -> String;

    fn begin_handler(timeout: Duration, lease: Duration) -> String;
}

#[async_trait]
pub trait Driver: sqlx::Database {
    async fn script(connection: &mut Self::Connection, sql: String) -> sqlx::Result<()>;
    async fn execute(connection: &mut Self::Connection, sql: String, params: &[Param<'_>]) -> sqlx::Result<u64>;
    fn rows<'a>(
        connection: &'a mut Self::Connection,
        sql: String,
        params: &[Param<'_>],
    ) -> BoxStream<'a, sqlx::Result<Self::Row>>;
    fn number(row: &Self::Row, column: usize) -> sqlx::Result<Option<i64>>;
    fn text(row: &Self::Row, column: usize) -> sqlx::Result<Option<String>>;
    /// Empty for a null.
    fn bytes(row: &Self::Row, column: usize) -> sqlx::Result<Vec<u8>>;

    async fn fetch(
        connection: &mut Self::Connection,
        sql: String,
        params: &[Param<'_>],
    ) -> sqlx::Result<Vec<Self::Row>> {
        Self::rows(connection, sql, params).try_collect().await
    }

    /// A number that is never null, or is as good as zero when it is.
    fn count(row: &Self::Row, column: usize) -> sqlx::Result<i64> {
        Self::number(row, column).map(Option::unwrap_or_default)
    }
}

/// The same lines serve both drivers; written generically they would need a page of bounds at every use.
macro_rules! driver {
    ($database:ty) => {
        #[async_trait]
        impl Driver for $database {
            async fn script(connection: &mut Self::Connection, sql: String) -> sqlx::Result<()> {
                sqlx::Executor::execute(connection, sqlx::raw_sql(AssertSqlSafe(sql))).await.map(drop)
            }

            async fn execute(connection: &mut Self::Connection, sql: String, params: &[Param<'_>]) -> sqlx::Result<u64> {
                Ok(driver!(@query sql, params).execute(connection).await?.rows_affected())
            }

            fn rows<'a>(
                connection: &'a mut Self::Connection,
                sql: String,
                params: &[Param<'_>],
            ) -> BoxStream<'a, sqlx::Result<Self::Row>> {
                driver!(@query sql, params).fetch(connection)
            }

            fn number(row: &Self::Row, column: usize) -> sqlx::Result<Option<i64>> {
                row.try_get(column)
            }

            fn text(row: &Self::Row, column: usize) -> sqlx::Result<Option<String>> {
                row.try_get(column)
            }

            fn bytes(row: &Self::Row, column: usize) -> sqlx::Result<Vec<u8>> {
                row.try_get(column).map(Option::unwrap_or_default)
            }
        }
    };
    (@query $sql:ident, $params:ident) => {
        $params.iter().fold(sqlx::query::<Self>(AssertSqlSafe($sql)), |query, param| match *param {
            Param::Number(number) => query.bind(number),
            Param::Text(text) => query.bind(text),
            Param::Bytes(bytes) => query.bind(bytes),
        })
    };
}

#[cfg(feature = "sqlite")]
driver!(sqlx::Sqlite);

#[cfg(feature = "sqlite")]
impl Dialect for sqlx::Sqlite {
    const NOW: &str = "CAST(unixepoch('subsec') * 1000 AS INTEGER)";
    const ONE_WRITER: bool = true;
    const BEGIN_READ: &str = "BEGIN";
    const BEGIN_WRITE: &str = "BEGIN IMMEDIATE";
    const TAKE_TURNS: Option<&str> = None;
    const FOR_UPDATE: &str = "";
    const SKIP_LOCKED: &str = "";
    const VALUES: &str = "json_each($1)";
    const TUPLES: &str = "json_each($1)";
    const HAS_SCHEMA: &str = "SELECT count(*) FROM sqlite_master WHERE name = 'ackord_schema'";
    const IS_DURABLE: &str = "SELECT synchronous >= 2 FROM pragma_synchronous";
    // Without AUTOINCREMENT a number is used again, and a late delete would hit a new row.
    const SERIAL_KEY: &str = "INTEGER PRIMARY KEY AUTOINCREMENT";
    const BYTES: &str = "BLOB";
    const RANDOM_TEXT: &str = "hex(randomblob(16))";
    const OUTBOX_OPTIONS: &str = "";
    const DEDUP_OPTIONS: &str = " WITHOUT ROWID";
    // Some errors roll the whole transaction back, and the mark would then commit alone.
    const END_HANDLER: &str = "RELEASE ackord_handler";

    fn among(query: &str) -> String {
        format!("IN ({query})")
    }

    // SQLite finds a named parameter by walking all the others.
    fn placeholder(_position: usize) -> String {
        "?".into()
    }

    fn begin_handler(_timeout: Duration, _lease: Duration) -> String {
        "BEGIN IMMEDIATE; SAVEPOINT ackord_handler".into()
    }
}

#[cfg(feature = "postgres")]
driver!(sqlx::Postgres);

/// An outbox is empty when its plans are made and huge when they matter, so only index scans are allowed.
/// The timeout frees the locks of a frozen process.
#[cfg(feature = "postgres")]
macro_rules! begin {
    ($isolation:literal) => {
        concat!(
            "BEGIN ISOLATION LEVEL ",
            $isolation,
            "; SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL enable_mergejoin = off; \
             SET LOCAL enable_hashjoin = off; SET LOCAL jit = off; SET LOCAL idle_in_transaction_session_timeout = 4000"
        )
    };
}

#[cfg(feature = "postgres")]
impl Dialect for sqlx::Postgres {
    const NOW: &str = "CAST(date_part('epoch', statement_timestamp()) * 1000 AS BIGINT)";
    const ONE_WRITER: bool = false;
    const BEGIN_READ: &str = begin!("REPEATABLE READ");
    const BEGIN_WRITE: &str = begin!("READ COMMITTED");
    const TAKE_TURNS: Option<&str> = Some("SELECT pg_advisory_xact_lock(hashtextextended('ackord ' || $1, 0))");
    const FOR_UPDATE: &str = "FOR UPDATE";
    const SKIP_LOCKED: &str = "FOR UPDATE SKIP LOCKED";
    const VALUES: &str = "json_array_elements_text(CAST($1 AS json))";
    const TUPLES: &str = "json_array_elements(CAST($1 AS json))";
    const HAS_SCHEMA: &str =
        "SELECT count(*) FROM pg_class WHERE relname = 'ackord_schema' AND pg_table_is_visible(oid)";
    const IS_DURABLE: &str = "SELECT count(*) WHERE current_setting('synchronous_commit') <> 'off'";
    const SERIAL_KEY: &str = "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY";
    const BYTES: &str = "BYTEA";
    const RANDOM_TEXT: &str = "CAST(gen_random_uuid() AS TEXT)";
    // Truncating an empty table locks out the writers.
    const OUTBOX_OPTIONS: &str =
        " WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000, vacuum_truncate = off)";
    const DEDUP_OPTIONS: &str = "";
    // From here on the transaction locks a mark, which other workers may need.
    const END_HANDLER: &str = "SET LOCAL idle_in_transaction_session_timeout = 4000; SET LOCAL enable_seqscan = off";

    fn among(query: &str) -> String {
        format!("= ANY(ARRAY({query}))")
    }

    fn placeholder(position: usize) -> String {
        format!("${position}")
    }

    fn begin_handler(timeout: Duration, lease: Duration) -> String {
        let [timeout, lease] = [timeout, lease].map(|limit| limit.as_millis().min(i32::MAX as u128));
        format!("BEGIN; SET LOCAL idle_in_transaction_session_timeout = {timeout}; SET LOCAL lock_timeout = {lease}")
    }
}
