//! Dedup, retries, parking and shutdown.

use std::assert_matches;
use std::future::pending;
use std::sync::Arc;

use ackord::{Bytes, Delivery, Error, Failure, Message, Subscription};
use tokio::sync::SetOnce;

use crate::world::{Runs, World, accepted, eventually, ms};

on_every_link!(
    copies_are_acked_and_counted_and_every_key_expires,
    three_subscribers_get_it_once_each_and_two_replicas_once_between_them,
    two_failures_then_success_then_a_duplicate,
    a_retry_reaches_only_the_subscription_that_failed,
    a_delay_of_the_handlers_own_is_kept,
    panics_and_timeouts_spend_attempts,
    a_huge_error_leaves_the_headers_small,
    a_key_function_that_gives_nothing_falls_back_on_the_id,
    a_business_key_stops_a_second_capture,
    a_connection_lost_mid_handler_costs_no_second_effect,
    shutdown_finishes_the_running_and_leaves_the_rest_untouched,
    a_handler_cut_short_leaves_a_released_claim,
    senseless_settings_are_refused,
);

async fn copies_are_acked_and_counted_and_every_key_expires(world: World) {
    let (bus, runs) = (world.bus().await, Runs::default());
    bus.subscribe(&world.queue).retry([]).handle(runs.succeeding()).await.unwrap();
    world.send(&bus, (0..500).flat_map(|id| [id, id]).chain(0..500)).await;
    world.await_metric("ackord_duplicates_total", 1000).await;
    runs.assert_each_once(0..500);
    assert!(runs.attempts().iter().all(|run| *run == (1, false)));

    assert_eq!(world.redis("GET", "7", &[]), "1");
    assert!((86_000..=86_400).contains(&world.redis("TTL", "7", &[]).parse().unwrap()));
    world.close_leaving(bus, 0).await;
}

async fn three_subscribers_get_it_once_each_and_two_replicas_once_between_them(world: World) {
    let bus = world.bus().await;
    let services: [Runs; 3] = Default::default();
    for (index, runs) in [0, 1, 2, 2].map(|index| (index, &services[index])) {
        let subscription = bus.subscribe(world.name(&index.to_string())).bind("amq.direct", &world.queue);
        subscription.retry([]).handle(runs.succeeding()).await.unwrap();
    }
    let message = |id: u32| Message::new("amq.direct", &world.queue, "").with_id(id.to_string());
    accepted(bus.publish_all((0..100).chain(0..101).map(message)).await);
    for runs in &services {
        runs.reach(101).await;
    }
    bus.close().await.unwrap();
    services.iter().for_each(|runs| runs.assert_each_once(0..101));
    assert_ne!(services[0].all()[0].idempotency_key, services[1].all()[0].idempotency_key);
}

async fn two_failures_then_success_then_a_duplicate(world: World) {
    let (bus, runs) = (world.bus().await, Runs::default());
    let handler = runs.deciding(|order| if order.attempt() < 3 { Err("not yet".into()) } else { Ok(()) });
    bus.subscribe(&world.queue).bind("amq.topic", &world.queue).retry([ms(50), ms(300)]).handle(handler).await.unwrap();
    let message = Message::new("amq.topic", &world.queue, "body").with_id("a").with_header("region", "eu");
    bus.publish(message.clone()).await.unwrap();
    world.await_metric("ackord_deliveries_total done", 1).await;
    bus.publish(message).await.unwrap();
    world.await_metric("ackord_duplicates_total", 1).await;

    assert_eq!(runs.attempts(), [(1, false), (2, true), (3, true)]);
    let [first, second, last] = &runs.all()[..] else { unreachable!() };
    assert!(last.at - second.at >= ms(290), "the second delay was not kept");
    assert_eq!((last.message.exchange(), last.message.routing_key()), ("amq.topic", &*world.queue));
    assert_eq!((last.message.header("region"), &last.idempotency_key), (Some("eu".into()), &first.idempotency_key));
    assert_eq!(world.metric("ackord_consumer_nacks_total retried"), 2);
    world.close_leaving(bus, 0).await;
}

async fn a_retry_reaches_only_the_subscription_that_failed(world: World) {
    let (bus, healthy, flaky) = (world.bus().await, Runs::default(), Runs::default());
    bus.subscribe(&world.queue).bind("amq.topic", &world.queue).retry([]).handle(healthy.succeeding()).await.unwrap();
    let handler = flaky.deciding(|order| if order.attempt() == 1 { Err("once".into()) } else { Ok(()) });
    bus.subscribe(world.name("flaky")).bind("amq.topic", &world.queue).retry([ms(20)]).handle(handler).await.unwrap();
    bus.publish(Message::new("amq.topic", &world.queue, "").with_header("CC", vec![&*world.queue])).await.unwrap();
    flaky.reach(2).await;
    world.send(&bus, ["last"]).await;
    healthy.reach(2).await;
    world.close_leaving(bus, 0).await;
    assert_eq!((healthy.len(), world.metric("ackord_duplicates_total")), (2, 0));
}

