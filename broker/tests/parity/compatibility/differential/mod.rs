//! Random sequences are made up against the bundled broker, and RabbitMQ must then do the same at every step.

mod author;
mod ledger;
mod session;
mod vocabulary;

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use std::{env, thread};

use author::Author;
use session::{Outcome, Session, Step};
use vocabulary::Vocabulary;

use crate::brokers::{Target, with_both};

const STEPS: usize = 80;
const SEQUENCES_AT_ONCE: usize = 8;
/// How long RabbitMQ has to catch up with one step, in each attempt at a sequence. Its queues and channels race each
/// other, so only a sequence that differs every time counts.
const ATTEMPTS: [Duration; 3] = [Duration::from_secs(2), Duration::from_secs(5), Duration::from_secs(20)];

type Script = Vec<(Step, Outcome)>;

fn seeds() -> Range<u64> {
    let Ok(text) = env::var("ACKORD_DIFFERENTIAL_SEEDS") else { return 0..24 };
    let range = text.split_once("..").and_then(|(start, end)| Some(start.parse().ok()?..end.parse().ok()?));
    range.filter(|range| !range.is_empty()).expect("ACKORD_DIFFERENTIAL_SEEDS is a range, such as 0..2000")
}

fn record(ackord: Target, vocabulary: &Vocabulary, seed: u64) -> Script {
    let (mut session, mut author) = (Session::open(ackord, vocabulary), Author::new(vocabulary, seed));
    let mut script = Script::new();
    while script.len() < STEPS {
        let step = author.next_step();
        let outcome = session.record(&step);
        author.ledger.note(&step, &outcome);
        script.push((step, outcome));
    }
    session.clean_up();
    script
}

/// Gives the steps up to the first at which RabbitMQ differs, if there is one.
fn replay(rabbitmq: Target, vocabulary: &Vocabulary, script: &Script, patience: Duration) -> Option<String> {
    let mut session = Session::open(rabbitmq, vocabulary);
    let difference = script.iter().enumerate().find_map(|(index, (step, expected))| {
        let outcome = session.replay(step, expected, patience);
        (outcome != *expected).then(|| {
            let before: String = script[..index].iter().map(|(step, outcome)| format!("{step}\n{outcome}")).collect();
            format!("{before}{step}\n  Ackord:\n{expected}  RabbitMQ:\n{outcome}")
        })
    });
    session.clean_up();
    difference
}

/// How many attempts failed before one agreed, or else the last difference.
fn compare(ackord: Target, rabbitmq: Target, seed: u64) -> Result<usize, String> {
    let vocabulary = Vocabulary::new(seed);
    let script = record(ackord, &vocabulary, seed);
    let mut last = String::new();
    for (attempt, patience) in ATTEMPTS.into_iter().enumerate() {
        let Some(difference) = replay(rabbitmq, &vocabulary, &script, patience) else { return Ok(attempt) };
        last = difference;
    }
    Err(last)
}

#[test]
fn random_sequences_have_the_same_outcome_on_both() {
    let (seeds, repeated, differing) = (seeds(), AtomicUsize::new(0), Mutex::new(Vec::new()));
    let waiting = Mutex::new(seeds.clone());
    let next_seed = || waiting.lock().unwrap().next();
    with_both(|ackord, rabbitmq| {
        let check = |seed| match compare(ackord, rabbitmq, seed) {
            Ok(0) => {}
            Ok(_) => _ = repeated.fetch_add(1, Ordering::Relaxed),
            Err(difference) => {
                println!("Seed {seed} differs:\n{difference}");
                differing.lock().unwrap().push(seed);
            }
        };
        // A thread is named for its seed, so that a panic says which it was.
        let check_in_thread = |seed| {
            thread::scope(|scope| {
                thread::Builder::new().name(format!("seed {seed}")).spawn_scoped(scope, || check(seed)).unwrap();
            });
        };
        thread::scope(|scope| {
            for _ in 0..SEQUENCES_AT_ONCE {
                scope.spawn(|| std::iter::from_fn(next_seed).for_each(check_in_thread));
            }
        });
    });
    let (repeated, differing) = (repeated.into_inner(), differing.into_inner().unwrap());
    println!("Seeds {seeds:?}: {} differ, and {repeated} agreed only when played again.", differing.len());
    assert!(differing.is_empty(), "these seeds differ: {differing:?}");
}
