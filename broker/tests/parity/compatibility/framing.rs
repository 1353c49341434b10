//! Frames and content: what passes through untouched, and what is refused.

use std::collections::BTreeMap;
use std::io::Read;

use amq_protocol::frame::AMQPFrame;
use amq_protocol::protocol::{BasicProperties, basic};
use amq_protocol::types::{AMQPValue, DecimalValue, FieldTable};
use serde_json::json;

use crate::brokers::on_both;
use crate::client::{Connection, Method, Refused, content, encode, publish, table};

fn every_field_type() -> FieldTable {
    let mut values = vec![
        AMQPValue::Boolean(true),
        AMQPValue::ShortShortInt(-8),
        AMQPValue::ShortShortUInt(200),
        AMQPValue::ShortInt(-1600),
        AMQPValue::ShortUInt(60_000),
        AMQPValue::LongInt(i32::MIN),
        AMQPValue::LongUInt(u32::MAX),
        AMQPValue::LongLongInt(i64::MIN),
        AMQPValue::Float(1.5),
        AMQPValue::Double(-2.25e100),
        AMQPValue::DecimalValue(DecimalValue { scale: 2, value: 1999 }),
        AMQPValue::LongString(b"any \xFF\0 bytes".to_vec().into()),
        AMQPValue::Timestamp(1_700_000_000),
        AMQPValue::ByteArray(vec![0, 1, 255].into()),
        AMQPValue::Void,
        AMQPValue::FieldTable(table(json!({"inner": {"größe": [1, []]}}))),
    ];
    values.push(AMQPValue::FieldArray(values.clone().into()));
    let named = values.into_iter().map(|value| (format!("{:?}", value.get_type()).into(), value));
    named.collect::<BTreeMap<_, _>>().into()
}

#[test]
fn every_property_and_field_type_passes_through() {
    let full = BasicProperties::default()
        .with_content_type("application/json".into())
        .with_content_encoding("gzip".into())
        .with_headers(every_field_type())
        .with_delivery_mode(2)
        .with_priority(3)
        .with_correlation_id("c".repeat(255).into())
        .with_reply_to("answers".into())
        .with_expiration("3600000".into())
        .with_message_id("bestellung-ü".into())
        .with_timestamp(1_700_000_001)
        .with_type("order.placed".into())
        .with_user_id("guest".into())
        .with_app_id("".into())
        .with_cluster_id("west".into());
    on_both(|broker| {
        let channel = broker.channel();
        for kind in ["classic", "quorum"] {
            let queue = channel.queue(json!({"x-queue-type": kind}));
            let empty_headers = BasicProperties::default().with_headers(FieldTable::default());
            for properties in [full.clone(), BasicProperties::default(), empty_headers] {
                channel.publish("", &queue, properties.clone(), "body");
                assert_eq!(channel.fetch(&queue).properties, properties);
            }
        }
    });
}

#[test]
fn bodies_of_any_size_arrive_whole() {
    on_both(|broker| {
        let channel = broker.channel();
        let queue = channel.queue(json!({}));
        for size in [0, 1, 8184, 8185, 2 * 8184, 300_000] {
            let body: String = ('a'..='w').cycle().take(size).collect();
            channel.publish("", &queue, BasicProperties::default().with_delivery_mode(2), &body);
            assert!(channel.fetch(&queue).body == body, "a body of {size} bytes changed");
        }
    });
}

#[test]
fn frames_of_two_channels_may_interleave_and_arrive_in_pieces() {
    on_both(|broker| {
        let connection = broker.connect();
        let channels = [connection.channel(), connection.channel()];
        let queues = channels.each_ref().map(|channel| channel.queue(json!({})));
        let bodies = ["a".repeat(20_000), "b".repeat(20_000)];
        let [first, second] = [0, 1].map(|index| {
            let method = publish("", &queues[index]);
            content(channels[index].number, method, BasicProperties::default(), bodies[index].as_bytes())
        });
        let mixed: Vec<_> = first.into_iter().zip(second).flat_map(|(a, b)| [a, AMQPFrame::Heartbeat, b]).collect();
        encode(&mixed).chunks(333).for_each(|piece| connection.write(piece));
        for (queue, body) in queues.iter().zip(bodies) {
            assert!(channels[0].fetch(queue).body == body);
        }
    });
}

#[test]
fn broken_framing_closes_the_connection() {
    let frames = content(1, publish("", ""), BasicProperties::default(), b"body");
    let [method, header, body] = [0, 1, 2].map(|index| encode(&frames[index..=index]));
    let qos = encode(&[AMQPFrame::Method(1, basic::Qos::default().wrap())]);
    let long_body = encode(&[AMQPFrame::Body(1, b"a longer body".into())]);
    let cases: [(&[&[u8]], u16, &str); 9] = [
        (&[&header], 505, "expected method frame, got non method frame"),
        (&[&body], 505, "expected method frame, got non method frame"),
        (&[&method, &qos], 505, "expected content header for class 60"),
        (&[&method, &header, &qos], 505, "expected content body"),
        (&[&method, &header, &long_body, &qos], 0, ""),
        (&[b"\x08\0\x01\0\0\0\0\xCE"], 505, "type 8"),
        (&[b"\x09\0\x01\0\0\0\0\xCE"], 501, "unknown_frame"),
        (&[b"\x08\0\0\0\0\0\0\x00"], 501, "invalid_frame_end_marker"),
        (&[b"\x03\0\x01\0\x01\0\0!"], 501, "frame_too_large"),
    ];
    on_both(|broker| {
        let bystander = broker.channel();
        for (parts, code, words) in cases {
            let channel = broker.channel();
            channel.connection.write(&parts.concat());
            match code {
                // RabbitMQ notices a long body only at the next method.
                0 => assert!(channel.answer().refusal().ends_connection),
                _ => channel.answer().closes_connection(code, words),
            }
        }
        bystander.round_trip().unwrap();
    });
}

#[test]
fn a_body_past_the_limit_closes_the_channel() {
    on_both(|broker| {
        let channel = broker.channel();
        channel.post(publish("", ""), BasicProperties::default(), vec![0; (16 << 20) + 1]);
        channel.answer().closes_channel(406, "message size 16777217 is larger than configured max size 16777216");
        channel.connection.channel().round_trip().unwrap();
    });
}

#[test]
fn another_protocol_is_answered_with_a_header_and_dropped() {
    on_both(|broker| {
        for greeting in [b"AMQP\0\x01\0\0", b"GET / HT", b"AMQP\0\0\x09\x02"] {
            let connection = Connection::dial(broker.port);
            connection.write(greeting);
            let mut answer = [0; 8];
            connection.socket().read_exact(&mut answer).unwrap();
            assert!(answer.starts_with(b"AMQP"), "{answer:?}");
            assert_eq!(connection.frame(), None);
        }
    });
}
