//! What was set up through the API outlives the broker.

use serde_json::json;

use super::nodes::{Host, Node};
use crate::client::{Refused, durable_queue};

#[test]
fn users_permissions_limits_and_policies_hold_after_a_restart_and_deletions_too() {
    let (mut ackord, node) = Node::bundled(|_| {});
    let (host, deleted) = (Host::new(node), Host::new(node));
    deleted.user("");
    deleted.channel().queue(json!({}));
    drop(deleted);
    host.play(
        r#"PUT vhosts/$host {"description": "The shop", "tags": "live"} -> 204
        PUT users/clerk {"password": "secret", "tags": "monitoring"} -> 201
        PUT permissions/$host/clerk {"configure": "^more$", "write": ".*", "read": ".*"} -> 201
        PUT permissions/%2F/clerk {"configure": ".*", "write": ".*", "read": ".*"} -> 201
        DELETE permissions/%2F/clerk -> 204
        PUT queues/$host/orders {"durable": true} -> 201
        PUT vhost-limits/$host/max-queues {"value": 1} -> 204
        PUT policies/$host/short {"pattern": "", "definition": {"max-length": 2}} -> 201
        PUT policies/$host/shorter {"pattern": "", "definition": {"max-length": 1}, "priority": 1} -> 201
        DELETE policies/$host/shorter -> 204"#,
    );
    let before = node.guest().get("definitions");
    // The second start reads what the first one wrote.
    for _ in 0..2 {
        ackord.restart();
        assert_eq!(node.guest().get("definitions"), before);
        node.log_in("clerk", "secret", "/").closes_connection(530, "refused for user");
        let connection = node.log_in("clerk", "secret", &host.name).unwrap();
        let declare = |name| connection.channel().call(durable_queue(name, json!({})));
        declare("other").closes_channel(403, "configure access");
        declare("more").closes_channel(406, "queue limit");
        let channel = connection.channel().confirming();
        channel.put("orders", "a b c");
        assert_eq!(channel.drain("orders"), "b c");
    }
}

#[test]
fn the_default_user_and_virtual_host_stay_deleted() {
    let (mut ackord, node) = Node::bundled(|_| {});
    node.guest().play(
        r#"PUT users/admin {"password": "secret", "tags": "administrator"} -> 201
        DELETE vhosts/%2F -> 204
        DELETE users/guest -> 204"#,
    );
    ackord.restart();
    node.api("admin", "secret").play("GET vhosts -> 200 []\nGET users/guest -> 404");
}
