use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::daemon::new_folder;
use crate::{Daemon, Redis, free_port, output_of, program};

const SETTLE_LIMIT: Duration = Duration::from_secs(120);

/// What `redis-cli` prints for a command to the server on `port`.
pub fn redis_cli(port: u16, arguments: &[&str]) -> String {
    output_of(program("redis-cli").args(["-p", &port.to_string()]).args(arguments)).trim().into()
}

fn await_reply(port: u16, arguments: &[&str], is_reached: impl Fn(&str) -> bool) {
    let deadline = Instant::now() + SETTLE_LIMIT;
    loop {
        let reply = redis_cli(port, arguments);
        if is_reached(&reply) {
            return;
        }
        assert!(Instant::now() < deadline, "{arguments:?} still gives:\n{reply}");
        sleep(Duration::from_millis(50));
    }
}

/// A primary and its replica, watched by three sentinels.
pub struct RedisSentinel {
    /// The first starts as the primary.
    pub nodes: [Redis; 2],
    sentinels: [(u16, Daemon); 3],
}

impl RedisSentinel {
    /// The name that the sentinels know the primary by.
    pub const PRIMARY: &str = "orders";

    /// Returns once a failover would succeed. A primary counts as down after a second.
    pub fn start() -> Self {
        let quick_sync = ["--repl-diskless-sync-delay", "0"];
        let primary = Redis::start_with(&quick_sync);
        let port = primary.port().to_string();
        let replica = Redis::start_with(&[&quick_sync[..], &["--replicaof", "127.0.0.1", &port]].concat());
        await_reply(primary.port(), &["INFO", "replication"], |info| info.contains("state=online"));

        let name = Self::PRIMARY;
        let sentinels = [(); 3].map(|()| {
            let (folder, own_port) = (new_folder(), free_port());
            let config = format!(
                "bind 127.0.0.1\nport {own_port}\nsentinel monitor {name} 127.0.0.1 {port} 2\n\
                 sentinel down-after-milliseconds {name} 1000\nsentinel failover-timeout {name} 3000\n"
            );
            std::fs::write(folder.path().join("sentinel.conf"), config).expect("writing a config");
            let mut daemon =
                Daemon::start_in(folder, program("redis-server").args(["sentinel.conf", "--sentinel"]), "KILL", None);
            daemon.await_output("+monitor");
            (own_port, daemon)
        });
        for (port, _) in &sentinels {
            await_reply(*port, &["INFO", "sentinel"], |info| info.contains("slaves=1,sentinels=3"));
        }
        Self { nodes: [primary, replica], sentinels }
    }

    /// The `redis+sentinel://` URL.
    pub fn url(&self) -> String {
        let hosts = self.sentinel_ports().map(|port| format!("127.0.0.1:{port}"));
        format!("redis+sentinel://{}/{}", hosts.join(","), Self::PRIMARY)
    }

    /// The sentinels' ports on 127.0.0.1.
    pub fn sentinel_ports(&self) -> [u16; 3] {
        self.sentinels.each_ref().map(|(port, _)| *port)
    }
}

/// A Redis Cluster of three primaries.
pub struct RedisCluster {
    /// The primaries, then their replicas.
    pub nodes: Vec<Redis>,
}

impl RedisCluster {
    /// Returns once every node serves. A node counts as down after two seconds.
    pub fn start(replicas_each: usize) -> Self {
        let start_node = |_| {
            let bus_port = free_port().to_string();
            let cluster = ["--cluster-enabled", "yes", "--cluster-port", &bus_port, "--cluster-node-timeout", "2000"];
            Redis::start_with(&[&cluster[..], &["--repl-diskless-sync-delay", "0"]].concat())
        };
        let nodes: Vec<_> = (0..3 * (1 + replicas_each)).map(start_node).collect();
        let mut create = program("redis-cli");
        create.args(["--cluster", "create"]).args(nodes.iter().map(|node| format!("127.0.0.1:{}", node.port())));
        output_of(create.args(["--cluster-replicas", &replicas_each.to_string(), "--cluster-yes"]));
        for node in &nodes {
            await_reply(node.port(), &["CLUSTER", "INFO"], |info| info.contains("cluster_state:ok"));
            await_reply(node.port(), &["INFO", "replication"], |info| !info.contains("master_link_status:down"));
        }
        Self { nodes }
    }

    /// The `redis+cluster://` URL.
    pub fn url(&self) -> String {
        let hosts: Vec<_> = self.nodes.iter().map(|node| format!("127.0.0.1:{}", node.port())).collect();
        format!("redis+cluster://{}", hosts.join(","))
    }
}
