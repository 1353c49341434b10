//! The same paths through the `ackord` command, start-up included.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::time::Instant;

use ackord::{Message, Subscription};
use ackord_test_servers::output_of;
use anyhow::{Context, Result, ensure};

use crate::certificates::Certificates;
use crate::rig::{Rig, publish, rate};
use crate::servers::{ACKORD, per_second, start_broker};

pub async fn run(rig: &Rig) -> Result<()> {
    rig.row("command: publish", async |queue| publish_lines(rig, queue).await).await?;
    rig.row("command: consume", async |queue| consume(rig, queue).await).await?;
    for mode in ["publish", "consume"] {
        rig.row(&format!("command: bench, {mode} over TLS"), async |_| over_tls(rig, mode)).await?;
    }
    Ok(())
}

fn over_tls(rig: &Rig, mode: &str) -> Result<String> {
    let certificates = Certificates::new();
    let [_, certificate, key] = certificates.server_files();
    let (_broker, port) = start_broker(&[("--tls-certificate", &certificate), ("--tls-key", &key)]);
    let mut bench = Command::new(ACKORD);
    bench.args(["bench", "--json", "--mode", mode, "--dedup", &rig.empty_redis()]);
    bench.args(["--broker", &format!("amqps://127.0.0.1:{port}/%2f?{}", certificates.client_query())]);
    bench.args(["--size", &rig.body.len().to_string(), "--messages", &rig.bodies(200_000).to_string()]);
    Ok(format!("{:>9.0} a second", per_second(&mut bench)?))
}

pub fn ackord(rig: &Rig, arguments: &[&str]) -> Command {
    let mut command = Command::new(ACKORD);
    command.args(arguments).args(["--broker", &rig.broker]);
    command
}

async fn publish_lines(rig: &Rig, queue: &str) -> Result<String> {
    let (bus, count) = (rig.bus().require(Subscription::new(queue)).await?, rig.bodies(1_000_000));
    let mut file = std::io::BufWriter::new(tempfile::NamedTempFile::new()?);
    let note = str::from_utf8(&rig.body[32..])?;
    (0..count).try_for_each(|order| writeln!(file, r#"{{"order_id":{order},"note":"{note}"}}"#))?;
    let (file, started) = (file.into_inner()?, Instant::now());
    output_of(ackord(rig, &["publish", "--key", queue, "--id-field", "order_id"]).arg(file.path()));
    let result = rate(count, started);
    crate::outbox::expect_queued(&bus, queue, count).await.map(|()| result)
}

async fn consume(rig: &Rig, queue: &str) -> Result<String> {
    let (bus, count) = (rig.bus().require(Subscription::new(queue)).await?, rig.bodies(200_000));
    publish(&bus, (0..count).map(|_| Message::to_queue(queue, rig.body.clone()))).await?;
    let mut command =
        ackord(rig, &["consume", "--queue", queue, "--concurrency", "512", "--dedup", &rig.empty_redis()]);
    let (started, mut child) = (Instant::now(), command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?);
    let printed =
        BufReader::with_capacity(1 << 20, child.stdout.take().context("no pipe")?).lines().take(count).count();
    let result = rate(count, started);
    child.kill().and_then(|()| child.wait())?;
    ensure!(printed == count, "{printed} of {count} messages were printed");
    Ok(result)
}
