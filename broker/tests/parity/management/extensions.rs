//! What only the bundled broker's API does.

use serde_json::json;
use sha2::Sha256;

use super::api::Api;
use super::nodes::{Node, PASSWORD, on_bundled, salted};

#[test]
fn a_peek_leaves_no_mark_and_a_move_keeps_the_order() {
    on_bundled(|host| {
        host.play(
            r#"PUT queues/$host/dead {"durable": true} -> 201
            PUT queues/$host/orders {"durable": true, "arguments": {"x-max-length": 3}} -> 201"#,
        );
        let (channel, reader) = (host.channel(), host.user("management"));
        channel.put("dead", "a b c d");
        host.grant(&reader, ["", "", "^dead$"]);
        host.play_as(
            &reader,
            r#"POST queues/$host/dead/get {"count": 2, "ackmode": "peek", "encoding": "auto"}
                -> 200 [{"payload": "a", "message_count": 3}, {"payload": "b"}]
            POST queues/$host/orders/get {"count": 2, "ackmode": "peek", "encoding": "auto"} -> 401
            POST queues/$host/dead/move {"destination": "orders"} -> 401"#,
        );
        host.play(
            r#"POST queues/$host/dead/get {"count": 1, "ackmode": "peek", "encoding": "auto"}
                -> 200 [{"payload": "a", "redelivered": false}]
            POST queues/$host/dead/move {"destination": "missing"} -> 404
            POST queues/$host/dead/move {"destination": "dead"} -> 400
            POST queues/$host/dead/move {"destination": "orders", "cuont": 1} -> 400 {"reason": "*cuont"}
            POST queues/$host/dead/move {"destination": "orders", "count": 1} -> 200 {"moved": 1, "remaining": 3}
            POST queues/$host/dead/move {"destination": "orders"} -> 200 {"moved": 2, "reason": "*full"}"#,
        );
        assert_eq!([channel.drain("orders"), channel.drain("dead")], ["a b c", "d"]);
    });
}

#[test]
fn the_route_of_a_key_is_told_and_nothing_is_published() {
    on_bundled(|host| {
        host.play(
            r#"PUT queues/$host/billing {"durable": true} -> 201
            POST bindings/$host/e/amq.topic/e/amq.fanout {"routing_key": "order.*"} -> 201
            POST bindings/$host/e/amq.fanout/q/billing {} -> 201
            POST exchanges/$host/amq.topic/route {"routing_key": "order.paid"}
                -> 200 {"queues": ["billing"], "exchanges": ["amq.fanout", "amq.topic"]}
            POST exchanges/$host/amq.topic/route {"routing_key": "refund"} -> 200 {"queues": []}
            GET queues/$host/billing -> 200 {"messages": 0}"#,
        );
    });
}

#[test]
fn a_token_follows_its_user_until_a_logout_or_a_new_password() {
    on_bundled(|host| {
        let (user, nobody) = (host.user("monitoring"), Api::anonymous(host.node.http));
        let [first, second] = [(); 2].map(|()| {
            let answer = nobody.must("POST", "login", json!({"username": user, "password": PASSWORD}));
            nobody.with("authorization", &format!("Bearer {}", answer["token"].as_str().unwrap()))
        });
        first.play("GET nodes -> 200\nDELETE login -> 204\nGET whoami -> 401");
        let hash = salted::<Sha256>(PASSWORD);
        host.play(&format!(r#"PUT users/{user} {{"tags": "management", "password_hash": "{hash}"}} -> 204"#));
        second.play("GET nodes -> 401\nGET whoami -> 200");
        host.play(&format!(r#"PUT users/{user} {{"tags": "management", "password": "another"}} -> 204"#));
        second.play("GET whoami -> 401");
    });
}

#[test]
fn a_request_from_another_site_is_refused() {
    on_bundled(|host| {
        let guest = host.node.guest();
        for (header, value) in [("origin", "http://shop.example"), ("origin", "null"), ("sec-fetch-site", "same-site")]
        {
            guest.with(header, value).play("PUT vhosts/new -> 403");
        }
        guest.with("origin", &format!("http://127.0.0.1:{}", host.node.http)).play("PUT vhosts/new -> 201");
    });
}

#[test]
fn what_a_virtual_host_cannot_have_is_refused_by_name() {
    on_bundled(|host| {
        host.play(
            r#"PUT vhosts/$host {"default_queue_type": "stream"} -> 400 {"reason": "*stream"}
            PUT vhosts/$host {"tracing": true} -> 400 {"reason": "*tracing"}
            PUT vhosts/$host {"protected_from_deletion": true} -> 400 {"reason": "*protected_from_deletion"}"#,
        );
    });
}

#[test]
fn a_body_past_the_limit_is_refused() {
    let (mut ackord, node) = Node::bundled(|config| config.max_request_bytes = 1024);
    let describe =
        |length, status| format!(r#"PUT vhosts/new {{"description": "{}"}} -> {status}"#, "a".repeat(length));
    node.guest().play(&[describe(1024, 413), describe(1000, 201)].join("\n"));
    ackord.stop();
}
