//! Confirms, returns, nacks and topology.

use std::assert_matches;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use ackord::PublishErrorKind::{Closed, Invalid, Rejected, Unroutable};
use ackord::{Binding, Error, Exchange, ExchangeKind, Message, Queue, Subscription, Topology};
use futures_util::FutureExt;
use futures_util::future::join_all;
use serde_json::json;

use crate::world::{Runs, World, accepted, await_depth, eventually, ms};

on_every_link!(
    a_message_arrives_whole_with_an_id_of_its_own,
    exactly_the_unroutable_ones_of_30_000_are_returned,
    a_return_is_told_from_a_routed_message_with_the_same_id,
    a_nack_is_reported_and_hooks_hear_every_answer,
    a_message_that_closes_the_channel_is_singled_out,
    messages_sent_while_the_broker_closes_the_channel_are_not_blamed,
    an_invalid_message_is_refused_and_handed_back,
    a_required_subscription_finds_every_order_when_it_starts,
    a_deleted_queue_is_declared_again,
    all_four_kinds_of_exchange_come_from_a_config,
    a_conflict_names_the_queue_and_the_argument,
    dropped_publishes_leak_nothing_and_close_confirms_the_rest,
);

async fn a_message_arrives_whole_with_an_id_of_its_own(world: World) {
    let (bus, runs) = (world.bus().await, Runs::default());
    bus.subscribe(&world.queue).retry([]).handle(runs.succeeding()).await.unwrap();
    let header = json!({"list": [1, 2.5, "三", null], "flag": true});
    let message = Message::to_queue(&world.queue, vec![0xff; 300_000])
        .with_header("nested", header.clone())
        .with_kind("blob")
        .with_correlation_id("c")
        .with_priority(3)
        .with_timestamp(7)
        .with_expiry(ms(60_000));
    let receipt = bus.send(message).await;
    let accepted = receipt.await.unwrap();
    assert_eq!((accepted.id().len(), accepted.is_stored()), (36, false));

    runs.reach(1).await;
    let seen = &runs.all()[0].message;
    assert_eq!(seen.id(), Some(accepted.id()));
    assert_eq!(seen.body()[..], [0xff; 300_000]);
    assert_eq!((seen.header("nested"), seen.kind(), seen.correlation_id()), (Some(header), Some("blob"), Some("c")));
    assert_eq!((seen.priority(), seen.timestamp()), (Some(3), Some(7)));
    world.close_leaving(bus, 0).await;
}

async fn exactly_the_unroutable_ones_of_30_000_are_returned(world: World) {
    let bus = world.builder().require(Subscription::new(&world.queue)).confirm_timeout(ms(60_000)).await.unwrap();
    let nowhere = world.name("nowhere");
    let messages =
        (0..30_000).map(|index| Message::to_queue(if index % 3 == 2 { &nowhere } else { &world.queue }, "x"));
    for (index, result) in bus.publish_all(messages).await.into_iter().enumerate() {
        assert_eq!(result.err().map(|error| error.kind()), (index % 3 == 2).then_some(Unroutable), "message {index}");
    }
    await_depth(&bus, &world.queue, 20_000).await;
    bus.delete_queue(&world.queue).await.unwrap();
}

async fn a_return_is_told_from_a_routed_message_with_the_same_id(world: World) {
    let binding = Binding::new("amq.match", "").argument("for", world.queue.as_str());
    let bus = world.builder().require(Subscription::new(&world.queue).binding(binding)).await.unwrap();
    let message = |index| {
        let target = if index % 2 == 0 { &world.queue } else { "nobody" };
        Message::new("amq.match", "", "x").with_id("same").with_header("for", target)
    };
    let results = bus.publish_all((0..200).map(message)).await;
    assert!(results.iter().enumerate().all(|(index, result)| result.is_ok() == (index % 2 == 0)));
    bus.publish(message(1).allow_unroutable()).await.unwrap();
}

async fn a_nack_is_reported_and_hooks_hear_every_answer(world: World) {
    let full = Queue::new(&world.queue).argument("x-queue-type", "classic").argument("x-max-length", 2);
    let heard: [Arc<AtomicU32>; 3] = Default::default();
    let [confirm, nack, back] = heard.clone().map(|count| move |_: &Message| _ = count.fetch_add(1, Ordering::SeqCst));
    let bus = world.builder().topology(Topology::new().queue(full.argument("x-overflow", "reject-publish")));
    let bus = bus.on_confirm(confirm).on_nack(nack).on_return(back).await.unwrap();
    world.send(&bus, 0..2).await;

    let error = bus.publish(world.message("third")).await.unwrap_err();
    assert_eq!((error.kind(), error.into_message().id()), (Rejected, Some("third")));
    assert_eq!(bus.publish(Message::to_queue(world.name("nowhere"), "")).await.unwrap_err().kind(), Unroutable);
    assert_eq!(heard.map(|count| count.load(Ordering::SeqCst)), [2, 1, 1]);
}

