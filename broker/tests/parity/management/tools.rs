//! Other people's management tools, unchanged, on both brokers.

use ackord_test_servers::{output_of, python};
use serde_json::{Value, json};

use super::api::Api;
use super::nodes::{on_both, rabbitmq_port};
use crate::client::eventually;

#[test]
fn rabbitmqadmin_works() {
    let folder = tempfile::tempdir().unwrap();
    let script = folder.path().join("rabbitmqadmin");
    std::fs::write(&script, Api::anonymous(rabbitmq_port()).get("/cli/rabbitmqadmin").as_str().unwrap()).unwrap();
    on_both(|host| {
        let run = |arguments: &str| {
            let mut command = python();
            command.env("HOME", folder.path()).current_dir(folder.path()).arg(&script);
            command.args(["--host", "127.0.0.1", "--port", &host.node.http.to_string(), "--vhost", &host.name]);
            output_of(command.args(arguments.replace("$host", &host.name).split(' ')))
        };
        let json = |arguments: &str| serde_json::from_str::<Value>(&run(&format!("-f raw_json {arguments}"))).unwrap();
        run("declare user name=$host-admin password=secret tags=administrator");
        run("declare permission vhost=$host user=$host-admin configure=.* write=.* read=.*");
        run("-u $host-admin -p secret declare exchange name=orders type=topic");
        run("declare queue name=billing queue_type=quorum");
        run("declare binding source=orders destination=billing routing_key=paid");
        run(r#"declare policy name=short pattern=^bill definition={"max-length":9}"#);
        run("declare vhost_limit vhost=$host name=max-queues value=5");
        assert_eq!(run("publish exchange=orders routing_key=paid payload=订单").trim(), "Message published");
        eventually(|| json("list queues name messages") == json!([{"name": "billing", "messages": 1}]));
        assert_eq!(json("get queue=billing")[0]["payload"], "订单");
        assert!(run("show overview").contains("4.2."));

        run("export $host.json");
        run("purge queue name=billing");
        run("delete binding source=orders destination=billing destination_type=queue properties_key=paid");
        run("delete queue name=billing");
        run("delete user name=$host-admin");
        assert_eq!(json("list bindings"), json!([]));
        run("import $host.json");
        host.play(r#"GET exchanges/$host/orders/bindings/source -> 200 [{"destination": "billing"}]"#);
    });
}

#[test]
fn amqpstorms_management_client_works() {
    on_both(|host| {
        let program = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/clients/python/amqpstorm_scenarios.py");
        let ports = [host.node.http, host.node.amqp].map(|port| port.to_string());
        let passed = output_of(python().arg(program).args(ports).arg(format!("/{}", host.name)));
        assert_eq!(passed.split_whitespace().collect::<Vec<_>>(), ["node", "accounts", "messages", "connections"]);
    });
}
