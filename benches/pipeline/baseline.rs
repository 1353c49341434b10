//! The same job written straight on lapin and redis, as a team without middleware would tune it: confirms, a claim,
//! a mark and an ack for each message, with many under way. It has no outbox, reconnection, retries, leases or metrics.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use futures_util::{Stream, StreamExt, TryStreamExt};
use lapin::message::Delivery;
use lapin::options::{BasicPublishOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Confirmation, Connection, Consumer};
use redis::aio::MultiplexedConnection;

use crate::{BODY, IN_FLIGHT};

const QUEUE: &str = "baseline";

#[derive(Clone)]
pub struct Baseline {
    publishing: Channel,
    consuming: Channel,
    redis: MultiplexedConnection,
    connections: std::sync::Arc<[Connection; 2]>,
}

impl Baseline {
    pub async fn connect(broker: &str, redis: &str) -> Result<Self> {
        let connect = || Connection::connect(broker, Default::default());
        let connections = [connect().await?, connect().await?];
        let (publishing, consuming) = (connections[0].create_channel().await?, connections[1].create_channel().await?);
        let mut arguments = FieldTable::default();
        arguments.insert("x-queue-type".into(), AMQPValue::LongString("quorum".into()));
        publishing.queue_declare(QUEUE.into(), QueueDeclareOptions::durable(), arguments).await?;
        publishing.confirm_select(Default::default()).await?;
        consuming.basic_qos(IN_FLIGHT as u16 * 2, Default::default()).await?;
        let redis = redis::Client::open(redis)?.get_multiplexed_async_connection().await?;
        Ok(Self { publishing, consuming, redis, connections: connections.into() })
    }

    pub async fn publish(&self) -> Result<()> {
        let id = uuid::Uuid::now_v7().to_string();
        let properties = BasicProperties::default().with_message_id(id.into()).with_delivery_mode(2);
        let mandatory = BasicPublishOptions { mandatory: true, ..Default::default() };
        let confirm = self.publishing.basic_publish("".into(), QUEUE.into(), mandatory, BODY, properties).await?;
        ensure!(matches!(confirm.await?, Confirmation::Ack(None)), "the broker did not take a message");
        Ok(())
    }

    pub async fn deliveries(&self) -> Result<Consumer> {
        Ok(self.consuming.basic_consume(QUEUE.into(), "".into(), Default::default(), Default::default()).await?)
    }

    /// Gives the time at which a handler would have started.
    pub async fn handle(&self, delivery: Delivery) -> Result<Instant> {
        let (id, mut redis) =
            (delivery.properties.message_id().as_ref().context("no ID")?.as_str(), self.redis.clone());
        let is_new: bool = redis::cmd("SET").arg((id, 0, "NX", "EX", 30)).query_async(&mut redis).await?;
        ensure!(is_new, "a message came twice");
        let started = Instant::now();
        redis::cmd("SET").arg((id, 1, "EX", 86_400)).exec_async(&mut redis).await?;
        delivery.ack(Default::default()).await?;
        Ok(started)
    }

    /// Messages a second, in one of `ackord bench`'s modes.
    pub async fn rate(self, mode: &str, count: usize) -> Result<f64> {
        let (publisher, consumer) = (self.clone(), self.clone());
        let publish =
            async move { many_at_once(futures_util::stream::iter(0..count).map(|_| publisher.publish())).await };
        let consume = async move {
            let deliveries = consumer.deliveries().await?.take(count);
            many_at_once(deliveries.map(async |delivery| consumer.handle(delivery?).await.map(drop))).await
        };
        let mut started = Instant::now();
        let publishing = tokio::spawn(publish);
        match mode {
            "publish" => publishing.await??,
            "consume" => {
                publishing.await??;
                started = Instant::now();
                tokio::spawn(consume).await??;
            }
            _ => {
                let consuming = tokio::spawn(consume);
                publishing.await??;
                consuming.await??;
            }
        }
        let rate = count as f64 / started.elapsed().as_secs_f64();
        self.close().await.map(|()| rate)
    }

    pub async fn close(self) -> Result<()> {
        self.publishing.queue_delete(QUEUE.into(), Default::default()).await?;
        for connection in &*self.connections {
            connection.close(200, "done".into()).await?;
        }
        Ok(())
    }
}

async fn many_at_once(work: impl Stream<Item: Future<Output = Result<()>>>) -> Result<()> {
    work.buffer_unordered(IN_FLIGHT).try_collect().await
}
