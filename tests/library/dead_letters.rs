//! Reading, replaying and discarding parked messages.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use ackord::{Bus, Failure, Message};

use crate::world::{Runs, World, await_depth, eventually, ms};

on_every_link!(
    a_letter_keeps_everything_and_reading_never_drops_it,
    a_replay_has_a_fresh_allowance_however_it_is_moved,
    a_long_pass_replays_discards_and_keeps,
    a_replay_past_the_retention_must_be_asked_for,
);

async fn a_letter_keeps_everything_and_reading_never_drops_it(world: World) {
    let (bus, runs) = (world.bus().await, Runs::default());
    let subscription = bus.subscribe(&world.queue).bind("amq.topic", format!("{}.*", world.queue)).retry([ms(10)]);
    subscription.handle(runs.deciding(|_| Err("declined".into()))).await.unwrap();
    let (key, before) = (format!("{}.eu", world.queue), SystemTime::now() - ms(1));
    let message = Message::new("amq.topic", &key, "body").with_id("a").with_header("tier", 2).with_expiry(ms(2000));
    bus.publish(message).await.unwrap();

    // RabbitMQ 4 drops a message at its 21st delivery by default.
    for _ in 0..25 {
        let letter = world.dead_letters(&bus, 1).await.remove(0);
        let message = letter.message();
        assert_eq!((letter.id(), letter.error(), letter.attempts()), (Some("a"), Some("declined"), 2));
        assert_eq!(
            (message.exchange(), message.routing_key(), &message.body()[..]),
            ("amq.topic", &*key, &b"body"[..])
        );
        assert_eq!(message.header("tier"), Some(2.into()));
        assert!((before..=SystemTime::now()).contains(&letter.parked_at().unwrap()));
    }
}

/// What a shovel or a console does: the same body and headers, to the subscription's queue.
async fn move_back_by_hand(world: &World, bus: &Bus) {
    await_depth(bus, &format!("{}.dead", world.queue), 1).await;
    let mut reader = bus.dead_letters(&world.queue).await.unwrap();
    let letter = reader.next().await.unwrap().unwrap();
    let copy = letter.message().headers().fold(world.message("a"), |copy, (name, value)| copy.with_header(name, value));
    reader.discard(letter);
    reader.close().await.unwrap();
    bus.publish(copy).await.unwrap();
}

async fn a_replay_has_a_fresh_allowance_however_it_is_moved(world: World) {
    let (bus, runs) = (world.bus().await, Runs::default());
    bus.subscribe(&world.queue).retry([ms(10)]).handle(runs.deciding(|_| Err("declined".into()))).await.unwrap();
    world.send(&bus, ["a"]).await;
    move_back_by_hand(&world, &bus).await;
    world.await_metric("ackord_consumer_nacks_total parked", 2).await;

    world.dead_letters(&bus, 1).await;
    await_depth(&bus, &format!("{}.dead", world.queue), 1).await;
    let mut reader = bus.dead_letters(&world.queue).await.unwrap();
    let letter = reader.next().await.unwrap().unwrap();
    reader.replay(letter).await.unwrap();
    reader.close().await.unwrap();
    world.await_metric("ackord_consumer_nacks_total parked", 3).await;
    assert_eq!(runs.attempts(), [(1, false), (2, true), (1, true), (2, true), (1, true), (2, true)]);
}

async fn a_long_pass_replays_discards_and_keeps(world: World) {
    let (bus, runs, is_fixed) = (world.bus().await, Runs::default(), Arc::new(AtomicBool::new(false)));
    let fixed = is_fixed.clone();
    let handler =
        runs.deciding(move |_| if fixed.load(Ordering::SeqCst) { Ok(()) } else { Err(Failure::park("broken")) });
    bus.subscribe(&world.queue).retry([]).concurrency(128).handle(handler).await.unwrap();
    world.send(&bus, 0..1500).await;
    await_depth(&bus, &format!("{}.dead", world.queue), 1500).await;
    is_fixed.store(true, Ordering::SeqCst);

    let mut reader = bus.dead_letters(&world.queue).await.unwrap();
    assert_eq!(reader.total(), 1500);
    while let Some(letter) = reader.next().await.unwrap() {
        match letter.id().unwrap().parse::<u32>().unwrap() % 3 {
            0 => reader.replay(letter).await.unwrap(),
            1 => reader.discard(letter),
            _ => {}
        }
    }
    reader.close().await.unwrap();
    world.await_metric("ackord_deliveries_total done", 500).await;
    runs.assert_each_once((0..1500).chain((0..1500).step_by(3)));
    assert!(
        world.dead_letters(&bus, 500).await.iter().all(|letter| letter.id().unwrap().parse::<u32>().unwrap() % 3 == 2)
    );
}

async fn a_replay_past_the_retention_must_be_asked_for(world: World) {
    let (bus, runs) = (world.bus().await, Runs::default());
    let handler = runs.deciding(|order| if order.is_possible_repeat() { Ok(()) } else { Err("declined".into()) });
    bus.subscribe(&world.queue).retry([]).retention(ms(1000)).handle(handler).await.unwrap();
    world.send(&bus, ["a"]).await;
    eventually("the letter is old", async || world.dead_letters(&bus, 1).await[0].is_past_retention()).await;
    eventually("its key has gone", async || world.redis("EXISTS", "a", &[]) == "0").await;

    move_back_by_hand(&world, &bus).await;
    world.await_metric("ackord_consumer_nacks_total parked", 2).await;
    assert_eq!(runs.len(), 1, "it ran without being allowed to");

    for allows_repeat in [false, true] {
        await_depth(&bus, &format!("{}.dead", world.queue), 1).await;
        let mut reader = bus.dead_letters(&world.queue).await.unwrap();
        let letter = reader.next().await.unwrap().unwrap();
        assert_eq!(letter.error(), Some("declined"));
        match allows_repeat {
            false => assert!(reader.replay(letter).await.is_err()),
            true => reader.replay_allowing_repeat(letter).await,
        }
        reader.close().await.unwrap();
    }
    world.await_metric("ackord_deliveries_total done", 1).await;
    assert_eq!(runs.attempts(), [(1, false), (1, true)]);
}
