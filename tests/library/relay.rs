//! The outbox from end to end: transactions, order, backoff, parking and scheduling, on both stores and both brokers.

use std::assert_matches;
use std::collections::HashMap;

use ackord::outbox::RowState;
use ackord::sqlx::{self, AssertSqlSafe, PgPool, Pool, SqlitePool};
use ackord::{Bus, BusBuilder, Error, Message, PublishErrorKind, Queue, Sql, Subscription, Topology};
use ackord_test_servers::Postgres;

use crate::world::{Link, Runs, World, accepted, await_depth, eventually, ms};

/// Makes each of these `async fn<D: Sql>(World, Pool<D>)` a test on each database and each broker.
macro_rules! on_each_database {
    ($($test:ident),* $(,)?) => {
        on_each_database!(@one sqlite_bundled, sqlite, Bundled; $($test),*);
        on_each_database!(@one sqlite_rabbitmq, sqlite, RabbitMq; $($test),*);
        on_each_database!(@one postgres_bundled, postgres, Bundled; $($test),*);
        on_each_database!(@one postgres_rabbitmq, postgres, RabbitMq; $($test),*);
    };
    (@one $module:ident, $database:ident, $link:ident; $($test:ident),*) => {
        mod $module {$(
            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn $test() {
                let world = crate::world::World::new(crate::world::Link::$link);
                let pool = crate::relay::$database(&world).await;
                super::$test(world, pool).await;
            }
        )*}
    };
}
pub(crate) use on_each_database;

pub async fn sqlite(world: &World) -> SqlitePool {
    let options =
        sqlx::sqlite::SqliteConnectOptions::new().filename(world.folder.path().join(crate::world::unique("shop")));
    let options =
        options.create_if_missing(true).journal_mode(sqlx::sqlite::SqliteJournalMode::Wal).busy_timeout(ms(60_000));
    SqlitePool::connect_with(options).await.unwrap()
}

pub async fn postgres(_: &World) -> PgPool {
    PgPool::connect(&Postgres::shared().new_database()).await.unwrap()
}

on_each_database!(
    a_message_is_sent_if_and_only_if_its_transaction_commits,
    keys_keep_their_order_across_nacks_cuts_and_several_relays,
    a_stuck_key_holds_up_no_other_and_its_parked_row_waits_for_an_operator,
    a_setback_holds_its_key_in_a_backlog_of_several_batches,
    a_delayed_message_comes_on_time_unless_it_is_cancelled,
    a_dead_relays_rows_go_to_another,
);

fn with_outbox<D: Sql>(world: &World, pool: &Pool<D>) -> BusBuilder {
    world.builder().outbox(pool.clone())
}

async fn await_empty(bus: &Bus) {
    eventually("the outbox is empty", async || bus.outbox().unwrap().backlog().await.unwrap().rows == 0).await;
}

async fn a_message_is_sent_if_and_only_if_its_transaction_commits<D: Sql>(world: World, pool: Pool<D>) {
    let (bus, runs) = (with_outbox(&world, &pool).await.unwrap(), Runs::default());
    bus.subscribe(&world.queue).retry([]).handle(runs.succeeding()).await.unwrap();
    for (id, commits) in [("rolled back", false), ("committed", true)] {
        let mut transaction = pool.begin().await.unwrap();
        let message = world.message(id).with_ordering_key("k").with_header("n", 1).with_kind("t").with_priority(2);
        assert!(bus.publish_in(&mut transaction, message).await.unwrap().is_stored());
        if commits { transaction.commit().await } else { transaction.rollback().await }.unwrap();
    }
    runs.reach(1).await;
    await_empty(&bus).await;
    let seen = runs.all().remove(0).message;
    assert_eq!(
        (runs.ids(), seen.header("n"), seen.kind(), seen.priority()),
        (vec!["committed".into()], Some(1.into()), Some("t"), Some(2))
    );
}

