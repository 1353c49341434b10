//! Other people's clients, unchanged, on both brokers. Each program in tests/clients checks its own results.

use std::process::Command;

use ackord_test_servers::{Daemon, output_of, program, python};

use crate::brokers::{Target, on_both};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/clients");

fn pointed_at(mut command: Command, broker: Target) -> Command {
    command.env("AMQP_URL", format!("amqp://guest:guest@127.0.0.1:{}/%2f", broker.port));
    command
}

/// Each scenario prints its name once it has passed.
fn check_passes(command: &mut Command, scenarios: &str) {
    assert_eq!(output_of(command).split_whitespace().collect::<Vec<_>>().join(" "), scenarios);
}

#[test]
fn the_java_client_works() {
    let (classes, quick_start) = (tempfile::tempdir().unwrap(), "-XX:TieredStopAtLevel=1");
    let mut javac = program("javac");
    output_of(
        javac
            .arg(format!("-J{quick_start}"))
            .arg("-d")
            .arg(classes.path())
            .arg(format!("{FOLDER}/java/Scenarios.java")),
    );
    let (_, jars) = javac.get_envs().find(|(name, _)| *name == "CLASSPATH").unwrap();
    let class_path = format!("{}:{}", jars.unwrap().display(), classes.path().display());
    on_both(|broker| {
        check_passes(
            pointed_at(program("java"), broker).args([quick_start, "-cp", &class_path, "Scenarios"]),
            "helloWorld roundRobin fairDispatch publishSubscribe routing topics headers rpc transactions \
             confirmSingly confirmInBatches confirmAsynchronously returns",
        );
    });
}

#[test]
fn pika_works() {
    on_both(|broker| {
        check_passes(
            pointed_at(python(), broker).arg(format!("{FOLDER}/python/pika_scenarios.py")),
            "properties confirms retry_loop direct_reply errors",
        );
    });
}

#[test]
fn amqplib_works() {
    on_both(|broker| {
        check_passes(
            pointed_at(program("node"), broker).arg(format!("{FOLDER}/node/scenarios.js")),
            "confirmedWork interleavedBodies returnsAndNacks cancellation errors",
        );
    });
}

fn check_celery(queue_type: &str) {
    on_both(|broker| {
        let command = |arguments: &str| {
            let mut command = pointed_at(python(), broker);
            command.env("PYTHONPATH", format!("{FOLDER}/python")).env("QUEUE_TYPE", queue_type);
            command.args(arguments.split(' '));
            command
        };
        let arguments = format!("-m celery -A celery_shop worker -c 2 -E -l info -n {queue_type}@shop");
        let mut worker = Daemon::start(&command(&arguments));
        worker.await_output("@shop ready.");
        check_passes(&mut command("-m celery_shop"), "results chained failure retry countdown control");
    });
}

#[test]
fn a_celery_worker_runs_tasks_from_a_classic_queue() {
    check_celery("classic");
}

/// With quorum queues Celery builds its delays from 28 queues that dead-letter into each other.
#[test]
fn a_celery_worker_runs_tasks_from_a_quorum_queue() {
    check_celery("quorum");
}
