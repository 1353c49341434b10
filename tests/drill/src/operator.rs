//! What the drill itself does at the broker and in the database, with plain clients and past the proxies.

use std::collections::HashSet;
use std::time::Duration;

use ackord::sqlx::{self, PgPool};
use ackord::{Bus, Message, outbox::Outbox};
use anyhow::Result;
use futures_util::StreamExt;
use lapin::options::{BasicConsumeOptions, QueueDeclareOptions};
use lapin::{Channel, Connection};
use tokio::runtime::Runtime;

use crate::drill::SHORT_PATIENCE;
use crate::journal::Entry;
use crate::order::{Desk, EXCHANGE, Order};
use crate::rig::{Rig, amqp_url};
use crate::worker::{POISONS, postgres};

pub async fn connect(url: &str) -> Result<(Connection, Channel)> {
    let connection = Connection::connect(url, Default::default()).await?;
    let channel = connection.create_channel().await?;
    Ok((connection, channel))
}

pub struct Operator {
    broker: String,
    outbox: String,
    ledger: Option<PgPool>,
    seen: HashSet<i64>,
    runtime: Runtime,
}

impl Operator {
    pub fn new(rig: &Rig, has_ledger: bool) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let outbox = rig.postgres.as_ref().map_or_else(|| rig.outbox_url(), |postgres| postgres.url());
        let create = async {
            let pool = postgres(&outbox, 1)?;
            // Nothing here is unique, so only the inbox stands between a repeat and a second row.
            let table = "CREATE TABLE ledger (number BIGSERIAL PRIMARY KEY, entry TEXT, seen BOOLEAN DEFAULT false); \
                         CREATE INDEX ON ledger (number) WHERE NOT seen";
            sqlx::raw_sql(table).execute(&pool).await?;
            anyhow::Ok(pool)
        };
        let ledger = has_ledger.then(|| runtime.block_on(create)).transpose()?;
        Ok(Self { broker: amqp_url(rig.brokers.ports()[0]), outbox, ledger, seen: HashSet::new(), runtime })
    }

    fn wait<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.runtime.block_on(async { tokio::time::timeout(Duration::from_secs(120), work).await? })
    }

    fn at_broker<T>(&self, work: impl AsyncFnOnce(&Channel) -> lapin::Result<T>) -> Result<T> {
        self.wait(async {
            let (connection, channel) = connect(&self.broker).await?;
            let done = work(&channel).await?;
            connection.close(200, "done".into()).await?;
            Ok(done)
        })
    }

    /// Creates the queues, for workers that do not.
    pub fn declare(&self) -> Result<()> {
        let bus = Desk::ALL.into_iter().fold(Bus::connect(&self.broker), |bus, desk| bus.require(desk.subscription()));
        self.wait(async { Ok(bus.await?.close().await?) })
    }

    pub fn delete_queue(&self, desk: Desk) -> Result<()> {
        self.at_broker(async |channel| channel.queue_delete(desk.name().into(), Default::default()).await.map(drop))
    }

    pub fn set_binding(&self, desk: Desk, route: &str, exists: bool) -> Result<()> {
        let (queue, exchange, route) = (desk.name().into(), EXCHANGE.into(), route.into());
        self.at_broker(async |channel| match exists {
            true => channel.queue_bind(queue, exchange, route, Default::default(), Default::default()).await,
            false => channel.queue_unbind(queue, exchange, route, Default::default()).await,
        })
    }

    /// Sends billing one poison message of each kind.
    pub fn poison(&self, serial: usize) -> Result<()> {
        self.wait(async {
            let bus = Bus::connect(&self.broker).await?;
            for kind in POISONS {
                let body = if kind == POISONS[0] { b"\xff{".into() } else { serde_json::to_vec(&Order::default())? };
                bus.publish(Message::to_queue(Desk::Billing.name(), body).with_id(format!("{kind}-{serial}"))).await?;
            }
            Ok(bus.close().await?)
        })
    }

    /// The IDs in a queue, which is emptied if `take` is set.
    pub fn ids_in(&self, queue: &str, take: bool) -> Result<Vec<String>> {
        self.at_broker(async |channel| {
            let passive = QueueDeclareOptions { passive: true, ..Default::default() };
            let waiting = channel.queue_declare(queue.into(), passive, Default::default()).await?.message_count();
            // An ordered queue refuses `basic.get`.
            let options = BasicConsumeOptions { no_ack: take, ..Default::default() };
            let consumer = channel.basic_consume(queue.into(), "".into(), options, Default::default()).await?;
            let (mut deliveries, mut ids) = (consumer.take(waiting as usize), Vec::new());
            while let Ok(Some(delivery)) = tokio::time::timeout(SHORT_PATIENCE, deliveries.next()).await {
                ids.extend(delivery?.properties.message_id().as_ref().map(ToString::to_string));
            }
            Ok(ids)
        })
    }

    pub fn ids_in_outbox(&self) -> Result<Vec<String>> {
        self.wait(async {
            let rows = Outbox::open(&self.outbox).await?.list(0, 1_000_000, None).await?;
            Ok(rows.into_iter().map(|row| row.id).collect())
        })
    }

    /// The ledger's rows since the last call. Rows commit out of order, so their numbers cannot say which are new.
    pub fn read_ledger(&mut self) -> Result<Vec<Entry>> {
        let Some(pool) = &self.ledger else { return Ok(Vec::new()) };
        let rows = self.wait(async {
            let unseen = sqlx::query_as("SELECT number, entry FROM ledger WHERE NOT seen");
            Ok::<Vec<(i64, String)>, _>(unseen.fetch_all(pool).await?)
        })?;
        let numbers: Vec<_> = rows.iter().map(|(number, _)| *number).collect();
        // If this fails, the rows come again.
        let note = sqlx::query("UPDATE ledger SET seen = true WHERE number = ANY($1)").bind(numbers);
        _ = self.wait(async { Ok(note.execute(pool).await?) });
        Ok(rows.iter().filter(|(number, _)| self.seen.insert(*number)).map(|(_, entry)| Entry::parse(entry)).collect())
    }

    /// The ledger as it stands at the end, which is what counts.
    pub fn whole_ledger(&self) -> Result<Option<Vec<Entry>>> {
        let Some(pool) = &self.ledger else { return Ok(None) };
        let rows: Vec<String> =
            self.wait(async { Ok(sqlx::query_scalar("SELECT entry FROM ledger").fetch_all(pool).await?) })?;
        Ok(Some(rows.iter().map(|entry| Entry::parse(entry)).collect()))
    }
}
