//! Each alert, in promtool: quiet, then firing alone, then clear again.

use std::collections::BTreeSet;

use ackord_test_servers::{output_of, program};
use serde_json::{Value, json};

use crate::site::{file, in_repository, read_repository};

/// A sample a minute: 20 healthy minutes, 25 with the fault, and 25 healthy ones.
fn series(name: &str, value_at: impl Fn(u32) -> u32) -> Value {
    let values: Vec<_> = (0..=70).map(|minute| value_at(minute).to_string()).collect();
    json!({"series": name, "values": values.join(" ")})
}

fn gauge(name: &str, healthy: u32, faulty: u32) -> Value {
    series(name, |minute| if (20..45).contains(&minute) { faulty } else { healthy })
}

/// The figures are increases a minute.
fn counter(name: &str, healthy: u32, faulty: u32) -> Value {
    series(name, |minute| {
        let faulty_minutes = minute.clamp(20, 45) - 20;
        faulty_minutes * faulty + (minute - faulty_minutes) * healthy
    })
}

/// The alert that each fault must raise, if any.
fn faults() -> Vec<(Option<&'static str>, Vec<Value>)> {
    let done = || counter(r#"ackord_deliveries_total{job="a",queue="q",outcome="done"}"#, 100, 100);
    let duplicates = r#"ackord_duplicates_total{job="a",queue="q"}"#;
    let queue = |broker: &str, name: &str, ready: [u32; 2], consumers: [u32; 2]| {
        let of = |figure| format!(r#"{broker}_queue_{figure}{{job="b",vhost="/",queue="{name}"}}"#);
        vec![gauge(&of("messages_ready"), ready[0], ready[1]), gauge(&of("consumers"), consumers[0], consumers[1])]
    };
    let mut raising = vec![
        ("AckordOutboxStuck", vec![gauge(r#"ackord_outbox_oldest_age_seconds{job="a"}"#, 60, 200)]),
        ("AckordOutboxStuck", vec![gauge(r#"ackord_outbox_parked_rows{job="a"}"#, 0, 1)]),
        ("AckordDeadLetters", vec![counter(r#"ackord_deliveries_total{job="a",queue="q",outcome="parked"}"#, 0, 1)]),
        ("AckordUnroutable", vec![counter(r#"ackord_publish_returns_total{job="a"}"#, 0, 1)]),
        ("AckordBrokerNacks", vec![counter(r#"ackord_publish_nacks_total{job="a"}"#, 0, 1)]),
        ("AckordConsumerNacks", vec![done(), counter(r#"ackord_consumer_nacks_total{job="a",queue="q"}"#, 2, 30)]),
        ("AckordConsumerNacks", vec![gauge(r#"ackord_breaker_open{job="a",queue="q"}"#, 0, 1)]),
        ("AckordDuplicateSpike", vec![done(), counter(duplicates, 5, 30)]),
        ("AckordLostLeases", vec![counter(r#"ackord_lost_leases_total{job="a",queue="q"}"#, 0, 1)]),
        ("AckordStoreDown", vec![gauge(r#"ackord_store_up{job="a",queue="q"}"#, 1, 0)]),
        ("AckordStoreDown", vec![counter(r#"ackord_outbox_errors_total{job="a"}"#, 0, 5)]),
        (
            "AckordTargetDown",
            vec![
                gauge(r#"up{job="a"}"#, 1, 0),
                json!({"series": r#"ackord_publish_nacks_total{job="a"}"#, "values": "0+0x19"}),
            ],
        ),
    ];
    for broker in ["ackord_broker", "rabbitmq_detailed"] {
        raising.push(("AckordDeadLetters", queue(broker, "q.dead", [0, 1], [0, 0])));
        raising.push(("AckordNoConsumer", queue(broker, "q", [5, 5], [1, 0])));
    }
    for alarm in [
        "ackord_publish_blocked",
        "ackord_broker_disk_alarm",
        "ackord_broker_memory_alarm",
        "rabbitmq_alarms_free_disk_space_watermark",
        "rabbitmq_alarms_memory_used_watermark",
    ] {
        let calm = gauge(r#"ackord_broker_disk_alarm{job="b",instance="other"}"#, 0, 0);
        raising.push(("AckordBrokerBlocked", vec![calm, gauge(&format!(r#"{alarm}{{job="b"}}"#), 0, 1)]));
    }
    let harmless = [
        queue("ackord_broker", "q.retry.10s", [0, 9], [0, 0]),
        queue("ackord_broker", "idle", [0, 0], [1, 0]),
        vec![done(), series(duplicates, |minute| if minute < 37 { 0 } else { 1000 })],
        vec![gauge(r#"up{job="unrelated"}"#, 1, 0)],
    ];
    raising.into_iter().map(|(alert, input)| (Some(alert), input)).chain(harmless.map(|input| (None, input))).collect()
}

#[test]
fn each_alert_fires_alone_and_clears() {
    let firing = |time: &str, alert: Option<&str>| {
        let samples =
            Vec::from_iter(alert.map(|alert| json!({"labels": format!("{{alertname=\"{alert}\"}}"), "value": 1})));
        json!({"expr": r#"count by (alertname) (ALERTS{alertstate="firing"})"#, "eval_time": time, "exp_samples": samples})
    };
    let case = |(alert, input): (Option<&str>, Vec<Value>)| {
        let checks = [firing("19m", None), firing("40m", alert), firing("70m", None)];
        json!({"name": input[0]["series"], "interval": "1m", "input_series": input, "promql_expr_test": checks})
    };
    let tests: Vec<_> = faults().into_iter().map(case).collect();
    let suite = json!({"rule_files": [in_repository("deploy/prometheus/alerts.yml")], "tests": tests});
    output_of(program("promtool").args(["test", "rules"]).arg(file(&suite.to_string()).path()));
}

#[test]
fn each_alert_is_tested_and_links_to_its_runbook_entry() {
    let (rules, runbook) = (read_repository("deploy/prometheus/alerts.yml"), read_repository("docs/runbook.md"));
    let mut alerts = BTreeSet::new();
    for rule in rules.split("- alert: ").skip(1) {
        let name = rule.lines().next().unwrap();
        assert!(rule.contains(&format!("runbook_url: docs/runbook.md#{}\n", name.to_lowercase())), "{name}");
        assert!(runbook.contains(&format!("\n### {name}\n")), "{name}");
        alerts.insert(name);
    }
    assert_eq!(alerts, faults().into_iter().filter_map(|(alert, _)| alert).collect());
}
