//! `ackord dead`

use std::collections::HashMap;
use std::pin::pin;
use std::time::{Duration, SystemTime};

use ackord::{Bus, DeadLetter, DeadLetters};
use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use tokio::time::{MissedTickBehavior, interval};

use crate::filter::Filter;
use crate::terminal;

/// Read, replay or discard a subscription's dead letters
#[derive(clap::Subcommand)]
pub enum Command {
    /// List dead letters, oldest first. Reading removes nothing
    #[command(after_help = "Example:\n  ackord dead list --broker amqp://localhost --queue billing --by-error")]
    List {
        #[command(flatten)]
        selection: Selection,
        /// Count them by error
        #[arg(long)]
        by_error: bool,
    },
    /// Show dead letters whole, with headers and body
    #[command(after_help = "Example:\n  ackord dead show --broker amqp://localhost --queue billing --id order-7")]
    Show(Selection),
    /// Send dead letters back to their subscription. Interrupting it loses none
    #[command(
        after_help = "Example:\n  ackord dead replay --broker amqp://localhost --queue billing --error timeout --rate 100"
    )]
    Replay {
        #[command(flatten)]
        selection: Selection,
        /// At most this many a second
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
        rate: Option<u32>,
        /// Also replay letters older than the retention, whose handler may then run a second time
        #[arg(long)]
        allow_repeat: bool,
        /// Only list what would be replayed
        #[arg(long)]
        dry_run: bool,
    },
    /// Delete dead letters for good
    #[command(
        after_help = "Example:\n  ackord dead discard --broker amqp://localhost --queue billing --older-than 30d"
    )]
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
}

#[derive(clap::Args)]
pub struct Selection {
    /// The broker, or several separated by commas
    #[arg(long, value_name = "URL")]
    broker: String,
    /// The subscription, without `.dead`
    #[arg(long)]
    queue: String,
    #[command(flatten)]
    filter: Filter,
    /// Print JSON Lines
    #[arg(long)]
    json: bool,
}

pub fn age(letter: &DeadLetter) -> Option<Duration> {
    letter.parked_at().map(|time| SystemTime::now().duration_since(time).unwrap_or_default())
}

pub fn summary(letter: &DeadLetter) -> Value {
    json!({
        "id": letter.id(),
        "error": letter.error(),
        "attempts": letter.attempts(),
        "parked_at": letter.parked_at().map(|time| humantime::format_rfc3339_millis(time.min(SystemTime::now())).to_string()),
        "past_retention": letter.is_past_retention(),
        "exchange": letter.message().exchange(),
        "routing_key": letter.message().routing_key(),
    })
}

impl Selection {
    /// Calls `each` for the selected letters among the first `among`. Returns how many it read and how many it selected.
    async fn visit(
        &self,
        bus: &Bus,
        among: u64,
        mut each: impl AsyncFnMut(&mut DeadLetters, DeadLetter) -> Result<()>,
    ) -> Result<(u64, u64)> {
        let mut letters = bus.dead_letters(&self.queue).await?;
        let progress = terminal::progress(among.min(letters.total().into()), "read");
        let mut selected = 0;
        let visit_all = async {
            while progress.position() < among
                && Some(selected) != self.filter.limit
                && let Some(letter) = letters.next().await?
            {
                progress.inc(1);
                if self.filter.takes(letter.id(), letter.error(), age(&letter)) {
                    selected += 1;
                    each(&mut letters, letter).await?;
                }
            }
            anyhow::Ok(())
        };
        let visited = tokio::select! {
            visited = visit_all => visited,
            () = pin!(ackord::shutdown_signal()) => Err(anyhow::anyhow!("interrupted; the other letters are still parked")),
        };
        progress.finish_and_clear();
        // What ended the pass is the cause, and a failure to close only follows from it.
        visited.and(letters.close().await.map_err(Into::into)).map(|()| (progress.position(), selected))
    }

    async fn list(&self, bus: &Bus) -> Result<()> {
        let mut rows = Vec::new();
        let each = async |_: &mut DeadLetters, letter: DeadLetter| {
            if self.json {
                return terminal::print_json(&summary(&letter));
            }
            let (id, error) = (letter.id().unwrap_or("-"), terminal::shorten(letter.error().unwrap_or("-"), 100));
            let age = age(&letter).map_or("-".into(), terminal::rough);
            rows.push([id.into(), age, letter.attempts().to_string(), letter.message().routing_key().into(), error]);
            Ok(())
        };
        match self.visit(bus, u64::MAX, each).await? {
            (_, 0) => eprintln!("no dead letters match"),
            _ if !self.json => terminal::print_table(["ID", "AGE", "ATTEMPTS", "KEY", "ERROR"], rows)?,
            _ => {}
        }
        Ok(())
    }

