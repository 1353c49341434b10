//! The transactional inbox.

use std::sync::Arc;

use ackord::sqlx::{self, Executor, Pool, Postgres, Sqlite, Transaction};
use ackord::{Bytes, Delivery, Message, Sql, Subscription, async_trait};
use tokio::sync::SetOnce;

use crate::relay::{on_each_database, postgres};
use crate::world::{Link, Runs, World, await_depth, eventually, ms};

/// The little that these tests need of either database.
#[async_trait]
trait Shop: Sql {
    async fn run(connection: &mut Self::Connection, sql: &'static str) -> sqlx::Result<()>;
    async fn count_of(pool: &Pool<Self>, sql: &'static str) -> i64;
    /// A statement that fails and takes the transaction with it.
    const RUINOUS: &str;
}

macro_rules! shop {
    ($database:ty, $ruinous:literal) => {
        #[async_trait]
        impl Shop for $database {
            async fn run(connection: &mut Self::Connection, sql: &'static str) -> sqlx::Result<()> {
                connection.execute(sql).await.map(drop)
            }

            async fn count_of(pool: &Pool<Self>, sql: &'static str) -> i64 {
                sqlx::query_scalar(sql).fetch_one(pool).await.unwrap()
            }

            const RUINOUS: &str = $ruinous;
        }
    };
}

shop!(Sqlite, "INSERT OR ROLLBACK INTO charges VALUES (NULL)");
shop!(Postgres, "INSERT INTO charges VALUES (NULL)");

const CHARGE: &str = "INSERT INTO charges VALUES (1)";
const CHARGES: &str = "SELECT count(*) FROM charges";

async fn create_charges<D: Shop>(pool: &Pool<D>) {
    D::run(&mut pool.acquire().await.unwrap(), "CREATE TABLE charges (cents INTEGER NOT NULL)").await.unwrap();
}

on_each_database!(
    writes_mark_and_outgoing_messages_commit_together,
    a_swallowed_error_is_not_acked_as_done,
    old_marks_are_removed,
);

async fn writes_mark_and_outgoing_messages_commit_together<D: Shop>(world: World, pool: Pool<D>) {
    create_charges(&pool).await;
    let receipts = world.name("receipts");
    let bus = world.builder().outbox(pool.clone()).require(Subscription::new(&receipts)).await.unwrap();
    let (own_bus, target) = (bus.clone(), receipts.clone());
    let handler = async move |order: Delivery<Bytes>, transaction: &mut Transaction<'static, D>| {
        D::run(transaction, CHARGE).await?;
        own_bus.publish_in(transaction, Message::to_queue(target, "")).await?;
        match (order.id(), order.attempt()) {
            ("3", 1) => Err("after its writes".into()),
            ("4", 1) => panic!("after its writes"),
            _ => Ok(()),
        }
    };
    for _replica in 0..2 {
        bus.subscribe(&world.queue).retry([ms(10)]).handle_in(&pool, handler.clone()).await.unwrap();
    }
    world.send(&bus, (0..60).flat_map(|id| [id, id])).await;

    world.await_metric("ackord_duplicates_total", 60).await;
    assert_eq!(D::count_of(&pool, CHARGES).await, 60);
    eventually("all are relayed", async || bus.outbox().unwrap().backlog().await.unwrap().rows == 0).await;
    await_depth(&bus, &receipts, 60).await;
    assert_eq!(world.redis("EXISTS", "3", &[]), "0", "the marks belong in the database");
    world.close_leaving(bus, 0).await;
}

async fn a_swallowed_error_is_not_acked_as_done<D: Shop>(world: World, pool: Pool<D>) {
    create_charges(&pool).await;
    let bus = world.bus().await;
    let handler = async |order: Delivery<Bytes>, transaction: &mut Transaction<'static, D>| {
        D::run(transaction, CHARGE).await?;
        if order.id() == "always" || order.attempt() == 1 {
            assert!(D::run(transaction, D::RUINOUS).await.is_err());
        }
        Ok(())
    };
    bus.subscribe(&world.queue).retry([ms(10)]).handle_in(&pool, handler).await.unwrap();
    world.send(&bus, ["always", "once"]).await;

    let letter = world.dead_letters(&bus, 1).await.remove(0);
    assert!(
        letter.id() == Some("always") && letter.error().unwrap().contains("its transaction had failed"),
        "{letter:?}"
    );
    world.await_metric("ackord_deliveries_total done", 1).await;
    assert_eq!(D::count_of(&pool, CHARGES).await, 1);
}

async fn old_marks_are_removed<D: Shop>(world: World, pool: Pool<D>) {
    let (bus, runs) = (world.builder().dedup(pool.clone()).await.unwrap(), Runs::default());
    bus.subscribe(&world.queue).retry([]).concurrency(256).retention(ms(1000)).handle(runs.succeeding()).await.unwrap();
    world.send(&bus, 0..2500).await;
    world.await_metric("ackord_deliveries_total done", 2500).await;
    eventually("they are gone", async || D::count_of(&pool, "SELECT count(*) FROM ackord_dedup").await == 0).await;
    assert_eq!(world.metric("ackord_store_errors_total"), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_frozen_worker_neither_holds_up_the_takeover_nor_commits_after_it() {
    let world = World::new(Link::Bundled);
    let (pool, bus, runs, wake) =
        (postgres(&world).await, world.bus().await, Runs::default(), Arc::new(SetOnce::new()));
    create_charges(&pool).await;
    let (seen, asleep) = (runs.clone(), wake.clone());
    let handler = async move |order: Delivery<Bytes>, transaction: &mut Transaction<'static, Postgres>| {
        sqlx::query(CHARGE).execute(&mut **transaction).await?;
        if seen.note(&order) == 1 {
            asleep.wait().await;
        }
        Ok(())
    };
    bus.subscribe(&world.queue).lease(ms(3_600_000)).handle_in(&pool, handler).await.unwrap();
    world.send(&bus, ["a"]).await;
    runs.reach(1).await;
    sqlx::query("UPDATE ackord_dedup SET expires = expires - 3600000").execute(&pool).await.unwrap();
    world.send(&bus, ["a"]).await;
    world.await_metric("ackord_deliveries_total done", 1).await;

    wake.set(()).unwrap();
    world.await_metric("ackord_duplicates_total", 1).await;
    assert_eq!((Postgres::count_of(&pool, CHARGES).await, world.metric("ackord_lost_leases_total")), (1, 1));
    world.close_leaving(bus, 0).await;
}
