//! Makes a small folder that uses every part of the format.

use std::path::Path;

use ackord_broker::link::Properties;
use ackord_broker::wire::table::Table;
use amq_protocol::protocol::{AMQPClass, basic, channel, queue, tx};
use amq_protocol::types::AMQPValue;

use super::{DEFINITIONS, GUEST, HTTP, definitions_url, log_in};
use crate::client::Client;
use crate::orders::{PERSISTENT, body, table, text};
use crate::server::{Process, await_condition, connect, start};

pub const SHOP: &str = "shop:a%20slow%20secret";
/// The smallest segments with which a checkpoint can hold a lane's tail.
const ROOMY_SEGMENTS: &str = "segment_bytes = 16384";

pub fn make(data: &Path) {
    define_and_compact(data);
    fill_the_checkpoint(data);
    leave_a_log_to_replay(data);
}

pub fn publish(client: &mut Client, exchange: &str, key: &str, number: u64, properties: Properties<'_>) {
    let mut wire = Vec::new();
    Properties { delivery_mode: properties.delivery_mode.or(Some(2)), ..properties }.encode(&mut wire);
    client.publish(exchange, key, &wire, &body(number)).unwrap();
    client.await_confirms(0).unwrap();
}

fn put(client: &mut Client, queue: &str, numbers: impl IntoIterator<Item = u64>) {
    numbers.into_iter().for_each(|number| publish(client, "", queue, number, Properties::default()));
}

/// Takes a queue's first message, and leaves it unsettled.
fn take(client: &mut Client, queue: &str) -> u64 {
    client.consume(queue, 1).unwrap();
    let tag = client.delivery().tag;
    let cancel = basic::Cancel { consumer_tag: "c".into(), nowait: false };
    client.call(AMQPClass::Basic(basic::AMQPMethod::Cancel(cancel))).unwrap();
    tag
}

fn reject(mut client: Client, queue: &str, requeue: bool) {
    let delivery_tag = take(&mut client, queue);
    client.send(AMQPClass::Basic(basic::AMQPMethod::Reject(basic::Reject { delivery_tag, requeue })));
    client.close().unwrap();
}

fn define_and_compact(data: &Path) {
    let broker = start(data, &format!("segment_bytes = 4096\n{HTTP}")).unwrap();
    let request = ureq::post(definitions_url(&broker)).header("Authorization", GUEST);
    request.content_type("application/json").send(DEFINITIONS).unwrap();
    let mut client = connect(&broker);
    client.declare("scratch", table([])).unwrap();
    for number in 1..=3 {
        put(&mut client, "archive", [number]);
        client.publish("", "scratch", PERSISTENT, &[0; 4096]).unwrap();
        client.await_confirms(0).unwrap();
    }
    client.delete("scratch").unwrap();
    broker.stop().unwrap();

    // Short of space, a broker compacts every sparse segment and keeps no spare.
    let broker = start(data, &format!("{ROOMY_SEGMENTS}\nmin_free_disk_bytes = {}", i64::MAX)).unwrap();
    await_condition("one segment is left", || std::fs::read_dir(data).unwrap().count() == 2);
    broker.stop().unwrap();
}

fn fill_the_checkpoint(data: &Path) {
    let broker = start(data, ROOMY_SEGMENTS).unwrap();
    let mut client = connect(&broker);
    put(&mut client, "orders", 10..=11);
    let tag = take(&mut client, "orders");
    client.ack(tag, false);
    put(&mut client, "orders", 12..=13);
    publish(&mut client, "", "orders", 14, Properties { delivery_mode: Some(1), ..Properties::default() });
    // It is not at the head, so it stays with its deadline.
    publish(&mut client, "", "orders", 15, Properties { expiration: Some(b"0"), ..Properties::default() });
    put(&mut client, "orders", [16]);
    for (number, priority) in [(20, 0), (21, 2), (22, 1)] {
        publish(&mut client, "", "urgent", number, Properties { priority: Some(priority), ..Properties::default() });
    }
    put(&mut client, "billing", 30..=32);
    reject(connect(&broker), "billing", false);
    reject(connect(&broker), "billing", true);
    let headers = Table::encode(&table([("BCC", AMQPValue::FieldArray(vec![text("hidden")].into()))])).unwrap();
    publish(&mut client, "", "careful", 40, Properties { headers: Some(&headers), ..Properties::default() });
    reject(connect(&broker), "careful", false);
    put(&mut client, "purged", [50]);
    put(&mut log_in(&broker, SHOP, "eu").unwrap(), "ledger", [60]);
    broker.stop().unwrap();
}

fn leave_a_log_to_replay(data: &Path) {
    let broker = Process::start(data, ROOMY_SEGMENTS);
    let mut client = broker.connect();
    client.declare("deleted", table([])).unwrap();
    client.delete("deleted").unwrap();
    let purge = queue::Purge { queue: "purged".into(), nowait: false };
    client.call(AMQPClass::Queue(queue::AMQPMethod::Purge(purge))).unwrap();
    put(&mut client, "purged", [51]);
    publish(&mut client, "", "urgent", 23, Properties { priority: Some(2), ..Properties::default() });
    reject(broker.connect(), "billing", true);

    // A channel in confirm mode has no transactions.
    client.call(AMQPClass::Channel(channel::AMQPMethod::Close(channel::Close::default()))).unwrap();
    client.call(AMQPClass::Channel(channel::AMQPMethod::Open(channel::Open {}))).unwrap();
    client.call(AMQPClass::Tx(tx::AMQPMethod::Select(tx::Select {}))).unwrap();
    let tag = take(&mut client, "orders");
    client.ack(tag, false);
    (17..=18).for_each(|number| client.publish("", "orders", PERSISTENT, &body(number)).unwrap());
    client.call(AMQPClass::Tx(tx::AMQPMethod::Commit(tx::Commit {}))).unwrap();
    client.publish("", "orders", PERSISTENT, &body(19)).unwrap();
    client.call(AMQPClass::Tx(tx::AMQPMethod::Rollback(tx::Rollback {}))).unwrap();
}
