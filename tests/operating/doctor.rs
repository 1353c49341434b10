//! `ackord doctor`, on deployments with known faults.

use ackord_test_servers::{Daemon, Redis, free_port, output_of};
use serde_json::json;

use crate::site::{Answer, Site, ackord, file, watch};

on_each_broker!(a_sound_deployment_passes, queues_that_could_drop_or_strand_messages_are_named);

impl Answer {
    fn has(&self, check: &str, severity: &str, text: &str) -> bool {
        let fits = |line: &serde_json::Value| line["text"].as_str().unwrap().contains(text);
        self.lines.iter().any(|line| line["check"] == check && line["severity"] == severity && fits(line))
    }

    /// The warnings and problems, each of which must have a fix.
    fn complaints(&self) -> Vec<&str> {
        let complaints =
            self.lines.iter().filter(|line| line["severity"] == "warning" || line["severity"] == "problem");
        complaints.inspect(|line| assert!(line["fix"].is_string())).map(|line| line["text"].as_str().unwrap()).collect()
    }
}

fn a_sound_deployment_passes(site: Site) {
    let (redis, outbox) = (Redis::start_with(&["--maxmemory", "1gb"]), site.sqlite("outbox.db"));
    let _billing = site.consume(&format!("--queue billing --dedup {}", redis.url()), "true");
    let _stock = site.consume(&format!("--queue stock --partitions 2 --dedup {}", redis.url()), "true");
    site.publish(&format!("--key billing --outbox {outbox} --delay 1h"), ["later"]);

    let doctor = format!("doctor --dedup {} --outbox {outbox} --per-second 10", redis.url());
    let answer = Answer::of(&mut site.managed(&doctor));
    assert!(answer.code == 0 && answer.lines.iter().all(|line| line["severity"] == "ok"), "{answer:#?}");
    assert!(answer.has("consumers", "ok", "stock has 1") && answer.has("memory", "ok", "take 121 MB"), "{answer:#?}");

    let unmanaged = Answer::of(&mut site.ackord(&format!("{doctor} --queue billing")));
    assert!(unmanaged.code == 0 && unmanaged.has("consumers", "ok", "billing"), "{unmanaged:#?}");
    assert!(["management", "alarms", "queue limits"].iter().all(|check| unmanaged.has(check, "not_checked", "")));
    assert!(output_of(&mut site.ackord(&doctor)).contains("not checked"));

    let wrong_login = site.management().replace("//", "//nobody:s3cret@");
    let refused = Answer::of(&mut site.ackord(&format!("doctor --management {wrong_login}")));
    assert!(refused.code == 1 && refused.has("management", "problem", "refused the login"), "{refused:#?}");

    // With no rate given, the projection is for the broker's present one.
    let mut ids = 0..;
    let under_traffic = || {
        site.publish("--key billing", ids.by_ref().take(3));
        Answer::of(&mut site.managed(&format!("doctor --dedup {} --retention 1m", redis.url())))
    };
    watch(under_traffic, |answer| answer.has("memory", "ok", "marks a second for 1m"));
}

fn queues_that_could_drop_or_strand_messages_are_named(site: Site) {
    site.declare(
        r#"
        queues = [
            { name = "brief", arguments = { x-message-ttl = 60000 } },
            { name = "short", arguments = { x-max-length = 10 } },
            { name = "bounded", arguments = { x-max-length = 10, x-overflow = "reject-publish" } },
            { name = "leaky", arguments = { x-message-ttl = 60000, x-dead-letter-exchange = "amq.fanout" } },
            { name = "fleeting", arguments = { x-expires = 600000 } },
            { name = "governed" },
            { name = "orphan" },
        ]"#,
    );
    site.put("queues/{vhost}/stock", &json!({"durable": true, "arguments": {"x-queue-type": "quorum"}}));
    site.put("queues/{vhost}/classic", &json!({"durable": true}));
    site.put(
        "policies/{vhost}/few",
        &json!({"pattern": "^governed$", "definition": {"delivery-limit": 3}, "apply-to": "queues"}),
    );
    let mut billing = site.consume(&format!("--queue billing --dedup {}", site.sqlite("marks.db")), "exit 65");
    site.publish("--key billing", ["poisoned"]);
    watch(|| Answer::of(&mut site.ackord("dead list --queue billing")), |letters| letters.lines.len() == 1);
    billing.kill();
    site.publish("--key orphan", ["a", "b"]);

    let mut expected = vec![
        "billing has 1 dead letter(s)",
        "billing has no consumer",
        "brief drops messages after 60000 ms",
        "classic is a classic queue, for which RabbitMQ confirms before it syncs",
        "fleeting is deleted with its messages after 600000 ms without a consumer",
        "governed drops messages after 3 redeliveries",
        "leaky dead-letters at most once, so a message is lost if no queue takes it",
        "orphan has 2 message(s) waiting and no consumer",
        "short drops messages past its max-length of 10",
        "stock drops messages after 20 redeliveries",
    ];
    expected.retain(|text| site.bundled.is_none() || !text.contains("RabbitMQ"));
    let is_expected = |answer: &Answer| {
        let mut complaints = answer.complaints();
        complaints.sort();
        complaints == expected
    };
    assert_eq!(watch(|| Answer::of(&mut site.managed("doctor")), is_expected).code, 1);

    let narrowed = Answer::of(&mut site.managed("doctor --queue orphan,mistyped"));
    assert_eq!(
        narrowed.complaints(),
        [expected.iter().find(|text| text.starts_with("orphan")).unwrap(), &"the broker has no queue mistyped"]
            .map(|text| *text)
    );
}

