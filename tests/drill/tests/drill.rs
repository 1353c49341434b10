//! Short drills, and the checks that need real processes to kill. Recovery times are left to the full drill.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ackord::{Bus, Delivery, Message, outbox::Outbox};
use ackord_drill::worker::Job;
use ackord_drill::worker::steps::{EVENTS, Errand, Step};
use ackord_drill::{Broker, Fault, Plan, Setup, Verdict};
use ackord_test_servers::{Daemon, Postgres, Proxy};

const PROGRAM: &str = env!("CARGO_BIN_EXE_drill");

fn setup(name: &str) -> Setup {
    Setup { rate: 40, ..Setup::named(name).unwrap() }
}

fn drill(setup: Setup, faults: &[Fault], rounds: u32, seed: u64) -> Verdict {
    let report =
        ackord_drill::run(&Plan { program: PROGRAM.into(), setup, faults: faults.into(), rounds, seed }).unwrap();
    assert_eq!(report.restarts(), 0, "{report:#?}");
    assert_eq!(report.verdict.is_clean(), !setup.is_control, "{report:#?}");
    report.verdict
}

#[test]
fn a_short_drill_loses_nothing() {
    use Fault::*;
    drill(
        setup("bundled"),
        &[KillPublisher, KillConsumer, KillBroker, RedisRestart, CutBroker, DeleteOnlyBinding],
        1,
        1,
    );
}

#[test]
fn a_service_with_an_embedded_broker_loses_nothing_when_killed() {
    drill(setup("embedded"), &[Fault::KillConsumer], 1, 1);
}

/// With this seed a publisher declares the deleted queue again while RabbitMQ is still trying to restore its consumers.
#[test]
fn work_resumes_on_rabbitmq_3_when_a_queue_is_deleted() {
    drill(Setup::named("rabbitmq3").unwrap(), &[Fault::KillBroker, Fault::DeleteQueue], 1, 1);
}

#[test]
fn the_checker_fails_the_tutorial_recipe() {
    let verdict = drill(setup("recipe"), &[Fault::CutBroker], 2, 1);
    assert!(verdict.lost > 0, "{verdict:#?}");
}

#[test]
fn a_ledger_behind_the_inbox_has_each_order_once_while_consumers_are_killed() {
    let verdict = drill(Setup { broker: Broker::Bundled, ..setup("inbox") }, &[Fault::KillConsumer], 4, 1);
    assert_eq!(verdict, Verdict { accepted: verdict.accepted, ..Verdict::default() });
}

#[test]
fn a_sqlite_outbox_sends_exactly_what_was_committed_whenever_its_process_dies() {
    let folder = tempfile::tempdir().unwrap();
    kill_at_each_step(|step| format!("sqlite://{}/{step:?}.db", folder.path().display()));
}

#[test]
fn a_postgres_outbox_sends_exactly_what_was_committed_whenever_its_process_dies() {
    kill_at_each_step(|_| Postgres::shared().new_database());
}

fn kill_at_each_step(new_outbox: impl Fn(Step) -> String + Sync) {
    use Step::*;
    std::thread::scope(|scope| {
        for step in [Written, Committed, Held, Read, Sent, FirstConfirmed, Confirmed, Removed] {
            let outbox = new_outbox(step);
            scope.spawn(move || kill_at(step, outbox));
        }
    });
}

#[tokio::main(flavor = "current_thread")]
async fn kill_at(step: Step, outbox: String) {
    let folder = tempfile::tempdir().unwrap();
    let mut config = ackord::broker::Config::new(folder.path());
    config.amqp = Some(([127, 0, 0, 1], 0).into());
    let host = Bus::embedded_with(config).await.unwrap();
    let proxy = Proxy::to(host.broker_address().unwrap().port());
    let (broker, go_ahead) = (format!("amqp://guest:guest@127.0.0.1:{}", proxy.port()), folder.path().join("go"));
    let queued = async || host.queue("events").await.unwrap().unwrap().messages;

    let errand = Errand {
        broker: broker.clone(),
        outbox: outbox.clone(),
        queue: "events".into(),
        step,
        go_ahead: go_ahead.clone(),
    };
    let mut doomed = Daemon::start(&Job::Step(errand).command(PROGRAM.as_ref()));
    if step == Step::Sent {
        doomed.await_output("sending");
        proxy.hold(false, true);
        std::fs::write(go_ahead, "").unwrap();
        until(async || queued().await > 0).await;
        doomed.kill();
        proxy.stall(false);
    } else {
        until(async || doomed.pid().is_none()).await;
        assert!(doomed.log().contains(&format!("dying at {step:?}")), "{}", doomed.log());
    }
    let rows = Outbox::open(&outbox).await.unwrap().backlog().await.unwrap().rows;
    assert_eq!(rows as usize, if matches!(step, Step::Written | Step::Removed) { 0 } else { EVENTS }, "{step:?}");

    let heir = Bus::connect(broker).outbox(&outbox).await.unwrap();
    until(async || heir.outbox().unwrap().backlog().await.unwrap().rows == 0).await;
    heir.publish(Message::to_queue("events", "{}").with_id("end")).await.unwrap();
    let arrived = Arc::new(Mutex::new(BTreeSet::new()));
    let noted = arrived.clone();
    let note = async move |event: Delivery<Message>| {
        noted.lock().unwrap().insert(event.id().to_owned());
        Ok(())
    };
    host.subscribe("events").concurrency(1).handle(note).await.unwrap();
    until(async || arrived.lock().unwrap().remove("end")).await;
    let committed = (0..if step == Step::Written { 0 } else { EVENTS }).map(|number| format!("committed-{number}"));
    assert_eq!(*arrived.lock().unwrap(), committed.collect(), "{step:?}");
    host.close().await.unwrap();
}

async fn until(mut holds: impl AsyncFnMut() -> bool) {
    let wait = async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(120), wait).await.expect("the condition never held");
}
