//! From a workload with known faults, through a real Prometheus, to the dashboards' queries and the alerts.

use std::collections::BTreeSet;
use std::fs::File;
use std::time::Duration;

use ackord::{Bus, Bytes, Delivery, Failure, Message, Queue, Topology};
use ackord_test_servers::{Redis, free_port, output_of, program};

use crate::dashboards::queries;
use crate::prometheus::Prometheus;
use crate::site::{Site, file, http_get, read_repository, watch};

const ORDERS: usize = 100;
const DUPLICATES: usize = 11;
const FAILING_ONCE: usize = 13;
const POISONED: usize = 3;
const NACKED: usize = 5;
const UNROUTABLE: usize = 7;

/// The publisher has no outbox, whose resends would be answered and counted again.
async fn start_service(site: &Site, redis: &Redis) -> [Bus; 2] {
    let full = Queue::new("full").argument("x-queue-type", "classic").argument("x-max-length", 1);
    let topology = Topology::new().queue(full.argument("x-overflow", "reject-publish"));
    let bus = Bus::connect(site.url()).dedup(redis.url()).topology(topology).await.unwrap();
    let handler = async |order: Delivery<Bytes>| match order.id().parse::<usize>()? {
        number if number < POISONED => Err(Failure::park("poisoned")),
        number if number < POISONED + FAILING_ONCE && order.attempt() == 1 => Err("flaky".into()),
        _ => Ok(()),
    };
    bus.subscribe("billing").retry([Duration::from_millis(10)]).handle(handler).await.unwrap();
    [bus, Bus::connect(site.url()).outbox(site.sqlite("outbox.db")).await.unwrap()]
}

async fn inject([bus, with_outbox]: &[Bus; 2]) {
    let order = |number: usize| Message::to_queue("billing", "{}").with_id(number.to_string());
    let orders = (1..ORDERS).chain(ORDERS - DUPLICATES..ORDERS).map(order);
    let refused = [("full", 1 + NACKED), ("nowhere", UNROUTABLE)];
    let refused =
        refused.into_iter().flat_map(|(queue, count)| (0..count).map(move |_| Message::to_queue(queue, "{}")));
    let results = bus.publish_all(orders.chain(refused)).await;
    assert_eq!(results.iter().filter(|result| result.is_err()).count(), NACKED + UNROUTABLE);
    assert!(with_outbox.publish(order(0).with_ordering_key("key")).await.unwrap().is_stored());
}

/// The only test here with a bus in its own process, so the process's metrics are all its own.
#[test]
fn every_panel_has_data_and_the_counts_are_those_injected() {
    let (site, redis, runtime) = (Site::bundled(&[]), Redis::start(), tokio::runtime::Runtime::new().unwrap());
    let port = runtime.block_on(ackord::telemetry::serve("127.0.0.1:0")).unwrap().port();
    let buses = runtime.block_on(start_service(&site, &redis));
    let prometheus = Prometheus::start("prometheus.yml", &site, port);
    let (delivery, broker) = (queries("delivery"), queries("broker"));
    let counts = || Vec::from_iter(delivery[..5].iter().map(|(title, query)| (&**title, prometheus.values(query))));
    let expecting = |counts: [usize; 5]| {
        let titles = ["Duplicates", "Consumer nacks", "Broker nacks", "Returns", "Dead letters"];
        Vec::from_iter(titles.into_iter().zip(counts.map(|count| vec![count as f64])))
    };
    watch(counts, |seen| *seen == expecting([0; 5]));
    watch(|| prometheus.values("sum(up)"), |targets| *targets == [3.0]);

    runtime.block_on(inject(&buses));
    let settled = r#"sum(ackord_deliveries_total{outcome!="retried"})"#;
    watch(|| prometheus.values(settled), |count| *count == [(ORDERS + DUPLICATES) as f64]);
    watch(counts, |seen| *seen == expecting([DUPLICATES, FAILING_ONCE + POISONED, NACKED, UNROUTABLE, POISONED]));
    for (series, count) in [("ackord_broker_nacked_total", NACKED), ("ackord_broker_returned_total", UNROUTABLE)] {
        watch(|| prometheus.values(series), |seen| *seen == [count as f64]);
    }
    let empty = || Vec::from_iter(delivery.iter().chain(&broker).filter(|(_, query)| !prometheus.has_data(query)));
    watch(empty, Vec::is_empty);
    for alert in ["DeadLetters", "Unroutable", "BrokerNacks", "ConsumerNacks", "NoConsumer"] {
        watch(
            || (alert, prometheus.has_data(&format!(r#"ALERTS{{alertname="Ackord{alert}"}}"#))),
            |(_, raised)| *raised,
        );
    }

    let [ours, brokers] =
        [port, site.http_port].map(|port| http_get(&format!("http://127.0.0.1:{port}/metrics")).unwrap());
    for text in [&ours, &brokers] {
        output_of(program("promtool").args(["check", "metrics"]).stdin(File::open(file(text).path()).unwrap()));
    }
    let served: BTreeSet<_> = ours.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()).collect();
    let reference = read_repository("docs/metrics.md");
    let listed = reference.lines().filter_map(|line| line.strip_prefix("| `")?.split('`').next());
    assert_eq!(served, listed.filter(|name| name.starts_with("ackord_")).collect());
    for name in read_repository("deploy/prometheus/alerts.yml").split(|c: char| !c.is_alphanumeric() && c != '_') {
        assert!(!name.starts_with("ackord_") || prometheus.has_data(name), "an alert reads {name}");
    }
}

#[test]
fn the_queue_alerts_read_rabbitmqs_metrics() {
    let site = Site::rabbitmq();
    site.declare(r#"queues = [{ name = "idle" }, { name = "idle.dead" }]"#);
    site.publish("--key idle", 0..4);
    site.publish("--key idle.dead", 0..1);
    let prometheus = Prometheus::start("prometheus.rabbitmq.yml", &site, free_port());
    let depth = format!(r#"ackord:queue_messages_ready{{vhost="{}",queue="idle"}}"#, site.vhost);
    watch(|| prometheus.values(&depth), |depth| *depth == [4.0]);
    watch(|| prometheus.values(r#"count(ALERTS{queue="idle"}) by (alertname)"#), |alerts| alerts.len() == 2);

    let rules = read_repository("deploy/prometheus/alerts.yml");
    let names = rules.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|name| name.starts_with("rabbitmq_"));
    watch(|| Vec::from_iter(names.clone().filter(|name| !prometheus.has_data(name))), Vec::is_empty);
}
