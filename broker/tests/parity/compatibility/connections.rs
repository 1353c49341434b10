//! Logging in, tuning, heartbeats, alarms, and what an error closes.

use std::time::{Duration, Instant};

use amq_protocol::frame::AMQPFrame;
use amq_protocol::protocol::{BasicProperties, basic, channel, connection, tx};
use amq_protocol::types::generation::gen_field_table;
use serde_json::json;

use crate::brokers::{Ackord, Target, on_both, with_all_of_rabbitmq, with_both};
use crate::client::{Channel, Connection, Login, Refused, consume, encode, eventually, json, publish, table};

fn tuned(channel_max: u16, frame_max: u32, heartbeat: u16) -> Login {
    Login { tune: connection::TuneOk { channel_max, frame_max, heartbeat }, ..Login::default() }
}

#[test]
fn the_greeting_differs_from_rabbitmqs_only_in_the_product() {
    with_both(|ackord, rabbitmq| {
        let [ours, theirs] = [ackord, rabbitmq].map(|broker| {
            let connection = Connection::dial(broker.port);
            let start = connection.introduce(&Login::default());
            let tune = connection.expect::<connection::Tune>(0).unwrap();
            let (properties, mechanisms) = (json(&start.server_properties), start.mechanisms.to_string());
            assert!(["PLAIN", "AMQPLAIN"].iter().all(|name| mechanisms.split(' ').any(|offered| offered == *name)));
            let version = (start.version_major, start.version_minor);
            (properties["product"].clone(), (properties["capabilities"].clone(), version, start.locales, tune))
        });
        assert_eq!((ours.0, theirs.0), (json!("Ackord"), json!("RabbitMQ")));
        assert_eq!(ours.1, theirs.1);
    });
}

#[test]
fn amqplain_logs_in() {
    on_both(|broker| {
        let log_in = |password| {
            let fields = table(json!({"LOGIN": "guest", "PASSWORD": password}));
            let response = gen_field_table(&fields)(Vec::new().into()).unwrap().write.split_off(4);
            Connection::log_in(broker.port, Login { mechanism: "AMQPLAIN", response, ..Login::default() })
        };
        log_in("guest").unwrap().channel().round_trip().unwrap();
        log_in("other").closes_connection(403, "Login was refused using authentication mechanism AMQPLAIN");
    });
}

#[test]
fn a_failed_login_is_explained_only_to_a_client_that_asks() {
    on_both(|broker| {
        let wrong = || Login { response: b"\0guest\0other".into(), ..Login::default() };
        Connection::log_in(broker.port, wrong()).closes_connection(403, "ACCESS_REFUSED - Login was refused");
        let connection = Connection::dial(broker.port);
        connection.introduce(&Login { capabilities: json!({}), ..wrong() });
        assert_eq!(connection.frame(), None);
    });
}

#[test]
fn an_unknown_virtual_host_is_refused() {
    on_both(|broker| {
        let login = Login { host: "nowhere", ..Login::default() };
        Connection::log_in(broker.port, login).closes_connection(530, "vhost nowhere not found");
    });
}

#[test]
fn tuning_outside_the_offer_is_refused_and_only_ackord_says_why() {
    let cases = [
        ((10, 4096), "frame_max = 4096 is lower than the minimum allowed value (8192)"),
        ((10, 131_073), "frame_max = 131073 is higher than the maximum allowed value (131072)"),
        ((10, 0), "frame_max = 0 (no limit) is higher"),
        ((0, 8192), "channel_max = 0 (no limit) is higher than the maximum allowed value (2047)"),
    ];
    with_both(|ackord, rabbitmq| {
        let attempts = cases.map(|((channels, frame), words)| {
            let login = || tuned(channels, frame, 0);
            Connection::log_in(ackord.port, login()).closes_connection(530, words);
            let connection = Connection::dial(rabbitmq.port);
            connection.introduce(&login());
            connection.expect::<connection::Tune>(0).unwrap();
            connection.send(0, login().tune);
            connection.send(0, connection::Open { virtual_host: "/".into() });
            connection
        });
        assert!(attempts.iter().all(|connection| connection.frame().is_none()));
    });
}

#[test]
fn no_more_channels_open_than_were_agreed() {
    on_both(|broker| {
        let connection = Connection::log_in(broker.port, tuned(2, 8192, 0)).unwrap();
        let _open = [connection.channel(), connection.channel()];
        Channel::open(&connection, 3).closes_connection(530, "has reached the negotiated channel_max (2)");
    });
}