async fn keys_keep_their_order_across_nacks_cuts_and_several_relays<D: Sql>(world: World, pool: Pool<D>) {
    let small = Queue::new(&world.queue).argument("x-queue-type", "classic").argument("x-max-length", 150);
    let topology = Topology::new().queue(small.argument("x-overflow", "reject-publish"));
    let mut buses = Vec::new();
    for _ in 0..3 {
        buses.push(with_outbox(&world, &pool).topology(topology.clone()).await.unwrap());
    }
    // Key 0 has many more than the relay takes of one key at a time.
    let step = |index: usize| {
        let key = if index.is_multiple_of(2) { 0 } else { index % 15 };
        world.message(format!("{key}/{index}")).with_ordering_key(key.to_string())
    };
    accepted(buses[0].publish_all((0..400).map(step)).await);
    eventually("the full queue has nacked some", async || {
        buses[0].outbox().unwrap().list(0, 1000, None).await.unwrap().iter().any(|row| row.state == RowState::Retrying)
    })
    .await;

    let (consumer, runs) = (world.bus().await, Runs::default());
    consumer.subscribe(&world.queue).existing_queue().ordered().retry([]).handle(runs.succeeding()).await.unwrap();
    for (round, bus) in buses.iter().cycle().take(6).enumerate() {
        accepted(bus.publish_all((400 + round * 50..450 + round * 50).map(step)).await);
        bus.interrupt().await.unwrap();
    }
    runs.reach(700).await;
    await_empty(&buses[0]).await;
    let mut last = HashMap::new();
    for id in runs.ids() {
        let (key, index) = id.split_once('/').unwrap();
        let index: usize = index.parse().unwrap();
        assert!(last.insert(key.to_owned(), index).is_none_or(|before| before < index), "{id} came late");
    }
}

async fn a_setback_holds_its_key_in_a_backlog_of_several_batches<D: Sql>(world: World, pool: Pool<D>) {
    let writer = with_outbox(&world, &pool).without_relay().await.unwrap();
    let stuck = |message: Message| message.with_ordering_key("stuck");
    let others = (0..4200).map(|id| world.message(id).with_ordering_key(id.to_string()));
    let first = stuck(Message::to_queue(world.name("missing"), ""));
    accepted(writer.publish_all([first].into_iter().chain(others).chain([stuck(world.message("next"))])).await);

    let bus = with_outbox(&world, &pool).require(Subscription::new(&world.queue)).await.unwrap();
    let outbox = bus.outbox().unwrap();
    eventually("the others have gone", async || outbox.backlog().await.unwrap().rows <= 2).await;
    assert_eq!(outbox.list(0, 10, Some("next")).await.unwrap().len(), 1, "it overtook the row before it");
    await_depth(&bus, &world.queue, 4200).await;
}

async fn a_stuck_key_holds_up_no_other_and_its_parked_row_waits_for_an_operator<D: Sql>(world: World, pool: Pool<D>) {
    let (bus, runs) = (with_outbox(&world, &pool).park_after(ms(500)).await.unwrap(), Runs::default());
    bus.subscribe(&world.queue).ordered().retry([]).handle(runs.succeeding()).await.unwrap();
    let (outbox, late_queue) = (bus.outbox().unwrap(), world.name("late"));
    let messages = [
        Message::to_queue(&late_queue, "").with_id("a0").with_ordering_key("a"),
        Message::new(world.name("missing"), "", "").with_id("b0").with_ordering_key("b"),
        world.message("a1").with_ordering_key("a"),
        world.message("b1").with_ordering_key("b"),
        world.message("c0").with_ordering_key("c"),
    ];
    accepted(bus.publish_all(messages).await);
    eventually("both are parked", async || outbox.backlog().await.unwrap().parked == 2).await;
    accepted(bus.publish_all(["a2", "c1"].map(|id| world.message(id).with_ordering_key(&id[..1]))).await);
    runs.reach(2).await;
    assert_eq!(runs.ids(), ["c0", "c1"]);

    let rows = outbox.list(0, 2, None).await.unwrap();
    assert_eq!(rows.iter().map(|row| (&*row.id, row.attempts)).collect::<Vec<_>>(), [("a0", 2), ("b0", 2)]);
    assert!(
        rows[0].error.as_ref().unwrap().contains("unroutable")
            && rows[1].error.as_ref().unwrap().contains("no exchange")
    );
    bus.declare(&Topology::new().subscription(Subscription::new(&late_queue))).await.unwrap();
    assert_eq!(outbox.retry(&[rows[0].number]).await.unwrap(), 1);
    runs.reach(4).await;
    assert_eq!(outbox.discard(&[rows[1].number]).await.unwrap(), 1);
    runs.reach(5).await;
    assert_eq!(runs.ids()[2..], ["a1", "a2", "b1"]);
    await_depth(&bus, &late_queue, 1).await;
    await_empty(&bus).await;
}

