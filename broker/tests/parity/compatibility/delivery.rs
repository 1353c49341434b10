//! Who gets which message, and acks, nacks and requeues.

use amq_protocol::protocol::basic;
use serde_json::json;

use super::consumers::worker;
use crate::brokers::on_both;
use crate::client::{Refused, consume};

const KINDS: [&str; 2] = ["classic", "quorum"];

#[test]
fn consumers_take_turns() {
    on_both(|broker| {
        for kind in KINDS {
            let publisher = broker.channel();
            let queue = publisher.queue(json!({"x-queue-type": kind}));
            let workers = [0; 3].map(|room| worker(broker, &queue, room, 0).0);
            publisher.put(&queue, "a b c d e f g");
            workers.iter().zip(["a d g", "b e", "c f"]).for_each(|(worker, words)| worker.receives(words));
        }
    });
}

#[test]
fn under_prefetch_work_goes_to_whoever_acks() {
    on_both(|broker| {
        for kind in KINDS {
            let publisher = broker.channel();
            let queue = publisher.queue(json!({"x-queue-type": kind}));
            let [slow, fast] = [1; 2].map(|room| worker(broker, &queue, room, 0).0);
            publisher.put(&queue, "a b c d e");
            for (tag, word) in (1..).zip(["b", "c"]) {
                fast.receives(word);
                fast.ack(tag);
            }
            fast.receives("d");
            slow.receives("a");
            publisher.await_ready(&queue, 1);
            slow.ack(1);
            slow.receives("e");
        }
    });
}

#[test]
fn setting_a_prefetch_gives_a_full_consumer_no_earlier_turn() {
    on_both(|broker| {
        let publisher = broker.channel();
        let queue = publisher.queue(json!({"x-queue-type": "quorum"}));
        let (full, _) = worker(broker, &queue, 1, 0);
        publisher.put(&queue, "a");
        full.receives("a");
        full.prefetch(1);
        let (other, _) = worker(broker, &queue, 0, 0);
        full.requeue(1);
        other.receives("a");
    });
}

#[test]
fn a_prefetch_is_fixed_when_its_consumer_starts() {
    on_both(|broker| {
        let channel = broker.channel();
        let queues = [1, 2].map(|room| {
            let queue = channel.queue(json!({}));
            channel.prefetch(room);
            channel.start(consume(&queue));
            queue
        });
        channel.prefetch(0);
        queues.iter().for_each(|queue| channel.put(queue, "a b c d"));
        assert_eq!(queues.map(|queue| channel.inspect(&queue).unwrap().0), [3, 2]);
    });
}

#[test]
fn a_global_prefetch_is_shared_by_the_channel_and_can_change() {
    on_both(|broker| {
        let channel = broker.channel();
        let [first, second] = [(); 2].map(|()| channel.queue(json!({})));
        channel.must(basic::Qos { prefetch_count: 3, global: true });
        channel.start(consume(&first));
        channel.start(consume(&second));
        channel.put(&first, "a b");
        channel.receives("a b");
        channel.put(&second, "c d e f");
        channel.receives("c");
        channel.await_ready(&second, 3);
        channel.ack(1);
        channel.receives("d");
        channel.must(basic::Qos { prefetch_count: 4, global: true });
        channel.receives("e");
        channel.await_ready(&second, 1);
    });
}

#[test]
fn without_acks_there_is_no_prefetch_and_no_redelivery() {
    on_both(|broker| {
        let channel = broker.channel();
        let queue = channel.queue(json!({}));
        channel.put(&queue, "a b c");
        channel.prefetch(1);
        channel.start(basic::Consume { no_ack: true, ..consume(&queue) });
        channel.receives("a b c");
        channel.close();
        assert_eq!(broker.channel().drain(&queue), "");
    });
}

#[test]
fn a_get_says_how_many_are_left_and_shares_the_channels_tags() {
    on_both(|broker| {
        for kind in KINDS {
            let channel = broker.channel();
            let queue = channel.queue(json!({"x-queue-type": kind}));
            channel.put(&queue, "a b c");
            for expected in [(1, 2), (2, 1)] {
                let got = channel.must(basic::Get { queue: queue.as_str().into(), no_ack: true });
                let got = got.fields::<basic::GetOk>();
                assert_eq!((got.delivery_tag, got.message_count), expected);
            }
            channel.start(consume(&queue));
            assert_eq!(channel.delivery().tag, 3);
        }
    });
}

#[test]
fn multiple_settles_all_up_to_a_tag_and_zero_means_all() {
    on_both(|broker| {
        for kind in KINDS {
            let channel = broker.channel();
            let queue = channel.queue(json!({"x-queue-type": kind}));
            channel.put(&queue, "a b c d e f g");
            let tag = channel.start(consume(&queue));
            channel.receives("a b c d e f g");
            channel.cancel(&tag);
            channel.ack(6);
            channel.send(basic::Ack { delivery_tag: 2, multiple: true });
            channel.send(basic::Nack { delivery_tag: 4, multiple: true, requeue: false });
            channel.send(basic::Nack { delivery_tag: 0, multiple: true, requeue: true });
            channel.await_ready(&queue, 2);
            assert_eq!(channel.drain(&queue), "e g");
        }
    });
}

#[test]
fn a_requeued_message_keeps_its_place_and_is_flagged() {
    on_both(|broker| {
        let channel = broker.channel();
        let queue = channel.queue(json!({}));
        channel.put(&queue, "a b c d");
        let held = [(); 3].map(|()| channel.fetch(&queue));
        assert!(held.iter().all(|delivery| !delivery.redelivered));
        [2, 0, 1].into_iter().for_each(|index| channel.requeue(held[index].tag));
        for expected in [("a", true), ("b", true), ("c", true), ("d", false)] {
            let delivery = channel.fetch(&queue);
            assert_eq!((&*delivery.body, delivery.redelivered), expected);
        }
    });
}

#[test]
fn recovering_or_closing_gives_back_all_that_is_unacked() {
    on_both(|broker| {
        for kind in KINDS {
            let publisher = broker.channel();
            let queue = publisher.queue(json!({"x-queue-type": kind}));
            publisher.put(&queue, "a b");
            let (channel, _) = worker(broker, &queue, 0, 0);
            channel.receives("a b");
            channel.must(basic::Recover { requeue: true });
            let again = [channel.delivery(), channel.delivery()];
            let again = again.each_ref().map(|delivery| (&*delivery.body, delivery.tag, delivery.redelivered));
            assert_eq!(again, [("a", 3, true), ("b", 4, true)]);
            channel.close();
            publisher.await_ready(&queue, 2);
            assert_eq!(publisher.drain(&queue), "a b");
        }
    });
}

#[test]
fn an_unknown_or_settled_tag_closes_the_channel_and_settles_nothing() {
    on_both(|broker| {
        let queue = broker.channel().queue(json!({}));
        broker.channel().put(&queue, "a b");
        let channel = broker.channel();
        channel.ack(channel.fetch(&queue).tag);
        channel.ack(1);
        channel.answer().closes_channel(406, "unknown delivery tag 1");

        let channel = broker.channel();
        channel.fetch(&queue);
        channel.call(basic::Ack { delivery_tag: 9, multiple: true }).closes_channel(406, "unknown delivery tag 9");
        assert_eq!(broker.channel().fetch(&queue).body, "b");
    });
}
