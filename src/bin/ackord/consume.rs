//! `ackord consume`

use std::ffi::OsString;
use std::io::{BufWriter, IsTerminal, Write};
use std::sync::Arc;
use std::time::Duration;

use ackord::{Bus, Bytes, Delivery, Failure, SubscribeBuilder};
use anyhow::{Context, Result};
use humantime::parse_duration;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{SetOnce, mpsc, oneshot};

use crate::child::Program;
use crate::json_lines::Object;
use crate::terminal;

/// Handle each message of a subscription once: print its body, or run a command on it
///
/// COMMAND runs without a shell, with the body on stdin and ACKORD_MESSAGE_ID, ACKORD_ATTEMPT,
/// ACKORD_IDEMPOTENCY_KEY and ACKORD_POSSIBLE_REPEAT (0 or 1) set. Exit code 0 is done, 65 parks the message, and
/// anything else retries it. After SIGTERM, SIGHUP or Ctrl-C, running commands finish and the exit code is 0.
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  ackord consume --broker amqp://localhost --dedup redis://localhost --queue billing \\\n    \
    --bind amq.topic:order.placed -- ./charge.sh"
)]
pub struct Arguments {
    /// The broker, or several separated by commas
    #[arg(long, value_name = "URL")]
    broker: String,
    /// Where handled IDs are kept: redis://, sqlite://PATH or postgres://
    #[arg(long, value_name = "URL")]
    dedup: String,
    /// The subscription, whose queue is declared if it is missing
    #[arg(long)]
    queue: String,
    /// Listen to an exchange, which is created as a topic exchange if it is missing
    #[arg(long, value_name = "EXCHANGE:KEY", value_parser = parse_binding)]
    bind: Vec<(String, String)>,
    /// How many messages to handle at once [default: 32]
    #[arg(long, value_name = "N")]
    concurrency: Option<usize>,
    /// How long a dead worker's messages wait before another takes over [default: 30s]
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    lease: Option<Duration>,
    /// How long a handled ID is remembered [default: 24h]
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    retention: Option<Duration>,
    /// How long the command may run [default: 5m]
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// The delay before each retry, or `none` [default: 1s,10s,1m,5m,30m]
    #[arg(long, value_name = "D,D,…", value_parser = parse_schedule)]
    retry: Option<Schedule>,
    /// Start at most this many messages a second in this process
    #[arg(long, value_name = "N")]
    rate: Option<u32>,
    /// Start at most this many messages a second over all replicas
    #[arg(long, value_name = "N", conflicts_with = "rate")]
    shared_rate: Option<u32>,
    /// Pause, but for probes, when this many messages fail in a row; 0 never pauses [default: 20]
    #[arg(long, value_name = "N")]
    breaker: Option<usize>,
    /// Recognise repeats by this field of the JSON body, in place of the message ID
    #[arg(long, value_name = "FIELD")]
    dedup_field: Option<String>,
    /// Handle messages that have no ID, at the risk of repeats, in place of parking them
    #[arg(long)]
    allow_missing_id: bool,
    /// Use the queue as someone else declared it
    #[arg(long)]
    existing_queue: bool,
    /// Handle messages with one ordering key one at a time, in order
    #[arg(long)]
    ordered: bool,
    /// Ordered, over this many queues
    #[arg(long, value_name = "N")]
    partitions: Option<u16>,
    /// Serve /metrics, /live and /ready here
    #[arg(long, value_name = "ADDR")]
    metrics: Option<String>,
    #[arg(last = true)]
    command: Vec<OsString>,
}

#[derive(Clone)]
struct Schedule(Vec<Duration>);

fn parse_schedule(text: &str) -> Result<Schedule, humantime::DurationError> {
    let delays =
        text.split(',').map(str::trim).filter(|delay| !delay.is_empty() && !delay.eq_ignore_ascii_case("none"));
    delays.map(parse_duration).collect::<Result<_, _>>().map(Schedule)
}

fn parse_binding(text: &str) -> Result<(String, String), &'static str> {
    let (exchange, key) =
        text.split_once(':').filter(|(exchange, _)| !exchange.is_empty()).ok_or("write EXCHANGE:KEY")?;
    Ok((exchange.into(), key.into()))
}