async fn a_delayed_message_comes_on_time_unless_it_is_cancelled<D: Sql>(world: World, pool: Pool<D>) {
    let first = with_outbox(&world, &pool).without_relay().await.unwrap();
    let started = tokio::time::Instant::now();
    let timeout = |id| world.message(id).with_ordering_key("order");
    first.publish(timeout("cancelled").with_delay(ms(500))).await.unwrap();
    first.publish(timeout("kept").with_send_time(std::time::SystemTime::now() + ms(1500))).await.unwrap();
    first.publish(timeout("far off").with_delay(ms(3_600_000))).await.unwrap();
    first.publish(timeout("at once")).await.unwrap();
    assert!(first.cancel("cancelled").await.unwrap());
    drop(first);

    let (bus, runs) =
        (with_outbox(&world, &pool).require(Subscription::new(&world.queue)).await.unwrap(), Runs::default());
    bus.subscribe(&world.queue).retry([]).handle(runs.succeeding()).await.unwrap();
    runs.reach(2).await;
    runs.assert_each_once(["at once", "kept"]);
    assert!(runs.all().iter().find(|run| run.id == "kept").unwrap().at - started >= ms(1490));
    assert_eq!([bus.cancel("kept").await.unwrap(), bus.cancel("far off").await.unwrap()], [false, true]);

    let error = world.bus().await.publish(timeout("no outbox").with_delay(ms(1))).await.unwrap_err();
    assert_eq!(error.kind(), PublishErrorKind::Invalid);
}

async fn a_dead_relays_rows_go_to_another<D: Sql>(world: World, pool: Pool<D>) {
    let writer = with_outbox(&world, &pool).require(Subscription::new(&world.queue)).without_relay().await.unwrap();
    accepted(writer.publish_all((0..20).map(|id| world.message(id).with_ordering_key("k"))).await);
    let held_from = tokio::time::Instant::now();
    assert!(writer.outbox().unwrap().store().hold("a relay that dies", ms(1000)).await.unwrap());

    let relay = with_outbox(&world, &pool).await.unwrap();
    await_empty(&relay).await;
    assert!(held_from.elapsed() >= ms(990), "the hold was not respected");
    await_depth(&relay, &world.queue, 20).await;
}

async fn a_late_commit_is_not_skipped(world: World) {
    let pool = postgres(&world).await;
    let (bus, runs) = (with_outbox(&world, &pool).await.unwrap(), Runs::default());
    bus.subscribe(&world.queue).retry([]).handle(runs.succeeding()).await.unwrap();
    let mut open = Vec::new();
    for id in ["rolled back", "slow", "quick"] {
        let transaction = open.push_mut(pool.begin().await.unwrap());
        bus.publish_in(transaction, world.message(id).with_ordering_key("k")).await.unwrap();
    }
    for count in [1, 2] {
        open.pop().unwrap().commit().await.unwrap();
        runs.reach(count).await;
    }
    drop(open);
    await_empty(&bus).await;
    assert_eq!(runs.ids(), ["quick", "slow"]);
}

on_each_broker!(a_late_commit_is_not_skipped);

#[tokio::test]
async fn a_full_failing_or_foreign_outbox_is_an_error_to_the_caller() {
    let world = World::new(Link::Bundled);
    let (pool, other) = (sqlite(&world).await, sqlite(&world).await);
    let bus = with_outbox(&world, &pool).outbox_limit(3).await.unwrap();
    with_outbox(&world, &other).await.unwrap().close().await.unwrap();
    let error = bus.publish_in(&mut other.begin().await.unwrap(), world.message("a")).await.unwrap_err();
    assert!(error.to_string().contains("another database"), "{error}");

    world.send(&bus, 0..3).await;
    eventually("it is full", async || bus.publish(world.message("a")).await.is_err()).await;
    let error = bus.publish(world.message("a")).await.unwrap_err();
    assert!(error.kind() == PublishErrorKind::Unroutable && error.to_string().contains("full"), "{error}");

    let bus = with_outbox(&world, &other).await.unwrap();
    sqlx::raw_sql("DROP TABLE ackord_outbox").execute(&other).await.unwrap();
    assert_eq!(
        bus.publish(world.message("a").with_ordering_key("k")).await.unwrap_err().kind(),
        PublishErrorKind::Outbox
    );
}

#[tokio::test]
async fn the_tables_can_come_from_a_migration_and_a_newer_version_is_refused() {
    let world = World::new(Link::Bundled);
    let pool = postgres(&world).await;
    let start = async || with_outbox(&world, &pool).existing_tables().await;
    assert_matches!(start().await, Err(Error::Config(text)) if text.contains("ackord outbox schema"));
    sqlx::raw_sql(AssertSqlSafe(ackord::schema::<sqlx::Postgres>())).execute(&pool).await.unwrap();
    start().await.unwrap();
    sqlx::raw_sql("UPDATE ackord_schema SET version = 99").execute(&pool).await.unwrap();
    assert_matches!(start().await, Err(Error::Config(text)) if text.contains("version 99"));
}

#[tokio::test]
async fn a_database_that_does_not_sync_is_refused() {
    let world = World::new(Link::Bundled);
    let options =
        (*sqlite(&world).await.connect_options()).clone().synchronous(sqlx::sqlite::SqliteSynchronous::Normal);
    let result = with_outbox(&world, &SqlitePool::connect_with(options).await.unwrap()).await;
    assert_matches!(result, Err(Error::Config(text)) if text.contains("synchronous"));
}
