//! Virtual hosts: their isolation, their limits and their end.

use amq_protocol::protocol::BasicProperties;
use serde_json::json;

use super::nodes::{Host, PASSWORD, on_both};
use crate::client::{Refused, durable_queue, eventually};

#[test]
fn the_same_names_in_two_virtual_hosts_have_nothing_in_common() {
    on_both(|host| {
        let other = Host::new(host.node);
        for host in [host, &other] {
            host.play(
                r#"PUT queues/$host/orders {"durable": true} -> 201
                POST bindings/$host/e/amq.fanout/q/orders {} -> 201"#,
            );
        }
        other.play(r#"PUT policies/$host/short {"pattern": "", "definition": {"max-length": 1}} -> 201"#);
        let (here, there) = (host.channel(), other.channel());
        here.publish("amq.fanout", "", BasicProperties::default(), "a");
        here.put("orders", "b");
        assert_eq!([there.drain("orders"), here.drain("orders")], ["", "a b"]);
        there.inspect(&here.queue(json!({}))).closes_channel(404, &other.name);

        let user = host.user("administrator");
        other.connect(&user).closes_connection(530, "refused for user");
        host.node.log_in(&user, PASSWORD, "nowhere").closes_connection(530, "vhost nowhere not found");
    });
}

#[test]
fn deleting_a_virtual_host_closes_its_connections_and_leaves_nothing() {
    on_both(|host| {
        let (user, channel) = (host.user(""), host.channel());
        channel.put(&channel.queue(json!({})), "a");
        host.play(
            r#"PUT policies/$host/short {"pattern": "", "definition": {"max-length": 1}} -> 201
            PUT vhost-limits/$host/max-queues {"value": 1} -> 204
            GET vhosts/$host/connections ~> 200 [{"user": "guest"}]
            DELETE vhosts/$host -> 204
            DELETE vhosts/$host -> 404
            GET vhosts/$host -> 404"#,
        );
        channel.connection.failure().closes_connection(320, "CONNECTION_FORCED");
        host.play(
            r#"PUT vhosts/$host -> 201
            GET queues/$host -> 200 []
            GET policies/$host -> 200 []
            GET vhost-limits/$host -> 200 []
            GET vhosts/$host/permissions -> 200 [{"user": "guest", "configure": ".*", "write": ".*", "read": ".*"}]"#,
        );
        host.connect(&user).closes_connection(530, "refused for user");
    });
}

#[test]
fn a_virtual_host_has_a_description_and_a_default_queue_type() {
    on_both(|host| {
        host.play(
            r#"PUT vhosts/$host {"description": "The shop", "tags": "live,eu", "default_queue_type": "quorum"} -> 204
            GET vhosts/$host -> 200 {"name": "$host", "description": "The shop", "tags": ["live", "eu"],
                "default_queue_type": "quorum", "tracing": false, "metadata": {"description": "The shop"}}"#,
        );
        host.channel().queue(json!({}));
        host.play(r#"GET queues/$host -> 200 [{"type": "quorum"}]"#);
    });
}

#[test]
fn limits_bound_queues_and_connections() {
    on_both(|host| {
        let user = host.user("");
        host.play(
            r#"PUT vhost-limits/$host/max-queues {"value": 1} -> 204
            PUT vhost-limits/$host/max-connections {"value": 1} -> 204
            PUT vhost-limits/$host/max-sheep {"value": 1} -> 400
            GET vhost-limits/$host -> 200 [{"vhost": "$host", "value": {"max-queues": 1, "max-connections": 1}}]
            GET parameters/vhost-limits/$host/limits
                -> 200 {"component": "vhost-limits", "name": "limits", "value": {"max-queues": 1}}
            PUT parameters/unheard-of/$host/one {"value": {}} -> 400 {"reason": "*unheard-of"}"#,
        );
        let connection = host.connect(&user).unwrap();
        let queue = connection.channel().queue(json!({}));
        connection.channel().must(durable_queue(&queue, json!({})));
        connection.channel().call(durable_queue("more", json!({}))).closes_channel(406, "queue limit in vhost");
        host.play(r#"GET vhosts/$host/connections ~> 200 [{"vhost": "$host"}]"#);
        host.connect(&user).closes_connection(530, "connection limit (1) is reached");

        host.play("DELETE vhost-limits/$host/max-queues -> 204");
        connection.channel().must(durable_queue("more", json!({})));
        drop(connection);
        eventually(|| host.connect(&user).is_ok());
    });
}
