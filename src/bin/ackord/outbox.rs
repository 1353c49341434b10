//! `ackord outbox`

use std::time::Duration;

use ackord::outbox::{Outbox, Row, RowState};
use ackord::{Bus, sqlx};
use anyhow::{Result, bail};
use serde_json::{Value, json};

use crate::filter::Filter;
use crate::terminal;

const PAGE: usize = 500;

/// Look into an outbox, repair it, or relay its rows to the broker
#[derive(clap::Subcommand)]
pub enum Command {
    /// List rows, oldest first
    #[command(after_help = "Example:\n  ackord outbox list --outbox sqlite://outbox.db --parked")]
    List(Selection),
    /// Send parked and retrying rows now, with a fresh allowance. A running relay does the sending
    #[command(after_help = "Example:\n  ackord outbox retry --outbox sqlite://outbox.db --error unroutable")]
    Retry {
        #[command(flatten)]
        selection: Selection,
        /// Only list what would be retried
        #[arg(long)]
        dry_run: bool,
    },
    /// Delete rows for good: those with --id, or else the parked ones
    #[command(after_help = "Example:\n  ackord outbox discard --outbox sqlite://outbox.db --id order-7")]
    Discard {
        #[command(flatten)]
        selection: Selection,
        /// Do not ask first
        #[arg(long)]
        yes: bool,
        /// Only list what would be discarded
        #[arg(long)]
        dry_run: bool,
    },
    /// Send the outbox's rows until SIGTERM. Several relays may share one outbox
    #[command(
        after_help = "Example:\n  ackord outbox relay --outbox postgres://localhost/shop --broker amqp://localhost"
    )]
    Relay {
        /// sqlite://PATH or postgres://
        #[arg(long, value_name = "URL")]
        outbox: String,
        /// The broker, or several separated by commas
        #[arg(long, value_name = "URL")]
        broker: String,
        /// Declare the exchanges, queues and subscriptions of this TOML file before sending
        #[arg(long, value_name = "FILE")]
        topology: Option<std::path::PathBuf>,
        /// How long to retry a row that the broker refuses, before parking it [default: 24h]
        #[arg(long, value_name = "D", value_parser = humantime::parse_duration)]
        park_after: Option<Duration>,
        /// Serve /metrics, /live and /ready here
        #[arg(long, value_name = "ADDR")]
        metrics: Option<String>,
    },
    /// Print the SQL that creates Ackord's tables, for your own migration tool
    #[command(after_help = "Example:\n  ackord outbox schema postgres > migrations/0042_ackord.sql")]
    Schema {
        #[arg(value_parser = ["postgres", "sqlite"], default_value = "postgres")]
        database: String,
    },
}

#[derive(clap::Args)]
pub struct Selection {
    /// sqlite://PATH or postgres://
    #[arg(long, value_name = "URL")]
    outbox: String,
    /// Not needed here; accepted so that one set of flags serves every outbox command
    #[arg(long, value_name = "URL", hide = true)]
    broker: Option<String>,
    #[command(flatten)]
    filter: Filter,
    /// Only parked rows
    #[arg(long)]
    parked: bool,
    /// Print JSON Lines
    #[arg(long)]
    json: bool,
}

pub fn summary(row: &Row) -> Value {
    let message = row.message.as_ref();
    json!({
        "number": row.number,
        "id": row.id,
        "state": row.state,
        "age_seconds": row.age.as_secs(),
        "due_in_seconds": row.wait.as_secs(),
        "attempts": row.attempts,
        "error": row.error,
        "exchange": message.map(|message| message.exchange()),
        "routing_key": message.map(|message| message.routing_key()),
        "ordering_key": message.and_then(|message| message.ordering_key()),
    })
}

pub fn state_name(row: &Row) -> String {
    format!("{:?}", row.state).to_lowercase()
}

fn state(row: &Row) -> String {
    let name = state_name(row);
    if row.wait.is_zero() { name } else { format!("{name}, due in {}", terminal::rough(row.wait)) }
}

impl Selection {
    async fn visit(
        &self,
        outbox: &Outbox,
        wanted: impl Fn(RowState) -> bool,
        mut each: impl FnMut(Row) -> Result<()>,
    ) -> Result<()> {
        let only_id = if let [id] = &self.filter.id[..] { Some(&**id) } else { None };
        let (mut after, mut room) = (0, self.filter.limit.unwrap_or(u64::MAX));
        while room > 0 {
            let page = outbox.list(after, PAGE, only_id).await?;
            let Some(last) = page.last() else { break };
            after = last.number;
            let takes = |row: &Row| {
                wanted(row.state)
                    && (!self.parked || row.state == RowState::Parked)
                    && self.filter.takes(Some(&row.id), row.error.as_deref(), Some(row.age))
            };
            for row in page.into_iter().filter(takes).take(room as usize) {
                room -= 1;
                each(row)?;
            }
        }
        Ok(())
    }