impl Arguments {
    fn subscription(&self, bus: &Bus) -> SubscribeBuilder {
        fn set<T>(
            builder: SubscribeBuilder,
            value: Option<T>,
            setter: fn(SubscribeBuilder, T) -> SubscribeBuilder,
        ) -> SubscribeBuilder {
            value.into_iter().fold(builder, setter)
        }
        let mut builder =
            self.bind.iter().fold(bus.subscribe(&self.queue), |builder, (exchange, key)| builder.bind(exchange, key));
        builder = set(builder, self.concurrency, SubscribeBuilder::concurrency);
        builder = set(builder, self.lease, SubscribeBuilder::lease);
        builder = set(builder, self.retention, SubscribeBuilder::retention);
        builder = set(builder, self.timeout, SubscribeBuilder::timeout);
        builder = set(builder, self.retry.clone(), |builder, Schedule(delays)| builder.retry(delays));
        builder = set(builder, self.rate, SubscribeBuilder::rate);
        builder = set(builder, self.shared_rate, SubscribeBuilder::shared_rate);
        builder = set(builder, self.breaker, SubscribeBuilder::breaker);
        builder = set(builder, self.partitions, SubscribeBuilder::partitions);
        builder = set(builder, self.allow_missing_id.then_some(()), |builder, ()| builder.allow_missing_id());
        builder = set(builder, self.existing_queue.then_some(()), |builder, ()| builder.existing_queue());
        builder = set(builder, self.ordered.then_some(()), |builder, ()| builder.ordered());
        set(builder, self.dedup_field.clone(), |builder, name| {
            builder.try_dedup_key(move |body: &Bytes| {
                let text = str::from_utf8(body).map_err(|_| "it is not UTF-8 text".to_owned())?;
                Object::parse(text.trim_start_matches('\u{feff}'))?.required(&name)
            })
        })
    }
}

pub async fn run(arguments: Arguments) -> Result<()> {
    let (signal, hangup) = (ackord::shutdown_signal(), hangup()?);
    let program = (!arguments.command.is_empty()).then(|| Program::find(&arguments.command)).transpose()?;
    if let Some(address) = &arguments.metrics {
        ackord::telemetry::serve(address).await?;
    }
    let bus = Bus::connect(&arguments.broker).dedup(&arguments.dedup).await?;
    let subscription = arguments.subscription(&bus);
    let output_failed = Arc::new(SetOnce::new());
    match program.map(Arc::new) {
        Some(program) => {
            subscription.handle(async move |delivery: Delivery<Bytes>| program.run(&delivery).await).await?
        }
        None => {
            let bodies = start_printer(output_failed.clone());
            // A slow reader is backpressure. Timing out would print a body twice.
            let subscription = subscription.timeout(Duration::from_secs(365 * 86_400));
            subscription.handle(async move |delivery: Delivery<Bytes>| print(&bodies, &delivery).await).await?
        }
    };
    tracing::info!(queue = arguments.queue, "consuming");
    bus.run_until(async {
        tokio::select! { () = signal => {} () = hangup => {} _ = output_failed.wait() => {} }
    })
    .await?;
    output_failed.get().map_or(Ok(()), |error| Err(anyhow::anyhow!("{error}"))).context("cannot write to stdout")
}

/// Resolves at SIGHUP, unless that is ignored, as under `nohup`.
fn hangup() -> Result<impl Future<Output = ()>> {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    let is_ignored = ignored.is_some_and(|mask| mask & 1 == 1);
    let hangups = (!is_ignored).then(|| signal(SignalKind::hangup())).transpose()?;
    Ok(async move {
        match hangups {
            Some(mut hangups) => _ = hangups.recv().await,
            None => std::future::pending().await,
        }
    })
}

type Bodies = mpsc::UnboundedSender<(Bytes, oneshot::Sender<()>)>;

/// A message is done only once its body has left the process.
async fn print(bodies: &Bodies, delivery: &Delivery<Bytes>) -> Result<(), Failure> {
    let (written, confirmation) = oneshot::channel();
    _ = bodies.send(((**delivery).clone(), written));
    if confirmation.await.is_err() {
        // Failing during shutdown spends no attempt.
        delivery.cancelled().await;
        return Err("stdout is closed".into());
    }
    Ok(())
}

fn start_printer(failed: Arc<SetOnce<std::io::Error>>) -> Bodies {
    let (bodies, mut incoming): (Bodies, _) = mpsc::unbounded_channel();
    let mut print_all = move || {
        let is_terminal = std::io::stdout().is_terminal();
        let (mut output, mut batch) = (BufWriter::with_capacity(1 << 16, std::io::stdout()), Vec::new());
        while incoming.blocking_recv_many(&mut batch, 1024) > 0 {
            for (body, _) in &batch {
                match is_terminal {
                    true => output.write_all(terminal::plain(&String::from_utf8_lossy(body)).as_bytes())?,
                    false => output.write_all(body.trim_suffix(b"\n"))?,
                }
                output.write_all(b"\n")?;
            }
            output.flush()?;
            batch.drain(..).for_each(|(_, written)| _ = written.send(()));
        }
        Ok(())
    };
    std::thread::spawn(move || print_all().map_err(|error| failed.set(error)));
    bodies
}
