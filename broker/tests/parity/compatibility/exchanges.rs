//! Exchanges, bindings and routing.

use amq_protocol::protocol::{BasicProperties, basic, exchange, queue};
use serde_json::{Value, json};

use crate::brokers::{on_both, unique};
use crate::client::{Channel, Refused, eventually, exchange, publish, table};

/// Publishes each word with itself as the routing key.
fn send_keys(channel: &Channel, exchange: &str, keys: &str) {
    keys.split(' ').for_each(|key| channel.publish(exchange, key, BasicProperties::default(), key));
}

fn with_headers(headers: Value) -> BasicProperties {
    BasicProperties::default().with_headers(table(headers))
}

fn passive(name: &str) -> exchange::Declare {
    exchange::Declare { passive: true, ..exchange(name, "") }
}

fn bind(queue: &str, exchange: &str, key: &str) -> queue::Bind {
    queue::Bind { queue: queue.into(), exchange: exchange.into(), routing_key: key.into(), ..Default::default() }
}

fn unbind(queue: &str, exchange: &str, key: &str) -> queue::Unbind {
    queue::Unbind { queue: queue.into(), exchange: exchange.into(), routing_key: key.into(), ..Default::default() }
}

#[test]
fn direct_matches_the_key_and_fanout_ignores_it() {
    on_both(|broker| {
        let channel = broker.channel();
        for (kind, expected) in [("direct", ["red", "red", "blue"]), ("fanout", ["red blue Red"; 3])] {
            let exchange = channel.exchange(kind);
            let queues = ["red", "red", "blue"].map(|key| channel.subscribe(&exchange, key, json!({})));
            send_keys(&channel, &exchange, "red blue Red");
            assert_eq!(queues.map(|queue| channel.drain(&queue)), expected);
        }
    });
}

#[test]
fn a_star_is_one_word_and_a_hash_is_none_or_more() {
    let keys = ["", "order", "order.paid", "order.eu.paid", "order.eu.paid.late", "order..paid", "paid", "."];
    let patterns = [
        ("#", "0 1 2 3 4 5 6 7"),
        ("", "0"),
        ("*", "1 6"),
        ("*.*", "2 7"),
        ("order.#", "1 2 3 4 5"),
        ("order.*.paid", "3 5"),
        ("order.*.paid.#", "3 4 5"),
        ("#.paid", "2 3 5 6"),
        ("#.#.paid.#", "2 3 4 5 6"),
        ("#.*.*.*", "3 4 5"),
        ("ord*", ""),
    ];
    on_both(|broker| {
        let channel = broker.channel();
        let exchange = channel.exchange("topic");
        let queues = patterns.map(|(pattern, _)| channel.subscribe(&exchange, pattern, json!({})));
        for (index, key) in keys.iter().enumerate() {
            channel.publish(&exchange, key, BasicProperties::default(), &index.to_string());
        }
        for (queue, (pattern, expected)) in queues.iter().zip(patterns) {
            assert_eq!(channel.drain(queue), expected, "for {pattern:?}");
        }
    });
}

#[test]
fn headers_match_in_every_form_of_x_match() {
    let messages =
        [json!({}), json!({"a": 1}), json!({"a": 1, "b": "x"}), json!({"a": 1, "x-c": true}), json!({"x-c": true})];
    let bindings = [
        (json!({}), "0 1 2 3 4"),
        (json!({"x-match": "any"}), ""),
        (json!({"a": 1, "b": "x"}), "2"),
        (json!({"x-match": "all", "a": 1, "x-c": true}), "1 2 3"),
        (json!({"x-match": "all-with-x", "a": 1, "x-c": true}), "3"),
        (json!({"x-match": "any", "b": "x", "x-c": true}), "2"),
        (json!({"x-match": "any-with-x", "b": "x", "x-c": true}), "2 3 4"),
        (json!({"a": null}), "1 2 3"),
        (json!({"a": "1"}), ""),
        (json!({"a": 1.0}), ""),
    ];
    on_both(|broker| {
        let channel = broker.channel();
        let exchange = channel.exchange("headers");
        let queues = bindings.clone().map(|(arguments, _)| channel.subscribe(&exchange, "ignored", arguments));
        for (index, headers) in messages.iter().enumerate() {
            channel.publish(&exchange, "", with_headers(headers.clone()), &index.to_string());
        }
        for (queue, (arguments, expected)) in queues.iter().zip(&bindings) {
            assert_eq!(channel.drain(queue), *expected, "for {arguments}");
        }
        let invalid = queue::Bind { arguments: table(json!({"x-match": "most"})), ..bind(&queues[0], &exchange, "") };
        channel.call(invalid).closes_channel(406, "Invalid x-match field value");
    });
}

