//! One test's broker and names, and ways to wait for what should happen.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ackord::broker::{Broker, Config};
use ackord::telemetry::Exporter;
use ackord::{Bus, BusBuilder, Bytes, DeadLetter, Delivery, Event, Failure, Message, PublishError};
use ackord_test_servers::{RabbitMq, Redis, redis_cli};
use futures_util::future::{Ready, ready};
use tempfile::TempDir;

const PATIENCE: Duration = Duration::from_secs(90);

/// Makes each of these `async fn(World)` a test on each link: the contract that all of them keep.
macro_rules! on_every_link {
    ($($test:ident),* $(,)?) => {
        on_links!(in_process: InProcess; $($test),*);
        on_each_broker!($($test),*);
    };
}

/// For tests that need a socket.
macro_rules! on_each_broker {
    ($($test:ident),* $(,)?) => {
        on_links!(bundled: Bundled; $($test),*);
        on_links!(rabbitmq: RabbitMq; $($test),*);
    };
}

macro_rules! on_links {
    ($module:ident: $link:ident; $($test:ident),*) => {
        mod $module {$(
            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn $test() {
                super::$test(crate::world::World::new(crate::world::Link::$link)).await;
            }
        )*}
    };
}

#[derive(Clone, Copy, PartialEq)]
pub enum Link {
    InProcess,
    Bundled,
    RabbitMq,
}

pub struct World {
    pub link: Link,
    /// A queue name of this test's own.
    pub queue: String,
    broker: Option<Broker>,
    pub folder: TempDir,
}

impl World {
    pub fn new(link: Link) -> Self {
        Exporter::install().unwrap();
        let folder = TempDir::new().unwrap();
        let broker = (link == Link::Bundled).then(|| Broker::start(listening(&folder)).unwrap());
        Self { link, queue: unique("q"), broker, folder }
    }

    pub fn name(&self, suffix: &str) -> String {
        format!("{}-{suffix}", self.queue)
    }

    pub fn port(&self) -> u16 {
        self.broker.as_ref().map_or_else(|| RabbitMq::shared().port(), |broker| broker.amqp_address().unwrap().port())
    }

    pub fn url(&self) -> String {
        url(self.port())
    }

    pub fn sqlite(&self, name: &str) -> String {
        format!("sqlite://{}", self.folder.path().join(name).display())
    }

    /// With Redis and no outbox. In process, only one bus can be open at a time.
    pub fn builder(&self) -> BusBuilder {
        let bus = match self.link {
            Link::InProcess => Bus::embedded(self.folder.path()).without_outbox(),
            Link::Bundled | Link::RabbitMq => Bus::connect(self.url()),
        };
        bus.dedup(Redis::shared().url())
    }

    pub async fn bus(&self) -> Bus {
        self.builder().await.unwrap()
    }

    pub fn message(&self, id: impl ToString) -> Message {
        Message::to_queue(&self.queue, id.to_string()).with_id(id.to_string())
    }

    pub async fn send(&self, bus: &Bus, ids: impl IntoIterator<Item: ToString>) {
        accepted(bus.publish_all(ids.into_iter().map(|id| self.message(id))).await);
    }

    /// A series of this test's queue. `name` may go on to an outcome, as in `ackord_deliveries_total done`.
    pub fn metric(&self, name: &str) -> u64 {
        let series = match name.split_once(' ') {
            Some((name, outcome)) => format!("{name}{{queue=\"{}\",outcome=\"{outcome}\"}}", self.queue),
            None => format!("{name}{{queue=\"{}\"}}", self.queue),
        };
        metric_in(&Exporter::install().unwrap().render(), &series)
    }

    pub async fn await_metric(&self, name: &str, count: u64) {
        eventually(&format!("{name} reaches {count}"), async || self.metric(name) >= count).await;
        assert_eq!(self.metric(name), count, "{name}");
    }

    /// Closes the bus, which gives back whatever is unacked, and checks what the queue then holds.
    pub async fn close_leaving(&self, bus: Bus, messages: u32) {
        bus.close().await.unwrap();
        let bus = self.bus().await;
        eventually("the consumers are gone", async || bus.queue(&self.queue).await.unwrap().unwrap().consumers == 0)
            .await;
        await_depth(&bus, &self.queue, messages).await;
        bus.close().await.unwrap();
    }

    pub async fn dead_letters(&self, bus: &Bus, count: u32) -> Vec<DeadLetter> {
        await_depth(bus, &format!("{}.dead", self.queue), count).await;
        let (mut reader, mut letters) = (bus.dead_letters(&self.queue).await.unwrap(), Vec::new());
        while let Some(letter) = reader.next().await.unwrap() {
            letters.push(letter);
        }
        reader.close().await.unwrap();
        assert_eq!(letters.len(), count as usize);
        letters
    }