#[test]
fn heartbeats_go_both_ways_and_silence_ends_the_connection() {
    on_both(|broker| {
        let connection = Connection::log_in(broker.port, tuned(10, 8192, 2)).unwrap();
        let started = Instant::now();
        // Either broker gives up on a silent client within three intervals.
        while started.elapsed() < Duration::from_millis(6200) {
            assert_eq!(connection.frame(), Some(AMQPFrame::Heartbeat));
            connection.write(&encode(&[AMQPFrame::Heartbeat]));
        }
        connection.channel().round_trip().unwrap();

        let silent = Connection::log_in(broker.port, tuned(10, 8192, 1)).unwrap();
        eventually(|| silent.frame().is_none());
    });
}

#[test]
fn a_secret_can_be_updated() {
    on_both(|broker| {
        let connection = broker.connect();
        connection.send(0, connection::UpdateSecret { new_secret: "guest".into(), reason: "renewed".into() });
        connection.expect::<connection::UpdateSecretOk>(0).unwrap();
        connection.close();
    });
}

#[test]
fn a_channel_error_leaves_other_channels_alone_and_frees_the_number() {
    on_both(|broker| {
        let connection = broker.connect();
        let (failing, other) = (connection.channel(), connection.channel());
        let refusal = failing.inspect("missing").refusal();
        assert_eq!(refusal.text, "NOT_FOUND - no queue 'missing' in vhost '/'");
        assert_eq!((refusal.code, refusal.culprit, refusal.ends_connection), (404, (50, 10), false));
        other.round_trip().unwrap();
        Channel::open(&connection, failing.number).unwrap().round_trip().unwrap();
    });
}

#[test]
fn misuse_of_the_protocol_closes_the_connection() {
    on_both(|broker| {
        broker.channel().call(channel::Open {}).closes_connection(504, "second 'channel.open' seen");
        broker.channel().call(channel::Flow { active: false }).closes_connection(540, "active=false");
        broker.channel().call(basic::Recover { requeue: false }).closes_connection(540, "requeue=false");

        let channel = broker.channel();
        channel.post(basic::Publish { immediate: true, ..publish("", "") }, BasicProperties::default(), "");
        channel.answer().closes_connection(540, "immediate=true");

        let connection = broker.connect();
        connection.send(7, basic::Qos::default());
        connection.failure().closes_connection(504, "expected 'channel.open'");

        let connection = broker.connect();
        let select_on_channel_zero = b"\x01\0\0\0\0\0\x04\0\x5A\0\x0A\xCE";
        connection.write(select_on_channel_zero);
        connection.failure().closes_connection(504, "unexpected method in connection state running");
    });
}

/// `raise` starts an alarm, and returns what ends it.
fn check_blocking<'a>(broker: Target, raise: impl FnOnce() -> Box<dyn FnOnce() + 'a>) {
    let (publisher, consumer) = (broker.channel(), broker.channel());
    let queue = publisher.queue(json!({}));
    publisher.put(&queue, "before");
    let clear = raise();
    // The alarm takes a moment to reach a connection, which learns of it only by publishing.
    let blocked = loop {
        publisher.post(publish("", "nowhere"), BasicProperties::default(), "");
        match publisher.connection.frame().unwrap() {
            AMQPFrame::Method(0, blocked) => break blocked,
            _ => std::thread::yield_now(),
        }
    };
    assert!(format!("{blocked:?}").contains("low on memory"), "{blocked:?}");
    publisher.post(publish("", &queue), BasicProperties::default(), "after");

    consumer.start(consume(&queue));
    consumer.receives("before");
    consumer.ack(1);
    consumer.round_trip().unwrap();
    clear();
    publisher.connection.expect::<connection::Unblocked>(0).unwrap();
    consumer.receives("after");
}

#[test]
fn an_alarm_blocks_publishers_but_not_consumers_on_ackord() {
    let ackord = Ackord::start(|config| config.max_memory_bytes = 100_000);
    check_blocking(ackord.target(), || {
        let hoarder = ackord.target().connect().channel();
        hoarder.must(tx::Select {});
        hoarder.post(publish("", ""), BasicProperties::default(), vec![0; 200_000]);
        hoarder.round_trip().unwrap();
        Box::new(move || drop(hoarder.must(tx::Rollback {})))
    });
}

#[test]
fn an_alarm_blocks_publishers_but_not_consumers_on_rabbitmq() {
    with_all_of_rabbitmq(|broker, rabbitmq| {
        check_blocking(broker, || {
            rabbitmq.ctl(&["set_vm_memory_high_watermark", "absolute", "1MB"]);
            Box::new(|| drop(rabbitmq.ctl(&["set_vm_memory_high_watermark", "0.6"])))
        });
    });
}
