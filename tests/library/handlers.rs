//! Typed, batch and replying handlers, and middleware.

use std::assert_matches;
use std::sync::{Arc, Mutex};

use ackord::{Bytes, Delivery, Event, Failure, Message, Next, PublishErrorKind, RequestError};

use crate::world::{OrderPlaced, Runs, World, accepted, ms};

on_every_link!(
    each_type_finds_its_handler_and_the_rest_is_parked,
    one_type_takes_json_that_names_none,
    a_batch_has_a_result_for_each_message,
    a_repeated_request_gets_the_stored_reply,
    a_request_survives_a_lost_connection,
    middleware_wraps_from_the_outside_in,
);

#[derive(serde::Serialize, serde::Deserialize)]
struct OrderCancelled {
    order_id: u64,
}

impl Event for OrderCancelled {
    const NAME: &str = "order.cancelled";

    fn id(&self) -> Option<String> {
        Some(format!("cancel-{}", self.order_id))
    }
}

async fn each_type_finds_its_handler_and_the_rest_is_parked(world: World) {
    let (bus, seen) = (world.bus().await, Arc::new(Mutex::new(Vec::new())));
    let (placed, cancelled) = (seen.clone(), seen.clone());
    bus.subscribe(&world.queue)
        .retry([ms(60_000)])
        .handle(async move |order: Delivery<OrderPlaced>| {
            placed.lock().unwrap().push(format!("placed for {}", order.cents));
            Ok(())
        })
        .handle(async move |order: Delivery<OrderCancelled>| {
            cancelled.lock().unwrap().push(format!("{} as {}", order.order_id, order.id()));
            Ok(())
        })
        .await
        .unwrap();
    let direct = |kind: &str, body: &'static str| {
        Message::to_queue(&world.queue, body).with_kind(kind).with_id(format!("{kind}{body}"))
    };
    bus.publish(&OrderCancelled { order_id: 7 }).await.unwrap();
    bus.publish(direct("order.placed", r#"{"order_id": 7, "cents": 250}"#)).await.unwrap();
    for odd in [direct("order.placed", "{}"), direct("order.shipped", "{}"), world.message("unnamed")] {
        bus.publish(odd).await.unwrap();
    }

    let mut reasons: Vec<_> =
        world.dead_letters(&bus, 3).await.iter().map(|letter| letter.error().unwrap().to_owned()).collect();
    reasons.sort();
    assert!(reasons[0].contains("names no type") && reasons[1].contains("order.shipped"), "{reasons:?}");
    assert!(reasons[2].contains("missing field `order_id`"), "{reasons:?}");
    world.await_metric("ackord_deliveries_total done", 2).await;
    seen.lock().unwrap().sort();
    assert_eq!(*seen.lock().unwrap(), ["7 as cancel-7", "placed for 250"]);
}

async fn one_type_takes_json_that_names_none(world: World) {
    let (bus, seen) = (world.bus().await, Arc::new(Mutex::new(None)));
    let keep = seen.clone();
    let handler = async move |order: Delivery<OrderPlaced>| {
        *keep.lock().unwrap() = Some(order.into_payload());
        Ok(())
    };
    bus.subscribe(&world.queue).retry([]).handle(handler).await.unwrap();
    bus.publish(Message::to_queue(&world.queue, "\u{feff}{\"order_id\": 1, \"cents\": 2}\r\n")).await.unwrap();
    world.await_metric("ackord_deliveries_total done", 1).await;
    assert_eq!(*seen.lock().unwrap(), Some(OrderPlaced { order_id: 1, cents: 2 }));
}

async fn a_batch_has_a_result_for_each_message(world: World) {
    let (bus, runs, sizes) = (world.bus().await, Runs::default(), Arc::new(Mutex::new(Vec::new())));
    let (seen, counted) = (runs.clone(), sizes.clone());
    let handler = async move |batch: Vec<Delivery<Bytes>>| {
        counted.lock().unwrap().push(batch.len());
        let decide = |order: &Delivery<Bytes>| match (seen.note(order), order.id(), order.attempt()) {
            (_, "13", _) => Err(Failure::park("unlucky")),
            (_, "14", 1) => Err("once".into()),
            _ => Ok(()),
        };
        Ok(batch.iter().map(decide).collect())
    };
    bus.subscribe(&world.queue).retry([ms(20)]).handle_batch(50, ms(500), handler).await.unwrap();
    world.send(&bus, 0..200).await;

    world.await_metric("ackord_deliveries_total done", 199).await;
    assert_eq!(world.dead_letters(&bus, 1).await[0].id(), Some("13"));
    runs.assert_each_once((0..200).chain([14]));
    assert_eq!(sizes.lock().unwrap().iter().max(), Some(&50));
}

async fn a_repeated_request_gets_the_stored_reply(world: World) {
    let (bus, runs) = (world.bus().await, Runs::default());
    let seen = runs.clone();
    let respond = async move |request: Delivery<Bytes>| match request.id() {
        "ignored" => Err(Failure::park("no answer")),
        id => Ok((id.to_owned(), seen.note(&request))),
    };
    bus.subscribe(&world.queue).retry([]).respond(respond).await.unwrap();
    let ask = async |id, patience| bus.request::<(String, usize)>(world.message(id), ms(patience)).await;
    for (id, run) in [("a", 1), ("b", 2), ("a", 1)] {
        assert_eq!(ask(id, 60_000).await.unwrap(), (id.into(), run));
    }
    assert_matches!(ask("ignored", 200).await, Err(RequestError::Timeout { id }) if id == "ignored");
    assert_matches!(bus.request::<u8>(world.message("a"), ms(60_000)).await, Err(RequestError::Reply(_)));
    let nobody = bus.request::<u8>(Message::to_queue(world.name("nobody"), ""), ms(60_000)).await;
    assert_matches!(nobody, Err(RequestError::Publish(error)) if error.kind() == PublishErrorKind::Unroutable);
}

async fn a_request_survives_a_lost_connection(world: World) {
    let (bus, runs) = (world.bus().await, Runs::default());
    let (seen, own_bus) = (runs.clone(), bus.clone());
    let respond = async move |request: Delivery<Bytes>| {
        let run = seen.note(&request);
        own_bus.interrupt().await?;
        Ok(run)
    };
    bus.subscribe(&world.queue).retry([]).respond(respond).await.unwrap();
    assert_eq!(bus.request::<usize>(world.message("a"), ms(60_000)).await.unwrap(), 1);
    bus.close().await.unwrap();
    assert_eq!(runs.len(), 1);
}

async fn middleware_wraps_from_the_outside_in(world: World) {
    let (bus, steps) = (world.bus().await, Arc::new(Mutex::new(Vec::new())));
    let layer = |name: &'static str| {
        let steps = steps.clone();
        async move |delivery: Delivery<Message>, next: Next| {
            if delivery.id() == "forbidden" {
                return Err(Failure::park(name));
            }
            steps.lock().unwrap().push(format!("into {name}"));
            let result = next.run().await;
            steps.lock().unwrap().push(format!("out of {name}"));
            result
        }
    };
    let runs = Runs::default();
    bus.subscribe(&world.queue)
        .retry([])
        .wrap(layer("outer"))
        .wrap(layer("inner"))
        .handle(runs.succeeding())
        .await
        .unwrap();
    accepted(bus.publish_all(["a", "forbidden"].map(|id| world.message(id))).await);

    assert_eq!(world.dead_letters(&bus, 1).await[0].error(), Some("outer"));
    world.await_metric("ackord_deliveries_total done", 1).await;
    assert_eq!(*steps.lock().unwrap(), ["into outer", "into inner", "out of inner", "out of outer"]);
    assert_eq!(runs.ids(), ["a"]);
}
