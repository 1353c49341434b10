//! What comes back after SIGKILL.

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering};

use ackord_broker::link::Properties;
use ackord_broker::wire::table::{Table, Value};
use amq_protocol::protocol::{AMQPClass, basic, queue};
use amq_protocol::types::{AMQPValue, DecimalValue};

use crate::client::{Client, Delivery};
use crate::orders::{PERSISTENT, body, locate, overwrite, table, text, truncate};
use crate::server::{Process, SMALL_SEGMENTS, await_condition, connect, start};

/// Publishes from `first` on until the broker is gone, and returns the numbers that were confirmed and sent up to.
fn publish_until_it_fails(mut client: Client, first: u64, progress: &AtomicU64) -> (u64, u64) {
    let failure = (first..first + 5_000_000).try_for_each(|number| {
        progress.store(client.confirmed, Ordering::Relaxed);
        client.publish("amq.fanout", "", PERSISTENT, &body(number))?;
        client.await_confirms(64)
    });
    assert!(failure.is_err(), "the broker never went away");
    (first + client.confirmed, first + client.published)
}

#[test]
fn every_confirmed_message_comes_back_in_order_after_each_kill_under_load() {
    let (data, mut kept) = (tempfile::tempdir().unwrap(), 0);
    for round in 1..=6 {
        let broker = Process::start(data.path(), SMALL_SEGMENTS);
        let (mut publisher, mut consumer, progress) = (broker.connect(), broker.connect(), AtomicU64::new(0));
        for queue in ["orders", "busy"] {
            publisher.declare(queue, table([])).unwrap();
            publisher.bind(queue, "amq.fanout", "").unwrap();
        }
        consumer.consume("busy", 50).unwrap();
        let (confirmed, sent) = std::thread::scope(|scope| {
            scope.spawn(move || {
                let mut delivery = Delivery::default();
                while consumer.receive(&mut delivery).is_ok() {
                    consumer.ack(delivery.tag, false);
                }
            });
            let publishing = scope.spawn(|| publish_until_it_fails(publisher, kept, &progress));
            await_condition("enough is confirmed", || progress.load(Ordering::Relaxed) > 300 * round);
            drop(broker);
            publishing.join().unwrap()
        });
        let report = ackord_broker::check(data.path()).unwrap();
        assert_eq!(report.damage, [], "round {round}");
        kept = Process::start(data.path(), SMALL_SEGMENTS).connect().count("orders").unwrap().into();
        assert!((confirmed..=sent).contains(&kept), "round {round}: {kept} kept, {confirmed} confirmed, {sent} sent");
    }
    let broker = start(data.path(), "").unwrap();
    assert_eq!(connect(&broker).drain_numbers("orders"), Vec::from_iter(0..kept));
    let unacked = connect(&broker).drain_numbers("busy");
    assert_eq!(unacked, Vec::from_iter(kept - unacked.len() as u64..kept));
}

#[test]
fn a_write_that_fails_stops_the_broker_and_is_not_confirmed() {
    let data = tempfile::tempdir().unwrap();
    let mut broker = Process::start_after("trap '' XFSZ; ulimit -f 1024", data.path(), "");
    let mut client = broker.connect();
    client.place([]);
    client.bind("orders", "amq.fanout", "").unwrap();
    let (confirmed, sent) = publish_until_it_fails(client, 0, &AtomicU64::new(0));
    broker.daemon.await_output(&format!("cannot write {}", data.path().join("0000000001.log").display()));
    drop(broker);

    let kept = connect(&start(data.path(), "").unwrap()).drain_numbers("orders");
    assert_eq!(kept, Vec::from_iter(0..kept.len() as u64));
    assert!(0 < confirmed && confirmed <= kept.len() as u64 && confirmed < sent, "{confirmed} of {sent} confirmed");
}

