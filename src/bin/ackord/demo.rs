//! `ackord demo`

use std::collections::{HashMap, VecDeque};
use std::path::PathBuf;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ackord::telemetry::Exporter;
use ackord::{Bus, Bytes, Delivery, Message, Receipt, Subscriber};
use anyhow::{Result, anyhow, bail};
use indicatif::{HumanCount, ProgressBar};

use crate::orders::{self, Order};
use crate::scratch::{Scratch, Servers};
use crate::terminal;

const EXCHANGE: &str = "amq.topic";
/// One order in this many is sent twice; fails at billing the first time; has a gift note for the mail service.
const SENT_TWICE: usize = 10;
const FAILS_ONCE: usize = 20;
const GIFTS: usize = 50;
const STALL_LIMIT: Duration = Duration::from_secs(45);

/// Send orders through duplicates, failures and a broker restart, and check that each takes effect once
///
/// It needs no server, and removes what it creates.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  ackord demo\n  ackord demo --input orders.jsonl --broker amqp://localhost --dedup redis://localhost"
)]
pub struct Arguments {
    /// How many orders to make up
    #[arg(long, value_name = "N", default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(1..=10_000_000))]
    orders: u32,
    /// Read the orders from a JSON Lines file
    #[arg(long, value_name = "FILE", conflicts_with = "orders")]
    input: Option<PathBuf>,
    /// The field that holds an order's ID [default: order_id, or id]
    #[arg(long, value_name = "FIELD")]
    id_field: Option<String>,
    #[command(flatten)]
    servers: Servers,
    /// Serve /metrics here
    #[arg(long, value_name = "ADDR")]
    metrics: Option<String>,
    /// After the result, go on serving metrics until Ctrl-C
    #[arg(long)]
    keep_running: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

/// A subscriber and the ledger of what its handler did, which knows nothing of Ackord's own marks.
struct Service {
    name: String,
    expected: Vec<String>,
    effects: Arc<Mutex<HashMap<String, u32>>>,
    subscriber: Option<Subscriber>,
}

impl Service {
    fn new<'a>(scratch: &Scratch, name: &str, orders: impl Iterator<Item = &'a Order>) -> Self {
        let mut expected: Vec<_> = orders.map(|order| order.id.clone()).collect();
        expected.sort();
        expected.dedup();
        Self { name: format!("{}.{name}", scratch.prefix), expected, effects: Arc::default(), subscriber: None }
    }

    async fn start(&mut self, bus: &Bus, key: &str, is_flaky: bool) -> Result<()> {
        let effects = self.effects.clone();
        let subscription =
            bus.subscribe(&self.name).bind(EXCHANGE, key).concurrency(128).retry([Duration::from_millis(200); 5]);
        let subscription = subscription.handle(async move |order: Delivery<Bytes>| {
            if is_flaky && order.attempt() == 1 && order.message().header("fails-once").is_some() {
                return Err("the payment provider timed out".into());
            }
            *effects.lock().unwrap().entry(order.id().into()).or_default() += 1;
            Ok(())
        });
        self.subscriber = Some(subscription.await?);
        Ok(())
    }

    fn handled(&self) -> u64 {
        self.effects.lock().unwrap().len() as u64
    }

    fn total_effects(&self) -> u64 {
        self.effects.lock().unwrap().values().map(|count| u64::from(*count)).sum()
    }

    fn check(&self) -> Result<()> {
        let effects = self.effects.lock().unwrap();
        let lost = self.expected.iter().filter(|id| !effects.contains_key(*id)).count();
        let extra = effects.values().map(|count| *count as usize).sum::<usize>() - (self.expected.len() - lost);
        if lost + extra > 0 {
            bail!("{} missed {lost} orders and took {extra} effects too many", self.name);
        }
        Ok(())
    }
}

struct Demo {
    scratch: Scratch,
    bus: Bus,
    exporter: Exporter,
    /// Billing, stock and mail.
    services: [Service; 3],
    progress: ProgressBar,
}

pub async fn run(arguments: Arguments) -> Result<()> {
    let mut interrupted = pin!(ackord::shutdown_signal());
    let orders = match &arguments.input {
        Some(path) => tokio::select! {
            orders = orders::read(path, arguments.id_field.as_deref()) => orders?,
            () = &mut interrupted => bail!("interrupted"),
        },
        None => orders::generate(arguments.orders),
    };
    let exporter = Exporter::install()?;
    if let Some(address) = &arguments.metrics {
        eprintln!("metrics are at http://{}/metrics", ackord::telemetry::serve(address).await?);
    }
    let scratch = Scratch::new(arguments.servers, "demo")?;
    scratch.check_broker().await?;
    let services = [("billing", 1), ("stock", 1), ("mail", GIFTS)]
        .map(|(name, step)| Service::new(&scratch, name, orders.iter().step_by(step)));
    let progress = terminal::progress(services.iter().map(|service| service.expected.len() as u64).sum(), "handled");
    let mut demo = Demo { bus: scratch.bus().await?, scratch, exporter, services, progress };

    let started = Instant::now();
    let mut result =
        tokio::select! { result = demo.play(&orders) => result, () = &mut interrupted => Err(anyhow!("interrupted")) };
    demo.progress.finish_and_clear();
    // Closing first lets a late repeat show in the ledger.
    result = result.and(demo.bus.close().await.map_err(Into::into));
    result = result.and_then(|()| demo.report(&orders, started.elapsed(), arguments.json));
    let cleaned = demo.clean_up().await;
    if result.is_ok() && arguments.keep_running {
        eprintln!("still running; Ctrl-C ends it");
        interrupted.await;
    }
    result.and(cleaned)
}

