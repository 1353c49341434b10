//! What the folder takes and gives back, and what happens when disk or memory is short.

use std::assert_matches;

use amq_protocol::protocol::{AMQPClass, connection};

use crate::client::Client;
use crate::orders::{PERSISTENT, body, files, size, table};
use crate::server::{Process, SMALL_SEGMENTS, await_condition, connect, start};
use crate::traffic::{Template, consume_all, publish_all};

const SEGMENT: usize = 65536;

#[test]
fn fanout_stores_a_body_once() {
    let data = tempfile::tempdir().unwrap();
    let broker = start(data.path(), "").unwrap();
    let (mut client, queues) = (connect(&broker), ["a", "b", "c", "d", "e", "f", "g", "h"]);
    for queue in queues {
        client.declare(queue, table([])).unwrap();
        client.bind(queue, "amq.fanout", "").unwrap();
    }
    client.publish("amq.fanout", "", PERSISTENT, &body(7)).unwrap();
    client.await_confirms(0).unwrap();
    broker.stop().unwrap();
    let copies = files(data.path()).into_values().map(|bytes| memchr::memmem::find_iter(&bytes, &body(7)).count());
    assert_eq!(copies.sum::<usize>(), 1);
    let broker = start(data.path(), "").unwrap();
    queues.into_iter().for_each(|queue| assert_eq!(connect(&broker).drain_numbers(queue), [7]));
}

/// Fills about a hundred files with `orders`, and gives one message in fifty to `idle` too.
fn fill(mut client: Client) {
    for (queue, key) in [("orders", "*"), ("idle", "both")] {
        client.declare(queue, table([])).unwrap();
        client.bind(queue, "amq.topic", key).unwrap();
    }
    let mut template = Template::new(1200);
    let publish = |client: &mut Client, number: u64| {
        template.publish(client, "amq.topic", if number.is_multiple_of(50) { "both" } else { "one" }, number)
    };
    publish_all(&mut client, 5000, 40, publish).unwrap();
}

fn drain(mut client: Client, queue: &str, every: usize) {
    client.consume(queue, 100).unwrap();
    consume_all(&mut client, (0..5000).step_by(every), 1).unwrap();
    client.close().unwrap();
}

#[test]
fn space_comes_back_although_an_idle_queue_has_a_message_in_every_file() {
    let data = tempfile::tempdir().unwrap();
    let broker = start(data.path(), SMALL_SEGMENTS).unwrap();
    fill(connect(&broker));
    assert!(size(data.path()) > 90 * SEGMENT);
    drain(connect(&broker), "orders", 1);
    await_condition("the folder has shrunk", || size(data.path()) < 20 * SEGMENT);
    broker.stop().unwrap();
    drain(connect(&start(data.path(), "").unwrap()), "idle", 50);
}

/// A figure from one of the files that Linux keeps about a process.
fn figure(broker: &mut Process, file: &str, label: &str) -> usize {
    let text = std::fs::read_to_string(format!("/proc/{}/{file}", broker.daemon.pid().unwrap())).unwrap();
    text.split(label).nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
fn a_backlog_is_neither_held_in_memory_nor_read_by_a_start() {
    const SETTINGS: &str = "segment_bytes = 1048576";
    const MESSAGES: u64 = 300_000;
    let data = tempfile::tempdir().unwrap();
    let mut broker = Process::start(data.path(), SETTINGS);
    let (mut client, mut template) = (broker.connect(), Template::new(100));
    client.declare("orders", table([])).unwrap();
    let mut memory_after = |count| {
        publish_all(&mut client, count, 500, |client, number| template.publish(client, "", "orders", number)).unwrap();
        figure(&mut broker, "status", "RssAnon:") << 10
    };
    let (before, after) = (memory_after(50_000), memory_after(MESSAGES));
    // An index entry alone has 40 bytes.
    assert!(after < before + 10 * MESSAGES as usize, "memory grew from {before} to {after} bytes");
    drop(broker);

    let mut broker = Process::start(data.path(), SETTINGS);
    let (read, held) = (figure(&mut broker, "io", "rchar:"), size(data.path()));
    assert!(read < held / 4, "a start read {read} of {held} bytes");
    assert_eq!(u64::from(broker.connect().count("orders").unwrap()), 50_000 + MESSAGES);
}

/// Publishes until the broker says that the connection is blocked, and returns what it said.
fn publish_until_blocked(client: &mut Client) -> String {
    let mut refusal = None;
    await_condition("the publisher is blocked", || {
        client.publish("", "later", PERSISTENT, &body(client.published)).unwrap();
        refusal = client.await_confirms(0).err();
        refusal.is_some()
    });
    refusal.unwrap().to_string()
}

#[test]
fn low_disk_blocks_publishers_while_consumers_drain_and_free_it() {
    let data = tempfile::tempdir().unwrap();
    fill(connect(&start(data.path(), SMALL_SEGMENTS).unwrap()));
    let broker = start(data.path(), &format!("{SMALL_SEGMENTS}\nmin_free_disk_bytes = {}", i64::MAX)).unwrap();
    let mut publisher = connect(&broker);
    publisher.declare("later", table([])).unwrap();
    let said = publish_until_blocked(&mut publisher);
    assert!(said.contains("Blocked") && said.contains("low on disk") && publisher.confirmed == 0, "{said}");
    drain(connect(&broker), "orders", 1);
    await_condition("the folder has shrunk", || size(data.path()) < 12 * SEGMENT);
    drain(connect(&broker), "idle", 50);
    assert_eq!(connect(&broker).count("later").unwrap(), 0);
}

#[test]
fn low_memory_blocks_publishers_until_consumers_catch_up() {
    let data = tempfile::tempdir().unwrap();
    let broker = start(data.path(), "max_memory_bytes = 300000").unwrap();
    fill(connect(&broker));
    let (mut publisher, mut consumer) = (connect(&broker), connect(&broker));
    publisher.declare("later", table([])).unwrap();
    consumer.consume("orders", 0).unwrap();
    (0..5000).for_each(|_| drop(consumer.delivery()));
    let said = publish_until_blocked(&mut publisher);
    assert!(said.contains("Blocked") && said.contains("low on memory"), "{said}");

    consumer.ack(0, true);
    consumer.close().unwrap();
    let unblocked = publisher.method().unwrap();
    assert_matches!(unblocked, AMQPClass::Connection(connection::AMQPMethod::Unblocked(_)));
    publisher.await_confirms(0).unwrap();
    assert_eq!(connect(&broker).drain_numbers("later"), Vec::from_iter(0..publisher.published));
}
