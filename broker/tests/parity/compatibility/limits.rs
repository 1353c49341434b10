//! The bundled broker's own limits, and clients that misbehave. Through all of it, other clients are served.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::time::Duration;

use amq_protocol::frame::AMQPFrame;
use amq_protocol::protocol::{BasicProperties, basic, channel, connection, exchange, queue, tx};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use crate::brokers::Ackord;
use crate::client::{Channel, Connection, Login, Method, Refused};
use crate::client::{consume, content, durable_queue, encode, eventually, exchange, publish, table};

fn check_served(bystander: &Channel) {
    let queue = bystander.queue(json!({}));
    bystander.put(&queue, "a");
    assert_eq!(bystander.drain(&queue), "a");
}

#[test]
fn the_configured_frame_size_and_channel_count_are_offered() {
    let ackord = Ackord::start(|config| (config.max_frame_bytes, config.max_channels) = (10_000, 7));
    let connection = Connection::dial(ackord.target().port);
    connection.introduce(&Login::default());
    let offer = connection.expect::<connection::Tune>(0).unwrap();
    assert_eq!(
        offer.fields::<connection::Tune>(),
        &connection::Tune { channel_max: 7, frame_max: 10_000, heartbeat: 60 }
    );
}

#[test]
fn a_large_body_is_refused_at_its_header() {
    let ackord = Ackord::start(|config| config.max_message_bytes = 10_000);
    let channel = ackord.target().channel();
    channel.publish("", "", BasicProperties::default(), &"a".repeat(10_000));
    let frames = content(channel.number, publish("", ""), BasicProperties::default(), &[0; 10_001]);
    channel.connection.write(&encode(&frames[..2]));
    channel.answer().closes_channel(406, "message size 10001 is larger than configured max size 10000");
}

#[test]
fn one_connection_cannot_leave_many_large_bodies_unfinished() {
    let ackord = Ackord::start(|config| config.max_message_bytes = 1 << 20);
    let (connection, body) = (ackord.target().connect(), vec![0; 1 << 20]);
    let start_publish = || {
        let channel = connection.channel();
        let frames = content(channel.number, publish("", ""), BasicProperties::default(), &body);
        connection.write(&encode(&frames[..3]));
        (channel, frames)
    };
    let started: Vec<_> = (0..16).map(|_| start_publish()).collect();
    start_publish().0.answer().closes_channel(406, "unfinished messages");
    for (channel, frames) in started {
        connection.write(&encode(&frames[3..]));
        channel.round_trip().unwrap();
    }
}

#[test]
fn a_large_transaction_is_refused() {
    let ackord = Ackord::start(|config| config.max_transaction_bytes = 50_000);
    let channel = ackord.target().connect().channel();
    channel.must(tx::Select {});
    (0..6).for_each(|_| channel.post(publish("", ""), BasicProperties::default(), [0; 10_000]));
    channel.answer().closes_channel(406, "transaction is larger than configured max size 50000");
}

#[test]
fn deep_tables_are_refused_in_headers_and_arguments() {
    let ackord = Ackord::start(|config| config.max_table_depth = 8);
    let nested = |depth| (1..depth).fold(json!({}), |inner, _| json!({"inner": inner}));
    let channel = ackord.target().channel();
    channel.publish("", "", BasicProperties::default().with_headers(table(nested(8))), "");
    channel.post(publish("", ""), BasicProperties::default().with_headers(table(nested(9))), "");
    channel.answer().closes_channel(406, "nested too deeply");
    ackord.target().channel().call(durable_queue("deep", nested(9))).closes_channel(406, "nested too deeply");
}

#[test]
fn a_connection_past_the_limit_is_refused_until_another_ends() {
    let ackord = Ackord::start(|config| config.max_connections = 2);
    let (bystander, other) = (ackord.target().channel(), ackord.target().connect());
    let log_in = || Connection::log_in(ackord.target().port, Login::default());
    log_in().closes_connection(530, "node connection limit (2) is reached");
    check_served(&bystander);
    other.close();
    log_in().unwrap();
}

#[test]
fn a_handshake_that_stalls_is_dropped() {
    let ackord = Ackord::start(|config| config.handshake_timeout = Duration::from_millis(100));
    for greeting in [&b""[..], b"AMQP", b"AMQP\0\0\x09\x01"] {
        let connection = Connection::dial(ackord.target().port);
        connection.write(greeting);
        eventually(|| connection.frame().is_none());
    }
}

#[test]
fn streams_and_amqp_1_0_are_refused() {
    let ackord = Ackord::start(|_| {});
    let stream = durable_queue("log", json!({"x-queue-type": "stream"}));
    ackord.target().channel().call(stream).closes_channel(406, "unsupported queue type 'stream'");
    let (connection, mut answer) = (Connection::dial(ackord.target().port), Vec::new());
    connection.write(b"AMQP\x03\x01\0\0");
    connection.socket().read_to_end(&mut answer).unwrap();
    assert_eq!(answer, b"AMQP\0\0\x09\x01");
}