async fn a_delay_of_the_handlers_own_is_kept(world: World) {
    let (bus, runs) = (world.bus().await, Runs::default());
    let handler =
        runs.deciding(|order| if order.attempt() == 1 { Err(Failure::retry_after(ms(1200), "busy")) } else { Ok(()) });
    let subscriber = bus.subscribe(&world.queue).retry([ms(3_600_000)]).handle(handler).await.unwrap();
    world.send(&bus, ["a"]).await;
    runs.reach(2).await;
    assert!(runs.all()[1].at - runs.all()[0].at >= ms(1190));
    assert_eq!(runs.attempts(), [(1, false), (2, true)]);
    let expected =
        ["", ".dead", ".retry.1h", ".retry.1s", ".retry.100ms"].map(|suffix| format!("{}{suffix}", world.queue));
    assert_eq!(subscriber.queues().await, expected);
}

async fn panics_and_timeouts_spend_attempts(world: World) {
    let (bus, runs) = (world.bus().await, Runs::default());
    let seen = runs.clone();
    let handler = async move |order: Delivery<Bytes>| {
        seen.note(&order);
        match order.id() {
            "panics" => panic!("on purpose"),
            "hangs" => pending().await,
            "hopeless" => Err(Failure::park("no such customer")),
            _ => Ok(()),
        }
    };
    bus.subscribe(&world.queue).retry([ms(20)]).timeout(ms(1000)).handle(handler).await.unwrap();
    world.send(&bus, ["panics", "hangs", "hopeless", "fine"]).await;

    let mut letters = world.dead_letters(&bus, 3).await;
    letters.sort_by_key(|letter| letter.id().map(String::from));
    let seen: Vec<_> = letters.iter().map(|letter| (letter.error().unwrap(), letter.attempts())).collect();
    assert_eq!(
        seen,
        [("the handler timed out after 1s", 2), ("no such customer", 1), ("the handler panicked: on purpose", 2)]
    );
    runs.assert_each_once(["panics", "panics", "hangs", "hangs", "hopeless", "fine"]);
    world.await_metric("ackord_consumer_nacks_total parked", 3).await;
    world.close_leaving(bus, 0).await;
}

async fn a_huge_error_leaves_the_headers_small(world: World) {
    let (bus, runs) = (world.bus().await, Runs::default());
    let handler = runs.deciding(|_| Err("支払いに失敗".repeat(100_000).into()));
    bus.subscribe(&world.queue).retry([ms(1); 25]).handle(handler).await.unwrap();
    world.send(&bus, ["a"]).await;
    let letter = world.dead_letters(&bus, 1).await.remove(0);
    assert_eq!(letter.attempts(), 26);
    assert!(letter.error().unwrap().starts_with("支払いに失敗") && letter.error().unwrap().len() < 1100);

    let sizes: Vec<_> =
        runs.all().iter().map(|run| run.message.headers().collect::<serde_json::Value>().to_string().len()).collect();
    assert!(sizes[25] <= sizes[1] + 8, "the headers grow: {sizes:?}");
}

async fn a_key_function_that_gives_nothing_falls_back_on_the_id(world: World) {
    let (bus, runs) = (world.bus().await, Runs::default());
    bus.subscribe(&world.queue)
        .retry([])
        .dedup_key(|message: &Message| message.header("key").map(|key| key.to_string()))
        .handle(runs.succeeding())
        .await
        .unwrap();
    let keyed = |id| world.message(id).with_header("key", 1);
    accepted(bus.publish_all([keyed("a"), keyed("b"), world.message("c"), world.message("c")]).await);
    world.await_metric("ackord_duplicates_total", 2).await;
    assert_eq!(runs.len(), 2);
}

