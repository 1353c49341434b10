//! `ackord trace`, for a message in each state.

use ackord_test_servers::{Redis, free_port, output_of};

use crate::site::{Answer, Site, watch};

on_each_broker!(a_message_is_found_wherever_it_is);

fn states(answer: &Answer) -> Vec<String> {
    let state = |line: &serde_json::Value| {
        format!("{}: {}", line["subscription"].as_str().unwrap_or("outbox"), line["state"].as_str().unwrap())
    };
    answer.lines.iter().map(state).collect()
}

fn a_message_is_found_wherever_it_is(site: Site) {
    let (redis, outbox) = (Redis::start(), site.sqlite("outbox.db"));
    let script = r#"case $ACKORD_MESSAGE_ID in
        flaky) exit 1 ;;
        poisoned) printf 'no \033[31mcustomer' >&2; exit 65 ;;
        slow) while [ -d "$PWD" ] && kill -0 $PPID; do sleep 0.1; done ;;
    esac"#;
    let consume = |flags, script| site.consume(&format!("--dedup {} --bind orders:# {flags}", redis.url()), script);
    let (mut billing, _mail) =
        (consume("--queue billing --retry 1h --lease 2s", script), consume("--queue mail", "true"));
    site.publish("--exchange orders --key placed", ["fine", "flaky", "poisoned", "slow"]);
    site.publish(&format!("--key billing --outbox {outbox} --delay 1h"), ["later"]);

    let stores = format!("--dedup {} --outbox {outbox}", redis.url());
    let trace = |id: &str| Answer::of(&mut site.managed(&format!("trace {id} {stores}")));
    let settled = |id: &str, state: &str| {
        let expected = ["outbox: absent".into(), format!("billing: {state}"), "mail: done".into()];
        watch(|| trace(id), |answer| answer.code == 0 && states(answer) == expected)
    };
    let left = settled("fine", "done").lines[1]["mark"]["forgotten_in_seconds"].as_u64().unwrap();
    assert!((23 * 3600..=24 * 3600).contains(&left), "{left}");
    assert_eq!(settled("flaky", "retrying").lines[1]["mark"]["attempts"], 1);
    assert_eq!(settled("poisoned", "parked").lines[1]["dead_letters"][0]["id"], "poisoned");
    let table = output_of(&mut site.managed(&format!("trace poisoned {stores}")));
    assert!(table.contains("customer") && !table.contains('\x1b'), "{table}");
    settled("slow", "running");
    billing.kill();
    settled("slow", "abandoned");
    assert_eq!(states(&trace("later")), ["outbox: scheduled", "billing: not seen", "mail: not seen"]);

    let unknown = trace("unknown");
    assert!(unknown.code == 1 && unknown.stderr.contains("none of the places"), "{unknown:?}");

    let unmanaged = Answer::of(&mut site.ackord(&format!("trace later {stores}")));
    assert!(unmanaged.stderr.contains("not checked: no subscription or management URL"), "{unmanaged:?}");
    let broker_alone = Answer::of(&mut site.ackord("trace poisoned --queue billing,mail"));
    assert_eq!(states(&broker_alone), ["outbox: not checked", "billing: parked", "mail: not checked"]);
    let store_down = format!("trace poisoned --queue billing --dedup redis://:s3cret@127.0.0.1:{}", free_port());
    let store_down = Answer::of(&mut site.ackord(&store_down));
    assert!(store_down.code == 1 && states(&store_down)[1] == "billing: parked", "{store_down:?}");
}
