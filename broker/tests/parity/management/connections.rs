//! Connections, channels and consumers, and who may see and close them.

use serde_json::json;

use super::api::escape;
use super::nodes::on_both;
use crate::client::{Refused, consume};

#[test]
fn a_connection_shows_with_its_channel_and_consumer_until_it_is_closed() {
    on_both(|host| {
        let channel = host.channel();
        let queue = channel.queue(json!({}));
        channel.prefetch(2);
        let tag = channel.start(consume(&queue));
        channel.put(&queue, "a b c");
        let path = escape(&host.name_of(&channel.connection));
        let port = channel.connection.socket().local_addr().unwrap().port();
        let consumer = json!({
            "consumer_tag": tag, "ack_required": true, "exclusive": false, "prefetch_count": 2, "active": true,
            "queue": {"name": queue, "vhost": "$host"}, "channel_details": {"number": 1, "peer_port": port},
        });
        host.play(&format!(
            r#"GET connections/{path} ~> 200 {{"user": "guest", "vhost": "$host", "state": "running", "channels": 1,
                "protocol": "AMQP 0-9-1", "auth_mechanism": "PLAIN", "ssl": false, "frame_max": 8192, "timeout": 0,
                "peer_host": "127.0.0.1", "peer_port": {port},
                "client_properties": {{"capabilities": {{"connection.blocked": true}}}}}}
            GET connections/{path}/channels ~> 200 [{{"number": 1, "confirm": true, "transactional": false,
                "prefetch_count": 2, "consumer_count": 1, "messages_unacknowledged": 2}}]
            GET channels/{path}%20(1) ~> 200 {{"message_stats": {{"publish": 3}}, "consumer_details": [{consumer}]}}
            GET consumers/$host ~> 200 [{consumer}]
            GET queues/$host/{queue} ~> 200 {{"consumers": 1, "consumer_details": [{consumer}]}}
            GET channels/{path}%20(2) -> 404
            GET connections/nobody -> 404"#
        ));
        host.node.guest().with("x-reason", "stocktaking").play(&format!("DELETE connections/{path} -> 204"));
        channel.connection.failure().closes_connection(320, "stocktaking");
        host.play(&format!("GET connections/{path} ~> 404"));
        host.channel().await_ready(&queue, 3);
    });
}

#[test]
fn monitoring_sees_another_users_connection_and_only_an_administrator_closes_it() {
    on_both(|host| {
        let owner = host.user("");
        let channel = host.connect(&owner).unwrap().channel();
        let path = escape(&host.name_of(&channel.connection));
        host.play(&format!("GET connections/{path} ~> 200\nGET channels/{path}%20(1) ~> 200"));
        for (role, status) in [("management", 401), ("policymaker", 401), ("monitoring", 200)] {
            host.play_as(
                &host.user(role),
                &format!(
                    "GET connections/{path} -> {status}
                    GET connections/{path}/channels -> {status}
                    GET channels/{path}%20(1) -> {status}
                    DELETE connections/{path} -> 401
                    DELETE connections/username/{owner} -> 401"
                ),
            );
        }
        channel.round_trip().unwrap();
        host.play(&format!("DELETE connections/username/{owner} -> 204"));
        channel.connection.failure().closes_connection(320, "Closed via management plugin");
    });
}
