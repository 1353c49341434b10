//! What a large backlog, a large topology and compaction cost the bundled broker. Each check fails past its limit.

use std::io::{Error, Result};
use std::time::{Duration, Instant};

use amq_protocol::protocol::{AMQPClass, queue};
use amq_protocol::types::FieldTable;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::client::{Client, Delivery};
use crate::process::{Process, await_condition};
use crate::race::{Contestant, FLOW, median};
use crate::traffic::{Template, consume_all, publish_all};

const BACKLOG: u64 = 10_000_000;
/// One message in so many also goes to a queue that nobody reads.
const STRAGGLERS: u64 = 10_000;
const QUEUES: u64 = 10_000;
const BINDINGS: u64 = 100_000;
const CONNECTIONS: u64 = 5_000;
const WINDOW: u64 = 1000;
/// Two of the intervals at which the management API samples its rates, so that no run misses their cost.
const IDLE: Duration = Duration::from_secs(10);

fn record(what: &str, value: f64) {
    println!("{what:60}{value:>14.2}");
}

fn require(what: &str, value: f64, most: f64) -> Result<()> {
    record(what, value);
    if value <= most { Ok(()) } else { Err(Error::other(format!("the limit for {what} is {most}"))) }
}

fn rate(count: u64, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let started = Instant::now();
    work().map(|()| count as f64 / started.elapsed().as_secs_f64())
}

/// Fills `orders`, and gives one message in `every` to `idle` as well. Returns the rate.
fn fill(broker: &Process, count: u64, size: usize, every: u64) -> Result<f64> {
    let (mut client, mut template) = (Client::connect(&broker.url)?, Template::new(size));
    for (queue, keys) in [("orders", &["one", "both"][..]), ("idle", &["both"])] {
        client.declare(queue, FieldTable::default())?;
        keys.iter().try_for_each(|key| client.bind(queue, "amq.direct", key))?;
    }
    rate(count, || {
        publish_all(&mut client, count, WINDOW, |client, number| {
            template.publish(client, "amq.direct", if number % every == 0 { "both" } else { "one" }, number)
        })
    })
}

fn drain(broker: &Process, queue: &str, numbers: impl Iterator<Item = u64>) -> Result<()> {
    let mut client = Client::connect(&broker.url)?;
    client.consume(queue, WINDOW as u16)?;
    consume_all(&mut client, numbers, 1)?;
    client.close()
}

pub fn backlog(mut broker: Process) -> Result<()> {
    record("memory when empty, MiB", broker.anonymous_mib()?);
    record("10,000,000 messages of 100 bytes published, per second", fill(&broker, BACKLOG, 100, STRAGGLERS)?);
    require("memory with the backlog, MiB", broker.anonymous_mib()?, 24.0)?;
    record("folder with the backlog, MiB", broker.folder_mib()?);

    let started = broker.kill_and_restart()?;
    let mut client = Client::connect(&broker.url)?;
    client.consume("orders", 1)?;
    client.receive(&mut Delivery::default())?;
    require("from a start after a kill to the first delivery, ms", started.elapsed().as_secs_f64() * 1e3, 500.0)?;
    client.close()?;

    record("consumed, per second", rate(BACKLOG, || drain(&broker, "orders", 0..BACKLOG))?);
    require("memory after consuming, MiB", broker.anonymous_mib()?, 24.0)?;
    record("folder at once, with 1 in 10,000 left in another queue, MiB", broker.folder_mib()?);
    std::thread::sleep(Duration::from_secs(1));
    require("folder a second later, MiB", broker.folder_mib()?, 300.0)?;
    drain(&broker, "idle", (0..BACKLOG).step_by(STRAGGLERS as usize))
}

/// Records the rate of publishes through a topic exchange to one queue, whatever else is bound there.
/// Returns the broker's CPU time for each, in microseconds, which a busy machine moves less than a rate.
fn topic_cost(broker: &Process, state: &str) -> Result<f64> {
    const MESSAGES: u64 = 300_000;
    let (mut client, mut template) = (Client::connect(&broker.url)?, Template::new(256));
    client.declare("probe", FieldTable::default())?;
    client.bind("probe", "amq.topic", "order.*.probe.#")?;
    let mut publish =
        |client: &mut Client, number| template.publish(client, "amq.topic", "order.eu.probe.card", number);
    let (mut rates, mut costs) = (Vec::new(), Vec::new());
    for _ in 0..3 {
        let before = broker.cpu_time()?;
        rates.push(rate(MESSAGES, || publish_all(&mut client, MESSAGES, WINDOW, &mut publish))?);
        costs.push(broker.cpu_time()?.saturating_sub(before).as_secs_f64() * 1e6 / MESSAGES as f64);
        drain(broker, "probe", 0..MESSAGES)?;
    }
    let cost = median(costs);
    record(&format!("{state}: publishes to a topic exchange, per second"), median(rates));
    record(&format!("{state}: CPU for each of those, µs"), cost);
    Ok(cost)
}

fn require_idle(broker: &Process, state: &str) -> Result<()> {
    let before = broker.cpu_time()?;
    std::thread::sleep(IDLE);
    let used = broker.cpu_time()?.saturating_sub(before);
    require(&format!("{state}: CPU in ten idle seconds, ms"), used.as_secs_f64() * 1e3, 10.0)
}