#[test]
fn a_redis_that_would_forget_is_named() {
    let redis = Redis::start_with(&["--maxmemory", "100mb", "--maxmemory-policy", "allkeys-lru", "--appendonly", "no"]);
    let answer = Answer::of(&mut ackord(&format!("doctor --dedup {} --per-second 100", redis.url())));
    assert!(answer.code == 1 && answer.complaints().len() == 3, "{answer:#?}");
    assert!(answer.has("eviction", "problem", "allkeys-lru") && answer.has("persistence", "warning", "restart"));
    assert!(answer.has("memory", "problem", "of 105 MB; 100.0 marks a second for 1day take 1210 MB"), "{answer:#?}");

    let full = Redis::start_with(&["--maxmemory", "1kb"]);
    let answer = Answer::of(&mut ackord(&format!("doctor --dedup {}", full.url())));
    assert!(answer.has("dedup", "problem", "maxmemory") && answer.has("memory", "problem", "uses"), "{answer:#?}");
}

#[test]
fn servers_that_are_down_are_named_and_nothing_is_created() {
    let (folder, port) = (tempfile::tempdir().unwrap(), free_port());
    let at = |scheme| format!("{scheme}://user:s3cret@127.0.0.1:{port}");
    let flags = format!("--broker {} --dedup {} --management {}", at("amqp"), at("redis"), at("http"));
    let answer = Answer::of(ackord(&format!("doctor {flags} --outbox sqlite://outbox.db")).current_dir(&folder));
    assert!(
        ["broker", "management", "dedup", "outbox"].iter().all(|check| answer.has(check, "problem", "")),
        "{answer:#?}"
    );
    assert_eq!((answer.code, folder.path().read_dir().unwrap().count()), (1, 0));
    assert_eq!(Answer::of(&mut ackord("doctor")).code, 2);
}

#[test]
fn a_parked_outbox_row_is_named() {
    let site = Site::bundled(&[]);
    let outbox = site.sqlite("outbox.db");
    site.publish(&format!("--key nowhere --outbox {outbox}"), ["lost"]);
    let _relay = Daemon::start(&site.ackord(&format!("outbox relay --outbox {outbox} --park-after 0s")));
    let doctor = || Answer::of(&mut ackord(&format!("doctor --outbox {outbox}")));
    watch(doctor, |answer| answer.has("outbox", "problem", "1 row(s) are parked"));
}

#[test]
fn a_blocked_broker_is_named() {
    let site = Site::bundled(&["min_free_disk_bytes = 1_000_000_000_000_000_000"]);
    watch(|| Answer::of(&mut site.managed("doctor")), |answer| answer.has("alarms", "problem", "want of disk"));
}

#[test]
fn a_management_url_with_tls_needs_a_known_authority() {
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let (certificate, key, port) =
        (file(&identity.cert.pem()), file(&identity.signing_key.serialize_pem()), free_port());
    let mut command = ackord(&format!("broker --amqp 127.0.0.1:0 --http 127.0.0.1:{port}"));
    let mut broker =
        Daemon::start(command.arg("--tls-certificate").arg(certificate.path()).arg("--tls-key").arg(key.path()));
    broker.await_output("listening");
    let doctor = |query: &str| {
        Answer::of(&mut ackord(&format!("doctor --management https://guest:guest@127.0.0.1:{port}{query}")))
    };
    assert!(doctor("").has("management", "problem", "certificate"));
    assert!(doctor(&format!("?cacertfile={}", certificate.path().display())).has("management", "ok", "0 queue"));
}
