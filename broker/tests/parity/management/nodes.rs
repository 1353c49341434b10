//! The two brokers with their HTTP ports, and a virtual host for each test.

use std::cell::RefCell;
use std::sync::{LazyLock, PoisonError, RwLock};
use std::thread;

use ackord_broker::Config;
use ackord_test_servers::{RabbitMq, free_port};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::api::Api;
use crate::brokers::{Ackord, unique};
use crate::client::{Channel, Connection, Login, Refusal};

/// That of every user that [`Host::user`] makes.
pub const PASSWORD: &str = "open-sesame";

/// Tests share the read lock. One that exports or imports all definitions takes the write lock.
static RABBITMQ: LazyLock<RwLock<RabbitMq>> = LazyLock::new(|| {
    // By default its figures lag by five seconds, twice over.
    let conf = "log.console.level = critical
collect_statistics_interval = 500
management.sample_retention_policies.global.minute = 1
management.sample_retention_policies.basic.minute = 1
management.sample_retention_policies.detailed.10 = 1";
    RwLock::new(RabbitMq::start_managed(&[], conf))
});

#[derive(Clone, Copy)]
pub struct Node {
    pub amqp: u16,
    pub http: u16,
    pub is_bundled: bool,
}

impl Node {
    pub fn bundled(adjust: impl FnOnce(&mut Config)) -> (Ackord, Self) {
        let http = free_port();
        let ackord = Ackord::start(|config| {
            config.http = Some(([127, 0, 0, 1], http).into());
            adjust(config);
        });
        let amqp = ackord.target().port;
        (ackord, Self { amqp, http, is_bundled: true })
    }

    fn of(rabbitmq: &RabbitMq) -> Self {
        Self { amqp: rabbitmq.port(), http: rabbitmq.http_port(), is_bundled: false }
    }

    pub fn api(self, user: &str, password: &str) -> Api {
        Api::new(self.http, user, password)
    }

    pub fn guest(self) -> Api {
        self.api("guest", "guest")
    }

    pub fn log_in(self, user: &str, password: &str, host: &str) -> Result<Connection, Refusal> {
        let (response, host) = (format!("\0{user}\0{password}").into(), host.to_owned().leak());
        Connection::log_in(self.amqp, Login { response, host, ..Login::default() })
    }
}

/// A password as RabbitMQ hashes it, which is quick to check.
pub fn salted<Hash: Digest>(password: &str) -> String {
    let digest = Hash::new().chain_update(b"salt").chain_update(password).finalize();
    BASE64_STANDARD.encode([b"salt", &digest[..]].concat())
}

/// A new virtual host, in which `guest` may do everything. Dropping it deletes it and its users.
pub struct Host {
    pub node: Node,
    pub name: String,
    users: RefCell<Vec<String>>,
}

impl Host {
    pub fn new(node: Node) -> Self {
        let host = Self { node, name: unique("host"), users: RefCell::default() };
        host.play("PUT vhosts/$host -> 201");
        host
    }

    /// Plays a script as `guest`, with this virtual host's name for `$host`.
    #[track_caller]
    pub fn play(&self, script: &str) {
        self.node.guest().play(&script.replace("$host", &self.name));
    }

    /// The same, as a user.
    #[track_caller]
    pub fn play_as(&self, user: &str, script: &str) {
        self.node.api(user, PASSWORD).play(&script.replace("$host", &self.name).replace("$user", user));
    }

    /// A new user, who may do everything here.
    pub fn user(&self, tags: &str) -> String {
        let (name, hash) = (unique("user"), salted::<Sha256>(PASSWORD));
        self.node.guest().must("PUT", &format!("users/{name}"), json!({"password_hash": hash, "tags": tags}));
        self.grant(&name, [".*"; 3]);
        self.users.borrow_mut().push(name.clone());
        name
    }

    pub fn grant(&self, user: &str, [configure, write, read]: [&str; 3]) {
        let permissions = json!({"configure": configure, "write": write, "read": read});
        self.node.guest().must("PUT", &format!("permissions/{}/{user}", self.name), permissions);
    }

    pub fn connect(&self, user: &str) -> Result<Connection, Refusal> {
        self.node.log_in(user, PASSWORD, &self.name)
    }

    /// A channel of `guest` in confirm mode, on a connection of its own.
    pub fn channel(&self) -> Channel {
        self.node.log_in("guest", "guest", &self.name).unwrap().channel().confirming()
    }

    /// What the API calls a connection.
    pub fn name_of(&self, connection: &Connection) -> String {
        format!("{} -> 127.0.0.1:{}", connection.socket().local_addr().unwrap(), self.node.amqp)
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        if !thread::panicking() {
            self.node.guest().send("DELETE", &format!("vhosts/{}", self.name), "");
            self.node.guest().must("POST", "users/bulk-delete", json!({"users": self.users.take()}));
        }
    }
}

/// Runs a test on each broker, in a thread that is named for it, so that a failure says whose it is.
pub fn on_both(test: impl Fn(&Host) + Sync) {
    let rabbitmq = RABBITMQ.read().unwrap_or_else(PoisonError::into_inner);
    let (rabbitmq, test) = (Node::of(&rabbitmq), &test);
    thread::scope(|scope| {
        let named = |name: &str| thread::Builder::new().name(name.into());
        named("Ackord").spawn_scoped(scope, || on_bundled(test)).unwrap();
        named("RabbitMQ").spawn_scoped(scope, move || test(&Host::new(rabbitmq))).unwrap();
    });
}

pub fn on_bundled(test: impl FnOnce(&Host)) {
    let (mut ackord, node) = Node::bundled(|_| {});
    test(&Host::new(node));
    ackord.stop();
}

pub fn with_all_of_rabbitmq(test: impl FnOnce(Node)) {
    test(Node::of(&RABBITMQ.write().unwrap_or_else(PoisonError::into_inner)));
}

/// RabbitMQ's HTTP port.
pub fn rabbitmq_port() -> u16 {
    RABBITMQ.read().unwrap_or_else(PoisonError::into_inner).http_port()
}