async fn a_message_that_closes_the_channel_is_singled_out(world: World) {
    let (bus, runs) =
        (world.builder().max_body_bytes(32 << 20).confirm_timeout(ms(60_000)).await.unwrap(), Runs::default());
    bus.subscribe(&world.queue).retry([]).handle(runs.succeeding()).await.unwrap();
    let message = |index| match index {
        20 | 21 | 150 => Message::new(world.name("missing"), "", ""),
        70 => world.message(index).with_user_id("somebody-else"),
        120 => Message::to_queue(&world.queue, vec![0; 17 << 20]),
        _ => world.message(index),
    };
    let results = bus.publish_all((0..200).map(message)).await;
    let failed: Vec<_> =
        results.iter().enumerate().filter_map(|(index, result)| Some((index, result.as_ref().err()?.kind()))).collect();
    assert_eq!(
        failed,
        [20, 21, 70, 120, 150].map(|index| (index, Rejected)),
        "{:?}",
        results.iter().find(|result| result.is_err())
    );
    assert!(results[20].as_ref().unwrap_err().to_string().contains(&world.name("missing")));

    runs.reach(195).await;
    runs.assert_each_once((0..200).filter(|index| results[*index].is_ok()));
}

/// The bundled broker refuses a body by its header, while the rest of it is still being written.
async fn messages_sent_while_the_broker_closes_the_channel_are_not_blamed(world: World) {
    let bus = world.builder().require(Subscription::new(&world.queue));
    let bus = bus.max_body_bytes(32 << 20).confirm_timeout(ms(60_000)).await.unwrap();
    for round in 0..3 {
        let mut oversize = bus.send(Message::to_queue(&world.queue, vec![0; 17 << 20])).await;
        let mut others = Vec::new();
        let refused = loop {
            others.push(bus.send(world.message(format!("{round}-{}", others.len()))).await);
            std::thread::sleep(Duration::from_micros(200));
            if let Some(result) = (&mut oversize).now_or_never() {
                break result.unwrap_err();
            }
        };
        assert_eq!(refused.kind(), Rejected, "{refused}");
        accepted(join_all(others).await);
    }
}

async fn an_invalid_message_is_refused_and_handed_back(world: World) {
    let bus = world.builder().outbox(world.sqlite("outbox")).max_body_bytes(1000).await.unwrap();
    let message = world.message("a");
    let deep = (0..40).fold(json!(1), |inner, _| json!([inner]));
    for (invalid, cause) in [
        (Message::to_queue("k".repeat(256), ""), "routing key"),
        (message.clone().with_id("é".repeat(128)), "ID has 256 bytes"),
        (message.clone().with_id(""), "ID is empty"),
        (message.clone().with_ordering_key("a\0b"), "NUL"),
        (message.clone().with_header(&"h".repeat(256), 1), "header name"),
        (message.clone().with_header("big", "x".repeat(70_000)), "headers"),
        (message.clone().with_header("deep", deep), "nested"),
        (message.clone().with_expiry(ms(u64::MAX)), "expiry"),
        (Message::to_queue("q", vec![0; 1001]), "body"),
        (Message::json("", "q", &std::collections::HashMap::from([((1, 2), 3)])), "JSON"),
    ] {
        let error = bus.publish(invalid.clone()).await.unwrap_err();
        assert!(error.kind() == Invalid && error.to_string().contains(cause), "{error} should name {cause}");
        assert_eq!(error.message().body(), invalid.body());
    }
    assert_eq!(bus.outbox().unwrap().backlog().await.unwrap().rows, 0);
}

async fn a_required_subscription_finds_every_order_when_it_starts(world: World) {
    let [billing, stock] =
        ["billing", "stock"].map(|name| Subscription::new(world.name(name)).bind("amq.topic", &world.queue));
    let bus = world.builder().require(billing.clone()).require(stock.clone()).await.unwrap();
    let (billed, stocked) = (Runs::default(), Runs::default());
    bus.subscribe(billing).retry([]).handle(billed.succeeding()).await.unwrap();
    accepted(
        bus.publish_all((0..50).map(|id| Message::new("amq.topic", &world.queue, "").with_id(id.to_string()))).await,
    );
    billed.reach(50).await;

    bus.subscribe(stock).retry([]).handle(stocked.succeeding()).await.unwrap();
    stocked.reach(50).await;
    stocked.assert_each_once(0..50);
}