pub fn topology(mut broker: Process) -> Result<()> {
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;
    let flow = |broker: &Process| {
        let contestant = Contestant { url: broker.url.clone(), queue_type: None };
        (0..3).map(|_| FLOW.measure(&contestant)).collect::<Result<_>>().map(median)
    };
    // The port is open before the start is over.
    Client::connect(&broker.url)?.close()?;
    std::thread::sleep(Duration::from_secs(1));
    require_idle(&broker, "empty")?;
    record("empty: flow-256B, per second", flow(&broker)?);
    let empty_cost = topic_cost(&broker, "empty")?;
    record("empty: memory after those, MiB", broker.anonymous_mib()?);

    let (mut admin, name) = (Client::connect(&broker.url)?, |index: u64| format!("queue.{}", index % QUEUES));
    let declare = || (0..QUEUES).try_for_each(|index| admin.declare(&name(index), FieldTable::default()).map(drop));
    record("10,000 queues declared one at a time, per second", rate(QUEUES, declare)?);
    record("memory with the queues, MiB", broker.anonymous_mib()?);
    let bind = || {
        for index in 0..BINDINGS {
            let (queue, routing_key) = (name(index).into(), format!("order.*.{index}.#").into());
            let (exchange, nowait) = ("amq.topic".into(), index + 1 < BINDINGS);
            let bind = queue::Bind { queue, exchange, routing_key, nowait, ..Default::default() };
            admin.send(AMQPClass::Queue(queue::AMQPMethod::Bind(bind)));
        }
        admin.method().map(drop)
    };
    record("100,000 topic bindings pipelined, per second", rate(BINDINGS, bind)?);
    record("memory with the bindings too, MiB", broker.anonymous_mib()?);
    let mut consumers = Vec::new();
    let connect = || {
        (0..CONNECTIONS).try_for_each(|index| {
            let mut client = Client::connect(&broker.url)?;
            client.consume(&name(index), 100).map(|()| consumers.push(client))
        })
    };
    record("5,000 connections with a consumer each, per second", rate(CONNECTIONS, connect)?);
    record("memory with the connections too, MiB", broker.anonymous_mib()?);

    record("full: flow-256B, per second", flow(&broker)?);
    require("full: that CPU time over the same when empty", topic_cost(&broker, "full")? / empty_cost, 2.0)?;
    let mut template = Template::new(256);
    let spread = || {
        publish_all(&mut admin, BINDINGS, WINDOW, |client, index| {
            template.publish(client, "amq.topic", &format!("order.eu.{index}.card"), index)
        })?;
        let mut consumers = (0..).zip(&mut consumers);
        consumers.try_for_each(|(first, client)| consume_all(client, (first..BINDINGS).step_by(QUEUES as usize), 1))
    };
    record("full: a message through every binding, per second", rate(BINDINGS, spread)?);
    record("full: memory after those, MiB", broker.anonymous_mib()?);
    // By then the last compaction is over, and so is each connection's time for its handshake.
    std::thread::sleep(IDLE);
    require_idle(&broker, "full")?;

    let started = broker.kill_and_restart()?;
    let waiting = Client::connect(&broker.url)?.declare(&name(QUEUES - 1), FieldTable::default())?;
    record("full: from a start after a kill to the first answer, ms", started.elapsed().as_secs_f64() * 1e3);
    require("messages missing from the last queue", (BINDINGS / QUEUES).abs_diff(waiting.into()) as f64, 0.0)
}

/// Publishes one message at a time while `busy` holds, and returns the 99th percentile of the waits, in milliseconds.
fn confirm_p99(client: &mut Client, mut busy: impl FnMut(usize) -> Result<bool>) -> Result<(usize, f64)> {
    let (mut template, mut waits) = (Template::new(256), Vec::new());
    while busy(waits.len())? {
        let started = Instant::now();
        template.publish(client, "", "probe", 0)?;
        client.await_confirms(0)?;
        waits.push(started.elapsed());
    }
    waits.sort_unstable();
    let p99 = waits.get(waits.len() * 99 / 100).ok_or_else(|| Error::other("there was no time to measure"))?;
    Ok((waits.len(), p99.as_secs_f64() * 1e3))
}

/// Deletes a queue whose messages lie among those of another, so that a fifth of every file has to be moved.
pub fn compaction(broker: Process) -> Result<()> {
    const MESSAGES: u64 = 2_000_000;
    const EVERY: u64 = 5;
    fill(&broker, MESSAGES, 256, EVERY)?;
    let (mut client, full) = (Client::connect(&broker.url)?, broker.folder_mib()?);
    record("folder before, MiB", full);
    client.declare("probe", FieldTable::default())?;
    let (_, usual) = confirm_p99(&mut client, |count| Ok(count < 10_000))?;
    record("usual p99 confirm time, ms", usual);

    let started = Instant::now();
    client.delete("orders")?;
    await_condition("compaction to start", || Ok(broker.metric("compacting")? == 1.0))?;
    let shrinking =
        |count: usize| Ok(!count.is_multiple_of(64) || (count < 1_000_000 && broker.folder_mib()? > full / 2.0));
    let (count, during) = confirm_p99(&mut client, shrinking)?;
    record("seconds until the folder had halved", started.elapsed().as_secs_f64());
    record("confirms in that time", count as f64);
    require("folder after, MiB", broker.folder_mib()?, full / 2.0)?;
    record("p99 confirm time during compaction, ms", during);
    require("p99 during compaction over the usual", during / usual, 3.0)?;
    drain(&broker, "idle", (0..MESSAGES).step_by(EVERY as usize))
}
