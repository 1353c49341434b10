//! A broker in this process, or in one of its own that can be killed.

use std::assert_matches;
use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use ackord_broker::{Broker, Config, Error};
use ackord_test_servers::Daemon;

use crate::client::Client;

/// Holds the settings of the broker that this program is to be.
const SETTINGS: &str = "ACKORD_TEST_SETTINGS";
/// Small files, so that a little traffic brings pages, checkpoints, reuse and compaction.
pub const SMALL_SEGMENTS: &str = "segment_bytes = 65536";

fn toml(data: &Path, settings: &str) -> String {
    format!("data = {data:?}\namqp = '127.0.0.1:0'\n{settings}")
}

pub fn start(data: &Path, settings: &str) -> Result<Broker, Error> {
    Broker::start(toml::from_str(&toml(data, settings)).unwrap())
}

fn connect_to(address: SocketAddr) -> Client {
    Client::connect(&format!("amqp://{address}").parse().unwrap()).unwrap()
}

pub fn connect(broker: &Broker) -> Client {
    connect_to(broker.amqp_address().unwrap())
}

pub fn await_condition(goal: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(100);
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {goal}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Dropping it kills it with SIGKILL.
pub struct Process {
    pub daemon: Daemon,
    address: SocketAddr,
}

impl Process {
    pub fn start(data: &Path, settings: &str) -> Self {
        Self::start_after("true", data, settings)
    }

    /// Runs a line of shell first, which can set limits.
    pub fn start_after(shell: &str, data: &Path, settings: &str) -> Self {
        let mut command = Command::new("sh");
        command.args(["-c", &format!("{shell}; exec \"$@\""), "sh"]).arg(std::env::current_exe().unwrap());
        command.args(["--exact", "server::a_folder_is_locked_until_its_broker_dies", "--nocapture"]);
        let mut daemon = Daemon::start(command.env(SETTINGS, toml(data, settings)));
        daemon.await_output(" is served");
        let address = daemon.log().split(" is served").next().unwrap().rsplit(' ').next().unwrap().parse().unwrap();
        Self { daemon, address }
    }

    pub fn connect(&self) -> Client {
        connect_to(self.address)
    }
}

/// In the process that [`Process`] starts, this is the broker.
#[tokio::test]
async fn a_folder_is_locked_until_its_broker_dies() {
    if let Ok(settings) = std::env::var(SETTINGS) {
        let broker = Broker::start(toml::from_str::<Config>(&settings).unwrap()).unwrap();
        println!("at {} is served", broker.amqp_address().unwrap());
        panic!("the broker stopped: {}", broker.failed().await);
    }
    let (data, other) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let first = Process::start(data.path(), "");
    let refusal = start(data.path(), "").err().unwrap();
    assert_matches!(&refusal, Error::Locked(path) if path == data.path());
    assert_matches!(ackord_broker::check(data.path()), Err(Error::Locked(_)));
    assert_matches!(ackord_broker::salvage(data.path(), other.path()), Err(Error::Locked(_)));
    first.connect().declare("still-served", Default::default()).unwrap();
    drop(first);
    let _second = start(data.path(), "").unwrap();
    assert_matches!(
        start(data.path(), "").err(),
        Some(Error::Locked(_)),
        "a broker in the same process is refused too"
    );
}
