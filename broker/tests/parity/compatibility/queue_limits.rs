//! How long messages stay, and how many fit.

use amq_protocol::protocol::{BasicProperties, basic};
use serde_json::json;

use crate::brokers::on_both;
use crate::client::{Refused, consume, publish};

fn expiring(milliseconds: &str) -> BasicProperties {
    BasicProperties::default().with_expiration(milliseconds.into())
}

#[test]
fn the_shorter_of_the_queues_and_the_messages_ttl_applies() {
    on_both(|broker| {
        let channel = broker.channel();
        for kind in ["classic", "quorum"] {
            let [short, long] =
                [50, 3_600_000].map(|ttl| channel.queue(json!({"x-queue-type": kind, "x-message-ttl": ttl})));
            channel.publish("", &short, expiring("3600000"), "gone");
            channel.publish("", &long, expiring("50"), "gone");
            channel.put(&long, "kept");
            channel.await_ready(&short, 0);
            channel.await_ready(&long, 1);
            assert_eq!([channel.drain(&short), channel.drain(&long)], ["", "kept"]);
        }
    });
}

#[test]
fn a_message_expires_only_at_the_head_and_is_never_delivered_late() {
    on_both(|broker| {
        let channel = broker.channel();
        let (queue, clock) = (channel.queue(json!({})), channel.queue(json!({})));
        channel.put(&queue, "head");
        channel.publish("", &queue, expiring("1"), "expired");
        channel.put(&queue, "tail");
        channel.publish("", &clock, expiring("20"), "");
        channel.await_ready(&clock, 0);
        assert_eq!(channel.inspect(&queue), Ok((3, 0)));
        assert_eq!(channel.drain(&queue), "head tail");
    });
}

#[test]
fn a_ttl_of_zero_delivers_at_once_or_not_at_all() {
    on_both(|broker| {
        let channel = broker.channel();
        let queue = channel.queue(json!({"x-message-ttl": 0}));
        channel.put(&queue, "missed");
        channel.start(consume(&queue));
        channel.put(&queue, "caught");
        channel.receives("caught");
    });
}

#[test]
fn an_invalid_expiration_closes_the_channel() {
    on_both(|broker| {
        for (text, problem) in [("soon", "no_integer"), ("-1", "{value_negative,-1}"), ("", "no_integer"), ("1.5", "")]
        {
            let channel = broker.channel();
            channel.post(publish("", ""), expiring(text), "");
            channel.answer().closes_channel(406, &format!("invalid expiration '{text}': {problem}"));
        }
    });
}

#[test]
fn each_overflow_mode_holds_a_limit_on_length_or_bytes() {
    on_both(|broker| {
        let channel = broker.channel();
        let dead = channel.queue(json!({}));
        for (limit, most) in [("x-max-length", 2), ("x-max-length-bytes", 5)] {
            for (mode, acked, kept, dead_letters) in [
                ("drop-head", true, "cc dd", "aa bb"),
                ("reject-publish", false, "aa bb", ""),
                ("reject-publish-dlx", false, "aa bb", "cc dd"),
            ] {
                let queue = channel.queue(json!({
                    limit: most, "x-overflow": mode, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": dead
                }));
                assert_eq!(channel.offer(&queue, "aa bb cc dd"), [true, true, acked, acked], "{mode}");
                assert_eq!([channel.drain(&queue), channel.drain(&dead)], [kept, dead_letters], "{mode}");
            }
        }
    });
}

#[test]
fn unacked_messages_do_not_count_against_a_limit() {
    on_both(|broker| {
        let channel = broker.channel();
        let queue = channel.queue(json!({"x-max-length": 1, "x-overflow": "reject-publish"}));
        channel.put(&queue, "a");
        let held = channel.fetch(&queue);
        assert_eq!(channel.offer(&queue, "b c"), [true, false]);
        channel.requeue(held.tag);
        assert_eq!(channel.drain(&queue), "a b");
    });
}

#[test]
fn one_full_queue_makes_a_nack_though_the_others_take_the_message() {
    on_both(|broker| {
        let channel = broker.channel();
        let full = channel.queue(json!({"x-max-length": 0, "x-overflow": "reject-publish"}));
        let roomy = channel.queue(json!({}));
        let copied = BasicProperties::default().with_headers(crate::client::table(json!({"CC": [roomy]})));
        channel.post(basic::Publish { mandatory: true, ..publish("", &full) }, copied, "a");
        assert_eq!(channel.confirms(), [false]);
        assert_eq!(channel.drain(&roomy), "a");
        assert!(channel.connection.take_rest().iter().all(|received| !received.is::<basic::Return>()));
    });
}
