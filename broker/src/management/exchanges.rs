//! `/api/exchanges`

use amq_protocol::protocol::{AMQPClass, exchange};
use serde::Serialize;
use serde_json::json;

use super::Reply;
use super::call::{Call, created, done, found};
use super::failure::Failure;
use super::fields::{Fields, short_string};
use super::form::Form;
use super::listing::Row;
use crate::engine::{Engine, ExchangeKey, HostKey, View};
use crate::wire::table::Table;

#[derive(Serialize)]
pub struct ExchangeRow {
    pub name: Box<str>,
    vhost: Box<str>,
    r#type: &'static str,
    durable: bool,
    auto_delete: bool,
    internal: bool,
    arguments: Fields,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub policy: Option<Box<str>>,
}

impl Row for ExchangeRow {
    fn name(&self) -> &str {
        &self.name
    }

    fn host(&self) -> Option<&str> {
        Some(&self.vhost)
    }
}

fn row(view: &View<'_>, key: ExchangeKey) -> ExchangeRow {
    let exchange = &view.exchanges[key];
    ExchangeRow {
        name: exchange.name.clone(),
        vhost: view.hosts[exchange.host].name.clone(),
        r#type: exchange.router.kind(),
        durable: exchange.durable,
        auto_delete: exchange.auto_delete,
        internal: exchange.internal,
        arguments: Fields(exchange.arguments.clone()),
        policy: exchange.policy.as_ref().map(|policy| policy.name.clone()),
    }
}

pub fn rows(engine: &Engine, hosts: &[HostKey]) -> Vec<ExchangeRow> {
    let view = engine.view();
    hosts.iter().flat_map(|&host| view.hosts[host].exchanges.values()).map(|&key| row(&view, key)).collect()
}

pub async fn list(call: Call) -> Reply {
    call.list(&call.read(|engine, call| Ok(rows(engine, &call.hosts(engine)?))).await?)
}

pub async fn show(call: Call) -> Reply {
    call.json(&call.read(|engine, call| Ok(row(&engine.view(), found(call.exchange("exchange", engine)?)?))).await?)
}

pub fn declaration(name: &str, form: &Form) -> Result<AMQPClass, Failure> {
    Ok(AMQPClass::Exchange(exchange::AMQPMethod::Declare(exchange::Declare {
        exchange: short_string("name", name)?,
        kind: short_string("type", form.optional_text("type")?.unwrap_or("direct"))?,
        durable: form.flag("durable")?,
        auto_delete: form.flag("auto_delete")?,
        internal: form.flag("internal")?,
        arguments: form.table("arguments")?,
        ..Default::default()
    })))
}

pub async fn declare(call: Call) -> Reply {
    let method = declaration(call.name("exchange"), &call.form()?)?;
    created(call.perform(method, |engine, call| Ok(call.exchange("exchange", engine)?.is_none())).await?)
}

pub async fn delete(call: Call) -> Reply {
    let (exchange, if_unused) = (short_string("name", call.name("exchange"))?, call.switch("if-unused"));
    let method = exchange::AMQPMethod::Delete(exchange::Delete { exchange, if_unused, nowait: true });
    call.perform(AMQPClass::Exchange(method), |engine, call| found(call.exchange("exchange", engine)?)).await?;
    done()
}

/// Where a message would go. Nothing is published.
pub async fn route(call: Call) -> Reply {
    let form = call.form()?;
    let (key, Fields(headers)) = (form.short_text("routing_key")?, Fields::encode(&form.table("headers")?)?);
    let mut names = call
        .read(move |engine, call| {
            let exchange = found(call.exchange("exchange", engine)?)?;
            let (queues, exchanges) = engine.trace_route(exchange, key.as_str().as_bytes(), Table(&headers));
            let view = engine.view();
            let queues: Vec<_> = queues.into_iter().map(|key| view.queues[key].name.clone()).collect();
            Ok([queues, exchanges.into_iter().map(|key| view.exchanges[key].name.clone()).collect()])
        })
        .await?;
    names.iter_mut().for_each(|names| names.sort_unstable());
    call.json(&json!({ "queues": names[0], "exchanges": names[1] }))
}
