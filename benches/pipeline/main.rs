//! Races `ackord bench` against the hand-written baseline, on servers that it starts:
//! `cargo bench --bench pipeline -- [WORD…]` runs the rows whose names contain one of the words.

mod baseline;
#[path = "../paths/servers.rs"]
mod servers;

use std::process::Command;
use std::time::{Duration, Instant};

use ackord::{Bus, BusBuilder, Bytes, Delivery, Message};
use ackord_test_servers::{RabbitMq, Redis, redis_cli};
use anyhow::{Context, Result};
use baseline::Baseline;
use futures_util::StreamExt;
use servers::{ACKORD, is_wanted, per_second, start_broker};

const BODY: &[u8] = &[b'x'; 256];
const IN_FLIGHT: usize = 512;
const RUNS: usize = 3;
const ROUND_TRIPS: usize = 3000;

#[tokio::main]
async fn main() -> Result<()> {
    let (redis, (_broker, port)) = (Redis::start_with(&["--appendonly", "no"]), start_broker(&[]));
    let bundled = format!("amqp://127.0.0.1:{port}/%2f");
    println!("{:28}{:>10}{:>10}{:>7}", "messages a second", "Ackord", "baseline", "ratio");
    let rows = [("flow", "embedded"), ("flow", "TCP"), ("publish", "TCP"), ("consume", "TCP"), ("flow", "RabbitMQ")];
    for (mode, place) in rows.into_iter().filter(|(mode, place)| is_wanted(&format!("{mode}, {place}"))) {
        let (broker, count) =
            if place == "RabbitMQ" { (RabbitMq::shared().url(), 100_000) } else { (bundled.clone(), 300_000) };
        let mut bench = Command::new(ACKORD);
        bench.args(["bench", "--json", "--mode", mode, "--messages", &count.to_string(), "--dedup", &redis.url()]);
        bench.args(["--broker", &broker].into_iter().filter(|_| place != "embedded"));
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for _ in 0..RUNS {
            redis_cli(redis.port(), &["FLUSHALL"]);
            ours.push(per_second(&mut bench)?);
            redis_cli(redis.port(), &["FLUSHALL"]);
            theirs.push(Baseline::connect(&broker, &redis.url()).await?.rate(mode, count).await?);
        }
        let (ours, theirs) = (median(ours), median(theirs));
        println!("{:28}{ours:>10.0}{theirs:>10.0}{:>7.2}", format!("{mode}, {place}"), ours / theirs);
    }

    if is_wanted("one in flight") {
        ackord::telemetry::Exporter::install()?;
        let (folder, mut times) = (tempfile::tempdir()?, [const { Vec::new() }; 3]);
        for _ in 0..RUNS {
            times[0].extend(one_in_flight(Bus::embedded(folder.path()).dedup(redis.url())).await?);
            times[1].extend(one_in_flight(Bus::connect(&bundled).dedup(redis.url())).await?);
            times[2].extend(baseline_one_in_flight(Baseline::connect(&bundled, &redis.url()).await?).await?);
        }
        let [embedded, tcp, theirs] = times.map(median);
        println!("one in flight, publish to handler: embedded {embedded:.0?}, TCP {tcp:.0?}, baseline {theirs:.0?}");
    }
    Ok(())
}

async fn one_in_flight(bus: BusBuilder) -> Result<Vec<Duration>> {
    let (bus, (starts, mut started)) = (bus.await?, tokio::sync::mpsc::unbounded_channel());
    bus.subscribe("latency").handle(async move |_: Delivery<Bytes>| Ok(starts.send(Instant::now())?)).await?;
    let mut times = Vec::new();
    for _ in 0..ROUND_TRIPS {
        let sent = Instant::now();
        bus.publish(Message::to_queue("latency", BODY)).await?;
        times.push(started.recv().await.context("the handler is gone")? - sent);
    }
    Ok(bus.close().await.map(|()| times)?)
}

async fn baseline_one_in_flight(baseline: Baseline) -> Result<Vec<Duration>> {
    let (consumer, (starts, mut started)) = (baseline.clone(), tokio::sync::mpsc::unbounded_channel());
    let mut deliveries = baseline.deliveries().await?.take(ROUND_TRIPS);
    tokio::spawn(async move {
        while let Some(delivery) = deliveries.next().await {
            starts.send(consumer.handle(delivery?).await?)?;
        }
        anyhow::Ok(())
    });
    let mut times = Vec::new();
    for _ in 0..ROUND_TRIPS {
        let sent = Instant::now();
        baseline.publish().await?;
        times.push(started.recv().await.context("the consumer has failed")? - sent);
    }
    baseline.close().await.map(|()| times)
}

fn median<T: PartialOrd>(mut values: Vec<T>) -> T {
    values.sort_by(|one, other| one.partial_cmp(other).expect("rates are numbers"));
    values.swap_remove(values.len() / 2)
}
