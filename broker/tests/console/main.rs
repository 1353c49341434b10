//! The console in headless Chromium. Each test starts a broker, and runs the script of its name against it.

use ackord_broker::{Broker, Config};
use ackord_test_servers::{output_of, program};

fn browse(script: &str) {
    let folder = tempfile::tempdir().unwrap();
    let mut config = Config::new(folder.path());
    config.amqp = Some("127.0.0.1:0".parse().unwrap());
    config.http = config.amqp;
    let broker = Broker::start(config).unwrap();
    output_of(
        program("node")
            .arg(format!("{}/tests/console/{script}.js", env!("CARGO_MANIFEST_DIR")))
            .env("HTTP_URL", format!("http://{}", broker.http_address().unwrap()))
            .env("AMQP_URL", format!("amqp://{}", broker.amqp_address().unwrap())),
    );
    broker.stop().unwrap();
}

#[test]
fn a_new_user_publishes_peeks_moves_and_purges_in_a_new_virtual_host() {
    browse("messages");
}

#[test]
fn bindings_and_policies_decide_where_the_tester_says_a_key_goes() {
    browse("routing");
}

#[test]
fn traffic_shows_as_it_happens_and_a_connection_can_be_closed() {
    browse("traffic");
}

#[test]
fn ten_thousand_queues_are_paged_sorted_and_filtered_by_keyboard() {
    browse("keyboard");
}

#[test]
fn a_session_has_the_powers_of_its_user_and_other_sites_have_none() {
    browse("sessions");
}
