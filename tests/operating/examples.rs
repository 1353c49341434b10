//! Every example runs, and prints what it is there to show.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use ackord_test_servers::output_of;
use serde_json::json;

use crate::shop::Shop;
use crate::site::{Site, in_repository, watch};

/// The start of each line, sorted.
const OUTPUTS: [(&str, &[&str]); 8] = [
    ("hello_world", &["Hello, world!"]),
    (
        "work_queue",
        &[
            "label 1 at attempt 1",
            "label 2 at attempt 1",
            "label 3 at attempt 2",
            "label 4 at attempt 1",
            "label 5 at attempt 1",
            "label 6 at attempt 1",
        ],
    ),
    (
        "publish_subscribe",
        &["billing: order-7", "billing: order-8", "mail: order-7", "mail: order-8", "stock: order-7", "stock: order-8"],
    ),
    ("routing", &["courier takes parcel 1", "post takes parcel 2", "post takes parcel 3"]),
    (
        "topics",
        &[
            "eu-tax: order.eu.paid",
            "eu-tax: order.eu.refunded",
            "refunds: order.eu.refunded",
            "refunds: order.us.refunded.partly",
        ],
    ),
    ("headers", &["export-insurance: mirror", "special-handling: mirror", "special-handling: vase"]),
    ("rpc", &["order 7 has invoice 1001", "order 7 has invoice 1001", "order 8 has invoice 1002"]),
    ("confirms_and_returns", &["order-1: confirmed", "order-2: Rejected", "order-3: Unroutable", "order-3: confirmed"]),
];

pub fn example(name: &str) -> Command {
    let program = Path::new(env!("CARGO_BIN_EXE_ackord")).with_file_name("examples").join(name);
    assert!(program.exists(), "{} is not built; run `cargo build --examples`", program.display());
    Command::new(program)
}

#[test]
fn no_example_is_left_out() {
    let stem = |entry: std::io::Result<std::fs::DirEntry>| {
        entry.unwrap().path().file_stem().unwrap().to_str().unwrap().to_owned()
    };
    let present: BTreeSet<_> = in_repository("examples").read_dir().unwrap().map(stem).collect();
    let tested = OUTPUTS.iter().map(|(name, _)| *name).chain(["orders", "peak_shaving"]);
    assert_eq!(present, tested.map(String::from).collect());
}

#[test]
fn each_pattern_prints_its_result() {
    for (name, expected) in OUTPUTS {
        let output = output_of(&mut example(name));
        let mut lines: Vec<_> = output.lines().collect();
        lines.sort();
        let fits =
            lines.len() == expected.len() && lines.iter().zip(expected).all(|(line, start)| line.starts_with(start));
        assert!(fits, "{name}:\n{output}");
    }
}

#[test]
fn a_peak_is_spread_out() {
    let output = output_of(&mut example("peak_shaving"));
    let last = output.lines().last().and_then(|line| line.strip_circumfix("handled 300 after ", " ms"));
    assert!(output.starts_with("accepted 300") && last.unwrap().parse::<u32>().unwrap() >= 2000, "{output}");
}

#[test]
fn the_shop_charges_once_and_cancels_what_is_not_paid() {
    let mut shop = Shop::start(Site::bundled(&[]), "30m");
    assert_eq!([shop.place("paid", "EUR", "visa"), shop.place("paid", "EUR", "visa")], [201, 200]);
    assert_eq!([shop.place("paid", "EUR", "other"), shop.place("no/name", "EUR", "visa")], [409, 422]);
    let paid = json!({"id": "paid", "status": "paid", "charges": 1, "euro_cents": 1999});
    watch(|| shop.order("paid"), |order| *order == paid);
    shop.service.await_output("thank you");
    let (reserved, delayed) = ("SELECT reserved FROM stock", "SELECT COUNT(*) FROM ackord_outbox");
    watch(|| [shop.sql(reserved), shop.sql(delayed)], |seen| *seen == ["2", "0"]);

    // Orders are taken while the broker is down.
    shop.site.bundled.as_mut().unwrap().kill();
    shop.restart("100ms");
    assert_eq!(shop.place("unpaid", "EUR", "declined"), 201);
    shop.site.bundled.as_mut().unwrap().restart();
    shop.service.await_output("not paid in time");
    assert_eq!(shop.order("unpaid"), json!({"id": "unpaid", "status": "cancelled", "charges": 0, "euro_cents": 0}));
    let handled_by_stock = "SELECT COUNT(*) FROM ackord_dedup WHERE key LIKE 'ackord:stock:%' AND value = '1'";
    watch(|| shop.sql(handled_by_stock), |count| count == "3");
    assert_eq!(shop.sql(reserved), "2");
}
