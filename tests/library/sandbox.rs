//! `ackord::testing`, and what is best shown on virtual time.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ackord::dedup::{Action, Dedup, DedupStore, Entry, Step};
use ackord::testing::{Fault, MemoryDedup, Sandbox};
use ackord::{Bus, Bytes, Delivery, Error, Message, Subscription};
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

#[tokio::test(start_paused = true)]
async fn failures_among_many_successes_leave_the_breaker_closed() {
    let (sandbox, runs) = (Sandbox::new(), Runs::default());
    let bus = sandbox.bus().require(Subscription::new("q")).await.unwrap();
    send(&bus, 0..3000).await;
    let handler = runs.deciding(|order| if order.id().ends_with('0') { Err("declined".into()) } else { Ok(()) });
    bus.subscribe("q").concurrency(512).handle(handler).await.unwrap();
    sleep(ms(900)).await;
    assert_eq!(runs.len(), 3000);
}

/// Applies one step at a time. Each first meets the trouble that a test has chosen for it: a delay, or a lost answer.
struct Troubled<F>(MemoryDedup, F);

#[async_trait::async_trait]
impl<F: Fn(&Action) -> (Duration, bool) + Send + Sync + 'static> DedupStore for Troubled<F> {
    async fn apply(&self, subscription: &str, steps: &[Step]) -> Result<Vec<Option<Entry>>, Error> {
        let (delay, is_lost) = self.1(&steps[0].action);
        sleep(delay).await;
        let found = self.0.apply(subscription, steps).await;
        if is_lost { Err(Error::Config("no answer".into())) } else { found }
    }

    fn batch_size(&self) -> usize {
        1
    }
}

fn troubled(trouble: impl Fn(&Action) -> (Duration, bool) + Send + Sync + 'static) -> Arc<impl DedupStore> {
    Arc::new(Troubled(MemoryDedup::default(), trouble))
}

#[tokio::test(start_paused = true)]
async fn a_store_that_wakes_from_a_stall_starts_no_burst() {
    let (sandbox, runs, started) = (Sandbox::new(), Runs::default(), Instant::now());
    let stall = started + ms(2000)..started + ms(10_000);
    let store =
        troubled(move |_| (if stall.contains(&Instant::now()) { stall.end - Instant::now() } else { ms(0) }, false));
    let bus = sandbox.bus().dedup(store).await.unwrap();
    bus.subscribe("q").rate(5).handle(runs.succeeding()).await.unwrap();
    send(&bus, 0..60).await;
    sleep(ms(25_000)).await;

    let starts: Vec<_> = runs.all().iter().map(|run| run.at).collect();
    assert_eq!(starts.len(), 60);
    assert!(starts.windows(8).all(|window| window[7] - window[0] >= ms(1000)), "over the rate");
}

#[tokio::test(start_paused = true)]
async fn a_pause_while_the_store_is_silent_spends_no_attempt() {
    let (sandbox, runs, started) = (Sandbox::new(), Runs::default(), Instant::now());
    let bus = sandbox.bus().dedup(troubled(move |_| (ms(0), started.elapsed() < ms(8000)))).await.unwrap();
    let subscriber = bus.subscribe("q").handle(runs.succeeding()).await.unwrap();
    send(&bus, 0..3).await;
    sleep(ms(500)).await;
    subscriber.pause();
    sleep(ms(15_000)).await;
    subscriber.resume();
    sleep(ms(60_000)).await;
    assert_eq!(runs.attempts(), [(1, false); 3]);
}

#[tokio::test(start_paused = true)]
async fn a_last_attempt_that_outlasts_its_channel_is_parked_once() {
    for subscription in [Subscription::new("q"), Subscription::new("q").ordered()] {
        let (sandbox, runs) = (Sandbox::new(), Runs::default());
        let (bus, noted) = (sandbox.bus().await.unwrap(), runs.clone());
        let handler = async move |order: Delivery<Bytes>| {
            noted.note(&order);
            sleep(ms(2500)).await;
            Err("declined: no funds".into())
        };
        bus.subscribe(subscription).hold_limit(ms(1000)).retry([ms(100)]).handle(handler).await.unwrap();
        send(&bus, ["a"]).await;
        sleep(ms(60_000)).await;

        assert_eq!(runs.attempts(), [(1, false), (2, true)]);
        let mut letters = bus.dead_letters("q").await.unwrap();
        let letter = letters.next().await.unwrap().unwrap();
        assert_eq!((letter.error(), letter.attempts()), (Some("declined: no funds"), 2));
        assert!(letters.next().await.unwrap().is_none());
    }
}

#[tokio::test(start_paused = true)]
async fn a_handler_starts_only_when_the_mark_before_it_is_written() {
    let (sandbox, runs, started) = (Sandbox::new(), Runs::default(), Instant::now());
    let store = troubled(|action| (ms(if matches!(action, Action::Put { .. }) { 3000 } else { 0 }), false));
    let bus = sandbox.bus().dedup(store.clone()).await.unwrap();
    bus.subscribe("q").concurrency(1).handle(runs.succeeding()).await.unwrap();
    send(&bus, 0..5).await;
    sleep(ms(7000)).await;
    let dedup = Dedup::open(store).await.unwrap();
    assert!(dedup.trace("q", "3").await.unwrap().is_some(), "the next message is claimed already");

    bus.close().await.unwrap();
    assert_eq!(runs.all().iter().map(|run| (run.at - started).as_secs()).collect::<Vec<_>>(), [0, 3, 6]);
    assert_eq!(dedup.trace("q", "3").await.unwrap(), None, "a message that never started leaves no key");
}
