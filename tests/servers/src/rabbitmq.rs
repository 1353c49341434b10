use std::fs;
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, OnceLock};

use crate::daemon::new_folder;
use crate::programs::rabbitmq3_path;
use crate::{Daemon, free_port, output_of, program};

/// For every Erlang VM: stay on loopback, start no port mapper, and leave idle cores to the tests.
const ERLANG_FLAGS: &str =
    "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1} +sbwt none +sbwtdcpu none +sbwtdio none";

/// A RabbitMQ node with the user `guest`, and no plugins unless they are asked for.
pub struct RabbitMq {
    node: Daemon,
    port: u16,
    http_port: Option<u16>,
    member: Member,
}

/// The port mapper through which the nodes of one cluster find each other.
struct Mapper {
    port: u16,
    daemon: Daemon,
}

/// Where a node stands in its cluster, which may have no other.
struct Member {
    name: String,
    mapper: Arc<Mapper>,
    is_version_3: bool,
    data: Option<PathBuf>,
}

impl Mapper {
    fn start() -> Arc<Self> {
        let port = free_port();
        let mut daemon =
            Daemon::start(program("epmd").args(["-d", "-address", "127.0.0.1", "-port", &port.to_string()]));
        daemon.await_output("epmd running");
        Arc::new(Self { port, daemon })
    }
}

impl Member {
    fn alone() -> Self {
        Self { name: "rabbit@localhost".into(), mapper: Mapper::start(), is_version_3: false, data: None }
    }

    fn program(&self, name: &str, home: &Path) -> Command {
        let mut command = program(name);
        if self.is_version_3 {
            command.env("PATH", rabbitmq3_path());
        }
        // The folder's name is random, and the same for the whole cluster.
        let cookie = self.mapper.daemon.folder.path().file_name().expect("a named folder").display();
        command
            .env("HOME", home)
            .env("LC_ALL", "C.UTF-8")
            .env("ERL_AFLAGS", format!("{ERLANG_FLAGS} -setcookie {cookie}"))
            .env("ERL_EPMD_PORT", self.mapper.port.to_string())
            .env("RABBITMQ_CONF_ENV_FILE", home.join("rabbitmq-env.conf"))
            .env("RABBITMQ_NODENAME", &self.name);
        command
    }
}

impl RabbitMq {
    /// Starts a node of the caller's own. That takes several seconds.
    pub fn start() -> Self {
        Self::start_with("")
    }

    /// Starts a node with more lines in its `rabbitmq.conf`.
    pub fn start_with(conf: &str) -> Self {
        Self::start_with_advanced(conf, "[].")
    }

    /// Starts a node with an `advanced.config` too, for the settings that `rabbitmq.conf` has no key for.
    pub fn start_with_advanced(conf: &str, advanced: &str) -> Self {
        Self::launch(conf, advanced, &[], None)
    }

    /// Starts a node with the management plugin, other `plugins`, and more lines in its `rabbitmq.conf`.
    pub fn start_managed(plugins: &[&str], conf: &str) -> Self {
        let port = free_port();
        let conf = format!("management.tcp.ip = 127.0.0.1\nmanagement.tcp.port = {port}\n{conf}");
        Self::launch(&conf, "[].", &[&["rabbitmq_management"], plugins].concat(), Some(port))
    }

    /// Starts a node of RabbitMQ 3.10 on this data folder.
    pub fn start_version_3(data: &Path, conf: &str) -> Self {
        Self::launch_as(
            Member { is_version_3: true, data: Some(data.into()), ..Member::alone() },
            conf,
            "[].",
            &[],
            None,
        )
    }

    /// Starts a cluster with one node for each data folder.
    pub fn start_cluster(data: &[PathBuf], conf: &str) -> Vec<Self> {
        let mapper = Mapper::start();
        let start = |(number, data): (usize, &PathBuf)| {
            let name = format!("rabbit{number}@localhost");
            let member = Member { name, mapper: mapper.clone(), is_version_3: false, data: Some(data.clone()) };
            Self::launch_as(member, conf, "[].", &[], None)
        };
        let nodes: Vec<_> = data.iter().enumerate().map(start).collect();
        nodes[1..].iter().for_each(|node| node.join(&nodes[0]));
        nodes
    }

    fn launch(conf: &str, advanced: &str, plugins: &[&str], http_port: Option<u16>) -> Self {
        Self::launch_as(Member::alone(), conf, advanced, plugins, http_port)
    }

