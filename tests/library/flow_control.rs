//! Concurrency, fairness, the breaker, pausing and the prefetch in bytes. Rates are in `sandbox`, on virtual time.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use ackord::{Bytes, Delivery, Message, Subscription};
use tokio::sync::SetOnce;

use crate::world::{Runs, World, accepted, await_depth, eventually, ms};

on_every_link!(
    no_more_run_than_the_concurrency,
    a_stuck_handler_holds_up_neither_other_messages_nor_their_acks,
    a_slow_worker_hoards_little,
    an_outage_downstream_opens_the_breaker_and_parks_nothing_more,
    a_pause_gives_the_messages_back,
    large_bodies_cut_the_prefetch,
);

/// A handler that notes its run and then, for the messages that `is_held`, waits for the gate.
fn gated(
    runs: &Runs,
    gate: &Arc<SetOnce<()>>,
    is_held: fn(&str) -> bool,
) -> impl Fn(Delivery<Bytes>) -> futures_util::future::BoxFuture<'static, Result<(), ackord::Failure>> + Clone + use<> {
    let (runs, gate) = (runs.clone(), gate.clone());
    move |order| {
        runs.note(&order);
        let gate = gate.clone();
        Box::pin(async move {
            if is_held(order.id()) {
                gate.wait().await;
            }
            Ok(())
        })
    }
}

async fn no_more_run_than_the_concurrency(world: World) {
    let (bus, counts) = (world.bus().await, Arc::new([AtomicU32::new(0), AtomicU32::new(0)]));
    let seen = counts.clone();
    let handler = async move |_: Delivery<Bytes>| {
        let [running, most] = &*seen;
        most.fetch_max(running.fetch_add(1, Ordering::SeqCst) + 1, Ordering::SeqCst);
        while most.load(Ordering::SeqCst) < 5 {
            tokio::time::sleep(ms(1)).await;
        }
        tokio::time::sleep(ms(2)).await;
        running.fetch_sub(1, Ordering::SeqCst);
        Ok(())
    };
    bus.subscribe(&world.queue).retry([]).concurrency(5).prefetch(100).handle(handler).await.unwrap();
    world.send(&bus, 0..200).await;
    world.await_metric("ackord_deliveries_total done", 200).await;
    assert_eq!(counts[1].load(Ordering::SeqCst), 5);
}

async fn a_stuck_handler_holds_up_neither_other_messages_nor_their_acks(world: World) {
    let (bus, runs) = (world.builder().shutdown_grace(ms(50)).await.unwrap(), Runs::default());
    bus.subscribe(&world.queue)
        .retry([])
        .concurrency(4)
        .handle(gated(&runs, &Arc::default(), |id| id == "0"))
        .await
        .unwrap();
    world.send(&bus, 0..300).await;
    world.await_metric("ackord_deliveries_total done", 299).await;
    world.close_leaving(bus, 1).await;
}

async fn a_slow_worker_hoards_little(world: World) {
    let (bus, gate) = (world.bus().await, Arc::new(SetOnce::new()));
    let (slow, fast) = (Runs::default(), Runs::default());
    bus.subscribe(&world.queue).retry([]).concurrency(2).handle(gated(&slow, &gate, |_| true)).await.unwrap();
    bus.subscribe(&world.queue).retry([]).concurrency(2).handle(fast.succeeding()).await.unwrap();
    world.send(&bus, 0..100).await;
    fast.reach(96).await;
    gate.set(()).unwrap();
    world.await_metric("ackord_deliveries_total done", 100).await;
    assert!(slow.len() <= 4);
}

async fn an_outage_downstream_opens_the_breaker_and_parks_nothing_more(world: World) {
    let (bus, runs, is_up) = (world.bus().await, Runs::default(), Arc::new(AtomicBool::new(false)));
    let up = is_up.clone();
    let handler =
        runs.deciding(move |_| if up.load(Ordering::SeqCst) { Ok(()) } else { Err("the database is down".into()) });
    bus.subscribe(&world.queue).concurrency(1).breaker(5).retry([]).handle(handler).await.unwrap();
    world.send(&bus, 0..100).await;
    world.await_metric("ackord_breaker_open", 1).await;
    runs.reach(8).await;
    assert!(runs.all()[7].at - runs.all()[5].at >= ms(1990), "probes come once a second");

    is_up.store(true, Ordering::SeqCst);
    world.await_metric("ackord_deliveries_total done", 95).await;
    assert_eq!((world.metric("ackord_breaker_open"), world.dead_letters(&bus, 5).await.len()), (0, 5));
}

async fn a_pause_gives_the_messages_back(world: World) {
    let (bus, runs, gate) = (world.bus().await, Runs::default(), Arc::new(SetOnce::new()));
    let subscriber =
        bus.subscribe(&world.queue).retry([]).concurrency(2).handle(gated(&runs, &gate, |_| true)).await.unwrap();
    world.send(&bus, 0..10).await;
    runs.reach(2).await;
    subscriber.pause();
    eventually("its channel is closed", async || bus.queue(&world.queue).await.unwrap().unwrap().consumers == 0).await;
    gate.set(()).unwrap();
    world.await_metric("ackord_deliveries_total done", 2).await;
    await_depth(&bus, &world.queue, 10).await;
    assert_eq!((runs.len(), bus.is_ready()), (2, true));

    subscriber.resume();
    world.await_metric("ackord_deliveries_total done", 10).await;
    runs.assert_each_once(0..10);
}

async fn large_bodies_cut_the_prefetch(world: World) {
    let bus = world.builder().require(Subscription::new(&world.queue)).await.unwrap();
    accepted(
        bus.publish_all((0..40).map(|id| Message::to_queue(&world.queue, vec![0; 100_000]).with_id(id.to_string())))
            .await,
    );
    let (runs, gate) = (Runs::default(), Arc::new(SetOnce::new()));
    let subscription = bus.subscribe(&world.queue).retry([]).concurrency(1).prefetch(40).prefetch_bytes(450_000);
    subscription.handle(gated(&runs, &gate, |_| true)).await.unwrap();

    await_depth(&bus, &world.queue, 36).await;
    gate.set(()).unwrap();
    world.await_metric("ackord_deliveries_total done", 40).await;
    runs.assert_each_once(0..40);
}
