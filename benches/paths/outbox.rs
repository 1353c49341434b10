//! Publishing, and the outbox.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ackord::sqlx::{PgPool, Pool, SqlitePool};
use ackord::{Bus, Bytes, Delivery, Message, Sql, Subscription};
use ackord_test_servers::free_port;
use anyhow::{Result, ensure};
use tokio::time::sleep;

use crate::rig::{Rig, memory_mib, percentiles, publish, rate};

pub async fn run(rig: &Rig) -> Result<()> {
    for store in ["sqlite", "postgres"] {
        rig.row(&format!("publish, {store} outbox"), async |queue| direct(rig, queue, store).await).await?;
        for keys in [0, 10_000] {
            rig.row(&format!("drain, {store}, {keys} keys"), async |queue| drain(rig, queue, store, keys).await)
                .await?;
        }
        rig.row(&format!("scheduled, {store}"), async |queue| scheduled(rig, queue, store).await).await?;
        for not_due in [0, 1_000_000] {
            let measure = async |queue: &str| commit_to_handler(rig, queue, store, not_due).await;
            rig.row(&format!("commit to handler, {store}, {not_due} not due"), measure).await?;
        }
    }
    Ok(())
}

async fn direct(rig: &Rig, queue: &str, store: &str) -> Result<String> {
    let bus = rig.bus().outbox(rig.database(store)).require(Subscription::new(queue)).await?;
    let (count, started) = (rig.bodies(300_000), Instant::now());
    publish(&bus, (0..count).map(|_| Message::to_queue(queue, rig.body.clone()))).await?;
    let result = rate(count, started);
    expect_queued(&bus, queue, count).await.map(|()| result)
}

/// Fills an outbox as an outage would.
async fn fill(url: &str, messages: impl Iterator<Item = Message>) -> Result<()> {
    let bus = Bus::connect(format!("amqp://127.0.0.1:{}", free_port())).outbox(url).await?;
    publish(&bus, messages).await?;
    Ok(bus.close().await?)
}

async fn drain(rig: &Rig, queue: &str, store: &str, keys: usize) -> Result<String> {
    let (url, count, filling) = (rig.database(store), rig.bodies(1_000_000), Instant::now());
    let message = |index| match Message::to_queue(queue, rig.body.clone()) {
        message if keys > 0 => message.with_ordering_key(format!("order-{}", index % keys)),
        message => message,
    };
    fill(&url, (0..count).map(message)).await?;
    let filled = rate(count, filling);

    let started = Instant::now();
    let bus = rig.bus().outbox(url).require(Subscription::new(queue)).await?;
    let memory = until_empty(&bus, queue, count).await?;
    let (early, late) = memory.split_at(memory.len() / 2);
    let [early, late] = [early, late].map(|half| half.iter().max().copied().unwrap_or(0));
    let result = format!(
        "{}; {early} MiB in the first half, {late} in the second; filled at {}",
        rate(count, started),
        filled.trim()
    );
    expect_queued(&bus, queue, count).await.map(|()| result)
}

async fn scheduled(rig: &Rig, queue: &str, store: &str) -> Result<String> {
    let (url, count) = (rig.database(store), rig.bodies(200_000));
    fill(&url, (0..count).map(|_| Message::to_queue(queue, rig.body.clone()).with_delay(Duration::from_millis(1))))
        .await?;
    let started = Instant::now();
    let bus = rig.bus().outbox(url).require(Subscription::new(queue)).await?;
    until_empty(&bus, queue, count).await?;
    let result = rate(count, started);
    expect_queued(&bus, queue, count).await.map(|()| result)
}

/// Returns the memory in use at each look.
async fn until_empty(bus: &Bus, queue: &str, count: usize) -> Result<Vec<u64>> {
    // Asking the store costs it time, so that waits until the broker has every message.
    let mut memory = Vec::new();
    while bus.queue(queue).await?.is_none_or(|queue| (queue.messages as usize) < count) {
        memory.push(memory_mib());
        sleep(Duration::from_millis(50)).await;
    }
    while bus.outbox().expect("it has one").store().outlook().await?.ready {
        sleep(Duration::from_millis(10)).await;
    }
    Ok(memory)
}

pub async fn expect_queued(bus: &Bus, queue: &str, count: usize) -> Result<()> {
    let queued = bus.queue(queue).await?.map_or(0, |queue| queue.messages as usize);
    ensure!(queued == count, "the queue holds {queued} of {count} messages");
    Ok(bus.close().await?)
}

async fn commit_to_handler(rig: &Rig, queue: &str, store: &str, not_due: usize) -> Result<String> {
    let url = rig.database(store);
    fill(&url, (0..not_due).map(|_| Message::to_queue(queue, vec![0; 256]).with_delay(Duration::from_secs(3600))))
        .await?;
    match store {
        "sqlite" => {
            let options: ackord::sqlx::sqlite::SqliteConnectOptions = url.parse()?;
            time_commits(rig, queue, SqlitePool::connect_with(options).await?, 1).await
        }
        _ => time_commits(rig, queue, PgPool::connect(&url).await?, 4).await,
    }
}

/// 1,000 transactions a second, timed from just before the commit to the start of the handler.
async fn time_commits<D: Sql>(rig: &Rig, queue: &str, pool: Pool<D>, writers: u32) -> Result<String> {
    let bus = rig.bus().outbox(pool.clone()).dedup(rig.empty_redis()).await?;
    let count = rig.bodies(8000);
    let times = Arc::new(Mutex::new((vec![Instant::now(); count], Vec::new())));
    let noted = times.clone();
    let handler = async move |order: Delivery<Bytes>| {
        let (commits, delays) = &mut *noted.lock().unwrap();
        delays.push(commits[order.id().parse::<usize>()?].elapsed());
        Ok(())
    };
    bus.subscribe(queue).handle(handler).await?;
    let started = Instant::now();
    let write = async |writer| {
        for index in (writer as usize..count).step_by(writers as usize) {
            tokio::time::sleep_until((started + Duration::from_millis(index as u64)).into()).await;
            let mut transaction = pool.begin().await?;
            bus.publish_in(&mut transaction, Message::to_queue(queue, rig.body.clone()).with_id(index.to_string()))
                .await?;
            times.lock().unwrap().0[index] = Instant::now();
            transaction.commit().await?;
        }
        anyhow::Ok(())
    };
    futures_util::future::try_join_all((0..writers).map(write)).await?;
    let pace = rate(count, started);
    while times.lock().unwrap().1.len() < count {
        sleep(Duration::from_millis(10)).await;
    }
    bus.close().await?;
    Ok(format!("{} at {}", percentiles(std::mem::take(&mut times.lock().unwrap().1)), pace.trim()))
}
