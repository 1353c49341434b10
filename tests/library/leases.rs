//! Claims that are slow, abandoned, lost, or the end of their process.

use std::sync::Arc;

use ackord::dedup::Progress;
use ackord::{Bytes, Delivery};
use tokio::sync::SetOnce;

use crate::world::{Runs, World, eventually, ms};

on_every_link!(
    a_dead_workers_claim_is_waited_for_and_taken_over,
    a_slow_handler_keeps_its_lease,
    a_worker_that_wakes_late_and_fails_undoes_nothing,
    a_handler_is_told_when_its_lease_is_lost,
    waiting_copies_do_not_fill_the_prefetch,
);

/// What a worker with a retention of a minute leaves when it dies with `lease_left` to go.
fn plant_claim(world: &World, id: &str, lease_left: u64) {
    world.redis("SET", id, &["0:dead-worker:0:0:60000", "PX", &(60_000 + lease_left).to_string()]);
}

async fn a_dead_workers_claim_is_waited_for_and_taken_over(world: World) {
    let (bus, runs) = (world.bus().await, Runs::default());
    bus.subscribe(&world.queue).retry([ms(1000); 3]).handle(runs.succeeding()).await.unwrap();
    let planted = tokio::time::Instant::now();
    plant_claim(&world, "a", 2000);
    world.send(&bus, ["a"]).await;

    world.await_metric("ackord_deliveries_total done", 1).await;
    assert!(runs.all()[0].at - planted >= ms(2000), "it ran during the other's lease");
    assert_eq!(runs.attempts(), [(2, true)], "the crash is an attempt, and waiting is none");
    world.close_leaving(bus, 0).await;
}

async fn a_slow_handler_keeps_its_lease(world: World) {
    let (bus, runs) = (world.bus().await, Runs::default());
    let seen = runs.clone();
    let handler = async move |order: Delivery<Bytes>| {
        seen.note(&order);
        tokio::time::sleep(ms(4000)).await;
        Ok(())
    };
    for _replica in 0..2 {
        bus.subscribe(&world.queue).retry([]).lease(ms(1500)).handle(handler.clone()).await.unwrap();
    }
    world.send(&bus, ["a", "a"]).await;
    runs.reach(1).await;
    assert_eq!(bus.dedup().unwrap().trace(&world.queue, "a").await.unwrap().unwrap().progress, Progress::Running);

    world.await_metric("ackord_duplicates_total", 1).await;
    assert_eq!((runs.len(), world.metric("ackord_lost_leases_total")), (1, 0));
}

async fn a_worker_that_wakes_late_and_fails_undoes_nothing(world: World) {
    let (bus, runs) = (world.bus().await, Runs::default());
    let gates = Arc::new([SetOnce::new(), SetOnce::new(), SetOnce::new()]);
    let (seen, waits) = (runs.clone(), gates.clone());
    let handler = async move |order: Delivery<Bytes>| {
        let run = seen.note(&order);
        waits[run - 1].wait().await;
        if run == 3 { Ok(()) } else { Err("woke up late".into()) }
    };
    // With a lease of an hour nothing is renewed, so cutting the key's life is the same as a frozen worker.
    let replica = async || {
        bus.subscribe(&world.queue).concurrency(1).prefetch(1).lease(ms(3_600_000)).handle(handler.clone()).await
    };
    for run in 1..=3 {
        replica().await.unwrap();
        world.redis("PEXPIRE", "a", &["1000000"]);
        world.send(&bus, ["a"]).await;
        runs.reach(run).await;
    }
    let newest_claim = world.redis("GET", "a", &[]);

    gates[0].set(()).unwrap();
    world.await_metric("ackord_lost_leases_total", 1).await;
    assert_eq!(world.redis("GET", "a", &[]), newest_claim, "a stale worker released the new claim");

    gates[2].set(()).unwrap();
    world.await_metric("ackord_deliveries_total done", 1).await;
    gates[1].set(()).unwrap();
    world.await_metric("ackord_lost_leases_total", 2).await;
    world.await_metric("ackord_duplicates_total", 2).await;
    assert_eq!(world.redis("GET", "a", &[]), "1", "a stale worker undid the mark");
    assert_eq!(runs.attempts(), [(1, false), (2, true), (3, true)]);
    world.close_leaving(bus, 0).await;
}

async fn a_handler_is_told_when_its_lease_is_lost(world: World) {
    let (bus, runs) = (world.bus().await, Runs::default());
    let seen = runs.clone();
    let handler = async move |order: Delivery<Bytes>| {
        seen.note(&order);
        order.cancelled().await;
        assert!(order.is_cancelled());
        Ok(())
    };
    bus.subscribe(&world.queue).retry([]).lease(ms(1500)).handle(handler).await.unwrap();
    world.send(&bus, ["a"]).await;
    runs.reach(1).await;
    plant_claim(&world, "a", 600_000);

    world.await_metric("ackord_lost_leases_total", 1).await;
    assert_eq!(world.redis("GET", "a", &[]), "1", "the effect has happened, whoever holds the key");
}

async fn waiting_copies_do_not_fill_the_prefetch(world: World) {
    let (bus, runs) = (world.bus().await, Runs::default());
    bus.subscribe(&world.queue).retry([]).concurrency(2).handle(runs.succeeding()).await.unwrap();
    plant_claim(&world, "held", 3_600_000);
    world.send(&bus, ["held"; 8].into_iter().chain(["free"])).await;
    runs.reach(1).await;

    world.redis("SET", "held", &["1", "EX", "60"]);
    world.await_metric("ackord_duplicates_total", 8).await;
    eventually("all are acked", async || world.metric("ackord_deliveries_total done") == 1).await;
    assert_eq!((runs.ids(), world.metric("ackord_consumer_nacks_total parked")), (vec!["free".into()], 0));
}
