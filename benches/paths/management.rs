//! The management API, one request at a time on one connection.

use std::time::Instant;

use ackord_test_servers::free_port;
use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::rig::{Rig, rate};
use crate::servers::start_broker;

const GUEST: &str = "Basic Z3Vlc3Q6Z3Vlc3Q=";

pub fn requests(rig: &Rig) -> Result<String> {
    let http = format!("127.0.0.1:{}", free_port());
    let (_broker, agent) = (start_broker(&[("--http", &http)]), ureq::agent());
    let call = |method: &str, path: &str, body: Value| -> Result<Vec<u8>> {
        let request = ureq::http::Request::builder().method(method).uri(format!("http://{http}/api/{path}"));
        let request = request.header("Authorization", GUEST).header("Content-Type", "application/json");
        let body = if body.is_null() { String::new() } else { body.to_string() };
        Ok(agent.run(request.body(body)?)?.body_mut().with_config().limit(u64::MAX).read_to_vec()?)
    };
    let (queues, started) = (rig.scaled(2000), Instant::now());
    for queue in 0..queues {
        call("PUT", &format!("queues/%2F/{queue}"), json!({"durable": true}))?;
    }
    let mut results = vec![format!("declare {}", rate(queues, started).trim())];

    let message = json!({
        "routing_key": "0", "properties": {"delivery_mode": 2},
        "payload": str::from_utf8(&rig.body)?, "payload_encoding": "string",
    });
    let (messages, started) = (rig.bodies(2000), Instant::now());
    for _ in 0..messages {
        call("POST", "exchanges/%2F/amq.default/publish", message.clone())?;
    }
    results.push(format!("publish {}", rate(messages, started).trim()));

    for path in ["overview", "queues?page=1&page_size=100", "queues", "definitions"] {
        let started = Instant::now();
        let answer = call("GET", path, Value::Null)?;
        results.push(format!("{path} {:.1?}", started.elapsed()));
        ensure!(path != "queues" || serde_json::from_slice::<Vec<Value>>(&answer)?.len() == queues);
    }
    Ok(results.join("; "))
}
