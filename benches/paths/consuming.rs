//! Consuming a backlog in each way that a subscription can.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use ackord::sqlx::{PgPool, Pool, Transaction};
use ackord::{Bus, Bytes, Delivery, Failure, Message, Sql, SubscribeBuilder, Subscription};
use ackord_test_servers::{RedisCluster, output_of};
use anyhow::{Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::Notify;

use crate::command::ackord;
use crate::outbox::expect_queued;
use crate::rig::{Rig, percentiles, publish, rate};

/// Counts handled messages down to zero.
#[derive(Clone)]
struct Countdown(Arc<(AtomicUsize, Notify)>);

impl Countdown {
    fn tick(&self) -> Result<(), Failure> {
        if self.0.0.fetch_sub(1, Ordering::Relaxed) == 1 {
            self.0.1.notify_one();
        }
        Ok(())
    }

    fn handle(self, subscription: SubscribeBuilder) -> SubscribeBuilder {
        subscription.handle(async move |_: Delivery<Bytes>| self.tick())
    }
}

struct Backlog<'a> {
    rig: &'a Rig,
    subscription: Subscription,
    queue: &'a str,
    dedup: String,
    count: usize,
    /// How many of the messages reach a successful handler.
    handled: usize,
    dress: fn(usize, Message) -> Message,
}

impl<'a> Backlog<'a> {
    fn new(rig: &'a Rig, queue: &'a str, count: usize) -> Self {
        let (count, subscription) = (rig.bodies(count), Subscription::new(queue));
        Self { rig, subscription, queue, dedup: rig.empty_redis(), count, handled: count, dress: |_, message| message }
    }

    /// Fills the queue, then consumes it with 512 handlers unless `handle` says otherwise.
    async fn consume(
        &self,
        handle: impl FnOnce(Countdown, SubscribeBuilder) -> SubscribeBuilder,
    ) -> Result<(Bus, Instant)> {
        let bus = self
            .rig
            .bus()
            .dedup(&self.dedup)
            .require(self.subscription.clone())
            .shutdown_grace(Duration::from_millis(20))
            .await?;
        let body = &self.rig.body;
        publish(&bus, (0..self.count).map(|index| (self.dress)(index, Message::to_queue(self.queue, body.clone()))))
            .await?;
        let countdown = Countdown(Arc::new((self.handled.into(), Notify::new())));
        let started = Instant::now();
        handle(countdown.clone(), bus.subscribe(self.subscription.clone()).concurrency(512)).await?;
        countdown.0.1.notified().await;
        Ok((bus, started))
    }

    async fn rate(self, handle: impl FnOnce(Countdown, SubscribeBuilder) -> SubscribeBuilder) -> Result<String> {
        let (bus, started) = self.consume(handle).await?;
        let result = rate(self.count, started);
        Ok(bus.close().await.map(|()| result)?)
    }
}

pub async fn run(rig: &Rig) -> Result<()> {
    rig.row("consume, redis", async |queue| Backlog::new(rig, queue, 300_000).rate(Countdown::handle).await).await?;
    let on_cluster = async |queue: &str| {
        let cluster = RedisCluster::start(0);
        Backlog { dedup: cluster.url(), ..Backlog::new(rig, queue, 100_000) }.rate(Countdown::handle).await
    };
    rig.row("consume, redis cluster", on_cluster).await?;
    for store in ["sqlite", "postgres"] {
        let marks = async |queue: &str| {
            Backlog { dedup: rig.database(store), ..Backlog::new(rig, queue, 100_000) }.rate(Countdown::handle).await
        };
        rig.row(&format!("consume, {store} marks"), marks).await?;
    }
    rig.row("inbox, sqlite", async |queue| inbox(rig, queue, rig.sqlite().await?, 5000).await).await?;
    let postgres = async || PgPool::connect(&rig.database("postgres")).await;
    rig.row("inbox, postgres", async |queue| inbox(rig, queue, postgres().await?, 10_000).await).await?;

    rig.row("ordered, 10000 keys", async |queue| ordered(rig, queue).await).await?;
    rig.row("batches of 100", async |queue| batches(rig, queue).await).await?;
    rig.row("half duplicates", async |queue| half_duplicates(rig, queue).await).await?;
    rig.row("a tenth fails once", async |queue| a_tenth_fails(rig, queue).await).await?;
    for is_stuck in [false, true] {
        let name = format!("64 handlers of 5 ms, {} stuck", u8::from(is_stuck));
        rig.row(&name, async |queue| busy(rig, queue, is_stuck).await).await?;
    }
    for in_flight in [1, 512] {
        rig.row(&format!("requests, {in_flight} at a time"), async |queue| requests(rig, queue, in_flight).await)
            .await?;
    }
    rig.row("dead letters", async |queue| dead_letters(rig, queue).await).await
}

