//! The processes that the drill starts, kills and freezes.

mod consumer;
mod publisher;
mod recipe;
pub mod steps;

use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use ackord::sqlx::postgres::PgPoolOptions;
use ackord::sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions};
use ackord::sqlx::{PgPool, Pool, SqlitePool};
use ackord::{Bus, Sql, broker};
use anyhow::Result;
use rustix::process::{Signal, getpid, kill_process};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use crate::journal::{Deed, Journal, now};
use crate::order::{Desk, Order};
pub(crate) use consumer::{POISONS, RETRY};

/// What a worker prints once it is at work.
pub(crate) const STARTED: &str = "the worker has started";

/// What a worker process is to do. It travels as JSON in the arguments.
#[derive(Serialize, Deserialize)]
pub enum Job {
    /// Run the bundled broker on this folder and port.
    Broker(PathBuf, u16),
    /// Move orders.
    Orders(Shift),
    /// Publish or relay, and die part of the way.
    Step(steps::Errand),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Role {
    Publisher,
    Relay,
    Consumer,
    /// All three, around an embedded broker.
    Service,
}

impl Role {
    pub fn publishes(self) -> bool {
        matches!(self, Self::Publisher | Self::Service)
    }

    pub fn consumes(self) -> bool {
        matches!(self, Self::Consumer | Self::Service)
    }
}

/// The settings of a worker that moves orders.
#[derive(Clone, Serialize, Deserialize)]
pub struct Shift {
    pub(crate) role: Role,
    pub(crate) worker: u32,
    pub(crate) journal: PathBuf,
    pub(crate) brokers: Vec<String>,
    /// The folder and port of the embedded broker.
    pub(crate) embedded: Option<(PathBuf, u16)>,
    pub(crate) redis: Option<String>,
    pub(crate) outbox: String,
    /// Whether handlers write through the inbox, in the outbox's database.
    pub(crate) inbox: bool,
    pub(crate) is_control: bool,
    pub(crate) rate: u32,
    pub(crate) retention: Duration,
}

impl Job {
    /// The command that has `program` do this job.
    pub fn command(&self, program: &std::path::Path) -> Command {
        let mut command = Command::new(program);
        command.arg("work").arg(serde_json::to_string(self).expect("a job is JSON"));
        command
    }

    /// Does the job until SIGTERM.
    #[tokio::main(worker_threads = 1)]
    pub async fn run(self) -> Result<()> {
        tracing_subscriber::fmt().with_env_filter("warn,ackord=info,lapin=off,sqlx=off").with_ansi(false).init();
        let stop = ackord::shutdown_signal();
        match self {
            Self::Broker(data, port) => {
                let broker = broker::Broker::start(broker_config(data, port))?;
                println!("{STARTED}");
                tokio::select! {
                    () = stop => Ok(broker.stop()?),
                    error = broker.failed() => Err(error.into()),
                }
            }
            Self::Orders(shift) if shift.is_control => {
                tokio::select! { () = stop => Ok(()), never = recipe::work(&shift) => never }
            }
            Self::Orders(shift) => match shift.outbox.strip_prefix("sqlite://") {
                Some(path) => shift.work(sqlite(path), stop).await,
                None => shift.work(postgres(&shift.outbox, 4)?, stop).await,
            },
            Self::Step(errand) => errand.run().await,
        }
    }
}

impl Shift {
    /// No more orders are made once this file exists.
    pub(crate) fn closing_sign(&self) -> PathBuf {
        self.journal.with_file_name("closed")
    }

    async fn work<D: Sql>(&self, pool: Pool<D>, stop: impl Future) -> Result<()> {
        let journal = Journal::open(&self.journal, self.worker);
        let bus = match self.embedded.clone() {
            Some((data, port)) => Bus::embedded_with(broker_config(data, port)),
            None => Bus::connect(self.brokers.join(",")),
        };
        let sending = |bus: ackord::BusBuilder| {
            Desk::ALL.into_iter().fold(bus.outbox(pool.clone()), |bus, desk| bus.require(desk.subscription()))
        };
        let bus = match (self.role, &self.redis) {
            (Role::Publisher, _) => sending(bus).without_relay(),
            (Role::Relay, _) => sending(bus).on_confirm(note_relaying(journal.clone())),
            (Role::Service, _) => sending(bus),
            (Role::Consumer, Some(redis)) => bus.dedup(redis),
            (Role::Consumer, None) => bus,
        };
        let bus = bus.await?;
        if self.role.consumes() {
            consumer::subscribe(&bus, self, &journal).await?;
        }
        println!("{STARTED}");
        let until_stopped = async {
            tokio::select! {
                _ = stop => {}
                () = publisher::publish(&bus, &pool, self, &journal), if self.role.publishes() => {}
                () = count_tasks(&journal) => {}
            }
        };
        Ok(bus.run_until(until_stopped).await?)
    }
}

fn note_relaying(journal: Journal) -> impl Fn(&ackord::Message) {
    let last_tenth = AtomicU64::new(0);
    move |_| {
        let tenth = now() / 100_000;
        if last_tenth.swap(tenth, Ordering::Relaxed) != tenth {
            journal.write(Deed::Relayed, &[Order::default()]);
        }
    }
}

async fn count_tasks(journal: &Journal) {
    loop {
        let number = tokio::runtime::Handle::current().metrics().num_alive_tasks() as u32;
        journal.write(Deed::Tasks, &[Order { number, ..Order::default() }]);
        sleep(Duration::from_secs(1)).await;
    }
}

fn broker_config(data: PathBuf, port: u16) -> broker::Config {
    let mut config = broker::Config::new(data);
    config.amqp = Some(([127, 0, 0, 1], port).into());
    config
}

/// An application's own pool on a SQLite file.
pub fn sqlite(path: &str) -> SqlitePool {
    let options = SqliteConnectOptions::new().filename(path).create_if_missing(true);
    let options = options.journal_mode(SqliteJournalMode::Wal).busy_timeout(Duration::from_secs(10));
    SqlitePoolOptions::new().max_connections(3).connect_lazy_with(options)
}

/// An application's own pool on PostgreSQL.
pub fn postgres(url: &str, size: u32) -> Result<PgPool> {
    Ok(PgPoolOptions::new().max_connections(size).acquire_timeout(Duration::from_secs(3)).connect_lazy(url)?)
}

fn die() -> ! {
    kill_process(getpid(), Signal::KILL).expect("a process may kill itself");
    unreachable!("SIGKILL cannot be survived")
}
