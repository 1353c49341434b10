//! The servers, and choosing and printing rows.

use std::process::Command;
use std::time::{Duration, Instant};

use ackord::{Bus, BusBuilder, Message, Receipt};
use ackord_test_servers::{Daemon, Postgres, free_port};
use anyhow::Result;
use tempfile::TempDir;

pub struct Rig {
    words: Vec<String>,
    scale: f64,
    port: u16,
    folder: TempDir,
    _broker: Daemon,
}

impl Rig {
    pub fn new(words: Vec<String>) -> Result<Self> {
        ackord::telemetry::Exporter::install()?;
        let port = free_port();
        let mut command = Command::new(env!("CARGO_BIN_EXE_ackord"));
        let mut broker =
            Daemon::start(command.args(["broker", "--http", "127.0.0.1:0", "--amqp", &format!("127.0.0.1:{port}")]));
        broker.await_output("listening");
        let scale = std::env::var("ACKORD_SCALE").map_or(Ok(1.0), |scale| scale.parse())?;
        Ok(Self { words, scale, port, folder: TempDir::new()?, _broker: broker })
    }

    pub fn scaled(&self, count: usize) -> usize {
        (count as f64 * self.scale) as usize
    }

    /// Runs one row if it is wanted, on a queue of its own.
    pub async fn row(&self, name: &str, measure: impl AsyncFnOnce(&str) -> Result<String>) -> Result<()> {
        if self.words.iter().all(|word| name.contains(word)) {
            let queue = format!("bench-{:08x}", fastrand::u32(..));
            println!("{name:44}{}", measure(&queue).await?);
            self.bus().await?.delete_queue(&queue).await?;
        }
        Ok(())
    }

    pub fn bus(&self) -> BusBuilder {
        Bus::connect(format!("amqp://127.0.0.1:{}", self.port))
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
