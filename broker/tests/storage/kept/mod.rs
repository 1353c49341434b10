//! A folder of each version of the format, which every later release must open.

mod making;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use ackord_broker::link::Properties;
use ackord_broker::wire::table::{Table, Value};
use ackord_broker::{Broker, check};
use serde_json::Value as Json;

use crate::client::{Client, Delivery};
use crate::orders::{body, files, table, text};
use crate::server::{await_condition, connect, start};

const DEFINITIONS: &str = include_str!("definitions.json");
const HTTP: &str = "http = '127.0.0.1:0'";
const GUEST: &str = "Basic Z3Vlc3Q6Z3Vlc3Q=";

#[test]
fn the_kept_folder_of_version_1_is_read_whole() {
    assert_holds_all(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/storage/kept/1"));
}

/// `ACKORD_KEEP_FOLDER` says where to leave it.
#[test]
fn a_folder_to_be_kept_can_be_made() {
    let parent = tempfile::tempdir().unwrap();
    let folder = std::env::var_os("ACKORD_KEEP_FOLDER").map_or_else(|| parent.path().join("data"), PathBuf::from);
    assert!(!folder.exists(), "a kept folder is never rewritten");
    making::make(&folder);
    assert_holds_all(&folder);
}

fn definitions_url(broker: &Broker) -> String {
    format!("http://{}/api/definitions", broker.http_address().unwrap())
}

fn log_in(broker: &Broker, login: &str, host: &str) -> std::io::Result<Client> {
    Client::connect(&format!("amqp://{login}@{}/{host}", broker.amqp_address().unwrap()).parse().unwrap())
}

fn assert_holds_all(folder: &Path) {
    assert_eq!(record_kinds(folder), BTreeSet::from([1, 2, 3, 4, 5]));
    let copy = tempfile::tempdir().unwrap();
    for (path, bytes) in files(folder) {
        fs::write(copy.path().join(path.file_name().unwrap()), bytes).unwrap();
    }
    assert_eq!(check(copy.path()).unwrap().damage, []);
    let broker = start(copy.path(), HTTP).unwrap();
    assert_definitions(&broker);
    assert_messages(&broker);
    assert_routes(&broker);
    broker.stop().unwrap();
}

/// Walks the segments as docs/storage.md describes them.
fn record_kinds(folder: &Path) -> BTreeSet<u8> {
    let mut kinds = BTreeSet::new();
    for segment in files(folder).values().filter(|bytes| bytes.starts_with(b"ACKORDLG")) {
        let mut rest = &segment[16..];
        while let [_, _, _, _, a, b, c, d, kind @ 1..=5, ..] = *rest {
            kinds.insert(kind);
            rest = rest.get(u32::from_le_bytes([a, b, c, d]).max(9) as usize..).unwrap_or_default();
        }
    }
    kinds
}

fn assert_definitions(broker: &Broker) {
    let response = ureq::get(definitions_url(broker)).header("Authorization", GUEST).call();
    let found: Json = response.unwrap().body_mut().read_json().unwrap();
    let expected: serde_json::Map<String, Json> = serde_json::from_str(DEFINITIONS).unwrap();
    for (section, items) in &expected {
        let (items, found) = (items.as_array().unwrap(), found[section].as_array().unwrap());
        // The rest belong to the default user and virtual host.
        let defaults = found.iter().filter(|it| it["name"] == "guest" || it["user"] == "guest" || it["name"] == "/");
        assert_eq!(found.len() - defaults.count(), items.len(), "{found:?}");
        for item in items {
            let fields = || item.as_object().unwrap().iter().filter(|(name, _)| *name != "password");
            let is_found = found.iter().any(|it| fields().all(|(name, value)| it[name] == *value));
            assert!(is_found, "{item} is not among {found:?}");
        }
    }
    log_in(broker, "imported:an%20old%20secret", "%2f").unwrap();
    assert!(log_in(broker, "shop:a%20guess", "eu").is_err());
}

fn header<'a>(delivery: &'a Delivery, name: &str) -> Option<Value<'a>> {
    Table(Properties::parse(&delivery.properties).unwrap().headers?).get(name)
}

fn assert_messages(broker: &Broker) {
    assert_eq!(connect(broker).drain_numbers("archive"), [1, 2, 3]);
    // 10 was acked before the checkpoint and 11 in the transaction, 14 was transient, and 19 was rolled back.
    let mut client = connect(broker);
    assert_eq!(client.count("orders").unwrap(), 6, "15 counts until it is at the head, where it expires");
    client.consume("orders", 0).unwrap();
    [12, 13, 16, 17, 18].into_iter().for_each(|number| assert_eq!(client.delivery().body, body(number)));
    client.ack(0, true);
    client.close().unwrap();
    assert_eq!(connect(broker).drain_numbers("urgent"), [21, 23, 22, 20]);
    assert_eq!(connect(broker).drain_numbers("purged"), [51]);
    assert_eq!(log_in(broker, making::SHOP, "eu").unwrap().drain_numbers("ledger"), [60]);

    let [twice, never] = &connect(broker).drain("billing")[..] else { panic!("billing does not hold two messages") };
    assert_eq!((&twice.body, header(twice, "x-delivery-count")), (&body(31), Some(Value::Integer(2))));
    assert_eq!((&never.body, header(never, "x-delivery-count")), (&body(32), None));
    assert!(twice.redelivered);
    let [dead] = &connect(broker).drain("dead")[..] else { panic!("there is not one dead letter") };
    assert_eq!((&dead.body, header(dead, "x-first-death-queue")), (&body(30), Some(Value::Text(b"billing"))));
}

fn assert_routes(broker: &Broker) {
    let mut client = connect(broker);
    let headers = Table::encode(&table([("region", text("eu"))])).unwrap();
    making::publish(
        &mut client,
        "shop",
        "order.placed",
        70,
        Properties { headers: Some(&headers), ..Properties::default() },
    );
    assert_eq!(connect(broker).drain_numbers("orders"), [70]);
    assert_eq!(connect(broker).drain_numbers("archive"), [70]);

    // Only the blind copy's key, which is in the message's notes, leads here.
    client.bind("dead", "amq.direct", "hidden").unwrap();
    await_condition("the kept dead letter has found a queue", || client.count("dead").unwrap() > 0);
    assert_eq!(client.drain_numbers("dead"), [40]);
}
