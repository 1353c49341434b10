//! `ackord publish`

use std::path::{Path, PathBuf};
use std::pin::pin;
use std::time::Duration;

use ackord::{Bus, BusBuilder, Message, Receipt, Topology};
use anyhow::{Context, Result, bail};
use clap::ArgGroup;
use tokio::sync::mpsc;

use crate::json_lines::{self, Lines, Object};
use crate::terminal;

/// Publish each line of a JSON Lines file as a message
///
/// It exits 0 once every line is confirmed, or stored in the outbox. A line that is not is reported with its
/// number, and the others are still sent. With --id-field, sending a file again repeats nothing.
#[derive(clap::Args)]
#[command(
    group = ArgGroup::new("route").required(true),
    after_help = "Example:\n  ackord publish --broker amqp://localhost --key billing --id-field order_id orders.jsonl"
)]
pub struct Arguments {
    /// The broker, or several separated by commas
    #[arg(long, value_name = "URL")]
    broker: String,
    /// The exchange [default: the default exchange, where the key is a queue's name]
    #[arg(long)]
    exchange: Option<String>,
    /// The routing key
    #[arg(long, group = "route")]
    key: Option<String>,
    /// Take the routing key from this field of each line
    #[arg(long, group = "route", value_name = "FIELD")]
    key_field: Option<String>,
    /// Take the message ID from this field of each line [default: a new UUID]
    #[arg(long, value_name = "FIELD")]
    id_field: Option<String>,
    /// Take the ordering key from this field of each line
    #[arg(long, value_name = "FIELD")]
    ordering_field: Option<String>,
    /// The name of the messages' type
    #[arg(long = "type", value_name = "NAME")]
    kind: Option<String>,
    /// Keep what the broker does not take here, for a relay to send: sqlite://PATH or postgres://
    #[arg(long, value_name = "URL")]
    outbox: Option<String>,
    /// Keep the messages in the outbox for this long first
    #[arg(long, requires = "outbox", value_parser = humantime::parse_duration)]
    delay: Option<Duration>,
    /// Let the broker drop a message that matches no queue
    #[arg(long)]
    allow_unroutable: bool,
    /// Declare the exchanges, queues and subscriptions of this TOML file first
    #[arg(long, value_name = "FILE")]
    topology: Option<PathBuf>,
    /// Print the counts as JSON
    #[arg(long)]
    json: bool,
    /// [default: stdin]
    file: Option<PathBuf>,
}

impl Arguments {
    fn message(&self, line: String) -> Result<Message, String> {
        let names = [&self.key_field, &self.id_field, &self.ordering_field];
        let [key, id, ordering_key] = if names.iter().any(|name| name.is_some()) {
            let object = Object::parse(&line)?;
            let [key, id, ordering_key] = names.map(|name| name.as_ref().map(|name| object.required(name)).transpose());
            [key?, id?, ordering_key?]
        } else {
            json_lines::check(&line).map(|()| [None, None, None])?
        };
        let key = key.or_else(|| self.key.clone()).unwrap_or_default();
        let mut message =
            Message::new(self.exchange.clone().unwrap_or_default(), key, line).with_content_type("application/json");
        type Setter = fn(Message, String) -> Message;
        let texts: [(_, Setter); 3] = [
            (id, Message::with_id),
            (ordering_key, Message::with_ordering_key),
            (self.kind.clone(), Message::with_kind),
        ];
        for (text, set) in texts {
            message = text.into_iter().fold(message, set);
        }
        message = self.delay.into_iter().fold(message, Message::with_delay);
        Ok(if self.allow_unroutable { message.allow_unroutable() } else { message })
    }
}

#[derive(Default, serde::Serialize)]
struct Counts {
    confirmed: u64,
    stored: u64,
    failed: u64,
}

pub fn read_topology(path: Option<&Path>) -> Result<Topology> {
    let Some(path) = path else { return Ok(Topology::new()) };
    let read = || anyhow::Ok(toml::from_str(&std::fs::read_to_string(path)?)?);
    read().with_context(|| format!("cannot read the topology {}", path.display()))
}

pub async fn run(arguments: Arguments) -> Result<()> {
    let mut lines = Lines::open(arguments.file.as_deref()).await?;
    let bus = Bus::connect(&arguments.broker).topology(read_topology(arguments.topology.as_deref())?);
    let bus = arguments.outbox.iter().fold(bus, BusBuilder::outbox).await?;

    let (receipts, pending) = mpsc::channel(4096);
    let counting = tokio::spawn(count(pending));
    let mut interrupted = pin!(ackord::shutdown_signal());
    let mut handed_over = 0;
    let send_all = async {
        while let Some(line) = lines.next().await? {
            let place = receipts.reserve().await?;
            let receipt = match line.and_then(|line| arguments.message(line)) {
                Ok(message) => Ok(bus.send(message).await),
                Err(problem) => Err(problem),
            };
            place.send((lines.number, receipt));
            handed_over = lines.number;
        }
        anyhow::Ok(())
    };
    let read = tokio::select! { read = send_all => read, () = &mut interrupted => Err(anyhow::anyhow!("interrupted")) };
    drop(receipts);
    let counts = counting.await?;
    let outbox = bus.outbox().cloned();
    bus.close().await?;

    let Counts { confirmed, stored, failed } = counts;
    match arguments.json {
        true => terminal::print_json(&serde_json::to_value(&counts)?)?,
        false => eprintln!("{confirmed} confirmed, {stored} stored in the outbox, {failed} failed"),
    }
    if let Some(outbox) = outbox.filter(|_| stored > 0)
        && let Ok(backlog @ ackord::outbox::Backlog { rows: 1.., .. }) = outbox.backlog().await
    {
        eprintln!("the outbox holds {} rows; `ackord outbox relay` sends them", backlog.rows);
    }
    read.with_context(|| format!("nothing after line {handed_over} was sent"))?;
    if failed > 0 {
        bail!("{failed} of {} lines were not published", confirmed + stored + failed);
    }
    Ok(())
}

async fn count(mut pending: mpsc::Receiver<(u64, Result<Receipt, String>)>) -> Counts {
    let mut counts = Counts::default();
    while let Some((line, receipt)) = pending.recv().await {
        match async { receipt?.await.map_err(|error| error.to_string()) }.await {
            Ok(accepted) if accepted.is_stored() => counts.stored += 1,
            Ok(_) => counts.confirmed += 1,
            Err(problem) => {
                counts.failed += 1;
                eprintln!("line {line}: {}", terminal::plain(&problem));
            }
        }
    }
    counts
}