#[test]
fn the_predeclared_exchanges_exist_and_are_protected() {
    on_both(|broker| {
        let channel = broker.channel();
        for (name, kind) in ["direct", "fanout", "topic", "headers"].map(|kind| (kind, kind)) {
            channel.must(exchange::Declare { durable: true, ..exchange(&format!("amq.{name}"), kind) });
        }
        channel.must(exchange::Declare { durable: true, ..exchange("amq.match", "headers") });
        channel.must(passive("amq.rabbitmq.trace"));
        let queue = channel.queue(json!({}));

        let delete = |name: &str| exchange::Delete { exchange: name.into(), ..Default::default() };
        broker.channel().call(delete("amq.topic")).closes_channel(403, "deletion of system exchange 'amq.topic'");
        broker.channel().call(exchange("amq.mine", "topic")).closes_channel(403, "reserved prefix 'amq.*'");
        let not_permitted = "operation not permitted on the default exchange";
        broker.channel().call(delete("")).closes_channel(403, not_permitted);
        broker.channel().call(exchange("", "direct")).closes_channel(403, not_permitted);
        broker.channel().call(bind(&queue, "", "key")).closes_channel(403, not_permitted);
    });
}

#[test]
fn a_redeclaration_must_be_equivalent() {
    on_both(|broker| {
        let name = broker.channel().exchange("topic");
        let same = || exchange(&name, "topic");
        broker.channel().must(exchange::Declare { arguments: table(json!({"x-unknown": 1})), ..same() });
        for (declare, argument) in [
            (exchange(&name, "direct"), "type"),
            (exchange::Declare { durable: true, ..same() }, "durable"),
            (exchange::Declare { auto_delete: true, ..same() }, "auto_delete"),
            (exchange::Declare { internal: true, ..same() }, "internal"),
            (
                exchange::Declare { arguments: table(json!({"alternate-exchange": "x"})), ..same() },
                "alternate-exchange",
            ),
        ] {
            broker.channel().call(declare).closes_channel(406, &format!("inequivalent arg '{argument}' for exchange"));
        }
    });
}

#[test]
fn what_is_missing_or_needs_a_plugin_is_refused_by_name() {
    on_both(|broker| {
        let declare = exchange(&unique("exchange"), "x-delayed-message");
        broker.channel().call(declare).closes_channel(406, "unknown exchange type 'x-delayed-message'");
        broker.channel().call(passive("missing")).closes_channel(404, "no exchange 'missing' in vhost '/'");
        broker.channel().call(bind("missing", "amq.topic", "")).closes_channel(404, "no queue 'missing'");
        let channel = broker.channel();
        channel.post(publish("missing", ""), BasicProperties::default(), "");
        channel.answer().closes_channel(404, "no exchange 'missing'");
    });
}

#[test]
fn binding_unbinding_and_deleting_are_idempotent() {
    on_both(|broker| {
        let channel = broker.channel();
        let exchange = channel.exchange("topic");
        let queue = channel.subscribe(&exchange, "a", json!({}));
        channel.must(bind(&queue, &exchange, "a"));
        channel.must(bind(&queue, &exchange, "*"));
        send_keys(&channel, &exchange, "a b");
        channel.must(unbind(&queue, &exchange, "*"));
        channel.must(unbind(&queue, &exchange, "*"));
        send_keys(&channel, &exchange, "a b");
        assert_eq!(channel.drain(&queue), "a b a");

        let delete = |if_unused| exchange::Delete { exchange: exchange.as_str().into(), if_unused, nowait: false };
        broker.channel().call(delete(true)).closes_channel(406, "in use");
        channel.must(delete(false));
        channel.must(delete(false));
        channel.must(self::exchange(&exchange, "topic"));
        send_keys(&channel, &exchange, "a");
        assert_eq!(channel.drain(&queue), "");
    });
}

