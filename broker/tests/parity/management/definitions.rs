//! Definitions, from RabbitMQ to the bundled broker and back.

use amq_protocol::protocol::BasicProperties;
use serde_json::{Value, json};
use sha2::Sha512;

use super::nodes::{Host, Node, on_both, on_bundled, salted, with_all_of_rabbitmq};
use crate::client::{Refused, durable_queue};

const TOPOLOGY: &str = r##"
    PUT exchanges/$host/orders {"type": "topic", "durable": true, "arguments": {"alternate-exchange": "rest"}} -> 201
    PUT exchanges/$host/rest {"type": "headers", "durable": true, "internal": true} -> 201
    PUT queues/$host/billing {"durable": true, "arguments": {"x-queue-type": "quorum", "x-delivery-limit": 5}} -> 201
    PUT queues/$host/%E8%AE%A2%E5%8D%95 {"durable": true, "arguments": {"x-max-priority": 3}} -> 201
    POST bindings/$host/e/orders/q/billing {"routing_key": "order.*"} -> 201
    POST bindings/$host/e/amq.topic/e/orders {"routing_key": "#"} -> 201
    POST bindings/$host/e/rest/q/%E8%AE%A2%E5%8D%95 {"arguments": {"x-match": "any", "region": 7}} -> 201
    PUT policies/$host/short {"pattern": "^bill", "definition": {"max-length": 9}, "priority": 2} -> 201
    PUT vhost-limits/$host/max-queues {"value": 50} -> 204"##;

/// The items of an export that mention `word`, in a fixed order.
fn about(word: &str, definitions: &Value) -> Vec<String> {
    let mut items = Vec::new();
    for section in ["users", "vhosts", "permissions", "parameters", "policies", "exchanges", "queues", "bindings"] {
        for item in definitions[section].as_array().unwrap() {
            // RabbitMQ repeats the metadata, or leaves it at that, depending on how a virtual host was made.
            let item = if section == "vhosts" { &json!([item["name"], item["metadata"]]) } else { item };
            items.push(format!("{section} {item}"));
        }
    }
    items.retain(|item| item.contains(word));
    items.sort();
    items
}

fn check_moved_in(node: Node) {
    node.api("moving-clerk", "密码").play(r#"GET whoami -> 200 {"tags": ["management"]}"#);
    node.log_in("moving-till", "wrong", "moving").closes_connection(403, "Login was refused");
    let till = node.log_in("moving-till", "long", "moving").unwrap().channel().confirming();
    till.publish("amq.topic", "order.paid", BasicProperties::default(), "a");
    till.call(durable_queue("more", json!({}))).closes_channel(403, "configure access");
    assert_eq!(node.log_in("moving-clerk", "密码", "moving").unwrap().channel().drain("billing"), "a");
}

#[test]
fn definitions_make_the_round_trip_and_the_imported_users_log_in() {
    let (mut ackord, bundled) = Node::bundled(|_| {});
    with_all_of_rabbitmq(|rabbitmq| {
        let (there, here, hash) = (rabbitmq.guest(), bundled.guest(), salted::<Sha512>("long"));
        there.play(&format!(
            r#"PUT vhosts/moving {{"description": "The shop", "tags": "live", "default_queue_type": "classic"}} -> 201
            PUT users/moving-clerk {{"password": "密码", "tags": "management"}} -> 201
            PUT users/moving-till
                {{"password_hash": "{hash}", "hashing_algorithm": "rabbit_password_hashing_sha512", "tags": ""}} -> 201
            PUT permissions/moving/moving-clerk {{"configure": ".*", "write": ".*", "read": ".*"}} -> 201
            PUT permissions/moving/moving-till {{"configure": "", "write": "^amq", "read": ""}} -> 201"#
        ));
        there.play(&TOPOLOGY.replace("$host", "moving"));
        let original = there.get("definitions");
        assert_eq!(about("moving", &original).len(), 15);

        here.must("POST", "definitions", original.clone());
        check_moved_in(bundled);
        here.play(r#"PUT users/newcomer {"password": "slowly hashed", "tags": "management"} -> 201"#);
        let exported = here.get("definitions");
        assert_eq!(about("moving", &exported), about("moving", &original));
        assert_eq!(exported["users_without_passwords"], json!(["newcomer"]));

        let clear = r#"DELETE vhosts/moving -> 204
            POST users/bulk-delete {"users": ["moving-clerk", "moving-till", "newcomer"]} -> 204"#;
        there.play(clear);
        there.play(r#"PUT users/newcomer {"password": "earlier", "tags": "management"} -> 201"#);
        there.must("POST", "definitions", exported.clone());
        check_moved_in(rabbitmq);
        assert_eq!(about("moving", &there.get("definitions")), about("moving", &original));
        there.play(r#"GET users/newcomer -> 200 {"password_hash": "", "tags": ["management"]}"#);
        rabbitmq.api("newcomer", "earlier").play("GET whoami -> 401");
        there.play(clear);

        here.must("POST", "definitions", exported);
        bundled.api("newcomer", "slowly hashed").play("GET whoami -> 200");
    });
    ackord.stop();
}

#[test]
fn one_virtual_hosts_definitions_import_into_another() {
    on_both(|host| {
        let (api, copy) = (host.node.guest(), Host::new(host.node));
        host.play(TOPOLOGY);
        api.must("POST", &format!("definitions/{}", copy.name), api.get(&format!("definitions/{}", host.name)));
        copy.play(
            r#"GET queues/$host ~> 200 [{"name": "billing", "type": "quorum", "policy": "short"}, {"name": "订单"}]
            GET exchanges/$host/rest -> 200 {"internal": true}
            GET exchanges/$host/rest/bindings/source -> 200 [{"arguments": {"region": 7}}]"#,
        );
    });
}

#[test]
fn a_file_with_a_mistake_changes_nothing_and_the_error_names_the_item() {
    on_bundled(|host| {
        host.play(TOPOLOGY);
        let (api, vhost) = (host.node.guest(), &host.name);
        let before = api.get("definitions");
        let binding = json!({"vhost": vhost, "source": "gone", "destination": "billing", "destination_type": "queue"});
        let stream = json!({"vhost": vhost, "name": "log", "durable": true, "arguments": {"x-queue-type": "stream"}});
        let mistakes = [
            ("bindings", binding, "no exchange 'gone'"),
            ("queues", stream, "stream"),
            ("queues", json!({"vhost": vhost, "name": "billing", "durable": true}), "inequivalent"),
            ("queues", json!({"vhost": "nowhere", "name": "billing"}), "nowhere"),
            ("parameters", json!({"vhost": vhost, "component": "shovel", "name": "out", "value": {}}), "shovel"),
            ("topic_permissions", json!({"vhost": vhost, "user": "guest"}), "topic permissions"),
        ];
        for (section, item, words) in mistakes {
            let file = json!({"vhosts": [{"name": "new"}], section: [item]});
            let answer = api.send("POST", "definitions", &file.to_string());
            let reason = answer.body["reason"].as_str().unwrap_or_default();
            assert!(reason.starts_with(&format!("{section}[0]")) && reason.contains(words), "{answer:?}");
            assert_eq!((answer.status, &api.get("definitions")), (400, &before));
        }
    });
}
