//! What the SQL outbox, dedup store and inbox share: one way to talk to SQLite and PostgreSQL.

pub(crate) mod dialect;
mod schema;

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};
use sqlx::{Pool, Transaction};
use tokio::sync::{Mutex, OwnedMutexGuard};

use crate::Error;
use crate::bus::Access;
use dialect::{Dialect, Param};
pub use schema::schema;

/// A database that Ackord can keep its tables in: `sqlx::Sqlite` or `sqlx::Postgres`.
pub trait Sql: Dialect {}

impl<D: Dialect> Sql for D {}

/// A pool whose database has Ackord's tables.
pub(crate) struct Database<D: Sql> {
    pub pool: Pool<D>,
    /// Tells this database's tables from those of another.
    pub identity: String,
    /// SQLite has one writer, and its own way of waiting for it is to sleep.
    writer: Arc<Mutex<()>>,
}

impl<D: Sql> Database<D> {
    pub async fn open(pool: Pool<D>, access: Access) -> Result<Self, Error> {
        let identity = schema::prepare(&pool, access).await?;
        Ok(Self { pool, identity, writer: Arc::default() })
    }

    pub async fn read(&self) -> sqlx::Result<Work<D>> {
        Ok(Work { transaction: self.pool.begin_with(D::BEGIN_READ).await?, _turn: None })
    }

    pub async fn write(&self) -> sqlx::Result<Work<D>> {
        let _turn = if D::ONE_WRITER { Some(self.writer.clone().lock_owned().await) } else { None };
        Ok(Work { transaction: self.pool.begin_with(D::BEGIN_WRITE).await?, _turn })
    }
}

/// One of Ackord's own short transactions.
pub(crate) struct Work<D: Sql> {
    pub transaction: Transaction<'static, D>,
    _turn: Option<OwnedMutexGuard<()>>,
}

impl<D: Sql> Work<D> {
    pub async fn execute(&mut self, sql: impl Into<String>, params: &[Param<'_>]) -> sqlx::Result<u64> {
        D::execute(&mut self.transaction, sql.into(), params).await
    }

    pub async fn fetch(&mut self, sql: impl Into<String>, params: &[Param<'_>]) -> sqlx::Result<Vec<D::Row>> {
        D::fetch(&mut self.transaction, sql.into(), params).await
    }

    /// Reads each row as it arrives, while it is in the processor's cache.
    pub async fn map<T>(
        &mut self,
        sql: impl Into<String>,
        params: &[Param<'_>],
        read: impl Fn(&D::Row) -> sqlx::Result<T>,
    ) -> sqlx::Result<Vec<T>> {
        D::rows(&mut self.transaction, sql.into(), params).map(|row| read(&row?)).try_collect().await
    }

    /// Inserts rows of `N` parameters. `statement` is given the names of their columns, and a table of them.
    pub async fn insert<const N: usize>(
        &mut self,
        statement: impl Fn([String; N], &str) -> String,
        mut rows: &[[Param<'_>; N]],
    ) -> sqlx::Result<()> {
        // Few sizes of statement, so that they stay prepared.
        for size in [256, 64, 16, 4, 1] {
            if rows.len() < size {
                continue;
            }
            let row =
                |index| std::array::from_fn::<_, N, _>(|column| D::placeholder(index * N + column + 1)).join(", ");
            let table = format!("(VALUES ({})) AS given", (0..size).map(row).collect::<Vec<_>>().join("), ("));
            let sql = statement(std::array::from_fn(|column| format!("column{}", column + 1)), &table);
            while let Some(chunk) = rows.split_off(..size) {
                self.execute(&sql, chunk.as_flattened()).await?;
            }
        }
        Ok(())
    }

    pub async fn commit(self) -> sqlx::Result<()> {
        self.transaction.commit().await
    }
}

/// A list as one parameter, for the dialect's `values` and `tuples`.
pub(crate) fn list(items: &(impl serde::Serialize + ?Sized)) -> String {
    serde_json::to_string(items).expect("numbers and text are JSON")
}

pub(crate) fn millis(duration: std::time::Duration) -> i64 {
    duration.as_millis() as i64
}

pub(crate) fn duration(millis: i64) -> std::time::Duration {
    std::time::Duration::from_millis(millis.max(0) as u64)
}

/// Opens or creates the file of a `sqlite://PATH` URL, private to its owner and synced at each commit.
#[cfg(feature = "sqlite")]
pub(crate) async fn open_sqlite(path: &std::path::Path, create: bool) -> Result<Pool<sqlx::Sqlite>, Error> {
    use backon::Retryable;
    use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};

    if path.as_os_str().is_empty() || path.to_string_lossy().contains(['?']) || path.ends_with(":memory:") {
        return Err(Error::Config("a SQLite URL is sqlite://PATH, naming a file and nothing more".into()));
    }
    if !create && !path.exists() {
        return Err(Error::Config(format!("there is no file {}", path.display())));
    }
    let mut file = std::fs::File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut file, 0o600);
    // Only a new file is opened: closing a second descriptor would drop the locks that SQLite holds on it.
    if let Err(error) = file.write(true).create_new(true).open(path)
        && error.kind() != std::io::ErrorKind::AlreadyExists
    {
        return Err(Error::Config(format!("cannot create {}: {error}", path.display())));
    }
    let options = SqliteConnectOptions::new()
        .filename(path)
        .journal_mode(SqliteJournalMode::Wal)
        .synchronous(SqliteSynchronous::Full)
        .busy_timeout(std::time::Duration::from_secs(10))
        .row_buffer_size(1024);
    let connect =
        || SqlitePoolOptions::new().max_connections(3).test_before_acquire(false).connect_with(options.clone());
    // Two processes that turn on WAL at once do not wait for each other.
    let delays = backon::ExponentialBuilder::new().with_min_delay(duration(10)).with_jitter().with_max_times(7);
    let locked =
        |error: &sqlx::Error| error.as_database_error().is_some_and(|error| error.message().contains("locked"));
    connect.retry(delays).when(locked).await.map_err(|error| Error::store("SQLite database", error))
}

#[cfg(feature = "postgres")]
pub(crate) async fn open_postgres(url: &str) -> Result<Pool<sqlx::Postgres>, Error> {
    use sqlx::Connection;

    let failed = |error| Error::store("PostgreSQL database", error);
    // A pool reports only that it timed out, so the first connection is made alone, for its error.
    let options: sqlx::postgres::PgConnectOptions = url.parse().map_err(failed)?;
    let first = tokio::time::timeout(duration(10_000), sqlx::PgConnection::connect_with(&options)).await;
    _ = first.unwrap_or(Err(sqlx::Error::PoolTimedOut)).map_err(failed)?.close().await;
    Ok(sqlx::postgres::PgPoolOptions::new()
        .max_connections(8)
        .acquire_timeout(duration(3000))
        .connect_lazy_with(options))
}