#[test]
fn a_consumer_that_stops_reading_leaves_the_backlog_to_others() {
    let ackord = Ackord::start(|_| {});
    let (stalled, other) = (ackord.target().channel(), ackord.target().channel());
    let queue = other.queue(json!({}));
    stalled.start(basic::Consume { no_ack: true, ..consume(&queue) });
    // The kernel's buffers take some megabytes first.
    let body = "a".repeat(200_000);
    let backed_up = (0..500).any(|_| {
        other.put(&queue, &body);
        other.inspect(&queue).unwrap().0 >= 10
    });
    assert!(backed_up, "the broker buffered 100 MB for a client that does not read");
    assert!(other.get(&queue, true).is_some());
    while other.inspect(&queue).unwrap().0 > 0 {
        stalled.delivery();
    }
}

#[test]
fn a_client_that_does_not_read_its_returns_is_not_heard() {
    let ackord = Ackord::start(|config| config.max_message_bytes = 100_000);
    let (deaf, bystander) = (ackord.target().channel(), ackord.target().channel());
    let unroutable = basic::Publish { mandatory: true, ..publish("", "nowhere") };
    let wire = encode(&content(deaf.number, unroutable, BasicProperties::default(), &[0; 100_000]));
    let mut socket = deaf.connection.socket();
    socket.set_write_timeout(Some(Duration::from_millis(500))).unwrap();
    assert!((0..1000).any(|_| socket.write_all(&wire).is_err()), "the broker buffered 100 MB of returns");
    check_served(&bystander);
}

/// Frames that a sound client might send on channels 1 and 2.
fn sound_frames() -> Vec<Vec<AMQPFrame>> {
    let arguments = json!({"x-max-length": 2, "x-dead-letter-exchange": "x", "x-message-ttl": 3, "x-max-priority": 2});
    let bind = queue::Bind { queue: "q".into(), exchange: "x".into(), routing_key: "#".into(), ..Default::default() };
    let methods = [
        exchange("x", "topic").wrap(),
        exchange::Delete { exchange: "x".into(), ..Default::default() }.wrap(),
        durable_queue("q", arguments).wrap(),
        durable_queue("q", json!({"x-queue-type": "quorum", "x-single-active-consumer": true})).wrap(),
        queue::Delete::default().wrap(),
        queue::Purge::default().wrap(),
        bind.wrap(),
        consume("q").wrap(),
        basic::Qos { prefetch_count: 1, global: true }.wrap(),
        basic::Get { queue: "q".into(), no_ack: false }.wrap(),
        basic::Ack { delivery_tag: 0, multiple: true }.wrap(),
        basic::Nack { delivery_tag: 0, multiple: true, requeue: false }.wrap(),
        basic::Recover { requeue: true }.wrap(),
        tx::Select {}.wrap(),
        tx::Commit {}.wrap(),
        tx::Rollback {}.wrap(),
    ];
    let headers = table(json!({"CC": ["q"], "BCC": ["q"], "x-death": [{"count": 1, "queue": "q"}]}));
    let properties = BasicProperties::default().with_headers(headers).with_delivery_mode(2).with_priority(1);
    let on_channel = |number| {
        let publishes = ["", "", "x"].map(|name| content(number, publish(name, "q"), properties.clone(), b"body"));
        let reopen = [channel::Close::default().wrap(), channel::Open {}.wrap()];
        let calls = methods.iter().map(std::slice::from_ref).chain([&reopen[..]; 4]);
        let frames = |calls: &[_]| calls.iter().cloned().map(|method| AMQPFrame::Method(number, method)).collect();
        calls.map(frames).chain(publishes).collect::<Vec<_>>()
    };
    [1, 2].into_iter().flat_map(on_channel).collect()
}

#[test]
fn damaged_conversations_harm_nobody_else() {
    let mut ackord = Ackord::start(|_| {});
    let bystander = ackord.target().channel();
    let pieces: Vec<_> = sound_frames().iter().map(|frames| encode(frames)).collect();
    for seed in 0..300 {
        println!("seed {seed}");
        let mut random = StdRng::seed_from_u64(seed);
        let connection = ackord.target().connect();
        let _open = [connection.channel(), connection.channel()];
        let mut wire: Vec<u8> = (0..60).flat_map(|_| pieces.choose(&mut random).unwrap().clone()).collect();
        for _ in 0..random.random_range(0..6) {
            let at = random.random_range(0..wire.len());
            wire[at] = *[0, 1, 255, random.random()].choose(&mut random).unwrap();
        }
        connection.write(&wire);
        let mut socket = connection.socket();
        // Either call fails if the broker has hung up already.
        let _ = socket.shutdown(Shutdown::Write).and_then(|()| socket.read_to_end(&mut Vec::new()));
        bystander.round_trip().unwrap();
    }
    check_served(&bystander);
    ackord.restart();
}
