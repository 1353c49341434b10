//! The runbook's commands, taken from the page itself.

use ackord_test_servers::output_of;

use crate::shop::Shop;
use crate::site::{Answer, Site, ackord, read_repository, watch};

on_each_broker!(a_poisoned_order_is_found_replayed_and_charged_once);

/// The arguments of each `ackord` command in a text's code blocks.
fn commands(text: &str) -> impl Iterator<Item = &str> {
    let code = text.split("```sh\n").skip(1).flat_map(|block| block.split("```").next().unwrap().lines());
    code.filter_map(|line| line.split(" #").next().unwrap().trim().strip_prefix("ackord "))
}

fn a_poisoned_order_is_found_replayed_and_charged_once(site: Site) {
    let shop = Shop::start(site, "30m");
    assert_eq!([shop.place("order-6", "EUR", "visa"), shop.place("order-7", "CHF", "visa")], [201, 201]);
    let count = |queue| Answer::of(&mut shop.ackord(&format!("dead list --queue {queue}"))).lines.len();
    watch(|| (count("billing"), shop.sql("SELECT reserved FROM stock")), |seen| *seen == (1, "4".into()));

    let runbook = read_repository("docs/runbook.md");
    let section = runbook.split("\n## ").find(|section| section.starts_with("A poisoned order")).unwrap();
    let [trace, by_error, show, dry_run, replay, trace_again] = commands(section).collect::<Vec<_>>()[..] else {
        panic!("the runbook's steps have changed");
    };
    let run = |arguments| output_of(&mut shop.ackord(arguments));
    let row = |table: &str, place: &str| {
        let row = table.lines().find(|row| row.starts_with(place)).unwrap_or_else(|| panic!("{table}"));
        row.split_whitespace().skip(1).collect::<Vec<_>>().join(" ")
    };
    let found = watch(|| run(trace), |table| row(table, "stock").starts_with("done"));
    assert!(row(&found, "billing").starts_with("parked") && found.contains("no exchange rate for CHF"), "{found}");
    assert_eq!(row(&run(by_error), "1"), "no exchange rate for CHF");
    assert!(run(show).contains(r#""currency":"CHF""#));

    // A replay before the repair only parks it again.
    assert_eq!(run(replay).trim(), "replayed 1");
    watch(|| shop.service.log().matches("a message is parked").count(), |times| *times == 2);
    watch(|| count("billing"), |letters| *letters == 1);
    assert_eq!(shop.order("order-7")["charges"], 0);

    ureq::put(shop.url("/rates/CHF")).send_json(1.05).unwrap();
    assert!(run(dry_run).contains("order-7"));
    assert_eq!(run(replay).trim(), "replayed 1");
    watch(|| run(trace_again), |table| row(table, "billing").starts_with("done"));
    assert_eq!(run(replay).trim(), "replayed 0");

    let order = shop.order("order-7");
    assert_eq!((&order["status"], &order["euro_cents"]), (&"paid".into(), &2099.into()));
    assert_eq!(shop.sql("SELECT SUM(requests) FROM provider_charges WHERE order_id = 'order-7'"), "1");
    assert_eq!(shop.sql("SELECT reserved FROM stock"), "4", "the replay reached stock too");
}

#[test]
fn every_command_in_the_operating_pages_has_real_flags() {
    let pages = ["runbook", "deployment"].map(|page| read_repository(&format!("docs/{page}.md"))).concat();
    let inline = pages.split("`ackord ").skip(1).map(|rest| rest.split('`').next().unwrap());
    for arguments in commands(&pages).chain(inline) {
        // A mistake before `--help` is reported in its place.
        output_of(ackord(arguments).arg("--help"));
    }
}
