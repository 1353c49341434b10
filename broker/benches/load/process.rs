//! `ackord broker` on default settings, in a folder of its own, and what Linux says that it uses.

use std::fs;
use std::io::{Error, Read, Result, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use ackord_test_servers::free_port;
use amq_protocol::uri::AMQPUri;
use tempfile::TempDir;

const MIB: f64 = (1 << 20) as f64;

pub struct Process {
    pub url: AMQPUri,
    http_port: u16,
    command: Command,
    child: Child,
    folder: TempDir,
}

/// Polls `condition`, and fails after a minute.
pub fn await_condition(goal: &str, mut condition: impl FnMut() -> Result<bool>) -> Result<()> {
    let started = Instant::now();
    while !condition()? {
        if started.elapsed() > Duration::from_secs(60) {
            return Err(Error::other(format!("gave up waiting for {goal}")));
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

impl Process {
    pub fn start(program: &Path) -> Result<Self> {
        // The system's temporary folder may be in memory, where a sync costs nothing.
        let folder = TempDir::new_in(env!("CARGO_TARGET_TMPDIR"))?;
        let [amqp_port, http_port] = [free_port(), free_port()];
        let mut command = Command::new(program);
        command.args(["broker", "--data"]).arg(folder.path()).stderr(Stdio::null());
        command.args([format!("--amqp=127.0.0.1:{amqp_port}"), format!("--http=127.0.0.1:{http_port}")]);
        let child = command.spawn().map_err(|error| Error::other(format!("{}: {error}", program.display())))?;
        let url = format!("amqp://127.0.0.1:{amqp_port}").parse().map_err(Error::other)?;
        let process = Self { url, http_port, command, child, folder };
        process.await_port().map(|()| process)
    }

    /// Kills the broker, and returns when it was started again.
    pub fn kill_and_restart(&mut self) -> Result<Instant> {
        self.child.kill()?;
        self.child.wait()?;
        let started = Instant::now();
        self.child = self.command.spawn()?;
        self.await_port().map(|()| started)
    }

    pub fn anonymous_mib(&self) -> Result<f64> {
        let status = fs::read_to_string(self.proc_path("status"))?;
        number_after("RssAnon:", &status).map(|kib| kib / 1024.0)
    }

    /// The time that all its threads have run.
    pub fn cpu_time(&self) -> Result<Duration> {
        let of_thread =
            |thread: Result<fs::DirEntry>| number_after("", &fs::read_to_string(thread?.path().join("schedstat"))?);
        let nanoseconds: f64 = fs::read_dir(self.proc_path("task"))?.map(of_thread).sum::<Result<_>>()?;
        Ok(Duration::from_nanos(nanoseconds as u64))
    }

    pub fn folder_mib(&self) -> Result<f64> {
        // A file may be removed between the listing and the look at it.
        let sizes = fs::read_dir(&self.folder)?.filter_map(|entry| Some(entry.ok()?.metadata().ok()?.len()));
        Ok(sizes.sum::<u64>() as f64 / MIB)
    }

    pub fn metric(&self, name: &str) -> Result<f64> {
        let (mut socket, mut text) = (TcpStream::connect(("127.0.0.1", self.http_port))?, String::new());
        socket.write_all(b"GET /metrics HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n")?;
        socket.read_to_string(&mut text)?;
        number_after(&format!("ackord_broker_{name} "), &text)
    }

    fn await_port(&self) -> Result<()> {
        await_condition("the broker's port", || Ok(TcpStream::connect(("127.0.0.1", self.url.authority.port)).is_ok()))
    }

    fn proc_path(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.child.id()).into()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // These fail only if it has ended already.
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// The number that follows `label` at the start of a line.
fn number_after(label: &str, text: &str) -> Result<f64> {
    let mut numbers = text.lines().filter_map(|line| line.strip_prefix(label)?.split_whitespace().next()?.parse().ok());
    numbers.next().ok_or_else(|| Error::other(format!("no figure for {label:?}")))
}
