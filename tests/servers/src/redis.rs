use std::sync::OnceLock;

use crate::{Daemon, free_port, program};

const READY: &str = "Ready to accept connections";

/// A Redis server. It keeps an append-only file, so what it has acknowledged is there after a restart.
pub struct Redis {
    daemon: Daemon,
    port: u16,
}

impl Redis {
    /// Starts a server of the caller's own.
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    /// Starts a server with more arguments, such as `["--maxmemory", "1mb"]`, which override the defaults.
    pub fn start_with(arguments: &[&str]) -> Self {
        let port = free_port();
        let mut command = program("redis-server");
        command.args(["--bind", "127.0.0.1", "--port", &port.to_string()]);
        command.args(["--save", "", "--appendonly", "yes", "--appendfsync", "no"]).args(arguments);
        let mut daemon = Daemon::start(&command);
        daemon.await_output(READY);
        Self { daemon, port }
    }

    /// The one server that the tests of this binary share.
    pub fn shared() -> &'static Self {
        static SHARED: OnceLock<Redis> = OnceLock::new();
        SHARED.get_or_init(Self::start)
    }

    /// The `redis://` URL.
    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// The port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Kills the server.
    pub fn kill(&mut self) {
        self.daemon.kill();
    }

    /// Kills the server if it runs, and starts it on the same port and data.
    pub fn restart(&mut self) {
        self.daemon.restart();
        self.daemon.await_output(READY);
    }
}