async fn inbox<D: Sql>(rig: &Rig, queue: &str, pool: Pool<D>, count: usize) -> Result<String> {
    let handle = |countdown: Countdown, subscription: SubscribeBuilder| {
        subscription.handle_in(&pool, async move |_: Delivery<Bytes>, _: &mut Transaction<'static, D>| countdown.tick())
    };
    Backlog::new(rig, queue, count).rate(handle).await
}

async fn ordered(rig: &Rig, queue: &str) -> Result<String> {
    let dress = |index, message: Message| message.with_ordering_key(format!("order-{}", index % 10_000));
    Backlog { subscription: Subscription::new(queue).ordered(), dress, ..Backlog::new(rig, queue, 300_000) }
        .rate(Countdown::handle)
        .await
}

async fn batches(rig: &Rig, queue: &str) -> Result<String> {
    let handle = |countdown: Countdown, subscription: SubscribeBuilder| {
        let handler = async move |batch: Vec<Delivery<Bytes>>| Ok(batch.iter().map(|_| countdown.tick()).collect());
        subscription.handle_batch(100, Duration::from_millis(2), handler)
    };
    Backlog::new(rig, queue, 300_000).rate(handle).await
}

async fn half_duplicates(rig: &Rig, queue: &str) -> Result<String> {
    let backlog = Backlog::new(rig, queue, 300_000);
    // Each copy comes right behind its original, which is the hard case: the original is still running.
    let dress = |index: usize, message: Message| message.with_id((index / 2).to_string());
    Backlog { handled: backlog.count.div_ceil(2), dress, ..backlog }.rate(Countdown::handle).await
}

async fn a_tenth_fails(rig: &Rig, queue: &str) -> Result<String> {
    let handle = |countdown: Countdown, subscription: SubscribeBuilder| {
        subscription.retry([Duration::from_millis(10)]).handle(async move |order: Delivery<Bytes>| {
            if order.attempt() == 1 && order.id().ends_with('0') { Err("once".into()) } else { countdown.tick() }
        })
    };
    Backlog { dress: |index, message| message.with_id(index.to_string()), ..Backlog::new(rig, queue, 300_000) }
        .rate(handle)
        .await
}

async fn busy(rig: &Rig, queue: &str, is_stuck: bool) -> Result<String> {
    let (backlog, busy_micros) = (Backlog::new(rig, queue, 40_000), Arc::new(AtomicU64::new(0)));
    let (backlog, spent) =
        (Backlog { dress: |index, message| message.with_id(index.to_string()), ..backlog }, busy_micros.clone());
    let handle = |countdown: Countdown, subscription: SubscribeBuilder| {
        subscription.concurrency(64).handle(async move |order: Delivery<Bytes>| {
            let started = Instant::now();
            if is_stuck && order.id() == "0" {
                countdown.tick()?;
                std::future::pending::<()>().await;
            }
            // The timer rounds up to its next millisecond, so this takes 5 ms on average.
            tokio::time::sleep(Duration::from_micros(4000 + fastrand::u64(..500))).await;
            spent.fetch_add(started.elapsed().as_micros() as u64, Ordering::Relaxed);
            countdown.tick()
        })
    };
    let (bus, started) = backlog.consume(handle).await?;
    let (micros, free_slots) = (busy_micros.load(Ordering::Relaxed) as f64, f64::from(64 - u8::from(is_stuck)));
    let share = 100.0 * micros / (free_slots * started.elapsed().as_micros() as f64);
    let result = format!(
        "{}; {share:.1}% busy; {:.2} ms each",
        rate(backlog.count, started),
        micros / backlog.count as f64 / 1000.0
    );
    Ok(bus.close().await.map(|()| result)?)
}

async fn requests(rig: &Rig, queue: &str, in_flight: usize) -> Result<String> {
    let bus = rig.bus().dedup(rig.empty_redis()).await?;
    bus.subscribe(queue).concurrency(512).respond(async |request: Delivery<Bytes>| Ok(request.len())).await?;
    let ask = async |_| {
        let asked = Instant::now();
        let request = Message::to_queue(queue, rig.body.clone());
        ensure!(bus.request::<usize>(request, Duration::from_secs(10)).await? == rig.body.len());
        Ok(asked.elapsed())
    };
    let (count, started) = (rig.bodies(if in_flight == 1 { 3000 } else { 100_000 }), Instant::now());
    let times: Vec<_> = stream::iter(0..count).map(ask).buffer_unordered(in_flight).try_collect().await?;
    let result = format!("{}; {}", rate(count, started), percentiles(times));
    Ok(bus.close().await.map(|()| result)?)
}

async fn dead_letters(rig: &Rig, queue: &str) -> Result<String> {
    let backlog = Backlog::new(rig, queue, 100_000);
    let park = |countdown: Countdown, subscription: SubscribeBuilder| {
        subscription.handle(async move |_: Delivery<Bytes>| countdown.tick().and(Err(Failure::park("on purpose"))))
    };
    let (bus, started) = backlog.consume(park).await?;
    let mut rates = vec![format!("parked {}", rate(backlog.count, started).trim())];
    while bus.queue(&format!("{queue}.dead")).await?.is_none_or(|dead| (dead.messages as usize) < backlog.count) {}
    bus.close().await?;

    for verb in ["list", "replay"] {
        let started = Instant::now();
        let output = output_of(&mut ackord(rig, &["dead", verb, "--json", "--queue", queue]));
        rates.push(format!("`dead {verb}` {}", rate(backlog.count, started).trim()));
        ensure!(verb != "list" || output.lines().count() == backlog.count, "not every letter was listed");
    }
    expect_queued(&rig.bus().await?, queue, backlog.count).await.map(|()| rates.join("; "))
}
