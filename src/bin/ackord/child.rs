//! Running `ackord consume`'s command on one message.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use ackord::{Bytes, Delivery, Failure};
use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{ChildStderr, Command};

/// `EX_DATAERR` of sysexits.h.
const PARK: i32 = 65;
const TAIL_BYTES: usize = 512;
/// Something that the command left running may keep its stderr open.
const STDERR_WAIT: Duration = Duration::from_millis(100);

pub struct Program {
    path: PathBuf,
    arguments: Vec<OsString>,
    /// Variables of ours that the command does not get.
    secrets: Vec<OsString>,
}

/// Kills a command that is cut short, with all that it started, so that none of it runs beside the retry.
struct Group(Option<Pid>);

impl Drop for Group {
    fn drop(&mut self) {
        self.0.inspect(|leader| _ = kill_process_group(*leader, Signal::KILL));
    }
}

impl Program {
    /// A mistyped command is an error now, and not a failure of every message.
    pub fn find(command: &[OsString]) -> Result<Self> {
        let path = which::which(&command[0]).with_context(|| format!("cannot run {}", command[0].display()))?;
        let secrets = std::env::vars_os()
            .filter(|(name, value)| is_secret(&name.to_string_lossy(), &value.to_string_lossy()))
            .map(|(name, _)| name);
        Ok(Self { path, arguments: command[1..].into(), secrets: secrets.collect() })
    }

    pub async fn run(&self, delivery: &Delivery<Bytes>) -> Result<(), Failure> {
        let input = input(delivery).map_err(|error| format!("cannot store the body for the command: {error}"))?;
        let mut command = Command::new(&self.path);
        for name in &self.secrets {
            command.env_remove(name);
        }
        #[cfg(target_os = "linux")]
        die_with_us(&mut command);
        let mut child = command
            .args(&self.arguments)
            .env("ACKORD_MESSAGE_ID", delivery.id().replace('\0', "\\0"))
            .env("ACKORD_ATTEMPT", delivery.attempt().to_string())
            .env("ACKORD_IDEMPOTENCY_KEY", delivery.idempotency_key())
            .env("ACKORD_POSSIBLE_REPEAT", if delivery.is_possible_repeat() { "1" } else { "0" })
            .stdin(input)
            .stderr(Stdio::piped())
            // Its own group, so that Ctrl-C lets it finish.
            .process_group(0)
            .spawn()
            .map_err(|error| format!("cannot run {}: {error}", self.path.display()))?;
        let mut group = Group(child.id().and_then(|id| Pid::from_raw(id as i32)));
        let stderr = tokio::spawn(pass_on(child.stderr.take().expect("it is piped")));

        let status = child.wait().await?;
        group.0 = None;
        if status.success() {
            return Ok(());
        }
        let tail = tokio::time::timeout(STDERR_WAIT, stderr).await.ok().and_then(Result::ok).unwrap_or_default();
        let reason = match String::from_utf8_lossy(&tail).trim().lines().last() {
            Some(last_line) => format!("the command ended with {status}: {last_line}"),
            None => format!("the command ended with {status}"),
        };
        Err(if status.code() == Some(PARK) { Failure::park(reason) } else { Failure::retry(reason) })
    }
}

fn is_secret(name: &str, value: &str) -> bool {
    let has_password = |(_, rest): (&str, &str)| {
        rest.rsplit_once('@').is_some_and(|(login, _)| login.contains(':')) || rest.to_lowercase().contains("password=")
    };
    name.starts_with("ACKORD_") && (name.ends_with("_PASSWORD") || value.split_once("://").is_some_and(has_password))
}

/// A file without a name, whole before the command starts. A pipe would end early, with no error, if we died.
fn input(body: &[u8]) -> io::Result<File> {
    #[cfg(target_os = "linux")]
    let mut file = File::from(rustix::fs::memfd_create("body", rustix::fs::MemfdFlags::CLOEXEC)?);
    #[cfg(not(target_os = "linux"))]
    let mut file = tempfile::tempfile()?;
    file.write_all(body)?;
    file.rewind()?;
    Ok(file)
}

/// Nobody renews the lease of a command that outlives us, so it would run beside the next attempt.
/// The signal comes when the spawning thread ends, and that is the main thread.
#[cfg(target_os = "linux")]
#[allow(unsafe_code, reason = "only the child itself can ask for the signal")]
fn die_with_us(command: &mut Command) {
    use rustix::process::{getpid, getppid, set_parent_process_death_signal};
    let us = getpid();
    let ask = move || {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        // We may have died before it asked.
        if getppid() == Some(us) { Ok(()) } else { Err(rustix::io::Errno::SRCH.into()) }
    };
    // SAFETY: between fork and exec, `ask` makes two system calls, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(ask) };
}

/// Copies to our stderr, and returns the end.
async fn pass_on(mut stderr: ChildStderr) -> Vec<u8> {
    let (mut tail, mut buffer) = (Vec::new(), vec![0; 8192]);
    while let Ok(count @ 1..) = stderr.read(&mut buffer).await {
        let mut ours = tokio::io::stderr();
        _ = ours.write_all(&buffer[..count]).await.and(ours.flush().await);
        tail.extend_from_slice(&buffer[..count]);
        tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
    }
    tail
}
