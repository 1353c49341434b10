//! The two brokers, and running one test on both.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{LazyLock, PoisonError, RwLock};
use std::thread;

use ackord_broker::{Broker, Config};
use ackord_test_servers::{RabbitMq, free_port};
use tempfile::TempDir;

use crate::client::{Channel, Connection};

/// Tests share the read lock. One that disturbs the whole node takes the write lock.
static RABBITMQ: LazyLock<RwLock<RabbitMq>> = LazyLock::new(|| {
    // By default it takes from five seconds to three minutes to notice a late ack, an unused quorum queue, or that
    // a dead letter has found a queue.
    let advanced = "[{rabbit, [{channel_tick_interval, 200}, {quorum_tick_interval, 2000},
        {dead_letter_worker_publisher_confirm_timeout, 2000}]}].";
    RwLock::new(RabbitMq::start_with_advanced("log.console.level = critical", advanced))
});

/// The bundled broker on a port and folder of its own.
pub struct Ackord {
    broker: Option<Broker>,
    config: Config,
    _folder: TempDir,
}

impl Ackord {
    pub fn start(adjust: impl FnOnce(&mut Config)) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut config = Config::new(folder.path());
        config.amqp = Some(([127, 0, 0, 1], free_port()).into());
        config.segment_bytes = 1 << 20;
        adjust(&mut config);
        Self { broker: Some(Broker::start(config.clone()).unwrap()), config, _folder: folder }
    }

    pub fn target(&self) -> Target {
        Target { port: self.config.amqp.unwrap().port() }
    }

    pub fn restart(&mut self) {
        self.stop();
        self.broker = Some(Broker::start(self.config.clone()).unwrap());
    }

    /// Fails if the broker did not last until now.
    pub fn stop(&mut self) {
        self.broker.take().unwrap().stop().unwrap();
    }
}

/// Either broker, as a client sees it.
#[derive(Clone, Copy)]
pub struct Target {
    pub port: u16,
}

impl Target {
    pub fn connect(self) -> Connection {
        Connection::open(self.port)
    }

    /// A channel in confirm mode, on a connection of its own.
    pub fn channel(self) -> Channel {
        self.connect().channel().confirming()
    }
}

/// A name that no other test uses.
pub fn unique(prefix: &str) -> String {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    format!("{prefix}-{}", COUNT.fetch_add(1, Ordering::Relaxed))
}

/// Runs a test on each broker, in a thread that is named for it, so that a failure says whose it is.
pub fn on_both(test: impl Fn(Target) + Sync) {
    with_both(|ackord, rabbitmq| {
        thread::scope(|scope| {
            for (name, target) in [("Ackord", ackord), ("RabbitMQ", rabbitmq)] {
                let test = &test;
                thread::Builder::new().name(name.into()).spawn_scoped(scope, move || test(target)).unwrap();
            }
        });
    });
}

/// Gives a test the bundled broker and RabbitMQ, in that order.
pub fn with_both(test: impl FnOnce(Target, Target)) {
    let rabbitmq = RABBITMQ.read().unwrap_or_else(PoisonError::into_inner);
    let mut ackord = Ackord::start(|_| {});
    test(ackord.target(), Target { port: rabbitmq.port() });
    ackord.stop();
}

/// Gives a test RabbitMQ to itself.
pub fn with_all_of_rabbitmq(test: impl FnOnce(Target, &mut RabbitMq)) {
    let mut rabbitmq = RABBITMQ.write().unwrap_or_else(PoisonError::into_inner);
    test(Target { port: rabbitmq.port() }, &mut rabbitmq);
}
