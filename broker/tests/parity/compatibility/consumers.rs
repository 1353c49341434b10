//! Consumers' tags, priorities, exclusivity, cancelling and timeout.

use amq_protocol::protocol::{basic, queue};
use serde_json::json;

use crate::brokers::{Target, on_both};
use crate::client::{Channel, Connection, Login, Refused, consume, table};

/// A consumer on a connection of its own, and its tag.
pub fn worker(broker: Target, queue: &str, prefetch: u16, priority: i32) -> (Channel, String) {
    let channel = broker.channel();
    channel.prefetch(prefetch);
    let tag = channel.start(basic::Consume { arguments: table(json!({"x-priority": priority})), ..consume(queue) });
    (channel, tag)
}

#[test]
fn tags_are_generated_and_cannot_be_used_twice() {
    on_both(|broker| {
        let channel = broker.channel();
        let queue = channel.queue(json!({}));
        let tag = channel.start(basic::Consume { arguments: table(json!({"x-unknown": 1})), ..consume(&queue) });
        assert!(tag.starts_with("amq.ctag-"), "{tag}");
        channel.put(&queue, "a");
        assert_eq!(channel.delivery().consumer, tag);
        channel.cancel("unknown");
        let again = basic::Consume { consumer_tag: tag.into(), ..consume(&queue) };
        channel.call(again).closes_connection(530, "attempt to reuse consumer tag");
    });
}

#[test]
fn a_cancelled_consumer_gets_no_more_and_can_still_ack() {
    on_both(|broker| {
        let publisher = broker.channel();
        let queue = publisher.queue(json!({}));
        let (channel, tag) = worker(broker, &queue, 0, 0);
        publisher.put(&queue, "a");
        channel.receives("a");
        channel.cancel(&tag);
        publisher.put(&queue, "b");
        channel.ack(1);
        channel.close();
        assert_eq!(publisher.drain(&queue), "b");
    });
}

#[test]
fn a_higher_priority_is_served_while_it_has_room() {
    on_both(|broker| {
        for kind in ["classic", "quorum"] {
            let publisher = broker.channel();
            let queue = publisher.queue(json!({"x-queue-type": kind}));
            let [(low, _), (high, _)] =
                [(0, -1), (2, 5)].map(|(room, priority)| worker(broker, &queue, room, priority));
            publisher.put(&queue, "a b c d");
            high.receives("a b");
            low.receives("c d");
        }
    });
}

#[test]
fn an_exclusive_consumer_is_alone() {
    on_both(|broker| {
        let channel = broker.channel();
        let queue = channel.queue(json!({}));
        let exclusive = basic::Consume { exclusive: true, ..consume(&queue) };
        let tag = channel.start(exclusive.clone());
        broker.channel().call(consume(&queue)).closes_channel(403, "in exclusive use");
        channel.cancel(&tag);
        channel.start(consume(&queue));
        broker.channel().call(exclusive).closes_channel(403, "in exclusive use");
    });
}

#[test]
fn a_single_active_consumer_gets_everything_until_it_goes() {
    on_both(|broker| {
        for kind in ["classic", "quorum"] {
            let publisher = broker.channel();
            let queue = publisher.queue(json!({"x-queue-type": kind, "x-single-active-consumer": true}));
            let [(first, _), (second, tag), (third, _)] = [2; 3].map(|room| worker(broker, &queue, room, 0));
            publisher.put(&queue, "a b c");
            first.receives("a b");
            publisher.await_ready(&queue, 1);
            drop(first);
            second.receives("a b");
            second.cancel(&tag);
            third.receives("c");
        }
    });
}

#[test]
fn deleting_a_queue_cancels_its_consumers_if_they_asked_to_be_told() {
    on_both(|broker| {
        for kind in ["classic", "quorum"] {
            let queue = broker.channel().queue(json!({"x-queue-type": kind}));
            let login = Login { capabilities: json!({}), ..Login::default() };
            let untold = Connection::log_in(broker.port, login).unwrap().channel();
            untold.start(consume(&queue));
            let (channel, tag) = worker(broker, &queue, 0, 0);
            broker.channel().must(queue::Delete { queue: queue.into(), ..Default::default() });
            assert_eq!(channel.expect::<basic::Cancel>().fields::<basic::Cancel>().consumer_tag.as_str(), tag);
            untold.round_trip().unwrap();
            assert_eq!(untold.connection.take_rest(), []);
        }
    });
}

#[test]
fn a_delivery_that_stays_unacked_too_long_closes_the_channel() {
    on_both(|broker| {
        for kind in ["classic", "quorum"] {
            let publisher = broker.channel();
            let queue = publisher.queue(json!({"x-queue-type": kind, "x-consumer-timeout": 100}));
            let (channel, _) = worker(broker, &queue, 0, 0);
            publisher.put(&queue, "a");
            let words = "delivery acknowledgement on channel 1 timed out. Timeout value used: 100 ms";
            channel.answer().closes_channel(406, words);
            assert!(publisher.fetch(&queue).redelivered);
        }
    });
}