    /// Runs a command on the dedup key of one of this queue's IDs.
    pub fn redis(&self, command: &str, id: &str, arguments: &[&str]) -> String {
        redis_cli(Redis::shared().port(), &[&[command, &format!("ackord:{}:{id}", self.queue)], arguments].concat())
    }
}

pub fn listening(folder: &TempDir) -> Config {
    let mut config = Config::new(folder.path().join("broker"));
    config.amqp = Some("127.0.0.1:0".parse().unwrap());
    config
}

pub fn url(port: u16) -> String {
    format!("amqp://guest:guest@127.0.0.1:{port}")
}

pub fn unique(prefix: &str) -> String {
    format!("{prefix}{:012x}", fastrand::u64(..1 << 48))
}

pub fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub fn accepted<T>(results: Vec<Result<T, PublishError>>) -> Vec<T> {
    results.into_iter().map(Result::unwrap).collect()
}

pub fn metric_in(text: &str, series: &str) -> u64 {
    let value = text.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
    value.unwrap_or_else(|| panic!("there is no series {series}")).parse().unwrap()
}

pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let started = Instant::now();
    while !holds().await {
        assert!(started.elapsed() < PATIENCE, "gave up waiting until {what}");
        tokio::time::sleep((started.elapsed() / 8).clamp(ms(5), ms(250))).await;
    }
}

pub async fn await_depth(bus: &Bus, queue: &str, messages: u32) {
    let has_them = async || bus.queue(queue).await.unwrap().is_some_and(|queue| queue.messages == messages);
    eventually(&format!("{queue} holds {messages} messages"), has_them).await;
}

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct OrderPlaced {
    pub order_id: u64,
    pub cents: u64,
}

impl Event for OrderPlaced {
    const NAME: &str = "order.placed";
    // Tests send it straight to their own queue, so that they do not hear one another.
    const EXCHANGE: &str = "";
}

#[derive(Clone, Debug)]
pub struct Run {
    pub id: String,
    pub attempt: u32,
    pub possible_repeat: bool,
    pub idempotency_key: String,
    pub message: Message,
    pub at: tokio::time::Instant,
}

/// What handlers saw, in the order that they started.
#[derive(Clone, Default)]
pub struct Runs(Arc<Mutex<Vec<Run>>>);

impl Runs {
    /// Returns how many runs there have been, this one included.
    pub fn note<T>(&self, delivery: &Delivery<T>) -> usize {
        let mut runs = self.0.lock().unwrap();
        runs.push(Run {
            id: delivery.id().into(),
            attempt: delivery.attempt(),
            possible_repeat: delivery.is_possible_repeat(),
            idempotency_key: delivery.idempotency_key(),
            message: delivery.message().clone(),
            at: tokio::time::Instant::now(),
        });
        runs.len()
    }

    pub fn succeeding(&self) -> impl Fn(Delivery<Bytes>) -> Ready<Result<(), Failure>> + Clone + use<> {
        self.deciding(|_| Ok(()))
    }

    pub fn deciding<F>(&self, decide: F) -> impl Fn(Delivery<Bytes>) -> Ready<Result<(), Failure>> + Clone + use<F>
    where
        F: Fn(&Delivery<Bytes>) -> Result<(), Failure> + Clone,
    {
        let runs = self.clone();
        move |delivery| {
            runs.note(&delivery);
            ready(decide(&delivery))
        }
    }

    pub fn all(&self) -> Vec<Run> {
        self.0.lock().unwrap().clone()
    }

    pub fn len(&self) -> usize {
        self.0.lock().unwrap().len()
    }

    pub fn ids(&self) -> Vec<String> {
        self.all().into_iter().map(|run| run.id).collect()
    }

    /// Each run's attempt, and whether it was told that it may be a repeat.
    pub fn attempts(&self) -> Vec<(u32, bool)> {
        self.all().iter().map(|run| (run.attempt, run.possible_repeat)).collect()
    }

    pub async fn reach(&self, count: usize) {
        eventually(&format!("{count} handlers have run"), async || self.len() >= count).await;
    }

    pub fn assert_each_once(&self, ids: impl IntoIterator<Item: ToString>) {
        let (mut seen, mut wanted) = (self.ids(), ids.into_iter().map(|id| id.to_string()).collect::<Vec<_>>());
        seen.sort();
        wanted.sort();
        assert!(seen == wanted, "{} runs for {} messages: {:?}", seen.len(), wanted.len(), &seen[..seen.len().min(50)]);
    }
}
