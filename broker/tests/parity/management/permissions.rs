//! Configure, write and read, on AMQP's methods and on connections that are open.

use amq_protocol::protocol::{AMQPClass, BasicProperties, basic, exchange, queue};
use serde_json::json;

use super::nodes::{on_both, on_bundled};
use crate::client::{Method, Refused, consume, durable_queue, exchange, publish, table};

/// Each method, with the names that it needs to configure, write and read. One leaves what the next needs.
fn methods() -> Vec<(AMQPClass, [&'static str; 3])> {
    let dead_lettering = durable_queue("retry", json!({"x-dead-letter-exchange": "orders"}));
    let alternate =
        exchange::Declare { arguments: table(json!({"alternate-exchange": "orders"})), ..exchange("front", "direct") };
    let (queue, orders, front) = (|| "billing".into(), || "orders".into(), || "front".into());
    vec![
        (exchange("orders", "direct").wrap(), ["orders", "", ""]),
        (durable_queue("billing", json!({})).wrap(), ["billing", "", ""]),
        (dead_lettering.wrap(), ["retry", "orders", "retry"]),
        (alternate.wrap(), ["front", "orders", "front"]),
        (queue::Declare { exclusive: true, ..Default::default() }.wrap(), ["amq.gen-.*", "", ""]),
        (queue::Bind { queue: queue(), exchange: orders(), ..Default::default() }.wrap(), ["", "billing", "orders"]),
        (queue::Unbind { queue: queue(), exchange: orders(), ..Default::default() }.wrap(), ["", "billing", "orders"]),
        (
            exchange::Bind { source: front(), destination: orders(), ..Default::default() }.wrap(),
            ["", "orders", "front"],
        ),
        (
            exchange::Unbind { source: front(), destination: orders(), ..Default::default() }.wrap(),
            ["", "orders", "front"],
        ),
        (basic::Get { queue: queue(), no_ack: true }.wrap(), ["", "", "billing"]),
        (consume("billing").wrap(), ["", "", "billing"]),
        (queue::Purge { queue: queue(), nowait: false }.wrap(), ["", "", "billing"]),
        (queue::Delete { queue: queue(), ..Default::default() }.wrap(), ["billing", "", ""]),
        (exchange::Delete { exchange: orders(), ..Default::default() }.wrap(), ["orders", "", ""]),
    ]
}

#[test]
fn each_method_needs_its_rights_and_no_others() {
    on_both(|host| {
        let user = host.user("");
        let attempt = |method: &AMQPClass, patterns: &[String; 3]| {
            host.grant(&user, patterns.each_ref().map(String::as_str));
            host.connect(&user).unwrap().channel().call(method.clone())
        };
        for (method, needed) in methods() {
            for (right, name) in needed.into_iter().enumerate().filter(|(_, name)| !name.is_empty()) {
                let mut all_but_one = [".*"; 3].map(String::from);
                all_but_one[right] = format!("^(?!{name}$)");
                let words = format!("{} access to", ["configure", "write", "read"][right]);
                attempt(&method, &all_but_one).closes_channel(403, &words);
            }
            attempt(&method, &needed.map(|name| format!("^{name}$"))).unwrap();
        }
    });
}

#[test]
fn a_publish_needs_write_on_its_exchange_and_a_passive_declaration_needs_nothing() {
    on_both(|host| {
        let (user, queue) = (host.user(""), host.channel().queue(json!({})));
        host.grant(&user, ["", "default", ""]);
        let channel = host.connect(&user).unwrap().channel().confirming();
        channel.put(&queue, "a");
        assert_eq!(channel.inspect(&queue), Ok((1, 0)));
        channel.post(publish("amq.topic", ""), BasicProperties::default(), "b");
        channel.round_trip().closes_channel(403, "write access to exchange 'amq.topic'");
    });
}

#[test]
fn the_api_acts_within_the_callers_permissions() {
    on_both(|host| {
        let user = host.user("administrator");
        host.play(r#"PUT queues/$host/theirs {"durable": true} -> 201"#);
        host.grant(&user, ["^mine$"; 3]);
        host.play_as(
            &user,
            r#"PUT queues/$host/mine {"durable": true} -> 201
            PUT queues/$host/more {"durable": true} -> 401
            PUT exchanges/$host/more {"type": "direct"} -> 401
            POST bindings/$host/e/amq.topic/q/mine {} -> 401
            POST exchanges/$host/amq.default/publish
                {"routing_key": "mine", "payload": "", "payload_encoding": "string", "properties": {}}
                -> 400 {"reason": "*403 ACCESS_REFUSED - write access to exchange 'amq.default'"}
            POST queues/$host/theirs/get {"count": 1, "ackmode": "ack_requeue_true", "encoding": "auto"} -> 401
            DELETE queues/$host/theirs/contents -> 401
            DELETE queues/$host/theirs -> 401
            GET queues/$host -> 200 [{"name": "mine"}, {"name": "theirs"}]"#,
        );
    });
}

#[test]
fn a_change_holds_on_an_open_connection() {
    on_both(|host| {
        let user = host.user("");
        let connection = host.connect(&user).unwrap();
        let queue = connection.channel().queue(json!({}));
        let get = || connection.channel().call(basic::Get { queue: queue.as_str().into(), no_ack: true });
        host.grant(&user, [".*", ".*", ""]);
        get().closes_channel(403, "read access to queue");
        host.grant(&user, ["", "", ".*"]);
        get().unwrap();
        host.play(&format!("DELETE permissions/$host/{user} -> 204"));
        get().closes_channel(403, "read access to queue");
        host.connect(&user).closes_connection(530, "refused for user");
    });
}

/// RabbitMQ remembers what a channel was allowed, and does not look at consumers again.
#[test]
fn a_lost_right_stops_a_publisher_and_a_consumer_at_once() {
    on_bundled(|host| {
        let user = host.user("");
        let connection = host.connect(&user).unwrap();
        let (publisher, consumer) = (connection.channel().confirming(), connection.channel());
        let queue = publisher.queue(json!({}));
        consumer.start(consume(&queue));
        publisher.put(&queue, "a");
        consumer.receives("a");

        host.grant(&user, [".*", "", ""]);
        consumer.answer().closes_channel(403, "read access to queue");
        publisher.post(publish("", &queue), BasicProperties::default(), "b");
        publisher.round_trip().closes_channel(403, "write access to exchange");
        assert_eq!(host.channel().drain(&queue), "a");
    });
}
