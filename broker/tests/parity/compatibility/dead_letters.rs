//! Dead-lettering, its history in `x-death`, and cycles.

use amq_protocol::protocol::{BasicProperties, basic, queue};
use serde_json::{Value, json};

use crate::brokers::{on_both, unique};
use crate::client::{Channel, Delivery, consume, durable_queue, table};

/// `arguments`, and those that send dead letters to a queue.
pub fn dying_into(target: &str, mut arguments: Value) -> Value {
    arguments["x-dead-letter-exchange"] = "".into();
    arguments["x-dead-letter-routing-key"] = target.into();
    arguments
}

/// The queue, reason and count of each entry in `x-death`.
pub fn deaths(letter: &Delivery) -> Value {
    let history = &letter.headers()["x-death"];
    history.as_array().unwrap().iter().map(|death| json!([death["queue"], death["reason"], death["count"]])).collect()
}

fn reject_next(channel: &Channel, queue: &str) {
    channel.reject(channel.fetch(queue).tag);
}

#[test]
fn a_dead_letter_says_where_and_why_it_died() {
    on_both(|broker| {
        let channel = broker.channel();
        let (source, graveyard) = (channel.exchange("fanout"), channel.exchange("direct"));
        let [dead, copy, blind] = ["key", "copy", "blind"].map(|key| channel.subscribe(&graveyard, key, json!({})));
        let queue = channel.queue(json!({"x-dead-letter-exchange": graveyard}));
        channel.must(queue::Bind { exchange: source.as_str().into(), ..Default::default() });
        let headers = table(json!({"own": 1, "CC": ["copy"], "BCC": ["blind"]}));
        let properties = BasicProperties::default().with_headers(headers).with_expiration("3600000".into());
        channel.publish(&source, "key", properties, "a");
        reject_next(&channel, &queue);

        let letter = channel.fetch(&dead);
        assert_eq!((&letter.exchange, &*letter.key, letter.redelivered), (&graveyard, "key", false));
        assert_eq!(letter.properties.expiration(), &None);
        let death = json!({
            "count": 1, "reason": "rejected", "queue": queue, "time": "Timestamp", "exchange": source,
            "routing-keys": ["key", "copy"], "original-expiration": "3600000"
        });
        let expected = json!({
            "own": 1, "CC": ["copy"], "x-death": [death],
            "x-first-death-queue": queue, "x-first-death-reason": "rejected", "x-first-death-exchange": source,
            "x-last-death-queue": queue, "x-last-death-reason": "rejected", "x-last-death-exchange": source,
        });
        for headers in [letter.headers(), channel.fetch(&copy).headers(), channel.fetch(&blind).headers()] {
            assert_eq!(headers, expected);
        }
    });
}

#[test]
fn expiry_and_overflow_have_reasons_of_their_own() {
    on_both(|broker| {
        let channel = broker.channel();
        let dead = channel.queue(json!({}));
        for kind in ["classic", "quorum"] {
            for (argument, value, reason) in [("x-message-ttl", 10, "expired"), ("x-max-length", 0, "maxlen")] {
                let queue = channel.queue(dying_into(&dead, json!({"x-queue-type": kind, argument: value})));
                channel.put(&queue, "a");
                let letter = channel.fetch(&dead);
                assert_eq!((deaths(&letter), &letter.key), (json!([[queue, reason, 1]]), &dead));
            }
        }
    });
}

#[test]
fn a_retry_loop_is_counted_and_is_no_cycle() {
    on_both(|broker| {
        let (channel, work) = (broker.channel(), unique("queue"));
        let wait = channel.queue(dying_into(&work, json!({"x-message-ttl": 5})));
        channel.must(durable_queue(&work, dying_into(&wait, json!({}))));
        channel.start(consume(&work));
        channel.put(&work, "a");
        (0..5).for_each(|_| channel.reject(channel.delivery().tag));
        let letter = channel.delivery();
        assert_eq!(deaths(&letter), json!([[wait, "expired", 5], [work, "rejected", 5]]));
        let headers = letter.headers();
        assert_eq!([&headers["x-first-death-reason"], &headers["x-last-death-reason"]], ["rejected", "expired"]);
    });
}

#[test]
fn a_cycle_without_a_rejection_drops_the_message() {
    on_both(|broker| {
        let channel = broker.channel();
        let graveyard = channel.exchange("fanout");
        let witness = channel.subscribe(&graveyard, "", json!({}));
        let queue = channel.queue(json!({"x-dead-letter-exchange": graveyard, "x-max-length": 1}));
        channel.must(queue::Bind { exchange: graveyard.into(), ..Default::default() });
        channel.put(&queue, "a b c");
        channel.await_ready(&witness, 2);
        assert_eq!([channel.drain(&queue), channel.drain(&witness)], ["c", "a b"]);
    });
}

#[test]
fn a_republished_history_is_not_continued() {
    on_both(|broker| {
        let channel = broker.channel();
        let dead = channel.queue(json!({}));
        let queue = channel.queue(dying_into(&dead, json!({})));
        let mut properties = BasicProperties::default();
        for _ in 0..2 {
            channel.publish("", &queue, properties, "a");
            reject_next(&channel, &queue);
            let letter = channel.fetch(&dead);
            assert_eq!(deaths(&letter), json!([[queue, "rejected", 1]]));
            properties = letter.properties;
        }
    });
}

#[test]
fn a_full_queue_passes_on_the_dead_letters_that_it_refuses() {
    on_both(|broker| {
        let channel = broker.channel();
        let full = || json!({"x-max-length": 0, "x-overflow": "reject-publish-dlx"});
        let last = channel.queue(json!({}));
        let second = channel.queue(dying_into(&last, full()));
        let first = channel.queue(dying_into(&second, full()));
        assert_eq!(channel.offer(&first, "a"), [false]);
        assert_eq!(deaths(&channel.fetch(&last)), json!([[second, "maxlen", 1], [first, "maxlen", 1]]));
    });
}

#[test]
fn a_burst_of_dead_letters_passes_through_a_short_queue_whose_consumer_has_room() {
    on_both(|broker| {
        let channel = broker.channel();
        let dead = channel.queue(json!({"x-max-length": 1, "x-overflow": "reject-publish"}));
        let queue = channel.queue(dying_into(&dead, json!({})));
        channel.put(&queue, "a b c");
        channel.start(consume(&queue));
        channel.receives("a b c");
        channel.start(consume(&dead));
        channel.send(basic::Nack { delivery_tag: 0, multiple: true, requeue: false });
        channel.receives("a b c");
        channel.ack(4);
        channel.round_trip().expect("the nack left alone what it caused to be delivered");
    });
}

#[test]
fn a_missing_dead_letter_exchange_drops_the_message_quietly() {
    on_both(|broker| {
        let channel = broker.channel();
        let queue = channel.queue(json!({"x-dead-letter-exchange": "missing"}));
        channel.put(&queue, "a b");
        reject_next(&channel, &queue);
        assert_eq!(channel.drain(&queue), "b");
    });
}
