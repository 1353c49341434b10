//! Redis in its three layouts, and what can happen to each.

use ackord_test_servers::{Redis, RedisCluster, RedisSentinel, output_of, program, redis_cli};
use fastrand::Rng;

use super::until;
use crate::plan::Marks;

pub enum RedisGroup {
    Lone(Box<Redis>),
    Sentinel(Box<RedisSentinel>),
    Cluster(RedisCluster),
}

fn replication(port: u16) -> String {
    redis_cli(port, &["INFO", "replication"])
}

fn is_primary(port: u16) -> bool {
    replication(port).contains("role:master")
}

fn serves(port: u16) -> bool {
    redis_cli(port, &["CLUSTER", "INFO"]).contains("cluster_state:ok")
}

fn named_primary(group: &RedisSentinel) -> u16 {
    let address =
        redis_cli(group.sentinel_ports()[0], &["SENTINEL", "GET-MASTER-ADDR-BY-NAME", RedisSentinel::PRIMARY]);
    address.lines().last().and_then(|port| port.parse().ok()).expect("a host and a port")
}

impl RedisGroup {
    pub fn start(marks: Marks) -> Option<Self> {
        let group = match marks {
            Marks::Redis => Self::Lone(Box::new(Redis::start())),
            Marks::Sentinel => Self::Sentinel(Box::new(RedisSentinel::start())),
            Marks::Cluster => Self::Cluster(RedisCluster::start(1)),
            Marks::Inbox | Marks::Sqlite => return None,
        };
        Some(group)
    }

    pub fn url(&self) -> String {
        match self {
            Self::Lone(redis) => redis.url(),
            Self::Sentinel(group) => group.url(),
            Self::Cluster(cluster) => cluster.url(),
        }
    }

    pub fn lone_port(&self) -> Option<u16> {
        if let Self::Lone(redis) = self { Some(redis.port()) } else { None }
    }

    fn nodes(&mut self) -> &mut [Redis] {
        match self {
            Self::Lone(redis) => std::slice::from_mut(&mut **redis),
            Self::Sentinel(group) => &mut group.nodes,
            Self::Cluster(cluster) => &mut cluster.nodes,
        }
    }

    fn ports(&mut self) -> Vec<u16> {
        self.nodes().iter().map(Redis::port).collect()
    }

    fn primaries(&mut self) -> Vec<u16> {
        self.ports().into_iter().filter(|port| is_primary(*port)).collect()
    }

    fn node(&mut self, port: u16) -> &mut Redis {
        self.nodes().iter_mut().find(|node| node.port() == port).expect("a node of this group")
    }

    pub fn keys(&mut self) -> u64 {
        self.primaries().into_iter().map(|port| redis_cli(port, &["DBSIZE"]).parse::<u64>().expect("a count")).sum()
    }

    /// Kills a primary, and gives its port.
    pub fn kill_primary(&mut self, rng: &mut Rng) -> u16 {
        let port = rng.choice(self.primaries()).expect("a primary");
        self.node(port).kill();
        port
    }

    /// Returns once another node has taken the place of the dead one.
    pub fn await_failover(&mut self, dead: u16) {
        let living: Vec<_> = self.ports().into_iter().filter(|port| *port != dead).collect();
        until("Redis has failed over", || match self {
            Self::Sentinel(group) => named_primary(group) != dead,
            _ => {
                living.iter().filter(|port| is_primary(**port)).count() == 3 && living.iter().all(|port| serves(*port))
            }
        });
    }

    /// Returns once the group serves with this node in it.
    pub fn restart(&mut self, port: u16) {
        self.node(port).restart();
        match self {
            Self::Lone(_) => {}
            // These nodes have no configuration file in which the sentinels could have left their roles.
            Self::Sentinel(group) => match named_primary(group) {
                primary if primary == port => _ = redis_cli(port, &["REPLICAOF", "NO", "ONE"]),
                primary => _ = redis_cli(port, &["REPLICAOF", "127.0.0.1", &primary.to_string()]),
            },
            Self::Cluster(cluster) => {
                until("the cluster serves", || cluster.nodes.iter().all(|node| serves(node.port())))
            }
        }
    }

    /// Returns once each primary has its replica again.
    pub fn await_replicas(&mut self) {
        let ports = self.ports();
        let is_linked = |port: &&u16| replication(**port).contains("master_link_status:up");
        until("the replicas are in step", || ports.iter().filter(is_linked).count() == ports.len() / 2);
    }

    pub fn reshard(&mut self, rng: &mut Rng) {
        let mut primaries = self.primaries();
        rng.shuffle(&mut primaries);
        let [from, to] = [0, 1].map(|index| redis_cli(primaries[index], &["CLUSTER", "MYID"]));
        let mut command = program("redis-cli");
        command.args(["--cluster", "reshard", &format!("127.0.0.1:{}", primaries[0]), "--cluster-yes"]);
        output_of(command.args(["--cluster-from", &from, "--cluster-to", &to, "--cluster-slots", "500"]));
    }
}
