//! One test's broker, with its management API, and the command pointed at it.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use ackord_test_servers::{Daemon, RabbitMq, free_port, output_of};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};

pub const USER: &str = "ackord";
/// It needs percent-encoding in a URL.
pub const PASSWORD: &str = "s3cret/@";

/// The node that all tests share, and the port of its metrics.
static RABBITMQ: LazyLock<(RabbitMq, u16)> = LazyLock::new(|| {
    let port = free_port();
    let conf = format!(
        "prometheus.tcp.ip = 127.0.0.1\nprometheus.tcp.port = {port}\ncollect_statistics_interval = 500\n\
         default_user = {USER}\ndefault_pass = {PASSWORD}\n"
    );
    (RabbitMq::start_managed(&["rabbitmq_prometheus", "rabbitmq_shovel"], &conf), port)
});

/// Makes each of these `fn(Site)` a test on each broker.
macro_rules! on_each_broker {
    ($($test:ident),* $(,)?) => {
        mod bundled {
            $(#[test] fn $test() { super::$test(crate::site::Site::bundled(&[])) })*
        }
        mod rabbitmq {
            $(#[test] fn $test() { super::$test(crate::site::Site::rabbitmq()) })*
        }
    };
}

/// A virtual host of the test's own.
pub struct Site {
    pub vhost: String,
    pub amqp_port: u16,
    pub http_port: u16,
    pub metrics_port: u16,
    /// `None` on RabbitMQ.
    pub bundled: Option<Daemon>,
    pub folder: TempDir,
}

impl Site {
    /// `ackord broker`, with these lines in its settings.
    pub fn bundled(settings: &[&str]) -> Self {
        let (folder, amqp_port, http_port) = (TempDir::new().unwrap(), free_port(), free_port());
        let config = folder.path().join("broker.toml");
        fs::write(&config, settings.join("\n")).unwrap();
        let mut command = ackord(&format!("broker --amqp 127.0.0.1:{amqp_port} --http 127.0.0.1:{http_port} --config"));
        let mut broker =
            Daemon::start(command.arg(config).env("ACKORD_ADMIN_USER", USER).env("ACKORD_ADMIN_PASSWORD", PASSWORD));
        broker.await_output("listening");
        Self { vhost: String::new(), amqp_port, http_port, metrics_port: http_port, bundled: Some(broker), folder }
            .with_vhost()
    }

    pub fn rabbitmq() -> Self {
        let ((node, metrics_port), folder) = (&*RABBITMQ, TempDir::new().unwrap());
        let (amqp_port, http_port, metrics_port) = (node.port(), node.http_port(), *metrics_port);
        Self { vhost: String::new(), amqp_port, http_port, metrics_port, bundled: None, folder }.with_vhost()
    }

    fn with_vhost(mut self) -> Self {
        self.vhost = format!("shop{:08x}", fastrand::u32(..));
        self.put("vhosts/{vhost}", &json!({}));
        self.put(&format!("permissions/{{vhost}}/{USER}"), &json!({"configure": ".*", "write": ".*", "read": ".*"}));
        self
    }

    pub fn url(&self) -> String {
        format!("amqp://{USER}:s3cret%2F%40@127.0.0.1:{}/{}", self.amqp_port, self.vhost)
    }

    pub fn management(&self) -> String {
        format!("http://127.0.0.1:{}", self.http_port)
    }

    pub fn sqlite(&self, name: &str) -> String {
        format!("sqlite://{}", self.folder.path().join(name).display())
    }

    /// Calls the management API. `{vhost}` in the path is this site's.
    pub fn put(&self, path: &str, body: &Value) {
        let login = format!("Basic {}", BASE64_STANDARD.encode(format!("{USER}:{PASSWORD}")));
        let url = format!("{}/api/{}", self.management(), path.replace("{vhost}", &self.vhost));
        ureq::put(&url).header("Authorization", login).send_json(body).unwrap_or_else(|error| panic!("{url}: {error}"));
    }

    /// The command, with `--broker` from the environment.
    pub fn ackord(&self, arguments: &str) -> Command {
        let mut command = ackord(arguments);
        command.env("ACKORD_BROKER", self.url());
        command
    }

    /// The same, with `--management` too.
    pub fn managed(&self, arguments: &str) -> Command {
        let mut command = self.ackord(arguments);
        command.env("ACKORD_MANAGEMENT", self.management());
        command
    }

    pub fn declare(&self, topology: &str) {
        output_of(self.ackord("publish --key unused --topology").arg(file(topology).path()));
    }

    /// Publishes `{"id": ID}` for each ID.
    pub fn publish(&self, flags: &str, ids: impl IntoIterator<Item: ToString>) {
        let lines: String = ids.into_iter().map(|id| format!("{}\n", json!({"id": id.to_string()}))).collect();
        output_of(self.ackord(&format!("publish --id-field id {flags}")).arg(file(&lines).path()));
    }

    /// `ackord consume`, running a shell script in this site's folder.
    pub fn consume(&self, flags: &str, script: &str) -> Daemon {
        let mut command = self.ackord(&format!("consume {flags} -- sh -c"));
        let mut consumer = Daemon::start(command.arg(format!("cd {}; {script}", self.folder.path().display())));
        consumer.await_output("consuming");
        consumer
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.folder.path().join(name)).unwrap_or_default()
    }
}

pub fn ackord(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ackord"));
    command.args(arguments.split_whitespace()).stdin(Stdio::null());
    command
}

/// A command's JSON Lines, whatever its exit code.
#[derive(Debug)]
pub struct Answer {
    pub code: i32,
    pub lines: Vec<Value>,
    pub stderr: String,
}

impl Answer {
    pub fn of(command: &mut Command) -> Self {
        let output = command.arg("--json").output().unwrap();
        let (stdout, stderr) = (String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap());
        assert!(!stdout.contains("s3cret") && !stderr.contains("s3cret"), "a password is shown: {stdout}{stderr}");
        let lines = stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        Self { code: output.status.code().unwrap(), lines, stderr }
    }
}

pub fn file(text: &str) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(text.as_bytes()).unwrap();
    file
}

pub fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub fn read_repository(path: &str) -> String {
    fs::read_to_string(in_repository(path)).unwrap()
}

pub fn http_get(url: &str) -> Result<String, ureq::Error> {
    ureq::get(url).call()?.body_mut().read_to_string()
}

/// Looks until what it sees is `wanted`, and gives that. A failure shows what it saw last.
#[track_caller]
pub fn watch<T: std::fmt::Debug>(mut look: impl FnMut() -> T, wanted: impl Fn(&T) -> bool) -> T {
    let deadline = Instant::now() + Duration::from_secs(90);
    loop {
        let seen = look();
        if wanted(&seen) {
            return seen;
        }
        assert!(Instant::now() < deadline, "gave up waiting, at {seen:#?}");
        std::thread::sleep(Duration::from_millis(100));
    }
}
