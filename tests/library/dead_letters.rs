//! Reading, replaying and discarding parked messages.

use std::assert_matches;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use ackord::{Bus, Bytes, Delivery, Failure, Message, PublishErrorKind};
use ackord_test_servers::Redis;

use crate::command::pika_at;
use crate::world::{Link, Runs, World, await_depth, eventually, listening, ms, url};

on_every_link!(
    a_letter_keeps_everything_and_reading_never_drops_it,
    a_replay_has_a_fresh_allowance_however_it_is_moved,
    a_long_pass_replays_discards_and_keeps,
    a_replay_past_the_retention_must_be_asked_for,
    whatever_arrives_can_be_retried_parked_replayed_and_answered,
    a_pass_that_has_lost_its_channel_replays_no_more,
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
            true => reader.replay_allowing_repeat(letter).await.unwrap(),
        }
        reader.close().await.unwrap();
    }
    world.await_metric("ackord_deliveries_total done", 1).await;
    assert_eq!(runs.attempts(), [(1, false), (1, true)]);
}

async fn whatever_arrives_can_be_retried_parked_replayed_and_answered(world: World) {
    let bus = match world.link {
        Link::InProcess => {
            let mut config = listening(&world.folder);
            config.data = world.folder.path().into();
            Bus::embedded_with(config).dedup(Redis::shared().url()).await.unwrap()
        }
        _ => world.bus().await,
    };
    let url = url(bus.broker_address().map_or_else(|| world.port(), |address| address.port()));
    let (by_id, by_function) = (world.queue.clone(), world.name("keyed"));
    for queue in [&by_id, &by_function] {
        let runs = Runs::default();
        let noted = runs.clone();
        let answer = async move |order: Delivery<Bytes>| match noted.note(&order) {
            ..=6 => Err(Failure::retry("declined")),
            _ => Ok("charged"),
        };
        let is_keyed = queue == &by_function;
        let key = move |message: &Message| is_keyed.then(|| format!("capture:{}", message.correlation_id().unwrap()));
        bus.subscribe(queue).dedup_key(key).retry([ms(10)]).respond(answer).await.unwrap();
        pika_at(&url, queue, &["nul:a", "nul:b", "bulky:c"]);

        await_depth(&bus, &format!("{queue}.dead"), 3).await;
        let mut reader = bus.dead_letters(queue).await.unwrap();
        while let Some(letter) = reader.next().await.unwrap() {
            assert_eq!(letter.message().header("tier"), (letter.id() != Some("c")).then(|| 3.into()));
            reader.replay(letter).await.unwrap();
        }
        reader.close().await.unwrap();
        runs.reach(9).await;
        let mut keys: Vec<_> = runs.all().into_iter().map(|run| run.idempotency_key).collect();
        keys.sort();
        assert_eq!(keys.chunk_by(|a, b| a == b).map(<[_]>::len).collect::<Vec<_>>(), [3, 3, 3]);

        let original = runs.all().into_iter().find(|run| run.id.contains('\0')).unwrap().message;
        assert_eq!(bus.publish(original).await.unwrap_err().kind(), PublishErrorKind::Invalid);
    }
    // The original is a duplicate of its copy, and is acked only once the reply to it is confirmed.
    pika_at(&url, &by_id, &["nul:a"]);
    world.await_metric("ackord_deliveries_total duplicate", 1).await;
    world.close_leaving(bus, 0).await;
}

async fn a_pass_that_has_lost_its_channel_replays_no_more(world: World) {
    let (bus, dead) = (world.bus().await, format!("{}.dead", world.queue));
    let parking = Runs::default().deciding(|_| Err(Failure::park("broken")));
    let subscriber = bus.subscribe(&world.queue).retry([]).handle(parking).await.unwrap();
    world.send(&bus, 0..10).await;
    await_depth(&bus, &dead, 10).await;
    subscriber.pause();

    let mut reader = bus.dead_letters(&world.queue).await.unwrap();
    let letter = reader.next().await.unwrap().unwrap();
    await_depth(&bus, &dead, 0).await;
    bus.interrupt().await.unwrap();
    assert_matches!(reader.replay(letter).await, Err(ackord::Error::Unreachable { .. }));
    assert!(reader.next().await.is_err());
    _ = reader.close().await;
    await_depth(&bus, &dead, 10).await;
    await_depth(&bus, &world.queue, 0).await;
}
