//! What both benchmarks need: the command, its broker, and the choice of rows.

use std::process::Command;

use ackord_test_servers::{Daemon, free_port};

pub const ACKORD: &str = env!("CARGO_BIN_EXE_ackord");

/// `ackord broker`, and its AMQP port.
pub fn start_broker(arguments: &[&str]) -> (Daemon, u16) {
    let (mut command, port) = (Command::new(ACKORD), free_port());
    command.args(["broker", "--http", "127.0.0.1:0", "--amqp", &format!("127.0.0.1:{port}")]).args(arguments);
    let mut broker = Daemon::start(&command);
    broker.await_output("listening");
    (broker, port)
}

/// Whether a row's name contains some word on the command line, if there is any.
pub fn is_wanted(row: &str) -> bool {
    let words: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with("--")).collect();
    words.is_empty() || words.iter().any(|word| row.contains(word))
}
