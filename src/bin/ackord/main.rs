//! The `ackord` command. It uses only the library's public API.

mod bench;
mod broker;
mod child;
mod consume;
mod dead;
mod demo;
mod deployment;
mod doctor;
mod filter;
mod json_lines;
mod orders;
mod outbox;
mod publish;
mod scratch;
mod terminal;
mod trace;

use std::io::{ErrorKind, IsTerminal};

use clap::builder::BoolishValueParser;
use clap::{ArgAction, CommandFactory, FromArgMatches, Parser};
use tracing_subscriber::EnvFilter;

/// lapin and the Redis client allocate for every frame and command.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Reliable delivery for order-processing services.
///
/// Every flag also reads ACKORD_<FLAG>. Durations are written 100ms, 30s, 24h. Logs go to stderr, filtered by
/// ACKORD_LOG. The exit code is 0 for success, 1 for a failure and 2 for a mistake in the arguments.
#[derive(Parser)]
#[command(name = "ackord", version, after_help = "Start with:  ackord demo")]
enum Command {
    Demo(demo::Arguments),
    Broker(broker::Arguments),
    Publish(publish::Arguments),
    Consume(consume::Arguments),
    #[command(subcommand)]
    Dead(dead::Command),
    #[command(subcommand)]
    Outbox(outbox::Command),
    Trace(trace::Arguments),
    Doctor(doctor::Arguments),
    Bench(bench::Arguments),
    /// Print completions for a shell
    #[command(after_help = "Example:\n  ackord completions bash > ~/.local/share/bash-completion/completions/ackord")]
    Completions {
        shell: clap_complete::Shell,
    },
}

fn with_environment(command: clap::Command) -> clap::Command {
    let flags = command.mut_args(|flag| {
        let Some(name) = flag.get_long().map(|long| format!("ACKORD_{}", long.to_uppercase().replace('-', "_"))) else {
            return flag;
        };
        let is_switch = matches!(flag.get_action(), ArgAction::SetTrue);
        // A value may hold a password.
        let flag = flag.env(name).hide_env_values(true);
        if is_switch { flag.value_parser(BoolishValueParser::new()) } else { flag }
    });
    flags.mut_subcommands(with_environment)
}

async fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Demo(arguments) => demo::run(arguments).await,
        Command::Broker(arguments) => broker::run(arguments).await,
        Command::Publish(arguments) => publish::run(arguments).await,
        Command::Consume(arguments) => consume::run(arguments).await,
        Command::Dead(command) => dead::run(command).await,
        Command::Outbox(command) => outbox::run(command).await,
        Command::Trace(arguments) => trace::run(arguments).await,
        Command::Doctor(arguments) => doctor::run(arguments).await,
        Command::Bench(arguments) => bench::run(arguments).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "ackord", &mut script);
            terminal::print(String::from_utf8(script)?.trim_end())
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let matches = with_environment(Command::command()).get_matches();
    let command = Command::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    // The demo's faults are on purpose, and lapin logs what the library reports better.
    // No handler of ours logs, so the span around each would be formatted for nothing.
    let default_filter = if matches!(command, Command::Demo(_)) {
        "error,lapin=off"
    } else {
        "warn,ackord=info,ackord::consumer::run=warn,lapin=off"
    };
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_from_env("ACKORD_LOG").unwrap_or_else(|_| default_filter.into()))
        .with_writer(std::io::stderr)
        // Complaining of a terminal that has hung up would panic, in the middle of the drain.
        .log_internal_errors(false)
        .with_ansi(std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none())
        .init();

    let failure = run(command).await.err();
    // A reader such as `head` that has seen enough is no failure.
    let failure = failure.filter(|error| {
        error.downcast_ref::<std::io::Error>().is_none_or(|error| error.kind() != ErrorKind::BrokenPipe)
    });
    if let Some(error) = &failure {
        eprintln!("ackord: {}", terminal::describe(error));
    }
    // Not a return, which would wait for a read of stdin.
    std::process::exit(failure.is_some().into());
}
