//! `ackord dead` under a person's hands: interrupted, and asking on a terminal.

use std::process::Stdio;

use ackord_test_servers::{output_of, python};

use crate::site::{Answer, Site, watch};

on_each_broker!(a_replay_that_is_killed_loses_nothing, discarding_asks_first);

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
