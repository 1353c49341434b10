//! Races AMQP brokers, and checks the bundled one at scale. docs/broker-performance.md has the method and the results.

mod client;
mod process;
mod race;
mod scale;
mod traffic;

use std::io::{Error, Result};
use std::path::Path;
use std::process::ExitCode;

use amq_protocol::uri::{AMQPScheme, AMQPUri};

use process::Process;
use race::{Contestant, WORKLOADS};

const USAGE: &str = "\
cargo bench -p ackord-broker --bench load -- race [WORKLOAD...] URL[#QUEUE_TYPE]...
    Runs the workloads, or all of them, on brokers that are running: amqp://guest:guest@127.0.0.1:5672#quorum
cargo bench -p ackord-broker --bench load -- backlog|topology|compaction PROGRAM
    Starts the `ackord` command at the absolute path PROGRAM as a broker, and checks it at scale";

fn main() -> ExitCode {
    // Cargo adds `--bench`.
    let arguments: Vec<_> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let start = |program| Process::start(Path::new(program));
    let outcome = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => {
            println!("{USAGE}");
            Ok(())
        }
        ["race", ref words @ ..] => race(words),
        ["backlog", program] => start(program).and_then(scale::backlog),
        ["topology", program] => start(program).and_then(scale::topology),
        ["compaction", program] => start(program).and_then(scale::compaction),
        _ => Err(Error::other(format!("usage:\n{USAGE}"))),
    };
    outcome.inspect_err(|error| eprintln!("error: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn race(words: &[&str]) -> Result<()> {
    let (urls, names): (Vec<&str>, Vec<&str>) = words.iter().partition(|word| word.contains("://"));
    let known = WORKLOADS.map(|workload| workload.name);
    if urls.is_empty() || !names.iter().all(|name| known.contains(name)) {
        return Err(Error::other(format!("give amqp:// URLs, and any of the workloads {}", known.join(", "))));
    }
    let chosen = WORKLOADS.into_iter().filter(|workload| names.is_empty() || names.contains(&workload.name));
    race::run(&chosen.collect::<Vec<_>>(), &urls.into_iter().map(contestant).collect::<Result<Vec<_>>>()?)
}

fn contestant(word: &str) -> Result<Contestant> {
    let (url, queue_type) = word.split_once('#').map_or((word, None), |(url, kind)| (url, Some(kind.to_owned())));
    // The parser's own error would repeat the password.
    let url = url.parse::<AMQPUri>().ok().filter(|url| url.scheme == AMQPScheme::AMQP);
    let url = url.ok_or_else(|| Error::other("a URL is not of the form amqp://USER:PASSWORD@HOST:PORT/VHOST"))?;
    Ok(Contestant { url, queue_type })
}
