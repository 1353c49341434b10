use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::daemon::new_folder;
use crate::programs::is_root;
use crate::{Daemon, free_port, output_of, program};

const READY: &str = "ready to accept connections";
const NOBODY: u32 = 65_534;

/// A PostgreSQL server that trusts the user `postgres`.
pub struct Postgres {
    daemon: Daemon,
    port: u16,
    databases: AtomicU32,
}

impl Postgres {
    /// Starts a server of the caller's own.
    pub fn start() -> Self {
        let (folder, port) = (new_folder(), free_port());
        let mut initdb = program("initdb");
        initdb.args(["-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"]);
        // PostgreSQL refuses to run as root.
        let user = is_root().then_some(NOBODY);
        if let Some(user) = user {
            chown(&folder, Some(user), Some(user)).expect("handing over a folder");
            initdb.uid(user).gid(user);
        }
        output_of(initdb.current_dir(&folder));

        let mut command = program("postgres");
        command.args(["-D", "data", "-h", "127.0.0.1", "-p", &port.to_string(), "-k", "", "-N", "300"]);
        // QUIT is a crash as far as the data goes, but unlike KILL it takes the backends and shared memory along.
        let mut daemon = Daemon::start_in(folder, &command, "QUIT", user);
        daemon.await_output(READY);
        Self { daemon, port, databases: AtomicU32::new(0) }
    }

    /// The one server that the tests of this binary share.
    pub fn shared() -> &'static Self {
        static SHARED: OnceLock<Postgres> = OnceLock::new();
        SHARED.get_or_init(Self::start)
    }

    /// The `postgres://` URL of the default database.
    pub fn url(&self) -> String {
        self.url_of("postgres")
    }

    /// Creates an empty database, and returns its URL.
    pub fn new_database(&self) -> String {
        let name = format!("test_{}", self.databases.fetch_add(1, Ordering::Relaxed));
        output_of(program("createdb").args(["--maintenance-db", &self.url(), "--template", "template0", &name]));
        self.url_of(&name)
    }

    fn url_of(&self, database: &str) -> String {
        format!("postgres://postgres@127.0.0.1:{}/{database}", self.port)
    }

    /// The port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Stops the server at once, so that the next start goes through crash recovery.
    pub fn kill(&mut self) {
        self.daemon.kill();
    }

    /// Kills the server if it runs, and starts it on the same port and data.
    pub fn restart(&mut self) {
        self.daemon.restart();
        self.daemon.await_output(READY);
    }
}