#[test]
fn a_torn_tail_is_trimmed_and_nothing_hides_behind_it() {
    let tears: [fn(&std::path::Path, u64); 3] = [
        truncate,
        |path, offset| overwrite(path, offset, &[0; 4096]),
        |path, offset| overwrite(path, offset, &[0xA5; 4096]),
    ];
    let data = tempfile::tempdir().unwrap();
    for (first, tear) in (0..).step_by(10).zip(tears) {
        Process::start(data.path(), "").connect().place(first..first + 3);
        // As a power cut would have left it, had it come while the last message was being written.
        let (path, offset) = locate(data.path(), first + 2);
        tear(&path, offset + 50);
        assert_eq!(ackord_broker::check(data.path()).unwrap().damage, []);
    }
    Process::start(data.path(), "").connect().place([30]);
    assert_eq!(connect(&start(data.path(), "").unwrap()).drain_numbers("orders"), [0, 1, 10, 11, 20, 21, 30]);
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Queue {
    Missing,
    Unbound,
    Bound,
}

/// Change `step` of an endless series that declares, binds, unbinds and deletes, and the state that it leads to.
fn change(step: u64) -> (String, Queue) {
    let (index, phase) = (step / 3, step % 3);
    let last = [Queue::Bound, Queue::Unbound, Queue::Missing][index as usize % 3];
    (format!("queue.{index}"), [Queue::Unbound, Queue::Bound, last][phase as usize])
}

fn apply(client: &mut Client, step: u64) -> io::Result<()> {
    match change(step) {
        (name, _) if step.is_multiple_of(3) => client.declare(&name, table([])).map(drop),
        (name, Queue::Bound) => client.bind(&name, "amq.fanout", ""),
        (name, Queue::Missing) => client.delete(&name),
        (name, Queue::Unbound) => {
            let unbind = queue::Unbind { queue: name.into(), exchange: "amq.fanout".into(), ..Default::default() };
            client.call(AMQPClass::Queue(queue::AMQPMethod::Unbind(unbind))).map(drop)
        }
    }
}

#[test]
fn every_acknowledged_declare_bind_and_delete_survives_a_kill() {
    let (data, done) = (tempfile::tempdir().unwrap(), AtomicU64::new(0));
    for round in 1..=4 {
        let broker = Process::start(data.path(), "segment_bytes = 4096");
        let mut client = broker.connect();
        std::thread::scope(|scope| {
            // Each round starts with the change that the kill left in doubt.
            scope.spawn(|| {
                while apply(&mut client, done.load(Ordering::SeqCst)).is_ok() {
                    done.fetch_add(1, Ordering::SeqCst);
                }
            });
            await_condition("enough is changed", || done.load(Ordering::SeqCst) > 37 * round);
            drop(broker);
        });
    }
    let (broker, done) = (start(data.path(), "").unwrap(), done.into_inner());
    let mut client = connect(&broker);
    client.publish("amq.fanout", "", PERSISTENT, b"probe").unwrap();
    client.await_confirms(0).unwrap();
    for (name, expected) in (0..done).map(change).collect::<BTreeMap<_, _>>() {
        let found = match connect(&broker).count(&name) {
            Ok(0) => Queue::Unbound,
            Ok(_) => Queue::Bound,
            Err(error) if error.to_string().starts_with("NOT_FOUND") => Queue::Missing,
            Err(error) => panic!("{error}"),
        };
        assert!(found == expected || (name.clone(), found) == change(done), "{name} is {found:?}, not {expected:?}");
    }
}

#[test]
fn a_message_that_was_requeued_twice_keeps_its_delivery_count() {
    let data = tempfile::tempdir().unwrap();
    let broker = Process::start(data.path(), "");
    let mut client = broker.connect();
    client.declare("billing", table([("x-queue-type", text("quorum"))])).unwrap();
    client.publish("", "billing", PERSISTENT, &body(1)).unwrap();
    client.await_confirms(0).unwrap();
    client.consume("billing", 1).unwrap();
    let first = client.delivery();
    assert!(!first.redelivered);
    client.send(AMQPClass::Basic(basic::AMQPMethod::Reject(basic::Reject { delivery_tag: first.tag, requeue: true })));
    client.delivery();
    // The close is the second requeue, and is answered once both are on disk.
    client.close().unwrap();
    drop(broker);

    // Once from the log, and once from a checkpoint.
    start(data.path(), "").unwrap().stop().unwrap();
    let [delivery] = &connect(&start(data.path(), "").unwrap()).drain("billing")[..] else { panic!("one message") };
    let headers = Table(Properties::parse(&delivery.properties).unwrap().headers.unwrap());
    assert!(delivery.redelivered);
    assert_eq!(headers.get("x-delivery-count"), Some(Value::Integer(2)));
}

#[test]
fn only_a_kill_makes_waiting_messages_count_as_redelivered() {
    let data = tempfile::tempdir().unwrap();
    Process::start(data.path(), "").connect().place([1]);
    connect(&start(data.path(), "").unwrap()).place([2]);
    let deliveries = connect(&start(data.path(), "").unwrap()).drain("orders");
    assert_eq!(Vec::from_iter(deliveries.iter().map(|delivery| delivery.redelivered)), [true, false]);
}

#[test]
fn rare_field_types_in_arguments_and_headers_survive_a_kill() {
    let rare = table([
        ("void", AMQPValue::Void),
        ("byte", AMQPValue::ShortShortInt(-1)),
        ("unsigned byte", AMQPValue::ShortShortUInt(255)),
        ("short", AMQPValue::ShortInt(-2)),
        ("unsigned short", AMQPValue::ShortUInt(65535)),
        ("unsigned", AMQPValue::LongUInt(u32::MAX)),
        ("float", AMQPValue::Float(0.5)),
        ("double", AMQPValue::Double(-0.25)),
        ("decimal", AMQPValue::DecimalValue(DecimalValue { scale: 2, value: 1999 })),
        ("time", AMQPValue::Timestamp(u64::MAX)),
        ("bytes", AMQPValue::ByteArray(vec![0, 255, 128].into())),
        ("array", AMQPValue::FieldArray(vec![AMQPValue::Void, AMQPValue::FieldTable(table([]))].into())),
    ]);
    let data = tempfile::tempdir().unwrap();
    let broker = Process::start(data.path(), "");
    let mut client = broker.connect();
    client.declare("rare", rare.clone()).unwrap();
    let (queue, exchange) = ("rare".into(), "amq.headers".into());
    let bind = queue::Bind { queue, exchange, arguments: rare.clone(), ..Default::default() };
    client.call(AMQPClass::Queue(queue::AMQPMethod::Bind(bind))).unwrap();
    let (headers, mut properties) = (Table::encode(&rare).unwrap(), Vec::new());
    Properties { headers: Some(&headers), delivery_mode: Some(2), ..Properties::default() }.encode(&mut properties);
    let publish = |client: &mut Client| {
        client.publish("amq.headers", "", &properties, b"").unwrap();
        client.await_confirms(0).unwrap();
    };
    publish(&mut client);
    drop(broker);

    let broker = start(data.path(), "").unwrap();
    let mut client = connect(&broker);
    publish(&mut client);
    assert_eq!(client.declare("rare", rare).unwrap(), 2);
    assert!(client.drain("rare").iter().all(|delivery| delivery.properties == properties));
}