#[test]
fn exchanges_bound_in_a_cycle_deliver_once() {
    on_both(|broker| {
        let channel = broker.channel();
        let [first, second, third] = ["fanout", "topic", "direct"].map(|kind| channel.exchange(kind));
        for (source, destination) in [(&first, &second), (&second, &third), (&third, &first), (&first, &first)] {
            channel.link(source, destination, "a");
        }
        let queue = channel.subscribe(&third, "a", json!({}));
        channel.must(bind(&queue, &second, "#"));
        send_keys(&channel, &first, "a b");
        assert_eq!(channel.get(&queue, true).unwrap().exchange, first);
        assert_eq!(channel.drain(&queue), "b");

        let (source, destination) = (first.as_str().into(), second.as_str().into());
        channel.must(exchange::Unbind { source, destination, routing_key: "a".into(), ..Default::default() });
        send_keys(&channel, &first, "a");
        assert_eq!(channel.drain(&queue), "");
    });
}

#[test]
fn an_alternate_exchange_takes_what_no_binding_matches() {
    on_both(|broker| {
        let channel = broker.channel();
        let (main, spare) = (unique("exchange"), unique("exchange"));
        for (name, alternate) in [(&main, &spare), (&spare, &main)] {
            let arguments = table(json!({"alternate-exchange": alternate}));
            channel.must(exchange::Declare { arguments, ..exchange(name, "direct") });
        }
        let (usual, rest) = (channel.subscribe(&main, "a", json!({})), channel.subscribe(&spare, "b", json!({})));
        channel.must(bind(&rest, &spare, "a"));
        for key in ["a", "b", "c"] {
            channel.post(basic::Publish { mandatory: true, ..publish(&main, key) }, BasicProperties::default(), key);
        }
        assert_eq!(channel.confirms(), [true; 3]);
        assert_eq!(channel.expect::<basic::Return>().body, b"c");
        assert_eq!([channel.drain(&usual), channel.drain(&rest)], ["a", "b"]);
    });
}

#[test]
fn an_internal_exchange_takes_messages_only_from_other_exchanges() {
    on_both(|broker| {
        let channel = broker.channel();
        let (outer, inner) = (channel.exchange("fanout"), unique("exchange"));
        channel.must(exchange::Declare { internal: true, ..exchange(&inner, "fanout") });
        channel.link(&outer, &inner, "");
        let queue = channel.subscribe(&inner, "", json!({}));
        send_keys(&channel, &outer, "a");
        assert_eq!(channel.drain(&queue), "a");
        channel.post(publish(&inner, ""), BasicProperties::default(), "");
        channel.answer().closes_channel(403, "cannot publish to internal exchange");
    });
}

#[test]
fn auto_delete_exchanges_go_with_their_last_binding() {
    on_both(|broker| {
        let channel = broker.channel();
        let [outer, inner] = [unique("exchange"), unique("exchange")];
        for name in [&outer, &inner] {
            channel.must(exchange::Declare { auto_delete: true, ..exchange(name, "fanout") });
        }
        channel.link(&outer, &inner, "");
        let [first, second] = ["", ""].map(|key| channel.subscribe(&inner, key, json!({})));
        channel.must(unbind(&first, &inner, ""));
        channel.must(passive(&inner));
        channel.must(queue::Delete { queue: second.into(), ..Default::default() });
        for name in [&outer, &inner] {
            eventually(|| broker.channel().call(passive(name)).is_err_and(|refusal| refusal.code == 404));
        }
    });
}

#[test]
fn cc_and_bcc_add_keys_and_bcc_is_hidden() {
    on_both(|broker| {
        let channel = broker.channel();
        let exchange = channel.exchange("direct");
        let queues = ["to", "copy", "blind"].map(|key| channel.subscribe(&exchange, key, json!({})));
        channel.publish(&exchange, "to", with_headers(json!({"CC": ["copy", "to", 5], "BCC": ["blind"]})), "one");
        for queue in &queues {
            let delivery = channel.get(queue, true).unwrap();
            assert_eq!((delivery.headers(), &*delivery.key), (json!({"CC": ["copy", "to", 5]}), "to"));
            assert_eq!(channel.drain(queue), "");
        }
        channel.publish("", "nowhere", with_headers(json!({"BCC": [queues[0]]})), "two");
        assert_eq!(channel.drain(&queues[0]), "two");

        channel.post(publish(&exchange, "to"), with_headers(json!({"CC": "copy"})), "");
        channel.answer().closes_channel(406, "invalid message: {unacceptable_type_in_header,\"CC\"");
    });
}
