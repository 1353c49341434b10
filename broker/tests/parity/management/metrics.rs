//! The broker's Prometheus metrics, and its alarms.

use std::collections::HashMap;

use ackord_test_servers::{output_of, program};
use amq_protocol::protocol::{BasicProperties, basic};
use serde_json::json;

use super::api::Api;
use super::nodes::{Node, on_bundled};
use crate::client::{durable_queue, publish};

fn scrape(api: &Api, path: &str) -> String {
    api.get(path).as_str().unwrap().to_owned()
}

fn samples(text: &str) -> HashMap<&str, f64> {
    let lines = text.lines().filter_map(|line| line.strip_prefix("ackord_broker_")?.rsplit_once(' '));
    lines.map(|(name, value)| (name, value.parse().unwrap())).collect()
}

#[test]
fn the_metrics_count_what_happened() {
    on_bundled(|host| {
        let (channel, queue) = (host.channel(), r#"odd"name\"#);
        channel.must(durable_queue(queue, json!({"x-max-length": 4, "x-overflow": "reject-publish"})));
        assert_eq!(channel.offer(queue, "a b c d e"), [true, true, true, true, false]);
        channel.post(basic::Publish { mandatory: true, ..publish("", "lost") }, BasicProperties::default(), "f");
        channel.confirms();
        channel.ack(channel.fetch(queue).tag);
        channel.reject(channel.fetch(queue).tag);
        channel.fetch(queue);
        host.node.api("guest", "wrong").play("GET whoami -> 401");

        let totals = scrape(&Api::anonymous(host.node.http), "/metrics");
        assert!(!totals.contains(&host.name) && !totals.contains("odd"));
        let text = totals + &scrape(&host.node.guest(), "/metrics/queues");
        let (samples, labels) = (samples(&text), format!(r#"{{vhost="{}",queue="odd\"name\\"}}"#, host.name));
        let expected = "published_total=6 confirmed_total=5 nacked_total=1 returned_total=1 delivered_total=3 \
            acked_total=1 rejected_total=1 dropped_total=1 messages_ready=1 messages_unacked=1 failed_logins_total=1 \
            connections=1 queues=1 disk_alarm=0 queue_messages_ready{}=1 queue_published_total{}=4";
        for (name, value) in expected.split(' ').map(|pair| pair.split_once('=').unwrap()) {
            assert_eq!(samples[&*name.replace("{}", &labels)].to_string(), value, "{name}");
        }
        for name in ["sync_duration_seconds_count", "sync_duration_seconds_sum", "disk_bytes", "disk_free_bytes"] {
            assert!(samples[name] > 0.0, "{name}");
        }

        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, &text).unwrap();
        output_of(program("promtool").args(["check", "metrics"]).stdin(file.reopen().unwrap()));
        let manual = include_str!("../../../../docs/management.md");
        for line in text.lines().filter_map(|line| line.strip_prefix("# TYPE ackord_broker_")) {
            assert!(manual.contains(&format!("`{}`", line.split(' ').next().unwrap())), "not in the manual: {line}");
        }
    });
}

#[test]
fn a_disk_alarm_shows_everywhere_and_stops_publishing() {
    let (mut ackord, node) = Node::bundled(|config| config.min_free_disk_bytes = 1 << 60);
    node.guest().play(
        r#"GET health/checks/alarms ~> 503 {"status": "failed", "alarms": [{"resource": "disk"}]}
        GET nodes -> 200 [{"disk_free_alarm": true, "mem_alarm": false}]
        GET overview -> 200 {"alarms": ["disk"]}
        POST exchanges/%2F/amq.topic/publish {"routing_key": "", "payload": "", "payload_encoding": "string"} -> 503"#,
    );
    assert_eq!(samples(&scrape(&node.guest(), "/metrics"))["disk_alarm"], 1.0);
    ackord.stop();
}
