//! The default user, the configured administrator, and the throttling of failed logins.

use std::time::Duration;

use ackord_broker::{Administrator, Broker, Config};

use super::nodes::{Host, Node, PASSWORD};
use crate::client::{Refused, eventually};

#[test]
fn guest_is_refused_through_a_proxy_or_under_another_name() {
    let (mut ackord, node) = Node::bundled(|_| {});
    let host = Host::new(node);
    let other = node.api(&host.user("management"), PASSWORD);
    for (header, value) in [("x-forwarded-for", "192.0.2.1"), ("forwarded", "for=192.0.2.1"), ("host", "shop.example")]
    {
        node.guest().with(header, value).play(r#"GET whoami -> 401 {"reason": "*localhost"}"#);
        other.with(header, value).play("GET whoami -> 200");
    }
    node.guest().with("host", "localhost:15672").play("GET whoami -> 200");
    drop(host);
    ackord.stop();
}

#[test]
fn a_configured_administrator_replaces_guest_and_is_restored_at_each_start() {
    let folder = tempfile::tempdir().unwrap();
    let start = |administrator| {
        let mut config = Config::new(folder.path().join("data"));
        config.amqp = Some(([127, 0, 0, 1], 0).into());
        (config.http, config.administrator) = (config.amqp, administrator);
        let broker = Broker::start(config).unwrap();
        let [amqp, http] = [broker.amqp_address(), broker.http_address()].map(|address| address.unwrap().port());
        (broker, Node { amqp, http, is_bundled: true })
    };
    let (broker, node) = start(Some(Administrator::new("admin", "first")));
    node.log_in("guest", "guest", "/").closes_connection(403, "Login was refused");
    node.log_in("admin", "first", "/").unwrap();
    node.api("admin", "first").play(
        r#"GET users -> 200 [{"name": "admin", "hashing_algorithm": "*argon2id"}]
        PUT users/admin {"password_hash": "", "tags": ""} -> 204
        GET whoami -> 401"#,
    );
    broker.stop().unwrap();

    let file = folder.path().join("password");
    std::fs::write(&file, "second\n").unwrap();
    let (broker, node) = start(Some(Administrator::with_password_file("admin", file)));
    node.api("admin", "second").play("GET users -> 200");
    broker.stop().unwrap();

    let (broker, node) = start(None);
    node.api("admin", "second").play(r#"GET users -> 200 [{"name": "admin"}]"#);
    broker.stop().unwrap();
}

#[test]
fn different_wrong_passwords_lock_one_user_out_of_both_ports() {
    let (mut ackord, node) = Node::bundled(|config| {
        (config.max_failed_logins, config.failed_login_window) = (2, Duration::from_secs(3600));
    });
    let host = Host::new(node);
    let user = host.user("management");
    for _ in 0..5 {
        node.api(&user, "stale").play("GET whoami -> 401");
    }
    host.connect(&user).unwrap();

    node.log_in(&user, "guess", &host.name).closes_connection(403, "Login was refused");
    host.connect(&user).closes_connection(403, "Too many failed logins");
    let answer = node.api(&user, PASSWORD).send("GET", "whoami", "");
    let wait: u64 = answer.headers["retry-after"].to_str().unwrap().parse().unwrap();
    assert!(answer.status == 429 && (3000..=3600).contains(&wait), "{answer:?}");
    host.connect(&host.user("")).unwrap();
    drop(host);
    ackord.stop();
}

#[test]
fn a_lockout_ends_with_its_window() {
    let (mut ackord, node) = Node::bundled(|config| {
        (config.max_failed_logins, config.failed_login_window) = (1, Duration::from_secs(1));
    });
    let mut guesses = 0..;
    eventually(|| node.api("guest", &guesses.next().unwrap().to_string()).send("GET", "whoami", "").status == 429);
    node.guest().play("GET whoami ~> 200");
    ackord.stop();
}
