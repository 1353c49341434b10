//! Moving from the bundled broker to RabbitMQ, by the steps in docs/deployment.md.

use ackord_test_servers::Redis;
use serde_json::Value;

use crate::site::{Answer, Site, read_repository, watch};

#[test]
fn waiting_retrying_and_parked_messages_all_arrive_and_take_effect_once() {
    let (old, new, redis) = (Site::bundled(&[]), Site::rabbitmq(), Redis::start());
    let ledger = old.folder.path().join("ledger").display().to_string();
    let flags = format!("--queue billing --lease 2s --retry {} --dedup {}", ["1s"; 200].join(","), redis.url());
    let charge = format!("echo $ACKORD_MESSAGE_ID >> {ledger}");
    let marks = |id: &str| Answer::of(&mut old.ackord(&format!("trace {id} --queue billing --dedup {}", redis.url())));

    let mut billing =
        old.consume(&flags, &format!("case $ACKORD_MESSAGE_ID in 0) exit 65;; 1) exit 1;; esac; {charge}"));
    old.publish("--key billing", 0..3);
    for (id, state) in [("0", "parked"), ("1", "retrying"), ("2", "done")] {
        watch(|| marks(id), |answer| answer.lines[1]["state"] == state);
    }
    billing.kill();
    old.publish("--key billing", 2..20);

    let _billing = new.consume(&flags, &charge);
    new.publish("--key billing", 15..25);
    let page = read_repository("docs/deployment.md");
    let shovel = page.split("```json\n").nth(1).unwrap().split("```").next().unwrap();
    for queue in ["billing", "billing.dead"] {
        let mut shovel: Value = serde_json::from_str(&shovel.replace("QUEUE", queue)).unwrap();
        (shovel["value"]["src-uri"], shovel["value"]["dest-uri"]) = (old.url().into(), new.url().into());
        new.put(&format!("parameters/shovel/{{vhost}}/{queue}"), &shovel);
    }

    let letters =
        watch(|| Answer::of(&mut new.ackord("dead list --queue billing")), |letters| letters.lines.len() == 1);
    assert_eq!((&letters.lines[0]["id"], &letters.lines[0]["attempts"]), (&"0".into(), &1.into()));
    assert_eq!(Answer::of(&mut new.ackord("dead replay --queue billing")).lines[0]["replayed"], 1);
    let charged = || {
        let mut ids: Vec<u32> = old.read("ledger").lines().map(|id| id.parse().unwrap()).collect();
        ids.sort();
        ids
    };
    watch(charged, |ids| (0..25).all(|id| ids.contains(&id)));
    for site in [&old, &new] {
        let doctor = || Answer::of(&mut site.ackord("doctor --queue billing"));
        watch(doctor, |answer| {
            answer.lines.iter().any(|line| line["text"] == "billing has 1 consumer(s) and 0 message(s) waiting")
        });
    }
    assert!(charged().into_iter().eq(0..25), "{:?}", charged());
}
