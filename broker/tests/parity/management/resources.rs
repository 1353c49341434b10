//! Exchanges, queues, bindings and messages: their JSON and their status codes.

use serde_json::json;

use super::api::escape;
use super::nodes::on_both;
use crate::client::{consume, eventually};

#[test]
fn exchanges_are_declared_shown_and_deleted() {
    on_both(|host| {
        host.play(
            r#"PUT exchanges/$host/orders {"type": "topic", "durable": true, "arguments": {"note": [1, "a"]}} -> 201
            PUT exchanges/$host/orders {"type": "topic", "durable": "true", "arguments": {"note": [1, "a"]}} -> 204
            PUT exchanges/$host/orders {"type": "fanout", "durable": true}
                -> 400 {"error": "bad_request", "reason": "*inequivalent arg 'type'"}
            GET exchanges/$host/orders -> 200 {"name": "orders", "vhost": "$host", "type": "topic", "durable": true,
                "auto_delete": false, "internal": false, "arguments": {"note": [1, "a"]}}
            PUT exchanges/$host/plain {"type": "direct"} -> 201
            GET exchanges/$host/plain -> 200 {"durable": false, "auto_delete": false, "arguments": {}}
            GET exchanges/$host/amq.default -> 200 {"name": "", "type": "direct"}
            GET exchanges/$host?columns=name -> 200 [{"name": ""}, {"name": "amq.direct"}, {"name": "amq.fanout"},
                {"name": "amq.headers"}, {"name": "amq.match"}, {"name": "amq.rabbitmq.trace"}, {"name": "amq.topic"},
                {"name": "orders", "type": null}, {"name": "plain"}]
            PUT exchanges/$host/odd {"type": "unheard-of"} -> 400 {"reason": "*unheard-of"}
            PUT exchanges/$host/odd {"type": -> 400 {"error": "bad_request"}
            PUT exchanges/$host/amq.mine {"type": "direct"} -> 401 {"error": "not_authorised"}
            PUT exchanges/nowhere/odd {"type": "direct"} -> 404
            GET exchanges/nowhere -> 404
            DELETE exchanges/$host/amq.topic -> 401
            POST bindings/$host/e/orders/e/plain {} -> 201
            DELETE exchanges/$host/orders?if-unused=true -> 400 {"reason": "*in use"}
            DELETE exchanges/$host/orders -> 204
            DELETE exchanges/$host/orders -> 404
            GET exchanges/$host/orders -> 404 {"error": "Object Not Found", "reason": "Not Found"}"#,
        );
    });
}

#[test]
fn queues_are_declared_shown_and_deleted() {
    on_both(|host| {
        host.play(
            r#"PUT queues/$host/orders {"durable": true, "arguments": {"x-max-length": 5}} -> 201
            PUT queues/$host/orders {"durable": true, "arguments": {"x-max-length": 5}} -> 204
            PUT queues/$host/orders {"durable": true} -> 400 {"reason": "*inequivalent arg 'x-max-length'"}
            GET queues/$host/orders ~> 200 {"name": "orders", "vhost": "$host", "type": "classic", "durable": true,
                "auto_delete": false, "exclusive": false, "state": "running", "messages": 0, "consumers": 0,
                "arguments": {"x-max-length": 5, "x-queue-type": "classic"}}
            PUT queues/$host/safe {"durable": true, "arguments": {"x-queue-type": "quorum"}} -> 201
            GET queues/$host/safe ~> 200 {"type": "quorum", "delivery_limit": 20}
            PUT queues/$host/plain {} -> 201
            GET queues/$host/plain -> 200 {"durable": false, "auto_delete": false}
            PUT queues/$host/odd {"durable": true, "arguments": {"x-message-ttl": -1}} -> 400
            PUT queues/$host/odd {"durable": "perhaps"} -> 400
            PUT queues/nowhere/odd {"durable": true} -> 404
            GET queues/$host/odd -> 404
            DELETE queues/$host/odd -> 404
            DELETE queues/$host/odd/contents -> 404"#,
        );
        let channel = host.channel();
        channel.put("orders", "a b");
        channel.start(consume("plain"));
        host.play(
            r#"DELETE queues/$host/orders?if-empty=true -> 400 {"reason": "*not empty"}
            DELETE queues/$host/plain?if-unused=true -> 400 {"reason": "*in use"}
            DELETE queues/$host/orders/contents -> 204
            DELETE queues/$host/orders?if-empty=true -> 204
            DELETE queues/$host/plain -> 204
            GET queues/$host -> 200 [{"name": "safe"}]"#,
        );
    });
}

#[test]
fn a_name_may_hold_any_character() {
    on_both(|host| {
        let name = "订单 #1/?%+&";
        let path = escape(name);
        host.play(&format!(
            r#"PUT queues/$host/{path} {{"durable": true}} -> 201
            POST bindings/$host/e/amq.topic/q/{path} {{"routing_key": "a/b.* #"}} -> 201
            GET queues/$host/{path} -> 200 {{"name": "{name}"}}
            GET bindings/$host/e/amq.topic/q/{path} -> 200 [{{"properties_key": "a%2Fb.%2A+%23"}}]
            DELETE bindings/$host/e/amq.topic/q/{path}/a%252Fb.%252A%2B%2523 -> 204"#
        ));
        assert_eq!(host.channel().inspect(name), Ok((0, 0)));
    });
}

#[test]
fn lists_are_filtered_sorted_and_paged() {
    on_both(|host| {
        for name in ["c-mail", "a-orders", "b-orders", "d-Orders"] {
            host.play(&format!(r#"PUT queues/$host/{name} {{"durable": true}} -> 201"#));
        }
        host.channel().put("b-orders", "a b");
        host.play(
            r#"GET queues/$host?page=1&page_size=3 -> 200 {"page": 1, "page_size": 3, "page_count": 2,
                "item_count": 3, "filtered_count": 4, "total_count": 4,
                "items": [{"name": "a-orders"}, {"name": "b-orders"}, {"name": "c-mail"}]}
            GET queues/$host?page=2&page_size=3 -> 200 {"item_count": 1, "items": [{"name": "d-Orders"}]}
            GET queues/$host?page=3&page_size=3 -> 400 {"error": "page_out_of_range"}
            GET queues/$host?page=0 -> 400 {"error": "invalid_pagination_parameters"}
            GET queues/$host?page=1&page_size=501 -> 400
            GET queues/$host?page=1&name=orders -> 200 {"filtered_count": 3, "total_count": 4}
            GET queues/$host?page=1&name=nothing -> 200 {"filtered_count": 0, "page_count": 0, "items": []}
            GET queues/$host?page=1&name=%5E%5Bac%5D&use_regex=true
                -> 200 {"items": [{"name": "a-orders"}, {"name": "c-mail"}]}
            GET queues/$host?page=1&page_size=1&sort=name&sort_reverse=true -> 200 {"items": [{"name": "d-Orders"}]}
            GET queues/$host?columns=messages
                ~> 200 [{"messages": 0, "name": null}, {"messages": 2}, {"messages": 0}, {"messages": 0}]
            GET queues/$host?page=1&page_size=1&sort=messages&sort_reverse=true
                ~> 200 {"items": [{"name": "b-orders"}]}"#,
        );
    });
}

#[test]
fn bindings_are_made_listed_and_removed() {
    on_both(|host| {
        host.play(
            r#"PUT queues/$host/billing {"durable": true} -> 201
            PUT exchanges/$host/orders {"type": "topic"} -> 201
            POST bindings/$host/e/orders/q/billing {"routing_key": "paid"} -> 201
            POST bindings/$host/e/amq.fanout/e/orders {} -> 201
            GET bindings/$host/e/orders/q/billing/paid -> 200 {"source": "orders", "vhost": "$host", "arguments": {},
                "destination": "billing", "destination_type": "queue", "routing_key": "paid", "properties_key": "paid"}
            GET queues/$host/billing/bindings -> 200 [{"source": "", "routing_key": "billing"}, {"source": "orders"}]
            GET exchanges/$host/orders/bindings/source -> 200 [{"destination": "billing"}]
            GET exchanges/$host/orders/bindings/destination
                -> 200 [{"source": "amq.fanout", "destination_type": "exchange", "properties_key": "~"}]
            GET bindings/$host -> 200 [{"source": ""}, {"source": "amq.fanout"}, {"source": "orders"}]
            POST bindings/$host/e/orders/q/missing {} -> 404
            POST bindings/$host/e/missing/q/billing {} -> 404
            POST bindings/$host/e/amq.default/q/billing {} -> 401
            DELETE bindings/$host/e/orders/q/billing/unpaid -> 404
            DELETE bindings/$host/e/orders/q/billing/paid -> 204
            DELETE bindings/$host/e/amq.fanout/e/orders/~ -> 204
            POST bindings/$host/e/amq.headers/q/billing {"arguments": {"x-match": "any", "region": 7}} -> 201
            GET bindings/$host -> 200 [{"source": ""}, {"arguments": {"x-match": "any", "region": 7}}]"#,
        );
        let (api, between) = (host.node.guest(), format!("bindings/{}/e/amq.headers/q/billing", host.name));
        let key = escape(api.get(&between)[0]["properties_key"].as_str().unwrap());
        api.play(&format!("DELETE {between}/{key} -> 204\nGET {between} -> 200 []"));
    });
}

#[test]
fn messages_are_published_and_fetched() {
    on_both(|host| {
        host.play(
            r#"PUT queues/$host/orders {"durable": true} -> 201
            POST exchanges/$host/amq.default/publish {"routing_key": "orders", "payload": "订单 <b>",
                "payload_encoding": "string", "properties": {"delivery_mode": 2, "message_id": "7", "timestamp": 9,
                "headers": {"tries": 3, "path": ["a", {"deep": true}]}}} -> 200 {"routed": true}
            POST exchanges/$host/amq.default/publish
                {"routing_key": "orders", "payload": "/wAB", "payload_encoding": "base64", "properties": {}} -> 200
            POST exchanges/$host/amq.direct/publish
                {"routing_key": "lost", "payload": "", "payload_encoding": "string", "properties": {}}
                -> 200 {"routed": false}
            POST exchanges/$host/missing/publish
                {"routing_key": "", "payload": "", "payload_encoding": "string", "properties": {}} -> 404
            POST exchanges/$host/amq.direct/publish {"routing_key": "", "properties": {}} -> 400
            POST queues/$host/orders/get {"count": 5, "ackmode": "ack_requeue_true", "encoding": "auto"} -> 200 [
                {"payload": "订单 <b>", "payload_encoding": "string", "payload_bytes": 10, "redelivered": false,
                 "exchange": "", "routing_key": "orders", "message_count": 1, "properties": {"delivery_mode": 2,
                 "message_id": "7", "timestamp": 9, "headers": {"tries": 3, "path": ["a", {"deep": true}]}}},
                {"payload": "/wAB", "payload_encoding": "base64", "message_count": 0}]
            POST queues/$host/orders/get
                {"count": 1, "ackmode": "ack_requeue_false", "encoding": "base64", "truncate": 3}
                -> 200 [{"payload": "6K6i", "payload_bytes": 10, "redelivered": true}]
            POST queues/$host/orders/get {"count": 5, "ackmode": "reject_requeue_false", "encoding": "auto"}
                -> 200 [{"payload": "/wAB"}]
            POST queues/$host/orders/get {"count": 5, "ackmode": "ack_requeue_true", "encoding": "auto"} -> 200 []
            POST queues/$host/orders/get {"count": 5} -> 400
            POST queues/$host/missing/get {"count": 5, "ackmode": "ack_requeue_true", "encoding": "auto"} -> 404
            PUT queues/$host/full
                {"durable": true, "arguments": {"x-max-length": 0, "x-overflow": "reject-publish"}} -> 201
            POST exchanges/$host/amq.default/publish
                {"routing_key": "full", "payload": "", "payload_encoding": "string", "properties": {}}
                -> 400 {"reason": "*Check queue limits"}"#,
        );
    });
}

#[test]
fn depths_counts_and_rates_follow_the_traffic() {
    on_both(|host| {
        let (user, channel) = (host.user("management"), host.channel());
        let queue = channel.queue(json!({}));
        channel.put(&queue, "a b c d e");
        channel.ack(channel.fetch(&queue).tag);
        channel.fetch(&queue);
        let depths = r#""messages": 4, "messages_ready": 3, "messages_unacknowledged": 1"#;
        let counts = r#""message_stats": {"publish": 5, "deliver_get": 2, "ack": 1}"#;
        host.play_as(
            &user,
            &format!(
                r#"GET queues/$host/{queue} ~> 200 {{{depths}, {counts}, "message_bytes_ready": 3}}
                GET vhosts ~> 200 [{{"name": "$host", {depths}, {counts}}}]
                GET overview ~> 200 {{"queue_totals": {{{depths}}}, "listeners": null,
                    "object_totals": {{"queues": 1, "exchanges": 7, "connections": 0}}}}"#
            ),
        );
        eventually(|| {
            channel.put(&queue, "f");
            let shown = host.node.guest().get(&format!("queues/{}/{queue}", host.name));
            shown["message_stats"]["publish_details"]["rate"].as_f64() > Some(0.0)
        });
    });
}

#[test]
fn the_node_describes_itself_and_its_health() {
    on_both(|host| {
        host.play(
            r#"GET whoami -> 200 {"name": "guest", "tags": ["administrator"]}
            GET overview -> 200 {"rabbitmq_version": "*4.2.", "node": "*@localhost", "rates_mode": "basic"}
            GET nodes ~> 200 [{"name": "*@localhost", "running": true, "mem_alarm": false, "disk_free_alarm": false}]
            GET nodes/other@localhost -> 404
            GET health/checks/alarms -> 200 {"status": "ok"}
            GET health/checks/port-listener/1 -> 503 {"status": "failed", "missing": 1}
            GET health/checks/protocol-listener/mqtt -> 503 {"status": "failed", "missing": ["mqtt"]}
            GET aliveness-test/$host -> 200 {"status": "ok"}
            GET aliveness-test/nowhere -> 404
            GET nothing-of-the-kind -> 404
            DELETE overview -> 405"#,
        );
    });
}
