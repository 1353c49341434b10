//! `/metrics`, which names nothing and so needs no login, and `/metrics/queues`, which does both.

use std::sync::Arc;

use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;

use super::call::Call;
use super::queues::Snapshot;
use super::{Api, Reply};
use crate::engine::put_metric;

type Series = (&'static str, &'static str, fn(&Snapshot) -> u64);

const PER_QUEUE: [Series; 7] = [
    ("queue_messages_ready", "Messages that wait for a consumer.", |queue| queue.figures.ready),
    ("queue_messages_unacked", "Messages that wait for an ack.", |queue| queue.figures.unacked),
    ("queue_ready_bytes", "The size of the ready messages' bodies.", |queue| queue.ready_bytes),
    ("queue_consumers", "Consumers.", |queue| queue.consumers as u64),
    ("queue_published_total", "Messages that reached the queue.", |queue| queue.figures.traffic.published),
    ("queue_delivered_total", "Deliveries, repeated ones included.", |queue| queue.figures.traffic.delivered),
    ("queue_acked_total", "Deliveries acked.", |queue| queue.figures.traffic.acked),
];

fn exposition(text: String) -> Reply {
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response())
}

pub(super) async fn totals(State(api): State<Arc<Api>>) -> Reply {
    exposition(api.ask(|engine| engine.metrics()).await?)
}

/// Exclusive queues are left out: each has a new name, and would be a new series.
pub async fn queues(call: Call) -> Reply {
    let mut queues = call.api.ask(|engine| Snapshot::take_all(engine, &engine.hosts().collect::<Vec<_>>())).await?;
    queues.retain(|queue| !queue.exclusive);
    let escape = |text: &str| text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
    let label = |queue: &Snapshot| format!("{{vhost=\"{}\",queue=\"{}\"}}", escape(&queue.host), escape(&queue.name));
    let (labels, mut text): (Vec<_>, _) = (queues.iter().map(label).collect(), String::new());
    for (name, help, figure) in PER_QUEUE {
        put_metric(name, help, labels.iter().zip(queues.iter().map(figure)), &mut text);
    }
    exposition(text)
}