async fn a_business_key_stops_a_second_capture(world: World) {
    let (bus, runs) = (world.bus().await, Runs::default());
    let key = |order: &ackord::Json<crate::world::OrderPlaced>| format!("capture:{}", order.order_id);
    bus.subscribe(&world.queue).retry([]).dedup_key(key).park_changed_bodies().handle(runs.succeeding()).await.unwrap();
    let order = |cents| Message::json("", &world.queue, &crate::world::OrderPlaced { order_id: 7, cents });
    bus.publish(order(100)).await.unwrap();
    world.await_metric("ackord_deliveries_total done", 1).await;
    accepted(bus.publish_all([order(100), order(999), Message::to_queue(&world.queue, "{")]).await);

    let mut reasons: Vec<_> =
        world.dead_letters(&bus, 2).await.iter().map(|letter| letter.error().unwrap().to_owned()).collect();
    reasons.sort();
    assert!(reasons[0].contains("different body") && reasons[1].contains("cannot be decoded"), "{reasons:?}");
    world.await_metric("ackord_duplicates_total", 1).await;
    assert_eq!(runs.len(), 1);
    assert!(world.redis("GET", "capture:7", &[]).starts_with("1:"));
}

async fn a_connection_lost_mid_handler_costs_no_second_effect(world: World) {
    let (bus, runs, go_on) = (world.bus().await, Runs::default(), Arc::new(SetOnce::new()));
    let (seen, gate) = (runs.clone(), go_on.clone());
    let handler = async move |order: Delivery<Bytes>| {
        seen.note(&order);
        gate.wait().await;
        Ok(())
    };
    bus.subscribe(&world.queue).retry([]).handle(handler).await.unwrap();
    world.send(&bus, ["a"]).await;
    runs.reach(1).await;
    bus.interrupt().await.unwrap();
    eventually("the second copy waits", async || world.metric("ackord_waits_total") > 0).await;
    go_on.set(()).unwrap();

    world.await_metric("ackord_duplicates_total", 1).await;
    assert_eq!(runs.len(), 1);
    world.close_leaving(bus, 0).await;
}

async fn shutdown_finishes_the_running_and_leaves_the_rest_untouched(world: World) {
    let bus = world.builder().require(Subscription::new(&world.queue)).await.unwrap();
    world.send(&bus, 0..20).await;
    let runs = Runs::default();
    let seen = runs.clone();
    let handler = async move |order: Delivery<Bytes>| {
        seen.note(&order);
        order.cancelled().await;
        if order.id() == "0" { Err("giving up for the shutdown".into()) } else { Ok(()) }
    };
    bus.subscribe(&world.queue).concurrency(4).retry([]).handle(handler).await.unwrap();
    runs.reach(4).await;
    world.close_leaving(bus, 17).await;
    runs.assert_each_once(0..4);
    assert_eq!([world.redis("GET", "3", &[]), world.redis("EXISTS", "4", &[])], ["1", "0"]);

    let (bus, later) = (world.bus().await, Runs::default());
    bus.subscribe(&world.queue).retry([]).handle(later.succeeding()).await.unwrap();
    later.reach(17).await;
    assert!(later.all().iter().all(|run| (run.attempt, run.possible_repeat) == (1, run.id == "0")));
}

async fn a_handler_cut_short_leaves_a_released_claim(world: World) {
    let (bus, runs) = (world.builder().shutdown_grace(ms(100)).await.unwrap(), Runs::default());
    let seen = runs.clone();
    let handler = async move |order: Delivery<Bytes>| {
        seen.note(&order);
        pending().await
    };
    bus.subscribe(&world.queue).retry([]).lease(ms(3_600_000)).handle(handler).await.unwrap();
    world.send(&bus, ["a"]).await;
    runs.reach(1).await;
    world.close_leaving(bus, 1).await;
    assert!(world.redis("GET", "a", &[]).starts_with("0::"));

    let bus = world.bus().await;
    bus.subscribe(&world.queue).retry([]).handle(runs.succeeding()).await.unwrap();
    runs.reach(2).await;
    assert_eq!(runs.attempts(), [(1, false), (1, true)]);
}

async fn senseless_settings_are_refused(world: World) {
    let (bus, runs) = (world.bus().await, Runs::default());
    let subscription = || bus.subscribe(&world.queue).handle(runs.succeeding());
    for (mistaken, cause) in [
        (subscription().retention(ms(60_000)), "longer than the retention"),
        (subscription().retry(std::iter::repeat(ms(1))), "at most 1000"),
        (subscription().concurrency(0), "concurrency"),
        (subscription().lease(ms(0)), "lease"),
        (subscription().rate(0), "rate"),
        (subscription().partitions(65), "partitions"),
        (subscription().bind("x", "k".repeat(256)), "binding key"),
        (subscription().handle(runs.succeeding()), "two handlers"),
        (bus.subscribe(&world.queue), "no handler"),
        (bus.subscribe("").handle(runs.succeeding()), "name"),
    ] {
        assert_matches!(mistaken.await.err(), Some(Error::Config(text)) if text.contains(cause), "{cause}");
    }
    assert_eq!(bus.queue(&world.queue).await.unwrap(), None);
}
