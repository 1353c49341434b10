//! Naming a store: by URL, by a pool of the application's own, or as an implementation of its trait.

use std::sync::Arc;

use futures_util::future::BoxFuture;

use crate::Error;
use crate::dedup::DedupStore;
use crate::outbox::OutboxStore;

type Open<Store> = Box<dyn FnOnce(Access) -> BoxFuture<'static, Result<Arc<Store>, Error>> + Send>;

/// Where dedup marks are kept: a `redis://`, `rediss://`, `redis+sentinel://`, `redis+cluster://`, `sqlite://PATH`
/// or `postgres://` URL, a sqlx pool, or an `Arc` of a [`DedupStore`].
pub struct DedupSource(Open<dyn DedupStore>);

/// Where the outbox is kept: a `sqlite://PATH` or `postgres://` URL, a sqlx pool, or an `Arc` of an [`OutboxStore`].
pub struct OutboxSource(Open<dyn OutboxStore>);

/// What opening a store may do.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    /// Uses it, and creates what is missing.
    Create,
    /// Uses it as it is.
    Existing,
    /// Only looks, so even a store that is unsafe to use will do.
    Inspect,
}

macro_rules! source {
    ($source:ident, $store:ident, $from_url:ident, $from_database:expr) => {
        impl $source {
            fn new<Opened>(open: impl FnOnce(Access) -> Opened + Send + 'static) -> Self
            where
                Opened: Future<Output = Result<Arc<dyn $store>, Error>> + Send + 'static,
            {
                Self(Box::new(|access| Box::pin(open(access))))
            }

            pub(crate) async fn open(self, access: Access) -> Result<Arc<dyn $store>, Error> {
                self.0(access).await
            }

            /// The store in a SQL database, if the URL names one.
            #[allow(unused_variables, reason = "a build may have no SQL driver")]
            async fn open_sql(url: &str, access: Access) -> Result<Option<Arc<dyn $store>>, Error> {
                #[cfg(feature = "sqlite")]
                if let Some(path) = after_scheme(url, &["sqlite"]) {
                    let pool = crate::sql::open_sqlite(path.as_ref(), access == Access::Create).await?;
                    return Self::from(pool).open(access).await.map(Some);
                }
                #[cfg(feature = "postgres")]
                if after_scheme(url, &["postgres", "postgresql"]).is_some() {
                    return Self::from(crate::sql::open_postgres(url.trim()).await?).open(access).await.map(Some);
                }
                Ok(None)
            }
        }

        impl From<String> for $source {
            fn from(url: String) -> Self {
                Self::new(move |access| $from_url(url, access))
            }
        }

        impl From<&str> for $source {
            fn from(url: &str) -> Self {
                url.to_owned().into()
            }
        }

        impl From<&String> for $source {
            fn from(url: &String) -> Self {
                url.clone().into()
            }
        }

        impl<S: $store> From<Arc<S>> for $source {
            fn from(store: Arc<S>) -> Self {
                Self::new(|_| async { Ok(store as _) })
            }
        }

        #[cfg(any(feature = "sqlite", feature = "postgres"))]
        impl<D: crate::Sql> From<sqlx::Pool<D>> for $source {
            fn from(pool: sqlx::Pool<D>) -> Self {
                Self::new(
                    |access| async move { Ok($from_database(crate::sql::Database::open(pool, access).await?) as _) },
                )
            }
        }
    };
}

source!(DedupSource, DedupStore, dedup_at, crate::dedup::sql::SqlDedup::new);
source!(OutboxSource, OutboxStore, outbox_at, |database| Arc::new(crate::outbox::sql::SqlOutbox::new(database)));

async fn dedup_at(url: String, access: Access) -> Result<Arc<dyn DedupStore>, Error> {
    #[cfg(feature = "redis")]
    if after_scheme(&url, &["redis", "rediss"]).is_some() {
        return Ok(crate::dedup::redis::RedisDedup::open(&url, access != Access::Inspect).await?);
    }
    DedupSource::open_sql(&url, access).await?.ok_or_else(|| unknown_scheme("dedup store", "redis://, rediss://, "))
}

async fn outbox_at(url: String, access: Access) -> Result<Arc<dyn OutboxStore>, Error> {
    OutboxSource::open_sql(&url, access).await?.ok_or_else(|| unknown_scheme("outbox", ""))
}

#[cfg(any(feature = "redis", feature = "sqlite", feature = "postgres"))]
fn after_scheme<'a>(url: &'a str, schemes: &[&str]) -> Option<&'a str> {
    let (scheme, rest) = url.trim().split_once("://")?;
    let family = scheme.split('+').next()?;
    schemes.iter().any(|known| known.eq_ignore_ascii_case(family)).then_some(rest)
}

fn unknown_scheme(store: &str, others: &str) -> Error {
    Error::Config(format!(
        "the URL of the {store} must start with {others}sqlite:// or postgres://, and that Cargo feature must be on"
    ))
}
