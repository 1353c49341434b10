//! `ackord dead` under a person's hands: interrupted, and asking on a terminal.

use std::process::Stdio;

use ackord_test_servers::{Daemon, output_of, python};

use crate::site::{Answer, Site, watch};

on_each_broker!(
    a_replay_that_is_killed_loses_nothing,
    discarding_asks_first,
    letters_that_a_replay_holds_are_not_taken_for_none
);

/// Runs its arguments on a terminal, and types the first of them there.
const ON_A_TERMINAL: &str = "
import os, subprocess, sys
ours, theirs = os.openpty()
os.write(ours, sys.argv[1].encode() + b'\\n')
sys.exit(subprocess.call(sys.argv[2:], stdin=theirs))";

fn with_letters(site: &Site, count: u32) {
    site.declare(r#"queues = [{ name = "billing" }, { name = "billing.dead" }]"#);
    site.publish("--key billing.dead", 0..count);
}

fn parked(site: &Site) -> usize {
    Answer::of(&mut site.ackord("dead list --queue billing")).lines.len()
}

fn a_replay_that_is_killed_loses_nothing(site: Site) {
    with_letters(&site, 600);
    let mut replay = site.ackord("dead replay --queue billing --rate 5").stdout(Stdio::null()).spawn().unwrap();
    let billing = site
        .consume(&format!("--queue billing --dedup {}", site.sqlite("marks.db")), "echo $ACKORD_MESSAGE_ID >> ledger");
    watch(|| site.read("ledger").lines().count(), |handled| *handled >= 2);
    replay.kill().unwrap();
    replay.wait().unwrap();

    let finish = || {
        output_of(&mut site.ackord("dead replay --queue billing"));
        site.read("ledger").lines().count()
    };
    watch(finish, |handled| *handled >= 600);
    drop(billing);
    let mut ids: Vec<u32> = site.read("ledger").lines().map(|id| id.parse().unwrap()).collect();
    ids.sort();
    assert!(ids.into_iter().eq(0..600) && parked(&site) == 0);
}

fn discarding_asks_first(site: Site) {
    with_letters(&site, 3);
    for (answer, code, left) in [("", 1, 3), ("n", 1, 3), ("y", 0, 1)] {
        let mut command = python();
        command.args(["-c", ON_A_TERMINAL, answer, env!("CARGO_BIN_EXE_ackord"), "dead", "discard", "--limit", "2"]);
        let asked = Answer::of(command.args(["--queue", "billing", "--broker", &site.url()]));
        assert!(asked.code == code && asked.stderr.contains("Discard 2 dead letters of billing"), "{asked:?}");
        assert_eq!(parked(&site), left);
    }
}

fn letters_that_a_replay_holds_are_not_taken_for_none(site: Site) {
    with_letters(&site, 200);
    let _replay = Daemon::start(&site.ackord("dead replay --queue billing --rate 1"));
    let finding = |command: &mut std::process::Command| {
        Answer::of(command).lines.into_iter().find(|line| line["check"] == "dead letters").unwrap_or_default()
    };
    let counted = watch(
        || finding(&mut site.managed("doctor --queue billing")),
        |finding| finding["text"].as_str().is_some_and(|text| text.contains("a replay, holds ")),
    );
    assert_eq!(counted["severity"], "warning");
    watch(|| finding(&mut site.ackord("doctor --queue billing")), |finding| finding["severity"] == "not_checked");
    for (mut trace, words) in
        [(site.ackord("trace 199 --queue billing"), "may hold"), (site.managed("trace 199"), "a replay, holds ")]
    {
        let answer = Answer::of(&mut trace);
        assert!(answer.code == 1 && answer.stderr.contains(words), "{answer:?}");
        assert!(!answer.stderr.contains("none of the places"), "{answer:?}");
    }
}

#[test]
fn a_replay_stops_when_the_broker_does_and_says_why() {
    let mut site = Site::bundled(&[]);
    with_letters(&site, 200);
    let replay = site.ackord("dead replay --queue billing --rate 2").stderr(Stdio::piped()).spawn().unwrap();
    let sent = |site: &Site| {
        Answer::of(&mut site.ackord("trace none --queue billing")).lines[1]["queue"]["messages"].as_u64().unwrap()
    };
    // `trace` would compete for the letters, so it waits until the replay has them.
    let is_held = |answer: &Answer| {
        answer.lines.iter().any(|line| line["check"] == "dead letters" && line["severity"] == "not_checked")
    };
    watch(|| Answer::of(&mut site.ackord("doctor --queue billing")), is_held);
    watch(|| sent(&site), |sent| *sent >= 6);
    let broker = site.bundled.as_mut().unwrap();
    broker.terminate();
    broker.restart();

    let output = replay.wait_with_output().unwrap();
    let error = String::from_utf8_lossy(&output.stderr).lines().last().unwrap().to_owned();
    assert!(output.status.code() == Some(1) && error.contains("no connection to the broker"), "{output:?}");
    assert!(!error.contains("invalid channel state"), "the cause is hidden by what followed from it: {error}");
    let parked = watch(|| parked(&site), |parked| *parked > 0) as u64;
    assert!((200..205).contains(&(parked + sent(&site))), "{parked} are parked, and {} sent", sent(&site));
}
