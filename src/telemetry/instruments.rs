//! Every metric of the library. Handles are made once, so each series exists from the start, at zero,
//! and the only label that varies is the subscription's name.

use std::time::{Duration, SystemTime};

use metrics::{Counter, Gauge, Histogram, Label};

use crate::Message;
use crate::message::unix_millis;
use crate::outbox::Backlog;
use crate::publisher::{Safe, Verdict};

type Labels<'a> = &'a [(&'static str, &'a str)];

fn labels(pairs: Labels<'_>) -> Vec<Label> {
    pairs.iter().map(|(name, value)| Label::new(*name, value.to_string())).collect()
}

fn counter(name: &'static str, help: &'static str, pairs: Labels<'_>) -> Counter {
    metrics::describe_counter!(name, help);
    metrics::counter!(name, labels(pairs))
}

fn gauge(name: &'static str, help: &'static str, pairs: Labels<'_>) -> Gauge {
    metrics::describe_gauge!(name, help);
    metrics::gauge!(name, labels(pairs))
}

fn histogram(name: &'static str, help: &'static str, pairs: Labels<'_>) -> Histogram {
    metrics::describe_histogram!(name, help);
    metrics::histogram!(name, labels(pairs))
}

pub(crate) struct PublisherMetrics {
    outcomes: [Counter; 3],
    pub confirms: Counter,
    pub nacks: Counter,
    pub returns: Counter,
    pub confirm_seconds: Histogram,
    pub in_flight: Gauge,
    pub blocked: Gauge,
    pub reconnects: Counter,
}

impl PublisherMetrics {
    pub fn new() -> Self {
        let outcome = |outcome| {
            counter("ackord_publishes_total", "Messages published by the application.", &[("outcome", outcome)])
        };
        Self {
            outcomes: ["confirmed", "stored", "failed"].map(outcome),
            confirms: counter("ackord_publish_confirms_total", "Sends that the broker confirmed and routed.", &[]),
            nacks: counter("ackord_publish_nacks_total", "Sends that the broker nacked.", &[]),
            returns: counter("ackord_publish_returns_total", "Sends that the broker returned as unroutable.", &[]),
            confirm_seconds: histogram(
                "ackord_publish_confirm_seconds",
                "Time from a send to the broker's answer.",
                &[],
            ),
            in_flight: gauge("ackord_publish_in_flight", "Sends that await the broker's answer.", &[]),
            blocked: gauge("ackord_publish_blocked", "1 while the broker blocks publishers.", &[]),
            reconnects: counter("ackord_publish_reconnects_total", "Times the publisher has reconnected.", &[]),
        }
    }

    pub fn count(&self, verdict: &Verdict) {
        let [confirmed, stored, failed] = &self.outcomes;
        match verdict {
            Ok(Safe::Confirmed) => confirmed,
            Ok(Safe::Stored) => stored,
            Err(_) => failed,
        }
        .increment(1);
    }
}

pub(crate) struct OutboxMetrics {
    rows: Gauge,
    parked: Gauge,
    oldest: Gauge,
    pub relayed: Counter,
    pub errors: Counter,
}

impl OutboxMetrics {
    pub fn new() -> Self {
        Self {
            rows: gauge("ackord_outbox_rows", "Rows in the outbox.", &[]),
            parked: gauge("ackord_outbox_parked_rows", "Outbox rows that wait for an operator.", &[]),
            oldest: gauge(
                "ackord_outbox_oldest_age_seconds",
                "Age of the oldest outbox row that is due and not parked.",
                &[],
            ),
            relayed: counter("ackord_outbox_relayed_total", "Outbox rows that this process has sent.", &[]),
            errors: counter("ackord_outbox_errors_total", "Calls to the outbox that failed.", &[]),
        }
    }

    pub fn show(&self, backlog: Backlog) {
        self.rows.set(backlog.rows as f64);
        self.parked.set(backlog.parked as f64);
        self.oldest.set(backlog.oldest);
    }
}

pub(crate) struct ConsumerMetrics {
    /// Done, duplicate, retried and parked.
    deliveries: [Counter; 4],
    /// Retried and parked.
    nacks: [Counter; 2],
    duplicates: Counter,
    end_to_end_seconds: Histogram,
    pub waits: Counter,
    pub lost_leases: Counter,
    pub handler_seconds: Histogram,
    pub breaker_open: Gauge,
    pub reconnects: Counter,
}

impl ConsumerMetrics {
    pub fn new(queue: &str) -> Self {
        let by_outcome = |name, help| move |outcome| counter(name, help, &[("queue", queue), ("outcome", outcome)]);
        let queue = &[("queue", queue)];
        Self {
            deliveries: ["done", "duplicate", "retried", "parked"]
                .map(by_outcome("ackord_deliveries_total", "Deliveries, by what became of them.")),
            nacks: ["retried", "parked"]
                .map(by_outcome("ackord_consumer_nacks_total", "Deliveries that no handler accepted.")),
            duplicates: counter("ackord_duplicates_total", "Copies of handled messages that were dropped.", queue),
            end_to_end_seconds: histogram("ackord_end_to_end_seconds", "Time from publish to done.", queue),
            waits: counter("ackord_waits_total", "Times a copy had to wait for another attempt.", queue),
            lost_leases: counter("ackord_lost_leases_total", "Handlers that ended after their lease was lost.", queue),
            handler_seconds: histogram("ackord_handler_seconds", "Time in the handler.", queue),
            breaker_open: gauge("ackord_breaker_open", "1 while a run of failures has paused all but probes.", queue),
            reconnects: counter("ackord_consumer_reconnects_total", "Times a subscription has reconnected.", queue),
        }
    }

    pub fn done(&self, message: &Message) {
        self.deliveries[0].increment(1);
        if let Some(sent_at) = message.sent_at() {
            self.end_to_end_seconds
                .record(Duration::from_millis(unix_millis(SystemTime::now()).saturating_sub(sent_at)));
        }
    }

    pub fn duplicate(&self) {
        self.deliveries[1].increment(1);
        self.duplicates.increment(1);
    }

    pub fn retried(&self) {
        self.deliveries[2].increment(1);
        self.nacks[0].increment(1);
    }

    pub fn parked(&self) {
        self.deliveries[3].increment(1);
        self.nacks[1].increment(1);
    }
}

pub(crate) struct StoreMetrics {
    pub seconds: Histogram,
    pub errors: Counter,
    pub up: Gauge,
}

impl StoreMetrics {
    pub fn new(queue: &str) -> Self {
        let queue = &[("queue", queue)];
        let up = gauge("ackord_store_up", "0 while the dedup store is failing.", queue);
        up.set(1);
        Self {
            seconds: histogram("ackord_store_seconds", "Time of one batch of calls to the dedup store.", queue),
            errors: counter("ackord_store_errors_total", "Batches that the dedup store failed.", queue),
            up,
        }
    }
}