impl Demo {
    async fn play(&mut self, orders: &[Order]) -> Result<()> {
        let [placed, gift] = ["order.placed", "gift.noted"].map(|event| format!("{}.{event}", self.scratch.prefix));
        self.services[0].start(&self.bus, &placed, true).await?;
        self.services[1].start(&self.bus, &placed, false).await?;
        self.say(format!(
            "sending {} orders to billing and stock; 1 in {SENT_TWICE} goes twice, and 1 in {FAILS_ONCE} fails at first",
            HumanCount(orders.len() as u64)
        ));

        let mut receipts = VecDeque::<Receipt>::new();
        for (index, order) in orders.iter().enumerate() {
            let message = |key| {
                Message::new(EXCHANGE, key, order.body.clone()).with_id(&order.id).with_content_type("application/json")
            };
            let placed = if index % FAILS_ONCE == 0 {
                message(&placed).with_header("fails-once", true)
            } else {
                message(&placed)
            };
            let extras = [(SENT_TWICE, placed.clone()), (GIFTS, message(&gift))]
                .into_iter()
                .filter(|(step, _)| index % step == 0);
            for message in std::iter::once(placed).chain(extras.map(|(_, message)| message)) {
                receipts.push_back(self.bus.send(message).await);
            }
            // The first gift note has come back by the time the second half starts.
            let in_flight = if index == 0 { 0 } else { 1000 };
            while receipts.len() > in_flight {
                receipts.pop_front().expect("there is one").await?;
                self.show_progress();
            }
            if index == orders.len() / 2 {
                self.say(if self.scratch.servers.broker.is_some() {
                    "cutting the connections"
                } else {
                    "restarting the broker"
                });
                self.bus.interrupt().await?;
            }
        }
        for receipt in receipts {
            receipt.await?;
        }
        self.say("starting the mail service, whose gift notes had nowhere to go until now");
        self.services[2].start(&self.bus, &gift, false).await?;
        self.wait_until_quiet().await
    }

    /// Until every order has been handled, and no copy is left that could be handled again.
    async fn wait_until_quiet(&self) -> Result<()> {
        let (mut seen, mut seen_at) = ((0, 0), Instant::now());
        let mut was_quiet = false;
        loop {
            self.show_progress();
            let now = (self.progress.position(), self.metric("ackord_deliveries_total"));
            let is_quiet = Some(now.0) == self.progress.length() && self.is_empty().await.unwrap_or(false);
            if is_quiet && was_quiet && now == seen {
                return Ok(());
            }
            if now != seen {
                (seen, seen_at) = (now, Instant::now());
            } else if seen_at.elapsed() > STALL_LIMIT {
                self.services.iter().try_for_each(Service::check)?;
                bail!("messages are stuck in a queue or the outbox");
            }
            was_quiet = is_quiet;
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    async fn is_empty(&self) -> Result<bool> {
        for queue in self.queues().await {
            if self.bus.queue(&queue).await?.is_some_and(|queue| queue.messages > 0) {
                return Ok(false);
            }
        }
        Ok(self.bus.outbox().expect("the demo has one").backlog().await?.rows == 0)
    }

    async fn queues(&self) -> Vec<String> {
        let mut queues = Vec::new();
        for subscriber in self.services.iter().filter_map(|service| service.subscriber.as_ref()) {
            queues.extend(subscriber.queues().await);
        }
        queues
    }

    fn say(&self, step: impl std::fmt::Display) {
        self.progress.suspend(|| eprintln!("{step}"));
    }

    fn show_progress(&self) {
        self.progress.set_position(self.services.iter().map(Service::handled).sum());
    }

    /// The sum of a metric's series, as Prometheus would see them.
    fn metric(&self, name: &str) -> u64 {
        let text = self.exporter.render();
        text.lines()
            .filter(|line| line.starts_with(name))
            .filter_map(|line| line.rsplit(' ').next()?.parse::<u64>().ok())
            .sum()
    }

    fn report(&self, lines: &[Order], took: Duration, json: bool) -> Result<()> {
        let [billing, ..] = &self.services;
        let (orders, verdict) = (billing.expected.len() as u64, self.services.iter().try_for_each(Service::check));
        let rows = [
            ("orders", orders),
            ("sent", self.metric("ackord_publishes_total")),
            ("confirmed", self.metric("ackord_publish_confirms_total")),
            ("returned", self.metric("ackord_publish_returns_total")),
            ("duplicates stopped", self.metric("ackord_duplicates_total")),
            ("retried", self.metric("ackord_consumer_nacks_total")),
            ("charged", billing.total_effects()),
        ];
        if let repeats @ 1.. = lines.len() as u64 - orders {
            eprintln!("{repeats} line(s) of the input repeat an earlier order, and were sent as duplicates");
        }
        if json {
            let counts = rows.map(|(name, count)| (name.replace(' ', "_"), count.into()));
            terminal::print_json(
                &counts
                    .into_iter()
                    .chain([("once".into(), verdict.is_ok().into())])
                    .collect::<serde_json::Map<_, _>>()
                    .into(),
            )?;
        } else {
            terminal::print("")?;
            terminal::print_table(["", ""], rows.map(|(name, count)| [name.into(), format!("{count:>8}")]))?;
            if verdict.is_ok() {
                terminal::print(format!(
                    "\nEach order took effect exactly once, in billing and in stock ({took:.1?})."
                ))?;
            }
        }
        verdict
    }

    async fn clean_up(self) -> Result<()> {
        let queues = self.queues().await;
        let marks = self.services.each_ref().map(|service| (&*service.name, &*service.expected));
        self.scratch.clean_up(&self.bus, &queues, &marks).await
    }
}
