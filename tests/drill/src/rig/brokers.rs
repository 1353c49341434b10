//! The broker nodes of a set-up.

use std::path::{Path, PathBuf};

use ackord_test_servers::{Daemon, RabbitMq, free_port};

use crate::plan::{Broker, Plan};
use crate::worker::{Job, STARTED};

/// Keeps the write-ahead log well within a small disk.
const RABBITMQ_CONF: &str = "raft.wal_max_size_bytes = 33554432";

pub enum Brokers {
    Bundled(Box<Daemon>, u16),
    /// The service runs it, on this folder and port.
    Embedded(PathBuf, u16),
    Rabbit(Vec<RabbitMq>),
}

impl Brokers {
    pub fn start(plan: &Plan, data: &[PathBuf]) -> Self {
        match plan.setup.broker {
            Broker::Bundled => {
                let port = free_port();
                let mut daemon = Daemon::start(&Job::Broker(data[0].clone(), port).command(&plan.program));
                daemon.await_output(STARTED);
                Self::Bundled(Box::new(daemon), port)
            }
            Broker::Embedded => Self::Embedded(data[0].clone(), free_port()),
            Broker::RabbitCluster => {
                let nodes = RabbitMq::start_cluster(data, RABBITMQ_CONF);
                let running = nodes[0].ctl(&["eval", "length(rabbit_nodes:list_running())."]);
                assert_eq!(running.trim(), data.len().to_string(), "the nodes form one cluster");
                Self::Rabbit(nodes)
            }
            Broker::Rabbit3 => {
                let nodes = vec![RabbitMq::start_version_3(&data[0], RABBITMQ_CONF)];
                let version = nodes[0].ctl(&["eval", "rabbit_misc:version()."]);
                assert!(version.starts_with("\"3.10."), "this is RabbitMQ {version}");
                Self::Rabbit(nodes)
            }
        }
    }

    pub fn keep_logs(&self, folder: &Path) {
        match self {
            Self::Bundled(daemon, _) => daemon.keep_log(&folder.join("broker.log")),
            Self::Rabbit(nodes) => {
                nodes.iter().for_each(|node| node.keep_log(&folder.join(format!("{}.log", node.name()))))
            }
            Self::Embedded(..) => {}
        }
    }

    pub fn ports(&self) -> Vec<u16> {
        match self {
            Self::Bundled(_, port) | Self::Embedded(_, port) => vec![*port],
            Self::Rabbit(nodes) => nodes.iter().map(RabbitMq::port).collect(),
        }
    }

    /// The node that leads a queue.
    pub fn leader_of(&self, queue: &str) -> usize {
        let nodes = match self {
            Self::Rabbit(nodes) if nodes.len() > 1 => nodes,
            _ => return 0,
        };
        let leaders = nodes[0].ctl(&["--quiet", "list_queues", "name", "leader"]);
        let leads = |node: &RabbitMq| leaders.lines().any(|line| line == format!("{queue}\t{}", node.name()));
        nodes.iter().position(leads).unwrap_or_else(|| panic!("{queue} has no leader:\n{leaders}"))
    }

    pub fn stop(&mut self, node: usize, gently: bool) {
        match (self, gently) {
            (Self::Bundled(daemon, _), true) => daemon.terminate(),
            (Self::Bundled(daemon, _), false) => daemon.kill(),
            (Self::Rabbit(nodes), true) => nodes[node].terminate(),
            (Self::Rabbit(nodes), false) => nodes[node].kill(),
            (Self::Embedded(..), _) => unreachable!("an embedded broker stops with its service"),
        }
    }

    /// Returns once the node takes clients.
    pub fn restart(&mut self, node: usize) {
        match self {
            Self::Bundled(daemon, _) => {
                daemon.restart();
                daemon.await_output(STARTED);
            }
            Self::Rabbit(nodes) => nodes[node].restart(),
            Self::Embedded(..) => unreachable!("an embedded broker starts with its service"),
        }
    }
}
