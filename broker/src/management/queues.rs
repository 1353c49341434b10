//! `/api/queues`

use std::sync::Arc;

use amq_protocol::protocol::{AMQPClass, queue};
use serde::Serialize;
use serde_json::Value as Json;

use super::call::{Call, created, done, found};
use super::connections::consumer_row;
use super::failure::Failure;
use super::fields::{Fields, short_string};
use super::form::Form;
use super::listing::{Row, to_json};
use super::rates::Stats;
use super::{NODE, Reply};
use crate::engine::{Engine, Figures, HostKey, Policy, QueueKey, View};
use crate::wire::table::{Table, Value};

/// What is copied on the engine's thread, which is as little as can be.
pub struct Snapshot {
    key: QueueKey,
    pub host: Arc<str>,
    pub name: Box<str>,
    pub durable: bool,
    pub auto_delete: bool,
    pub exclusive: bool,
    quorum: bool,
    arguments: Box<[u8]>,
    policy: Option<Arc<Policy>>,
    delivery_limit: Option<u64>,
    pub consumers: usize,
    pub ready_bytes: u64,
    pub figures: Figures,
}

impl Snapshot {
    fn take(view: &View<'_>, key: QueueKey, host: Arc<str>) -> Self {
        let queue = &view.queues[key];
        Self {
            key,
            host,
            name: queue.name.clone(),
            durable: queue.is_stored(),
            auto_delete: queue.auto_delete,
            exclusive: queue.owner.is_some(),
            quorum: queue.settings.quorum,
            arguments: queue.arguments.clone(),
            policy: queue.policy.clone(),
            delivery_limit: queue.settings.delivery_limit,
            consumers: queue.consumers.len(),
            ready_bytes: queue.ready(view.store).bytes,
            figures: view.queue_figures(key),
        }
    }

    pub fn take_all(engine: &Engine, hosts: &[HostKey]) -> Vec<Self> {
        let view = engine.view();
        let names: slotmap::SecondaryMap<_, Arc<str>> =
            hosts.iter().map(|&host| (host, engine.host_name(host).into())).collect();
        let mut all = Vec::with_capacity(hosts.iter().map(|&host| view.hosts[host].queues.len()).sum());
        let queues = view.queues.iter();
        all.extend(queues.filter_map(|(key, queue)| Some(Self::take(&view, key, names.get(queue.host)?.clone()))));
        all
    }

    fn kind(&self) -> &'static str {
        if self.quorum { "quorum" } else { "classic" }
    }

    /// With the type spelt out, so that they mean the same under any default.
    pub fn arguments(&self) -> Fields {
        let mut arguments = Table(&self.arguments).without(&["x-queue-type"]);
        Value::Text(self.kind().as_bytes()).put_field("x-queue-type", &mut arguments);
        Fields(arguments.into())
    }
}

struct QueueRow<'a> {
    queue: &'a Snapshot,
    /// Its depths and its counts.
    stats: [Stats; 2],
}

impl Serialize for QueueRow<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Written<'a> {
            name: &'a str,
            vhost: &'a str,
            r#type: &'a str,
            durable: bool,
            auto_delete: bool,
            exclusive: bool,
            arguments: Fields,
            node: &'a str,
            state: &'a str,
            #[serde(skip_serializing_if = "Option::is_none")]
            policy: Option<&'a str>,
            effective_policy_definition: Fields,
            #[serde(skip_serializing_if = "Option::is_none")]
            delivery_limit: Option<u64>,
            consumers: usize,
            message_bytes_ready: u64,
            #[serde(flatten)]
            depths: &'a Stats,
            message_stats: &'a Stats,
        }
        let Self { queue, stats: [depths, message_stats] } = self;
        let policy = queue.policy.as_deref();
        let written = Written {
            name: &queue.name,
            vhost: &queue.host,
            r#type: queue.kind(),
            durable: queue.durable,
            auto_delete: queue.auto_delete,
            exclusive: queue.exclusive,
            arguments: queue.arguments(),
            node: NODE,
            state: "running",
            policy: policy.map(|policy| &*policy.name),
            effective_policy_definition: Fields(policy.map(|policy| policy.definition.clone()).unwrap_or_default()),
            delivery_limit: queue.delivery_limit,
            consumers: queue.consumers,
            message_bytes_ready: queue.ready_bytes,
            depths,
            message_stats,
        };
        written.serialize(serializer)
    }
}

impl Row for QueueRow<'_> {
    fn name(&self) -> &str {
        &self.queue.name
    }

    fn host(&self) -> Option<&str> {
        Some(&self.queue.host)
    }

    fn quick_column(&self, path: &str) -> Option<Json> {
        match (path, path.strip_prefix("message_stats.")) {
            ("vhost", _) => Some((*self.queue.host).into()),
            ("type", _) => Some(self.queue.kind().into()),
            ("consumers", _) => Some(self.queue.consumers.into()),
            (_, Some(count)) => self.stats[1].column(count),
            (depth, None) => self.stats[0].column(depth),
        }
    }
}

fn rows<'a>(call: &Call, queues: &'a [Snapshot]) -> Vec<QueueRow<'a>> {
    let meters = call.api.meters();
    queues.iter().map(|queue| QueueRow { queue, stats: meters.queue(queue.key, queue.figures) }).collect()
}

pub async fn list(call: Call) -> Reply {
    let queues = call.read(|engine, call| Ok(Snapshot::take_all(engine, &call.hosts(engine)?))).await?;
    call.list(&rows(&call, &queues))
}

pub async fn show(call: Call) -> Reply {
    let (queue, consumers) = call
        .read(|engine, call| {
            let (key, view) = (found(call.queue(engine)?)?, engine.view());
            let consumers = view.queues[key].consumers.iter().map(|&consumer| consumer_row(&view, call, consumer));
            Ok((Snapshot::take(&view, key, call.name("vhost").into()), consumers.collect::<Vec<_>>()))
        })
        .await?;
    let mut answer = to_json(&rows(&call, &[queue])[0]);
    answer["consumer_details"] = to_json(&consumers);
    call.json(&answer)
}

pub fn declaration(name: &str, form: &Form) -> Result<AMQPClass, Failure> {
    if name.is_empty() || name.contains(['\r', '\n']) {
        return Err(Failure::bad_request("the name of a queue is not empty, and has no line break"));
    }
    Ok(AMQPClass::Queue(queue::AMQPMethod::Declare(queue::Declare {
        queue: short_string("name", name)?,
        durable: form.flag("durable")?,
        auto_delete: form.flag("auto_delete")?,
        arguments: form.table("arguments")?,
        ..Default::default()
    })))
}

pub async fn declare(call: Call) -> Reply {
    let method = declaration(call.name("queue"), &call.form()?)?;
    created(call.perform(method, |engine, call| Ok(call.queue(engine)?.is_none())).await?)
}

async fn perform_on_existing(call: &Call, method: queue::AMQPMethod) -> Reply {
    call.perform(AMQPClass::Queue(method), |engine, call| found(call.queue(engine)?)).await?;
    done()
}

pub async fn delete(call: Call) -> Reply {
    let (if_unused, if_empty) = (call.switch("if-unused"), call.switch("if-empty"));
    let delete = queue::Delete { queue: short_string("name", call.name("queue"))?, if_unused, if_empty, nowait: true };
    perform_on_existing(&call, queue::AMQPMethod::Delete(delete)).await
}

pub async fn purge(call: Call) -> Reply {
    let purge = queue::Purge { queue: short_string("name", call.name("queue"))?, nowait: true };
    perform_on_existing(&call, queue::AMQPMethod::Purge(purge)).await
}