    fn launch_as(member: Member, conf: &str, advanced: &str, plugins: &[&str], http_port: Option<u16>) -> Self {
        let (folder, port) = (new_folder(), free_port());
        let home = folder.path();
        let conf = format!("listeners.tcp.1 = 127.0.0.1:{port}\n{conf}\n");
        fs::write(home.join("rabbitmq.conf"), conf).expect("writing rabbitmq.conf");
        fs::write(home.join("advanced.config"), advanced).expect("writing advanced.config");
        fs::write(home.join("enabled_plugins"), format!("[{}].", plugins.join(","))).expect("writing enabled_plugins");
        let mut command = member.program("rabbitmq-server", home);
        command
            .env("RABBITMQ_CONFIG_FILE", home.join("rabbitmq.conf"))
            .env("RABBITMQ_ADVANCED_CONFIG_FILE", home.join("advanced.config"))
            .env("RABBITMQ_ENABLED_PLUGINS_FILE", home.join("enabled_plugins"))
            .env("RABBITMQ_MNESIA_BASE", member.data.clone().unwrap_or_else(|| home.join("data")))
            .env("RABBITMQ_LOG_BASE", home)
            .env("RABBITMQ_LOGS", "-")
            .env("RABBITMQ_DIST_PORT", free_port().to_string())
            .env("RABBITMQ_SCHEDULER_BIND_TYPE", "u")
            // Makes the start script become the VM, so that a kill reaches it.
            .env("RUNNING_UNDER_SYSTEMD", "true");
        let mut node = Daemon::start_in(folder, &command, "KILL", None);
        await_greeting(&mut node, port);
        Self { node, port, http_port, member }
    }

    /// The one node that the tests of this binary share.
    pub fn shared() -> &'static Self {
        static SHARED: OnceLock<RabbitMq> = OnceLock::new();
        SHARED.get_or_init(Self::start)
    }

    /// The `amqp://` URL of the default virtual host.
    pub fn url(&self) -> String {
        format!("amqp://guest:guest@127.0.0.1:{}/%2f", self.port)
    }

    /// The AMQP port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The management port on 127.0.0.1. Plugins start before the AMQP port opens, so it is ready.
    pub fn http_port(&self) -> u16 {
        self.http_port.expect("the node was started by start_managed")
    }

    /// Runs `rabbitmqctl` on this node, and returns what it printed.
    pub fn ctl(&self, arguments: &[&str]) -> String {
        let port = free_port().to_string();
        let mut command = self.member.program("rabbitmqctl", self.node.folder.path());
        command.env("RABBITMQ_CTL_DIST_PORT_MIN", &port).env("RABBITMQ_CTL_DIST_PORT_MAX", &port);
        output_of(command.args(arguments))
    }

    /// Takes the node out of `peer`'s cluster, and brings it back with no data and a new replica of each quorum queue.
    /// For part of that time it is a broker of its own, so keep clients away.
    pub fn rebuild(&mut self, peer: &Self) {
        self.kill();
        peer.ctl(&["forget_cluster_node", self.name()]);
        fs::remove_dir_all(self.member.data.as_ref().expect("a cluster's node")).expect("removing a node's data");
        self.restart();
        self.join(peer);
        let grow =
            "[_ | _] = [{_, {ok, _}} = Grown || Grown <- rabbit_quorum_queue:grow(node(), <<>>, <<>>, all, voter)].";
        self.ctl(&["eval", grow]);
    }

    fn join(&self, peer: &Self) {
        for command in [&["stop_app"][..], &["join_cluster", peer.name()], &["start_app"]] {
            self.ctl(command);
        }
    }

    /// The node's name in its cluster.
    pub fn name(&self) -> &str {
        &self.member.name
    }

    /// See [`Daemon::log`].
    pub fn log(&self) -> String {
        self.node.log()
    }

    /// See [`Daemon::keep_log`].
    pub fn keep_log(&self, path: &Path) {
        self.node.keep_log(path);
    }

    /// Stops the node in good order.
    pub fn terminate(&mut self) {
        self.node.terminate();
    }

    /// Kills the node.
    pub fn kill(&mut self) {
        self.node.kill();
    }

    /// Kills the node if it runs, and starts it on the same port and data.
    pub fn restart(&mut self) {
        self.node.restart();
        await_greeting(&mut self.node, self.port);
    }

    /// Like [`restart`](Self::restart), for a node whose data may be too damaged to start on.
    pub fn restart_if_able(&mut self) {
        self.node.restart();
        self.node.await_or_end("greet a client", |_| greet(self.port).is_ok());
    }
}

fn await_greeting(node: &mut Daemon, port: u16) {
    node.await_until("greet a client", |_| greet(port).is_ok());
}

/// The log cannot say when a node is ready, because it drops lines in a burst.
fn greet(port: u16) -> io::Result<()> {
    let mut stream = TcpStream::connect(("127.0.0.1", port))?;
    stream.write_all(b"AMQP\0\0\x09\x01")?;
    stream.read_exact(&mut [0])
}
