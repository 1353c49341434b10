//! The servers of one set-up, and the proxies in front of them.

mod brokers;
mod disk;
mod redis;

use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use ackord_test_servers::{Postgres, Proxy};

use crate::plan::{Broker, HEARTBEAT_SECONDS, Plan};
pub use brokers::Brokers;
pub use disk::Disk;
pub use redis::RedisGroup;

pub struct Rig {
    pub brokers: Brokers,
    pub redis: Option<RedisGroup>,
    pub postgres: Option<Postgres>,
    /// One for each broker node that is reached over TCP.
    pub broker_proxies: Vec<Proxy>,
    /// A Redis group has none: its nodes tell clients their own addresses.
    redis_proxy: Option<Proxy>,
    postgres_proxy: Option<Proxy>,
    /// One for each broker node. The first has the SQLite files too.
    pub disks: Vec<Disk>,
}

impl Rig {
    pub fn start(plan: &Plan, folder: &Path) -> Self {
        let nodes = if plan.setup.broker == Broker::RabbitCluster { 3 } else { 1 };
        let disks: Vec<_> =
            (0..nodes).map(|node| Disk::new(folder.join(format!("disk{node}")), plan.fills_disks())).collect();
        let data: Vec<PathBuf> = disks.iter().map(|disk| disk.path.join("data")).collect();
        let brokers = Brokers::start(plan, &data);
        brokers.keep_logs(folder);
        let redis = RedisGroup::start(plan.setup.marks);
        let postgres = plan.setup.postgres.then(Postgres::start);
        let is_remote = plan.setup.broker != Broker::Embedded;
        Self {
            broker_proxies: brokers.ports().into_iter().filter(|_| is_remote).map(Proxy::to).collect(),
            redis_proxy: redis.as_ref().and_then(RedisGroup::lone_port).map(Proxy::to),
            postgres_proxy: postgres.as_ref().map(|postgres| Proxy::to(postgres.port())),
            brokers,
            redis,
            postgres,
            disks,
        }
    }

    pub fn store_proxies(&self) -> Vec<&Proxy> {
        self.redis_proxy.iter().chain(&self.postgres_proxy).collect()
    }

    /// The workers' way to the brokers.
    pub fn broker_urls(&self) -> Vec<String> {
        self.broker_proxies
            .iter()
            .map(|proxy| format!("{}?heartbeat={HEARTBEAT_SECONDS}", amqp_url(proxy.port())))
            .collect()
    }

    /// The workers' way to Redis.
    pub fn redis_url(&self) -> Option<String> {
        let proxied = self.redis_proxy.as_ref().map(|proxy| format!("redis://127.0.0.1:{}", proxy.port()));
        proxied.or(self.redis.as_ref().map(RedisGroup::url))
    }

    /// The workers' way to the outbox.
    pub fn outbox_url(&self) -> String {
        match &self.postgres_proxy {
            Some(proxy) => format!("postgres://postgres@127.0.0.1:{}/postgres", proxy.port()),
            None => format!("sqlite://{}/outbox.db", self.disks[0].path.display()),
        }
    }
}

pub fn amqp_url(port: u16) -> String {
    format!("amqp://guest:guest@127.0.0.1:{port}/%2f")
}

/// Waits for a server to do what it will do by itself.
pub fn until(goal: &str, mut is_reached: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !is_reached() {
        assert!(Instant::now() < deadline, "gave up waiting until {goal}");
        sleep(Duration::from_millis(100));
    }
}
