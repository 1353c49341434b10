//! Where quorum queues differ from classic ones.

use amq_protocol::protocol::{BasicProperties, basic, queue};
use serde_json::{Value, json};

use super::consumers::worker;
use super::dead_letters::{deaths, dying_into};
use crate::brokers::{on_both, unique};
use crate::client::{Refused, consume, durable_queue, eventually};

fn quorum(mut arguments: Value) -> Value {
    arguments["x-queue-type"] = "quorum".into();
    arguments
}

#[test]
fn deliveries_are_counted_up_to_a_limit_of_twenty_by_default() {
    on_both(|broker| {
        for (arguments, limit) in [(json!({}), 20), (json!({"x-delivery-limit": 2}), 2)] {
            let channel = broker.channel();
            let dead = channel.queue(json!({}));
            let queue = channel.queue(dying_into(&dead, quorum(arguments)));
            channel.start(consume(&queue));
            channel.put(&queue, "a");
            for count in 0..=limit {
                let delivery = channel.delivery();
                assert_eq!(delivery.headers()["x-delivery-count"], json!((count > 0).then_some(count)));
                assert_eq!(delivery.redelivered, count > 0);
                channel.requeue(delivery.tag);
            }
            assert_eq!(deaths(&channel.fetch(&dead)), json!([[queue, "delivery_limit", 1]]));
        }
    });
}

#[test]
fn a_limit_of_minus_one_is_none_and_a_lost_connection_counts() {
    on_both(|broker| {
        let channel = broker.channel();
        let queue = channel.queue(quorum(json!({"x-delivery-limit": -1})));
        channel.put(&queue, "a");
        (0..22).for_each(|_| channel.requeue(channel.fetch(&queue).tag));
        drop(broker.channel().fetch(&queue));
        assert_eq!(channel.fetch(&queue).headers()["x-delivery-count"], 23);
    });
}

#[test]
fn requeued_messages_go_first_in_the_order_of_their_return() {
    on_both(|broker| {
        let channel = broker.channel();
        let queue = channel.queue(quorum(json!({})));
        channel.put(&queue, "a b c");
        let held = [channel.fetch(&queue), channel.fetch(&queue)];
        held.iter().rev().for_each(|delivery| channel.requeue(delivery.tag));
        assert_eq!(channel.drain(&queue), "b a c");
    });
}

#[test]
fn two_high_priority_messages_go_for_each_normal_one() {
    on_both(|broker| {
        let channel = broker.channel();
        let queue = channel.queue(quorum(json!({})));
        for priority in [0, 4, 1, 5, 9, 6, 7] {
            channel.publish("", &queue, BasicProperties::default().with_priority(priority), &priority.to_string());
        }
        assert_eq!(channel.drain(&queue), "5 9 0 6 7 4 1");
    });
}

#[test]
fn a_full_queue_overshoots_by_one_and_refuses_until_it_has_drained_a_fifth() {
    on_both(|broker| {
        let channel = broker.channel();
        let queue = channel.queue(quorum(json!({"x-max-length": 5, "x-overflow": "reject-publish"})));
        channel.put(&queue, "a b c d e f");
        for (left, accepted) in [(6, false), (5, false), (4, true)] {
            channel.await_ready(&queue, left);
            assert_eq!(channel.offer(&queue, "g"), [accepted], "with {left} left");
            channel.fetch(&queue);
        }
    });
}

#[test]
fn at_least_once_keeps_a_dead_letter_until_a_queue_takes_it() {
    on_both(|broker| {
        let (channel, dead) = (broker.channel(), unique("queue"));
        let arguments = json!({
            "x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish", "x-max-length": 1
        });
        let queue = channel.queue(dying_into(&dead, quorum(arguments)));
        for word in ["a", "b"] {
            channel.put(&queue, word);
            channel.reject(channel.fetch(&queue).tag);
        }
        assert!(channel.get(&queue, true).is_none());
        channel.await_ready(&queue, 0);
        assert_eq!(channel.offer(&queue, "c"), [false], "kept dead letters count against the limit");

        channel.must(durable_queue(&dead, json!({})));
        let mut bodies = [channel.fetch(&dead).body, channel.fetch(&dead).body];
        bodies.sort();
        assert_eq!(bodies, ["a", "b"]);
        eventually(|| channel.offer(&queue, "c") == [true]);
    });
}

#[test]
fn the_active_consumer_gives_way_to_a_higher_priority_once_it_has_settled() {
    on_both(|broker| {
        let publisher = broker.channel();
        let queue = publisher.queue(quorum(json!({"x-single-active-consumer": true})));
        let (low, _) = worker(broker, &queue, 0, 0);
        publisher.put(&queue, "a");
        low.receives("a");
        let (high, _) = worker(broker, &queue, 0, 1);
        publisher.put(&queue, "b");
        publisher.await_ready(&queue, 1);
        low.ack(1);
        high.receives("b");
    });
}

#[test]
fn among_equals_the_waiting_consumer_with_the_most_room_takes_over() {
    on_both(|broker| {
        let publisher = broker.channel();
        let queue = publisher.queue(quorum(json!({"x-single-active-consumer": true})));
        let [(first, tag), _small, (large, _)] = [1, 1, 2].map(|room| worker(broker, &queue, room, 0));
        first.cancel(&tag);
        publisher.put(&queue, "a");
        large.receives("a");
    });
}

#[test]
fn a_later_global_prefetch_does_not_hold_up_a_consumer() {
    on_both(|broker| {
        let channel = broker.channel();
        let queue = channel.queue(quorum(json!({})));
        channel.start(consume(&queue));
        channel.must(basic::Qos { prefetch_count: 1, global: true });
        channel.put(&queue, "a b");
        channel.receives("a b");
    });
}

#[test]
fn what_quorum_queues_lack_is_refused() {
    on_both(|broker| {
        let plain = durable_queue(&unique("queue"), quorum(json!({})));
        for (declare, words) in [
            (queue::Declare { durable: false, ..plain.clone() }, "invalid property 'non-durable'"),
            (queue::Declare { exclusive: true, ..plain.clone() }, "invalid property 'exclusive-owner'"),
            (queue::Declare { auto_delete: true, ..plain.clone() }, "invalid property 'auto-delete'"),
            (queue::Declare { queue: "".into(), ..plain }, "Cannot declare a server-named queue"),
            (durable_queue("ranked", quorum(json!({"x-max-priority": 5}))), "of queue type rabbit_quorum_queue"),
        ] {
            broker.channel().call(declare).closes_channel(406, words);
        }

        let queue = broker.channel().queue(quorum(json!({"x-single-active-consumer": true})));
        let get = basic::Get { queue: queue.as_str().into(), no_ack: true };
        broker.channel().call(get).closes_channel(405, "basic.get operations are not supported by");
        let channel = broker.channel();
        channel.must(basic::Qos { prefetch_count: 1, global: true });
        channel.call(consume(&queue)).closes_connection(540, "does not support global qos");
        for (if_unused, words) in [(true, "if-unused flag set are not supported"), (false, "if-empty flag set")] {
            let delete = queue::Delete { queue: queue.as_str().into(), if_unused, if_empty: !if_unused, nowait: false };
            broker.channel().call(delete).closes_connection(540, words);
        }
    });
}
