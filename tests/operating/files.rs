//! Settings and input files as editors save them. `publish` and `demo` have more cases in tests/library.

use crate::site::{Answer, Site, ackord, file};

#[test]
fn settings_and_topology_are_read_with_a_byte_order_mark_crlf_and_capitals() {
    let site = Site::bundled(&["\u{feff}# limits\r", "\r", "max_message_bytes = 20\r", ""]);
    site.declare(
        "\u{feff}[[exchanges]]\r\nname = 'orders'\r\ntype = 'FANOUT'\r\n\r\n\
         [[subscriptions]]\r\nname = 'billing'\r\nbindings = [{ exchange = 'orders' }]\r\n",
    );
    let lines = file("{}\n{\"note\": \"longer than the broker's limit\"}\n");
    let answer = Answer::of(site.ackord("publish --exchange orders --key any").arg(lines.path()));
    assert!(answer.lines[0]["confirmed"] == 1 && answer.stderr.contains("line 2: rejected"), "{answer:?}");
}

#[test]
fn a_file_that_is_not_json_lines_is_refused_with_the_way_out() {
    for (text, way_out) in [("{\"id\": 1}\r{\"id\": 2}\r", "LF or CRLF"), ("[\n{\"id\": 1},\n{\"id\": 2}\n]", "jq -c")]
    {
        let answer = Answer::of(ackord("demo --input").arg(file(text).path()));
        assert!(answer.code == 1 && answer.stderr.lines().next().unwrap().contains(way_out), "{answer:?}");
    }
}