async fn a_deleted_queue_is_declared_again(world: World) {
    let required = world.name("required");
    let bus = world.builder().require(Subscription::new(&required)).outbox(world.sqlite("outbox")).await.unwrap();
    bus.delete_queue(&required).await.unwrap();
    assert!(bus.publish(Message::to_queue(&required, "")).await.unwrap().is_stored());
    await_depth(&bus, &required, 1).await;

    let runs = Runs::default();
    bus.subscribe(&world.queue).retry([]).handle(runs.succeeding()).await.unwrap();
    bus.delete_queue(&world.queue).await.unwrap();
    world.await_metric("ackord_consumer_reconnects_total", 1).await;
    world.send(&bus, ["after"]).await;
    runs.reach(1).await;
}

async fn all_four_kinds_of_exchange_come_from_a_config(world: World) {
    let config = r#"
        exchanges = [
            { name = "Q-direct", type = "direct" },
            { name = "Q-topic", type = "topic" },
            { name = "Q-headers", type = "headers" },
            { name = "Q-fanout", type = "fanout", bindings = [{ exchange = "Q-direct", key = "onward" }] },
        ]
        [[queues]]
        name = "Q"
        bindings = [
            { exchange = "Q-direct", key = "paid" },
            { exchange = "Q-topic", key = "order.*.paid.#" },
            { exchange = "Q-headers", arguments = { x-match = "any", region = "eu", tier = 1 } },
            { exchange = "Q-fanout" },
        ]"#;
    let bus = world.builder().topology(toml::from_str(&config.replace('Q', &world.queue)).unwrap()).await.unwrap();
    let message = |exchange, key| Message::new(world.name(exchange), key, "");
    for (message, is_routed) in [
        (message("direct", "paid"), true),
        (message("direct", "onward"), true),
        (message("direct", "other"), false),
        (message("topic", "order.eu.paid"), true),
        (message("topic", "order.paid"), false),
        (message("headers", "").with_header("tier", 1), true),
        (message("headers", "").with_header("region", "us"), false),
        (message("fanout", "any"), true),
    ] {
        assert_eq!(bus.publish(message.clone()).await.is_ok(), is_routed, "{message:?}");
    }
    await_depth(&bus, &world.queue, 5).await;
}

async fn a_conflict_names_the_queue_and_the_argument(world: World) {
    let (bus, runs) = (world.bus().await, Runs::default());
    let topology = Topology::new().queue(Queue::new(&world.queue).argument("x-max-length", 5));
    bus.declare(&topology.exchange(Exchange::new(world.name("x"), ExchangeKind::Direct))).await.unwrap();

    let Err(Error::Conflict(text)) = bus.subscribe(&world.queue).handle(runs.succeeding()).await else {
        panic!("no conflict")
    };
    assert!([&world.queue, "x-max-length", "existing_queue"].iter().all(|word| text.contains(word)), "{text}");
    let other_kind = Topology::new().exchange(Exchange::new(world.name("x"), ExchangeKind::Topic));
    assert_matches!(bus.declare(&other_kind).await, Err(Error::Conflict(text)) if text.contains("type"));

    bus.subscribe(&world.queue).existing_queue().retry([]).handle(runs.succeeding()).await.unwrap();
    world.send(&bus, ["a"]).await;
    runs.reach(1).await;
}

async fn dropped_publishes_leak_nothing_and_close_confirms_the_rest(world: World) {
    let bus = world.builder().require(Subscription::new(&world.queue)).window(4).await.unwrap();
    for _ in 0..100 {
        _ = bus.publish(Message::to_queue(world.name("nowhere"), "")).now_or_never();
        tokio::task::yield_now().await;
    }
    eventually("the bus is ready", async || bus.is_ready()).await;
    let mut receipts = Vec::new();
    for id in 0..40 {
        receipts.push(bus.send(world.message(id)).await);
    }
    bus.close().await.unwrap();
    assert!(receipts.into_iter().all(|receipt| receipt.now_or_never().is_some_and(|result| result.is_ok())));
    assert_eq!(bus.publish(world.message("late")).await.unwrap_err().kind(), Closed);
    world.close_leaving(bus, 40).await;
}

#[tokio::test]
async fn debug_output_has_the_length_of_a_body_and_not_the_body() {
    let world = World::new(crate::world::Link::InProcess);
    let message = Message::to_queue(&world.queue, "card 4111").with_id("order-7").allow_unroutable();
    let bus = world.bus().await;
    let receipt = bus.send(message.clone()).await;
    for text in [format!("{message:?}"), format!("{receipt:?}"), format!("{:?}", receipt.await.unwrap())] {
        assert!(text.contains("order-7") && text.contains("body_bytes: 9") && !text.contains("card"), "{text}");
    }
}
