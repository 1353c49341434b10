//! `ackord::testing`, and what is best shown on virtual time.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ackord::testing::{Fault, Sandbox};
use ackord::{Bus, Bytes, Delivery, Message, Subscription};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use crate::world::{Runs, accepted, ms};

async fn send(bus: &Bus, ids: impl IntoIterator<Item: ToString>) {
    accepted(bus.publish_all(ids.into_iter().map(|id| Message::to_queue("q", "").with_id(id.to_string()))).await);
}

async fn parked_ids(bus: &Bus) -> Vec<String> {
    let (mut reader, mut ids) = (bus.dead_letters("q").await.unwrap(), Vec::new());
    while let Some(letter) = reader.next().await.unwrap() {
        ids.push(letter.id().unwrap().into());
    }
    ids
}

#[tokio::test(start_paused = true)]
async fn the_default_schedule_rides_out_half_an_hour() {
    let (sandbox, runs, started) = (Sandbox::new(), Runs::default(), Instant::now());
    let bus = sandbox.bus().await.unwrap();
    let handler = runs.deciding(move |_| if started.elapsed().as_secs() < 1800 { Err("down".into()) } else { Ok(()) });
    bus.subscribe("q").handle(handler).await.unwrap();
    send(&bus, ["a"]).await;
    sandbox.settle().await;

    assert_eq!(
        runs.all().iter().map(|run| (run.at - started).as_secs()).collect::<Vec<_>>(),
        [0, 1, 11, 71, 371, 2171]
    );
    assert_eq!(parked_ids(&bus).await, Vec::<String>::new());
}

#[tokio::test(start_paused = true)]
async fn a_payment_timeout_can_be_tested() {
    let (sandbox, runs, started) = (Sandbox::new(), Runs::default(), Instant::now());
    let bus = sandbox.bus().await.unwrap();
    bus.subscribe("q").handle(runs.succeeding()).await.unwrap();
    for id in ["paid", "unpaid"] {
        bus.publish(Message::to_queue("q", "").with_id(id).with_delay(ms(1_800_000))).await.unwrap();
    }
    sleep(ms(600_000)).await;
    assert!(bus.cancel("paid").await.unwrap());
    sandbox.settle().await;
    assert_eq!((runs.ids(), (runs.all()[0].at - started).as_secs()), (vec!["unpaid".into()], 1800));
}

#[tokio::test(start_paused = true)]
async fn the_faults_tell_a_careless_handler_from_a_safe_one() {
    for fault in Fault::ALL {
        let (sandbox, charges) = (Sandbox::with([fault]), Arc::new(Mutex::new(Vec::new())));
        let (bus, gateway) = (sandbox.bus().await.unwrap(), charges.clone());
        let handler = async move |order: Delivery<Bytes>| {
            sleep(ms(10)).await;
            gateway.lock().unwrap().push((
                order.id().parse::<u32>()?,
                order.idempotency_key(),
                order.is_possible_repeat(),
            ));
            sleep(ms(10)).await;
            Ok(())
        };
        bus.subscribe("q").concurrency(1).prefetch(10).handle(handler).await.unwrap();
        send(&bus, 0..10).await;
        sandbox.settle().await;

        let charges = charges.lock().unwrap();
        let in_the_gap = matches!(fault, Fault::CrashInHandler(2) | Fault::CrashAfterHandler);
        assert_eq!(charges.len(), if in_the_gap { 20 } else { 10 }, "{fault:?}");
        assert_eq!(charges.iter().map(|(_, key, _)| key).collect::<HashSet<_>>().len(), 10, "{fault:?}");
        let mut seen = HashSet::new();
        assert!(
            charges.iter().all(|(id, _, was_told)| seen.insert(id) || *was_told),
            "{fault:?}: a repeat was not flagged"
        );
        if matches!(fault, Fault::Reorder(_) | Fault::Duplicate) {
            assert_eq!(charges.is_sorted_by_key(|(id, ..)| *id), fault == Fault::Duplicate);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn duplicates_and_lost_acks_do_reach_the_consumer() {
    for fault in [Fault::Duplicate, Fault::CrashBeforeAck] {
        let (sandbox, copies) = (Sandbox::with([fault]), Arc::new(Mutex::new(0)));
        let (bus, counted) = (sandbox.bus().await.unwrap(), copies.clone());
        let count = move |_: &Message| {
            *counted.lock().unwrap() += 1;
            None
        };
        bus.subscribe("q").dedup_key(count).handle(Runs::default().succeeding()).await.unwrap();
        send(&bus, ["a"]).await;
        sandbox.settle().await;
        assert_eq!(*copies.lock().unwrap(), 2, "{fault:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_message_that_kills_the_process_is_parked_and_its_neighbours_are_not() {
    for retries in [0, 1, 2, 5] {
        let (sandbox, runs, finished, killed) =
            (Sandbox::new(), Runs::default(), Runs::default(), Arc::new(Notify::new()));
        let operator = sandbox.bus().require(Subscription::new("q")).await.unwrap();
        send(
            &operator,
            (0..5).map(|id| id.to_string()).chain(["killer".into()]).chain((5..40).map(|id| id.to_string())),
        )
        .await;
        loop {
            let process = sandbox.bus().await.unwrap();
            let (runs, finished, kill) = (runs.clone(), finished.clone(), killed.clone());
            let handler = async move |order: Delivery<Bytes>| {
                runs.note(&order);
                if order.id() == "killer" {
                    sleep(ms(500)).await;
                    kill.notify_one();
                }
                sleep(ms(3000)).await;
                finished.note(&order);
                Ok(())
            };
            process.subscribe("q").concurrency(8).retry(vec![ms(1000); retries]).handle(handler).await.unwrap();
            tokio::select! { () = killed.notified() => drop(process), () = sandbox.settle() => break }
        }
        assert_eq!(parked_ids(&operator).await, ["killer"], "with {retries} retries");
        finished.assert_each_once(0..40);
        // Blame needs one run alone, so even a single attempt allows two crashes.
        assert_eq!(runs.ids().iter().filter(|id| *id == "killer").count(), (retries + 1).max(2));
    }
}

#[tokio::test(start_paused = true)]
async fn a_burst_reaches_the_handlers_at_the_rate_alone_or_shared() {
    for (replicas, is_shared) in [(1, false), (3, true)] {
        let (sandbox, runs, mut buses) = (Sandbox::new(), Runs::default(), Vec::new());
        for _ in 0..replicas {
            let bus = sandbox.bus().await.unwrap();
            let subscription = bus.subscribe("q").handle(runs.succeeding());
            if is_shared { subscription.shared_rate(1000) } else { subscription.rate(1000) }.await.unwrap();
            buses.push(bus);
        }
        sleep(ms(10_000)).await;
        send(&buses[0], 0..5000).await;
        sleep(ms(10_000)).await;

        let starts: Vec<_> = runs.all().iter().map(|run| run.at).collect();
        assert_eq!(starts.len(), 5000);
        assert!(starts.windows(1051).all(|window| window[1050] - window[0] >= Duration::from_secs(1)), "over the rate");
        assert!(starts[4999] - starts[0] < ms(5300), "under the rate: {:?}", starts[4999] - starts[0]);
    }
}