    async fn count_by_error(&self, bus: &Bus) -> Result<()> {
        let mut counts = HashMap::<String, u64>::new();
        let each = async |_: &mut DeadLetters, letter: DeadLetter| {
            *counts.entry(letter.error().unwrap_or("-").into()).or_default() += 1;
            Ok(())
        };
        self.visit(bus, u64::MAX, each).await?;
        let mut counts: Vec<_> = counts.into_iter().collect();
        counts.sort_by(|(a_error, a_count), (b_error, b_count)| b_count.cmp(a_count).then(a_error.cmp(b_error)));
        match self.json {
            true => counts
                .iter()
                .try_for_each(|(error, count)| terminal::print_json(&json!({"count": count, "error": error}))),
            false => terminal::print_table(
                ["COUNT", "ERROR"],
                counts.into_iter().map(|(error, count)| [count.to_string(), error]),
            ),
        }
    }

    async fn show(&self, bus: &Bus) -> Result<()> {
        let each = async |_: &mut DeadLetters, letter: DeadLetter| {
            let parts = [summary(&letter), terminal::message_json(letter.message())];
            let fields: serde_json::Map<_, _> =
                parts.into_iter().filter_map(|part| part.as_object().cloned()).flatten().collect();
            if self.json {
                return terminal::print_json(&fields.into());
            }
            let text = |value: Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
            let (long, short): (Vec<_>, Vec<_>) =
                fields.into_iter().partition(|(name, _)| name == "body" || name == "headers");
            terminal::print_table(
                ["", ""],
                short.into_iter().filter(|(_, value)| !value.is_null()).map(|(name, value)| [name, text(value)]),
            )?;
            long.into_iter()
                .rev()
                .try_for_each(|(name, value)| terminal::print(format!("{name}: {}", terminal::plain(&text(value)))))?;
            terminal::print("")
        };
        self.expect_some(self.visit(bus, u64::MAX, each).await?.1)
    }

    async fn replay(&self, bus: &Bus, rate: Option<u32>, allow_repeat: bool) -> Result<()> {
        // A timer ticks once a millisecond at most, so a high rate takes several letters to a tick.
        let per_tick = rate.map_or(1, |rate| rate.div_ceil(200));
        let mut ticks = rate.map(|rate| interval(Duration::from_secs(per_tick.into()) / rate));
        ticks.iter_mut().for_each(|ticks| ticks.set_missed_tick_behavior(MissedTickBehavior::Skip));
        let (mut replayed, mut too_old) = (0u64, 0u64);
        let each = async |letters: &mut DeadLetters, letter: DeadLetter| {
            if letter.is_past_retention() && !allow_repeat {
                too_old += 1;
                return Ok(());
            }
            if let Some(ticks) = ticks.as_mut().filter(|_| replayed % u64::from(per_tick) == 0) {
                ticks.tick().await;
            }
            match allow_repeat {
                true => letters.replay_allowing_repeat(letter).await?,
                false => letters.replay(letter).await?,
            }
            replayed += 1;
            Ok(())
        };
        let visited = self.visit(bus, u64::MAX, each).await;
        let (_, selected) =
            visited.with_context(|| format!("the replay stopped after sending {replayed} letter(s)"))?;
        terminal::print_count("replayed", replayed, self.json)?;
        if too_old > 0 {
            bail!(
                "{too_old} letters are older than the retention, so a replay could repeat their effect; pass --allow-repeat"
            );
        }
        self.expect_some(selected)
    }

    async fn discard(&self, bus: &Bus, yes: bool) -> Result<()> {
        // Letters that are parked while the question is open were not asked about.
        let (mut among, mut asked_at) = (u64::MAX, None);
        if !yes {
            let (read, selected) = self.visit(bus, u64::MAX, async |_, _| Ok(())).await?;
            (among, asked_at) = (read, Some(SystemTime::now()));
            if selected > 0 {
                terminal::confirm(&format!(
                    "Discard {selected} dead letters of {} for good?",
                    terminal::plain(&self.queue)
                ))?;
            } else {
                among = 0;
            }
        }
        let mut discarded = 0;
        let each = async |letters: &mut DeadLetters, letter: DeadLetter| {
            if asked_at.is_none() || letter.parked_at() <= asked_at {
                letters.discard(letter);
                discarded += 1;
            }
            Ok(())
        };
        self.visit(bus, among, each).await?;
        terminal::print_count("discarded", discarded, self.json)?;
        self.expect_some(discarded)
    }

    /// Asking for an ID that is not there is a failure; an empty queue is not.
    fn expect_some(&self, selected: u64) -> Result<()> {
        if selected == 0 && !self.filter.id.is_empty() {
            bail!("{} has no such dead letter", self.queue);
        }
        Ok(())
    }
}

pub async fn run(command: Command) -> Result<()> {
    let (Command::List { selection, .. }
    | Command::Show(selection)
    | Command::Replay { selection, .. }
    | Command::Discard { selection, .. }) = &command;
    let bus = Bus::connect(&selection.broker).await?;
    let result = match command {
        Command::List { by_error: true, .. } => selection.count_by_error(&bus).await,
        Command::List { .. } | Command::Replay { dry_run: true, .. } | Command::Discard { dry_run: true, .. } => {
            selection.list(&bus).await
        }
        Command::Show(_) => selection.show(&bus).await,
        Command::Replay { rate, allow_repeat, .. } => selection.replay(&bus, rate, allow_repeat).await,
        Command::Discard { yes, .. } => selection.discard(&bus, yes).await,
    };
    bus.close().await?;
    result
}