    async fn list(&self, outbox: &Outbox, wanted: impl Fn(RowState) -> bool) -> Result<()> {
        let mut rows = Vec::new();
        let each = |row: Row| {
            if self.json {
                return terminal::print_json(&summary(&row));
            }
            let key = row.message.as_ref().map_or("-", |message| message.routing_key()).into();
            let error = terminal::shorten(row.error.as_deref().unwrap_or("-"), 100);
            let ordering_key = row.message.as_ref().and_then(|message| message.ordering_key()).unwrap_or("-").into();
            let (age, attempts) = (terminal::rough(row.age), row.attempts.to_string());
            rows.push([row.id.clone(), state(&row), age, attempts, key, ordering_key, error]);
            Ok(())
        };
        self.visit(outbox, wanted, each).await?;
        match (self.json, rows.is_empty()) {
            (true, _) => {}
            (false, true) => eprintln!("no rows match"),
            (false, false) => {
                terminal::print_table(["ID", "STATE", "AGE", "ATTEMPTS", "KEY", "ORDERING KEY", "LAST ERROR"], rows)?
            }
        }
        Ok(())
    }

    /// Applies `change` to the selected rows, after asking `question` about them if there is one.
    async fn change(
        &self,
        wanted: impl Fn(RowState) -> bool,
        dry_run: bool,
        (done, question): (&str, Option<&str>),
        change: impl AsyncFn(&Outbox, &[i64]) -> Result<u64, ackord::Error>,
    ) -> Result<()> {
        let outbox = Outbox::open(&self.outbox).await?;
        if dry_run {
            return self.list(&outbox, wanted).await;
        }
        let mut numbers = Vec::new();
        let note = |row: Row| {
            numbers.push(row.number);
            Ok(())
        };
        self.visit(&outbox, wanted, note).await?;
        if numbers.is_empty() && !self.filter.id.is_empty() {
            bail!("the outbox has no such row that can be {done}");
        }
        if let Some(question) = question.filter(|_| !numbers.is_empty()) {
            terminal::confirm(&format!("{} rows match. {question}", numbers.len()))?;
        }
        let (progress, mut count) = (terminal::progress(numbers.len() as u64, "rows"), 0);
        for numbers in numbers.chunks(PAGE) {
            count += change(&outbox, numbers).await?;
            progress.inc(numbers.len() as u64);
        }
        progress.finish_and_clear();
        terminal::print_count(done, count, self.json)
    }
}

pub async fn run(command: Command) -> Result<()> {
    match command {
        Command::List(selection) => selection.list(&Outbox::open(&selection.outbox).await?, |_| true).await,
        Command::Retry { selection, dry_run } => {
            let has_failed = |state| matches!(state, RowState::Retrying | RowState::Parked);
            selection
                .change(has_failed, dry_run, ("retried", None), async |outbox, rows| outbox.retry(rows).await)
                .await
        }
        Command::Discard { selection, yes, dry_run } => {
            // Healthy rows pass through an outbox all the time, and no broad filter should catch them.
            let is_meant = |state| state == RowState::Parked || !selection.filter.id.is_empty();
            let words = ("discarded", (!yes).then_some("Discard them for good?"));
            selection.change(is_meant, dry_run, words, async |outbox, rows| outbox.discard(rows).await).await
        }
        Command::Relay { outbox, broker, topology, park_after, metrics } => {
            let signal = ackord::shutdown_signal();
            if let Some(address) = metrics {
                ackord::telemetry::serve(address).await?;
            }
            let bus = Bus::connect(broker).outbox(outbox).topology(crate::publish::read_topology(topology.as_deref())?);
            let bus = park_after.into_iter().fold(bus, ackord::BusBuilder::park_after).await?;
            tracing::info!("relaying");
            Ok(bus.run_until(signal).await?)
        }
        Command::Schema { database } if database == "sqlite" => {
            terminal::print(ackord::schema::<sqlx::Sqlite>().trim_end())
        }
        Command::Schema { .. } => terminal::print(ackord::schema::<sqlx::Postgres>().trim_end()),
    }
}
