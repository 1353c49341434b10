//! `ackord bench`

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use ackord::telemetry::Exporter;
use ackord::{Bus, Bytes, Delivery, Message, Receipt, Subscriber, Subscription, Topology};
use anyhow::{Result, anyhow, bail};
use tokio::sync::Notify;

use crate::scratch::{Scratch, Servers};
use crate::terminal;

const STALL_LIMIT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
enum Mode {
    /// Publish and consume at the same time
    Flow,
    /// Only publish
    Publish,
    /// Fill a queue, then time consuming it
    Consume,
}

/// Measure messages a second, with the default safety settings and metrics on
///
/// Messages are persistent and confirmed, and each is claimed, handled, marked and acked. It fails unless every
/// message is handled exactly once, and removes what it creates. Embedded data goes to TMPDIR.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ackord bench --dedup redis://localhost --messages 500000 --json")]
pub struct Arguments {
    #[arg(long, value_enum, default_value = "flow", ignore_case = true)]
    mode: Mode,
    #[command(flatten)]
    servers: Servers,
    /// How many messages to send
    #[arg(long, value_name = "N", default_value_t = 200_000, value_parser = clap::value_parser!(u32).range(1..=100_000_000))]
    messages: u32,
    /// The size of each body
    #[arg(long, value_name = "BYTES", default_value_t = 256, value_parser = clap::value_parser!(u32).range(4..=16 << 20))]
    size: u32,
    /// How many handlers run at once
    #[arg(long, value_name = "N", default_value_t = 512)]
    concurrency: usize,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

/// Each body starts with its message's number.
struct Tally {
    /// The UUID under which each message was handled.
    ids: Vec<OnceLock<[u8; 36]>>,
    handled: AtomicUsize,
    repeated: AtomicUsize,
    complete: Notify,
}

impl Tally {
    fn note(&self, delivery: &Delivery<Bytes>) {
        let number = delivery.first_chunk().map(|number| u32::from_be_bytes(*number) as usize);
        let (known, id) = (number.and_then(|number| self.ids.get(number)), delivery.id().as_bytes().try_into().ok());
        if known.zip(id).is_none_or(|(known, id)| known.set(id).is_err()) {
            self.repeated.fetch_add(1, Ordering::Relaxed);
        } else if self.handled.fetch_add(1, Ordering::Relaxed) + 1 == self.ids.len() {
            self.complete.notify_one();
        }
    }

    async fn wait(&self) -> Result<()> {
        let mut before = usize::MAX;
        while tokio::time::timeout(STALL_LIMIT, self.complete.notified()).await.is_err() {
            let handled = self.handled.load(Ordering::Relaxed);
            if std::mem::replace(&mut before, handled) == handled {
                bail!("only {handled} of {} messages were handled", self.ids.len());
            }
        }
        Ok(())
    }
}

struct Bench {
    bus: Bus,
    queue: String,
    mode: Mode,
    size: usize,
    concurrency: usize,
    tally: Arc<Tally>,
    subscriber: Option<Subscriber>,
}

pub async fn run(arguments: Arguments) -> Result<()> {
    let interrupted = ackord::shutdown_signal();
    let Arguments { mode, servers, messages, size, concurrency, json } = arguments;
    Exporter::install()?;
    let scratch = Scratch::new(servers, "bench")?;
    scratch.check_broker().await?;
    let ids = (0..messages).map(|_| OnceLock::new()).collect();
    let tally = Arc::new(Tally { ids, handled: 0.into(), repeated: 0.into(), complete: Notify::new() });
    let (bus, queue) = (scratch.bus().await?, scratch.prefix.clone());
    let mut bench = Bench { bus, queue, mode, size: size as usize, concurrency, tally, subscriber: None };

    let measured = tokio::select! { took = bench.measure() => took, () = interrupted => Err(anyhow!("interrupted")) };
    bench.bus.close().await?;
    let queues = match &bench.subscriber {
        Some(subscriber) => subscriber.queues().await,
        None => vec![bench.queue.clone()],
    };
    let ids: Vec<_> =
        bench.tally.ids.iter().filter_map(|id| str::from_utf8(id.get()?).ok().map(String::from)).collect();
    scratch.clean_up(&bench.bus, &queues, &[(&bench.queue, &ids)]).await?;

    let seconds = measured?.as_secs_f64();
    let per_second = (f64::from(messages) / seconds).round() as u64;
    match json {
        true => terminal::print_json(
            &serde_json::json!({"mode": mode, "messages": messages, "size": size, "seconds": seconds, "per_second": per_second}),
        ),
        false => {
            terminal::print(format!("{messages} messages of {size} bytes in {seconds:.2} s: {per_second} a second"))
        }
    }
}

impl Bench {
    async fn measure(&mut self) -> Result<Duration> {
        let count = self.tally.ids.len();
        if self.mode == Mode::Publish {
            self.bus.declare(&Topology::new().subscription(Subscription::new(&self.queue))).await?;
            let started = Instant::now();
            self.publish().await?;
            let took = started.elapsed();
            return self.expect_queued(count).await.map(|()| took);
        }
        let tally = self.tally.clone();
        let subscription = self.bus.subscribe(&self.queue).concurrency(self.concurrency);
        let subscriber = subscription.handle(async move |delivery: Delivery<Bytes>| {
            tally.note(&delivery);
            Ok(())
        });
        let subscriber = self.subscriber.insert(subscriber.await?).clone();
        if self.mode == Mode::Consume {
            subscriber.pause();
            self.publish().await?;
            self.expect_queued(count).await?;
        }

        let started = Instant::now();
        match self.mode {
            Mode::Consume => subscriber.resume(),
            _ => self.publish().await?,
        }
        self.tally.wait().await?;
        // The last marks and acks count too.
        self.bus.close().await?;
        let took = started.elapsed();
        match self.tally.repeated.load(Ordering::Relaxed) {
            0 => Ok(took),
            repeated => bail!("{repeated} messages were handled more than once"),
        }
    }

    async fn publish(&self) -> Result<()> {
        let mut body: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(self.size).collect();
        let mut receipts = VecDeque::<Receipt>::new();
        let confirmed = async |receipt: Receipt| match receipt.await?.is_stored() {
            true => bail!("the broker did not take every message"),
            false => Ok(()),
        };
        // Receipts hold their bodies, so no more are kept than fill the window.
        let kept = ((64 << 20) / self.size).min(1024);
        for number in 0..self.tally.ids.len() as u32 {
            body[..4].copy_from_slice(&number.to_be_bytes());
            receipts.push_back(self.bus.send(Message::to_queue(&self.queue, body.clone())).await);
            if receipts.len() > kept {
                confirmed(receipts.pop_front().expect("there is one")).await?;
            }
        }
        for receipt in receipts {
            confirmed(receipt).await?;
        }
        Ok(())
    }

    async fn expect_queued(&self, count: usize) -> Result<()> {
        let started = Instant::now();
        loop {
            let queued = self.bus.queue(&self.queue).await?.map_or(0, |queue| queue.messages as usize);
            if queued == count {
                return Ok(());
            } else if started.elapsed() > STALL_LIMIT {
                bail!("the queue holds {queued} of {count} messages");
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
}
