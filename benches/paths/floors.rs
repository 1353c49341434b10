//! Each server's own rate for a path's work, through the same client library and with nothing else running.

use std::time::Instant;

use ackord::sqlx::{self, AssertSqlSafe, PgPool};
use ackord::{Message, Subscription};
use ackord_test_servers::RedisCluster;
use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use lapin::options::BasicAckOptions;
use lapin::{BasicProperties, Connection};
use redis::Cmd;

use crate::rig::{Rig, publish, rate};

const BATCH: usize = 512;

pub async fn run(rig: &Rig) -> Result<()> {
    rig.row("floor: lapin publishes", async |queue| publishes(rig, queue).await).await?;
    rig.row("floor: lapin consumes", async |queue| consumes(rig, queue).await).await?;
    rig.row("floor: redis", async |_| redis(rig).await).await?;
    rig.row("floor: redis cluster", async |_| redis_cluster(rig).await).await?;
    // The drivers have no common trait that is short to name.
    macro_rules! on_database {
        ($store:literal, $pool:expr, $writers:literal, $bytes:literal) => {
            let open = async |schema| {
                let pool = $pool;
                sqlx::raw_sql(schema).execute(&pool).await?;
                anyhow::Ok(pool)
            };
            let marks = async |_: &str| {
                let (pool, count, started) = (open(MARKS).await?, rig.scaled(100_000), Instant::now());
                for _ in 0..count.div_ceil(BATCH) {
                    let keys = keys(BATCH);
                    for value in [0, 1] {
                        let mut upsert = sqlx::QueryBuilder::new("INSERT INTO rows ");
                        upsert.push_values(&keys, |mut row, key| _ = row.push_bind(key).push_bind(value));
                        upsert.push("ON CONFLICT (key) DO UPDATE SET expires = excluded.expires");
                        upsert.build().execute(&pool).await?;
                    }
                }
                Ok(rate(count, started))
            };
            rig.row(concat!("floor: ", $store, " marks"), marks).await?;

            let commits = async |_: &str| {
                let (pool, count, started) = (open(MARKS).await?, rig.scaled(5000), Instant::now());
                let commit = async |key: String| {
                    sqlx::query("INSERT INTO rows VALUES ($1, 0)").bind(&key).execute(&pool).await?;
                    let mut transaction = pool.begin().await?;
                    sqlx::query("UPDATE rows SET expires = 1 WHERE key = $1")
                        .bind(key)
                        .execute(&mut *transaction)
                        .await?;
                    transaction.commit().await
                };
                stream::iter(keys(count)).map(commit).buffer_unordered($writers).try_collect::<()>().await?;
                Ok(rate(count, started))
            };
            rig.row(concat!("floor: ", $store, " claim and commit"), commits).await?;

            let drains = async |_: &str| {
                let (pool, count) = (
                    open(concat!("CREATE TABLE rows (number INTEGER PRIMARY KEY, body ", $bytes, ")")).await?,
                    rig.bodies(300_000),
                );
                let numbers = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < $1)";
                let fill = AssertSqlSafe(format!("{numbers} INSERT INTO rows SELECT i, $2 FROM n"));
                sqlx::query(fill).bind(count as i32).bind(&rig.body[..]).execute(&pool).await?;
                let (step, started) = (((16 << 20) / rig.body.len()).clamp(1, 4096), Instant::now());
                for first in (1..=count as i32).step_by(step) {
                    for verb in ["SELECT body", "DELETE"] {
                        let sql = AssertSqlSafe(format!("{verb} FROM rows WHERE number >= $1 AND number < $2"));
                        sqlx::query(sql).bind(first).bind(first + step as i32).fetch_all(&pool).await?;
                    }
                }
                Ok(rate(count, started))
            };
            rig.row(concat!("floor: ", $store, " drains"), drains).await?;
        };
    }
    const MARKS: &str =
        "CREATE TABLE rows (key TEXT PRIMARY KEY, expires INTEGER); CREATE INDEX expiry ON rows (expires)";
    on_database!("sqlite", rig.sqlite().await?, 1, "BLOB");
    on_database!("postgres", PgPool::connect(&rig.database("postgres")).await?, 10, "BYTEA");
    Ok(())
}

fn keys(count: usize) -> Vec<String> {
    (0..count).map(|_| format!("ackord:billing:{}", uuid::Uuid::now_v7())).collect()
}

async fn publishes(rig: &Rig, queue: &str) -> Result<String> {
    rig.bus().require(Subscription::new(queue)).await?.close().await?;
    let connection = Connection::connect(&rig.broker, Default::default()).await?;
    let channel = connection.create_channel().await?;
    channel.confirm_select(Default::default()).await?;
    let send = async |id: String| {
        let properties = BasicProperties::default().with_delivery_mode(2).with_message_id(id.into());
        channel.basic_publish("".into(), queue.into(), Default::default(), &rig.body, properties).await?.await.map(drop)
    };
    let (count, window) = (rig.bodies(200_000), ((32 << 20) / rig.body.len()).clamp(1, 1024));
    let (ids, started) = (keys(count), Instant::now());
    stream::iter(ids).map(send).buffer_unordered(window).try_collect::<()>().await?;
    Ok(rate(count, started))
}

async fn consumes(rig: &Rig, queue: &str) -> Result<String> {
    let (bus, count) = (rig.bus().require(Subscription::new(queue)).await?, rig.bodies(200_000));
    publish(&bus, (0..count).map(|_| Message::to_queue(queue, rig.body.clone()))).await?;
    let connection = Connection::connect(&rig.broker, Default::default()).await?;
    let (channel, started) = (connection.create_channel().await?, Instant::now());
    channel.basic_qos(1024, Default::default()).await?;
    let mut deliveries = channel.basic_consume(queue.into(), "".into(), Default::default(), Default::default()).await?;
    for number in 1..=count {
        let delivery = deliveries.next().await.context("the consumer was cancelled")??;
        if number % 128 == 0 {
            delivery.ack(BasicAckOptions { multiple: true }).await?;
        }
    }
    Ok(rate(count, started))
}

/// Times a claim and a mark for each key, a batch at a time.
async fn claim_and_mark(rig: &Rig, mut send: impl AsyncFnMut(Vec<Cmd>) -> redis::RedisResult<()>) -> Result<String> {
    let (keys, started) = (keys(rig.scaled(200_000)), Instant::now());
    for keys in keys.chunks(BATCH) {
        send(keys.iter().map(|key| redis::cmd("SET").arg((key, 0, "NX", "EX", 30)).take()).collect()).await?;
        send(keys.iter().map(|key| redis::cmd("SET").arg((key, 1, "EX", 86_400)).take()).collect()).await?;
    }
    Ok(rate(keys.len(), started))
}

async fn redis(rig: &Rig) -> Result<String> {
    let mut connection = redis::Client::open(rig.empty_redis())?.get_multiplexed_async_connection().await?;
    let send = async |commands: Vec<Cmd>| {
        let mut pipeline = redis::pipe();
        commands.into_iter().for_each(|command| _ = pipeline.add_command(command));
        pipeline.exec_async(&mut connection).await
    };
    claim_and_mark(rig, send).await
}

async fn redis_cluster(rig: &Rig) -> Result<String> {
    let cluster = RedisCluster::start(0);
    let node = cluster.url().split(',').next().unwrap_or_default().replace("+cluster", "");
    let connection = redis::cluster::ClusterClient::new([node])?.get_async_connection().await?;
    let one = async |command: Cmd| command.exec_async(&mut connection.clone()).await;
    claim_and_mark(rig, async |commands| try_join_all(commands.into_iter().map(one)).await.map(drop)).await
}
