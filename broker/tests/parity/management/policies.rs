//! Policies, on queues and exchanges that exist.

use amq_protocol::protocol::BasicProperties;
use serde_json::{Value, json};

use super::nodes::{Host, on_both};
use crate::client::durable_queue;

/// Sets a policy on one queue, and waits until the queue has it.
fn govern(host: &Host, queue: &str, definition: Value) {
    let policy = json!({"pattern": format!("^{queue}$"), "definition": definition});
    host.node.guest().must("PUT", &format!("policies/{}/{queue}", host.name), policy);
    host.play(&format!(r#"GET queues/$host/{queue} ~> 200 {{"effective_policy_definition": {definition}}}"#));
}

#[test]
fn a_policy_is_checked_shown_and_deleted() {
    on_both(|host| {
        host.play(
            r#"PUT policies/$host/short {"pattern": "^a", "definition": {"max-length": 1}} -> 201
            GET policies/$host/short -> 200 {"vhost": "$host", "name": "short", "pattern": "^a", "apply-to": "all",
                "priority": 0, "definition": {"max-length": 1}}
            PUT policies/$host/short
                {"pattern": "^b", "definition": {"expires": 9000}, "priority": 3, "apply-to": "queues"} -> 204
            PUT policies/$host/odd {"pattern": "(", "definition": {"max-length": 1}} -> 400
            PUT policies/$host/odd {"pattern": "", "definition": {}} -> 400
            PUT policies/$host/odd {"pattern": "", "definition": {"ha-mode": "all"}} -> 400 {"reason": "*ha-mode"}
            PUT policies/$host/odd {"pattern": "", "definition": {"max-length": -1}} -> 400
            PUT policies/$host/odd {"pattern": "", "definition": {"max-length": 1}, "apply-to": "sheep"} -> 400
            PUT policies/$host/odd {"definition": {"max-length": 1}} -> 400
            PUT policies/nowhere/odd {"pattern": "", "definition": {"max-length": 1}} -> 404
            GET policies/$host
                -> 200 [{"priority": 3, "apply-to": "queues", "definition": {"expires": 9000, "max-length": null}}]
            DELETE policies/$host/short -> 204
            DELETE policies/$host/short -> 404"#,
        );
    });
}

#[test]
fn a_limit_trims_a_queue_into_its_dead_letters_and_ends_with_the_policy() {
    on_both(|host| {
        let channel = host.channel();
        let (queue, dead) = (channel.queue(json!({})), channel.subscribe("amq.fanout", "", json!({})));
        channel.put(&queue, "a b c");
        govern(host, &queue, json!({"max-length": 1, "dead-letter-exchange": "amq.fanout"}));
        channel.await_ready(&dead, 2);
        assert_eq!(channel.drain(&dead), "a b");

        host.play(&format!(
            r#"DELETE policies/$host/{queue} -> 204
            GET queues/$host/{queue} ~> 200 {{"policy": null, "effective_policy_definition": {{}}}}"#
        ));
        channel.put(&queue, "d e");
        assert_eq!(channel.drain(&queue), "c d e");
    });
}

#[test]
fn a_time_to_live_and_a_delivery_limit_reach_a_live_quorum_queue() {
    on_both(|host| {
        let channel = host.channel();
        let queue = channel.queue(json!({"x-queue-type": "quorum", "x-dead-letter-exchange": "amq.fanout"}));
        let dead = channel.subscribe("amq.fanout", "", json!({}));
        govern(host, &queue, json!({"message-ttl": 1}));
        channel.put(&queue, "a");
        assert_eq!(channel.fetch(&dead).headers()["x-first-death-reason"], "expired");

        govern(host, &queue, json!({"delivery-limit": 0}));
        channel.put(&queue, "b");
        channel.requeue(channel.fetch(&queue).tag);
        assert_eq!(channel.fetch(&dead).headers()["x-first-death-reason"], "delivery_limit");
    });
}

#[test]
fn the_lower_of_two_limits_holds_and_otherwise_the_argument() {
    on_both(|host| {
        let channel = host.channel();
        for (own, given) in [(1, 2), (2, 1)] {
            let queue = channel.queue(json!({"x-max-length": own, "x-overflow": "reject-publish"}));
            govern(host, &queue, json!({"max-length": given, "overflow": "drop-head"}));
            assert_eq!(channel.offer(&queue, "a b"), [true, false]);
        }
    });
}

#[test]
fn the_highest_priority_that_suits_a_queue_wins() {
    on_both(|host| {
        host.play(
            r#"PUT policies/$host/low {"pattern": "", "definition": {"max-length": 1}, "priority": -1} -> 201
            PUT policies/$host/high {"pattern": "ord", "definition": {"max-length": 2}, "priority": 1} -> 201
            PUT policies/$host/quorum
                {"pattern": "", "definition": {"max-length": 3}, "priority": 2, "apply-to": "quorum_queues"} -> 201
            PUT policies/$host/exchanges
                {"pattern": "", "definition": {"max-length": 4}, "priority": 3, "apply-to": "exchanges"} -> 201"#,
        );
        let channel = host.channel();
        for (name, kind) in [("mail", "classic"), ("orders", "classic"), ("safe-orders", "quorum")] {
            channel.must(durable_queue(name, json!({"x-queue-type": kind})));
        }
        host.play(r#"GET queues/$host ~> 200 [{"policy": "low"}, {"policy": "high"}, {"policy": "quorum"}]"#);
        channel.put("orders", "a b c");
        assert_eq!(channel.drain("orders"), "b c");
    });
}

#[test]
fn an_exchange_gains_and_loses_an_alternate() {
    on_both(|host| {
        let channel = host.channel();
        let (exchange, strays) = (channel.exchange("direct"), channel.subscribe("amq.fanout", "", json!({})));
        let send = |body| channel.publish(&exchange, "unbound", BasicProperties::default(), body);
        send("before");
        host.play(&format!(
            r#"PUT policies/$host/strays
                {{"pattern": "^exchange", "definition": {{"alternate-exchange": "amq.fanout"}}}} -> 201
            GET exchanges/$host/{exchange} -> 200 {{"policy": "strays"}}"#
        ));
        send("during");
        host.play("DELETE policies/$host/strays -> 204");
        send("after");
        assert_eq!(channel.drain(&strays), "during");
    });
}
