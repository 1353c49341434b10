//! Ordered subscriptions.

use std::assert_matches;
use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use ackord::{Bytes, Delivery, Error, Failure, Json, Message};

use crate::world::{OrderPlaced, Runs, World, accepted, eventually, ms};

on_every_link!(
    keys_keep_their_order_through_retries_replicas_and_cuts,
    other_keys_go_on_while_one_fails_and_its_own_go_on_once_it_is_parked,
    a_long_retry_in_place_outlasts_its_channels,
    replicas_share_the_partitions,
    a_key_can_come_from_the_body,
);

/// For each key: its next step, and whether one is running.
type Keys = HashMap<String, (u32, bool)>;

/// Each key's finished steps. A step that starts while another of its key runs, or out of turn, is noted as a fault.
#[derive(Clone, Default)]
struct Steps(Arc<Mutex<(Keys, Vec<String>)>>);

impl Steps {
    async fn take(&self, delivery: &Delivery<Bytes>, fails: bool) -> Result<(), Failure> {
        let (key, step) = delivery.id().split_once('/').unwrap();
        self.with(key, |next, is_running| {
            (next.to_string() != step || std::mem::replace(is_running, true)).then(|| delivery.id().into())
        });
        tokio::time::sleep(ms(1)).await;
        self.with(key, |next, is_running| {
            (*next, *is_running) = (*next + u32::from(!fails), false);
            None
        });
        if fails { Err("on purpose".into()) } else { Ok(()) }
    }

    fn with(&self, key: &str, change: impl FnOnce(&mut u32, &mut bool) -> Option<String>) {
        let (keys, faults) = &mut *self.0.lock().unwrap();
        let (next, is_running) = keys.entry(key.into()).or_default();
        faults.extend(change(next, is_running));
    }

    async fn reach(&self, total: u32) {
        let sum = || self.0.lock().unwrap().0.values().map(|(next, _)| next).sum::<u32>();
        eventually(&format!("{total} steps are done"), async || sum() >= total).await;
        assert_eq!(self.0.lock().unwrap().1, Vec::<String>::new(), "these ran out of turn");
    }
}

fn steps(world: &World, keys: u32, steps: std::ops::Range<u32>) -> impl Iterator<Item = Message> {
    let message = move |step, key: u32| {
        Message::new("amq.topic", &world.queue, "").with_id(format!("{key}/{step}")).with_ordering_key(key.to_string())
    };
    steps.flat_map(move |step| (0..keys).map(move |key| message(step, key)))
}

async fn keys_keep_their_order_through_retries_replicas_and_cuts(world: World) {
    let (bus, done) = (world.builder().outbox(world.sqlite("outbox")).await.unwrap(), Steps::default());
    for _replica in 0..2 {
        let done = done.clone();
        let handler =
            async move |step: Delivery<Bytes>| done.take(&step, step.attempt() == 1 && step.id().ends_with('3')).await;
        bus.subscribe(&world.queue)
            .bind("amq.topic", &world.queue)
            .ordered()
            .retry([ms(30); 5])
            .handle(handler)
            .await
            .unwrap();
    }
    accepted(bus.publish_all(steps(&world, 10, 0..60)).await);
    for cut_at in [100, 300] {
        done.reach(cut_at).await;
        bus.interrupt().await.unwrap();
    }
    done.reach(600).await;
}

async fn other_keys_go_on_while_one_fails_and_its_own_go_on_once_it_is_parked(world: World) {
    let (bus, runs) = (world.bus().await, Runs::default());
    let seen = runs.clone();
    let handler = runs.deciding(move |step| match step.id() {
        "0/0" if seen.ids().contains(&"1/4".into()) => Err(Failure::park("hopeless")),
        "0/0" => Err("not yet".into()),
        _ => Ok(()),
    });
    bus.subscribe(&world.queue)
        .bind("amq.topic", &world.queue)
        .ordered()
        .concurrency(1)
        .retry([ms(200); 200])
        .handle(handler)
        .await
        .unwrap();
    accepted(bus.publish_all(steps(&world, 2, 0..5)).await);

    world.await_metric("ackord_deliveries_total done", 9).await;
    assert_eq!(runs.ids()[runs.len() - 5..], ["0/0", "0/1", "0/2", "0/3", "0/4"]);
    assert_eq!(world.dead_letters(&bus, 1).await[0].id(), Some("0/0"));
    assert_eq!(bus.queue(&format!("{}.retry.200ms", world.queue)).await.unwrap(), None);
}

async fn a_long_retry_in_place_outlasts_its_channels(world: World) {
    let (bus, runs) = (world.bus().await, Runs::default());
    let handler =
        runs.deciding(|step| if step.id() == "a" && step.attempt() == 1 { Err("once".into()) } else { Ok(()) });
    bus.subscribe(&world.queue).ordered().hold_limit(ms(300)).retry([ms(2000)]).handle(handler).await.unwrap();
    world.send(&bus, ["a", "b"]).await;

    runs.reach(3).await;
    assert_eq!((runs.ids(), runs.all()[1].attempt), (["a", "a", "b"].map(String::from).into(), 2));
    assert!(runs.all()[1].at - runs.all()[0].at >= ms(1990), "a new channel cut the delay short");
    assert!(world.metric("ackord_waits_total") > 0, "the channel was never reopened");
}

async fn replicas_share_the_partitions(world: World) {
    let (bus, done) = (world.builder().outbox(world.sqlite("outbox")).await.unwrap(), Steps::default());
    let replicas: [Runs; 2] = Default::default();
    let subscription = |count| bus.subscribe(&world.queue).bind("amq.topic", &world.queue).partitions(count);
    for runs in replicas.clone() {
        let done = done.clone();
        let handler = async move |step: Delivery<Bytes>| {
            runs.note(&step);
            done.take(&step, false).await
        };
        subscription(12).handle(handler).await.unwrap();
    }
    accepted(bus.publish_all(steps(&world, 200, 0..3)).await);
    bus.publish(Message::new("amq.topic", &world.queue, "").with_id("unkeyed/0")).await.unwrap();
    done.reach(601).await;
    assert!(replicas.iter().all(|runs| runs.len() > 0), "one replica had all 12 partitions");

    let other_count = subscription(5).handle(replicas[0].succeeding()).await;
    assert_matches!(other_count.err(), Some(Error::Conflict(text)) if text.contains(".12."));
}

async fn a_key_can_come_from_the_body(world: World) {
    let (bus, runs) = (world.bus().await, Runs::default());
    let handler = runs.deciding(|step| if step.id() == "1/0" { Err("stuck".into()) } else { Ok(()) });
    let key = |order: &Json<OrderPlaced>| order.order_id.to_string();
    bus.subscribe(&world.queue).ordered_by(key).retry([ms(600_000)]).handle(handler).await.unwrap();
    let step = |(order_id, cents)| {
        Message::json("", &world.queue, &OrderPlaced { order_id, cents }).with_id(format!("{order_id}/{cents}"))
    };
    accepted(bus.publish_all([(1, 0), (1, 1), (2, 0), (2, 1)].map(step)).await);

    world.await_metric("ackord_deliveries_total done", 2).await;
    runs.assert_each_once(["1/0", "2/0", "2/1"]);
    world.close_leaving(bus, 2).await;
}
