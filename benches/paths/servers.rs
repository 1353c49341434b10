//! What both benchmarks need: the command, its broker, and the choice of rows.

use std::process::Command;

use ackord_test_servers::{Daemon, free_port, output_of};
use anyhow::{Context, Result};

pub const ACKORD: &str = env!("CARGO_BIN_EXE_ackord");

/// `ackord broker` with further flags, and its AMQP port.
pub fn start_broker(flags: &[(&str, &str)]) -> (Daemon, u16) {
    let (mut command, port) = (Command::new(ACKORD), free_port());
    command.args(["broker", "--amqp", &format!("127.0.0.1:{port}")]).env("ACKORD_HTTP", "127.0.0.1:0");
    command.args(flags.iter().flat_map(|(flag, value)| [flag, value]));
    let mut broker = Daemon::start(&command);
    broker.await_output("listening");
    (broker, port)
}

/// Runs `ackord bench --json`.
pub fn per_second(bench: &mut Command) -> Result<f64> {
    serde_json::from_str::<serde_json::Value>(&output_of(bench))?["per_second"].as_f64().context("no rate")
}

/// Whether a row's name contains some word on the command line, if there is any.
pub fn is_wanted(row: &str) -> bool {
    let words: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with("--")).collect();
    words.is_empty() || words.iter().any(|word| row.contains(word))
}
