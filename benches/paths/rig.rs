//! The servers, and choosing and printing rows.

use std::str::FromStr;
use std::time::{Duration, Instant};

use ackord::sqlx::SqlitePool;
use ackord::sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode};
use ackord::{Bus, BusBuilder, Bytes, Message, Receipt};
use ackord_test_servers::{Daemon, Postgres, Redis, redis_cli};
use anyhow::Result;
use tempfile::TempDir;

use crate::distance::behind;
use crate::servers::{is_wanted, start_broker};

/// At the usual scale, a row moves no more than this.
const ROW_BYTES: usize = 400 << 20;

pub struct Rig {
    pub body: Bytes,
    pub broker: String,
    scale: f64,
    redis: (Redis, u16),
    folder: TempDir,
    _broker: Daemon,
}

fn setting<T: FromStr<Err: Into<anyhow::Error>>>(name: &str, default: T) -> Result<T> {
    std::env::var(name).map_or(Ok(default), |value| value.parse().map_err(Into::into))
}

impl Rig {
    pub fn new() -> Result<Self> {
        ackord::telemetry::Exporter::install()?;
        let round_trip = Duration::from_millis(setting("BENCH_ROUND_TRIP_MS", 0)?);
        let ((broker, port), redis) = (start_broker(&[]), Redis::start_with(&["--appendonly", "no"]));
        let redis_port = behind(redis.port(), round_trip)?;
        Ok(Self {
            body: std::iter::repeat_with(|| fastrand::alphanumeric() as u8)
                .take(setting("BENCH_BYTES", 256)?)
                .collect(),
            broker: format!("amqp://127.0.0.1:{}/%2f", behind(port, round_trip)?),
            scale: setting("BENCH_SCALE", 1.0)?,
            redis: (redis, redis_port),
            folder: TempDir::new()?,
            _broker: broker,
        })
    }

    pub fn scaled(&self, count: usize) -> usize {
        ((count as f64 * self.scale) as usize).max(1)
    }

    /// Like `scaled`, and fewer when bodies are large.
    pub fn bodies(&self, count: usize) -> usize {
        self.scaled(count.min(ROW_BYTES / self.body.len()))
    }

    /// Runs one row if it is wanted, on a queue of its own.
    pub async fn row(&self, name: &str, measure: impl AsyncFnOnce(&str) -> Result<String>) -> Result<()> {
        if is_wanted(name) {
            let queue = format!("bench-{:08x}", fastrand::u32(..));
            println!("{name:46}{}", measure(&queue).await?);
            self.bus().await?.delete_queue(&queue).await?;
        }
        Ok(())
    }

    pub fn bus(&self) -> BusBuilder {
        Bus::connect(&self.broker)
    }

    /// The URL of Redis, which it empties.
    pub fn empty_redis(&self) -> String {
        redis_cli(self.redis.0.port(), &["FLUSHALL"]);
        format!("redis://127.0.0.1:{}", self.redis.1)
    }

    pub async fn sqlite(&self) -> Result<SqlitePool> {
        let options = self.database("sqlite").parse::<SqliteConnectOptions>()?;
        Ok(SqlitePool::connect_with(options.create_if_missing(true).journal_mode(SqliteJournalMode::Wal)).await?)
    }

    /// The URL of a new, empty database.
    pub fn database(&self, kind: &str) -> String {
        match kind {
            "sqlite" => format!("sqlite://{}/{:08x}.db", self.folder.path().display(), fastrand::u32(..)),
            _ => Postgres::shared().new_database(),
        }
    }
}

pub async fn publish(bus: &Bus, messages: impl Iterator<Item = Message>) -> Result<()> {
    let mut receipts = std::collections::VecDeque::<Receipt>::new();
    for message in messages {
        let kept = ((32 << 20) / message.body().len().max(1)).min(2048);
        receipts.push_back(bus.send(message).await);
        if receipts.len() > kept {
            receipts.pop_front().expect("there is one").await?;
        }
    }
    futures_util::future::try_join_all(receipts).await?;
    Ok(())
}

pub fn rate(count: usize, since: Instant) -> String {
    format!("{:>9.0} a second", count as f64 / since.elapsed().as_secs_f64())
}

pub fn percentiles(mut times: Vec<Duration>) -> String {
    times.sort();
    format!("p50 {:.2?}, p99 {:.2?}", times[times.len() / 2], times[times.len() * 99 / 100])
}

/// This process's anonymous memory in MiB, on Linux.
pub fn memory_mib() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    status
        .lines()
        .find_map(|line| line.strip_prefix("RssAnon:")?.split_whitespace().next()?.parse::<u64>().ok())
        .unwrap_or(0)
        / 1024
}
