//! The `ackord` command, as a user runs it.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Output, Stdio};

use ackord::{Message, Subscription};
use ackord_test_servers::{Daemon, RabbitMq, Redis, free_port, output_of, python, redis_cli};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::world::{Link, World, await_depth, eventually, metric_in, url};

on_each_broker!(
    a_file_sent_twice_and_pikas_messages_each_take_effect_once,
    exit_codes_decide_and_a_parked_order_is_found_replayed_and_charged_once,
    a_message_that_cannot_be_read_does_not_wedge_in_silence,
    bench_checks_its_counts_and_cleans_up,
);

fn ackord(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ackord"));
    command.args(arguments.split_whitespace()).stdin(Stdio::null());
    command
}

fn with_input(command: &mut Command, input: impl AsRef<[u8]>) -> Output {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_ref()).unwrap();
    child.wait_with_output().unwrap()
}

fn json_lines(command: &mut Command) -> Vec<Value> {
    output_of(command).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn stderr_of_failure(output: &Output) -> String {
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    String::from_utf8_lossy(&output.stderr).into()
}

pub fn http(port: u16, path: &str) -> String {
    let mut response = String::new();
    _ = TcpStream::connect(("127.0.0.1", port)).and_then(|mut socket| {
        socket.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())?;
        socket.read_to_string(&mut response)
    });
    response
}

fn pika(world: &World, messages: &[&str]) {
    pika_at(&world.url(), &world.queue, messages);
}

pub fn pika_at(url: &str, queue: &str, messages: &[&str]) {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/library/pika_publish.py");
    output_of(python().args([script, url, queue]).args(messages));
}

/// `ackord consume`, with its stdout and stderr in files.
struct Consume<'a> {
    world: &'a World,
    child: Child,
    port: u16,
}

impl<'a> Consume<'a> {
    async fn start(world: &'a World, flags: &str, script: Option<&str>) -> Self {
        let port = free_port();
        // Tests that run under `nohup` would pass on an ignored SIGHUP.
        let mut command = Command::new("env");
        command.args(["--default-signal=HUP", env!("CARGO_BIN_EXE_ackord")]).stdin(Stdio::null());
        command.args(format!("consume --queue {} --metrics 127.0.0.1:{port} {flags}", world.queue).split_whitespace());
        command.env("ACKORD_BROKER", world.url()).env("ACKORD_DEDUP", Redis::shared().url()).current_dir(&world.folder);
        command.env("ACKORD_OUTBOX", "postgres://127.0.0.1/shop?password=s3cret");
        command.args(script.iter().flat_map(|script| ["--", "sh", "-c", script]));
        let [out, err] = ["out", "err"].map(|name| fs::File::create(world.folder.path().join(name)).unwrap());
        let consume = Self { world, child: command.stdout(out).stderr(err).spawn().unwrap(), port };
        eventually("it consumes", async || consume.read("err").contains("consuming")).await;
        consume
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.world.folder.path().join(name)).unwrap_or_default()
    }

    fn metric(&self, name: &str, labels: &str) -> u64 {
        metric_in(&http(self.port, "/metrics"), &format!("{name}{{queue=\"{}\"{labels}}}", self.world.queue))
    }

    async fn await_outcome(&self, outcome: &str, count: u64) {
        let labels = format!(",outcome=\"{outcome}\"");
        eventually(&format!("{count} are {outcome}"), async || {
            self.metric("ackord_deliveries_total", &labels) == count
        })
        .await;
    }

    fn terminate(&mut self) {
        kill_process(Pid::from_child(&self.child), Signal::TERM).unwrap();
        assert_eq!(self.child.wait().unwrap().code(), Some(0), "{}", self.read("err"));
    }
}

impl Drop for Consume<'_> {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

async fn a_file_sent_twice_and_pikas_messages_each_take_effect_once(world: World) {
    let mut consume = Consume::start(&world, "--retry none", None).await;
    assert!(http(consume.port, "/ready").contains("200 OK"));
    let lines: Vec<_> = (0..1000).map(|id| format!(r#"{{"order_id": {id}, "note": "é"}}"#)).collect();
    let file = world.folder.path().join("orders.jsonl");
    fs::write(&file, lines.join("\n")).unwrap();
    for _ in 0..2 {
        output_of(
            ackord(&format!("publish --broker {} --key {} --id-field order_id", world.url(), world.queue)).arg(&file),
        );
    }
    pika(&world, &["property:7", "property:p", "property:p", "spring:s", "spring:s", "none:n"]);

    consume.await_outcome("duplicate", 1003).await;
    consume.await_outcome("parked", 1).await;
    assert_eq!(consume.metric("ackord_duplicates_total", ""), 1003);
    consume.terminate();
    let mut expected = [lines, vec![r#"{"order_id": "p"}"#.into(), r#"{"order_id": "s"}"#.into()]].concat();
    let mut printed: Vec<_> = consume.read("out").lines().map(String::from).collect();
    expected.sort();
    printed.sort();
    assert_eq!(printed, expected);

    let reason = world.dead_letters(&world.bus().await, 1).await[0].error().unwrap().to_owned();
    let ways_out = ["dedup_key", "allow_missing_id", "--dedup-field", "--allow-missing-id"];
    assert!(ways_out.iter().all(|way| reason.contains(way)), "{reason}");
    for (way_out, runs) in [("--allow-missing-id", 2), ("--dedup-field order_id", 1)] {
        let consume = Consume::start(&world, way_out, None).await;
        pika(&world, &["none:n", "none:n"]);
        consume.await_outcome("duplicate", 2 - runs).await;
        consume.await_outcome("done", runs).await;
        { consume }.terminate();
    }
}

async fn exit_codes_decide_and_a_parked_order_is_found_replayed_and_charged_once(world: World) {
    let script = r#"
        case "$ACKORD_MESSAGE_ID $ACKORD_ATTEMPT" in
            "flaky 1") exit 1 ;;
            poisoned*|hopeless*) [ -e fixed ] || { printf 'no \033[31msuch customer\n' >&2; exit 65; } ;;
            slow*) touch started; sleep 1 ;;
        esac
        echo "$ACKORD_MESSAGE_ID $ACKORD_ATTEMPT $ACKORD_POSSIBLE_REPEAT ${#ACKORD_IDEMPOTENCY_KEY} $(cat)" >> ledger"#;
    let mut consume =
        Consume::start(&world, &format!("--retry 10ms --bind {}:order.*", world.name("x")), Some(script)).await;
    let publish = |ids: &[&str]| {
        let lines: Vec<_> = ids.iter().map(|id| format!(r#"{{"id":"{id}","key":"order.new"}}"#)).collect();
        let flags =
            format!("publish --broker {} --exchange {} --key-field key --id-field id", world.url(), world.name("x"));
        assert!(with_input(&mut ackord(&flags), lines.join("\n")).status.success());
    };
    publish(&["flaky", "poisoned", "hopeless", "$(touch injected)"]);
    consume.await_outcome("done", 2).await;

    let bus = world.bus().await;
    let dead = async |count, arguments: &str| {
        await_depth(&bus, &format!("{}.dead", world.queue), count).await;
        ackord(&format!("dead {arguments} --broker {} --queue {}", world.url(), world.queue))
    };
    let table = output_of(&mut dead(2, "list").await);
    assert!(table.contains("poisoned") && table.contains("such customer") && !table.contains('\x1b'), "{table}");
    assert_eq!(json_lines(&mut dead(2, "list --by-error --json").await)[0]["count"], 2);
    assert_eq!(json_lines(&mut dead(2, "list --older-than 1h --json").await).len(), 0);
    assert_eq!(
        json_lines(&mut dead(2, "show --id poisoned --json").await)[0]["body"],
        r#"{"id":"poisoned","key":"order.new"}"#
    );
    assert_eq!(json_lines(&mut dead(2, "replay --error CUSTOMER --dry-run --json").await).len(), 2);
    assert!(stderr_of_failure(&dead(2, "discard --id hopeless").await.output().unwrap()).contains("--yes"));
    assert_eq!(output_of(&mut dead(2, "discard --id hopeless --yes").await).trim(), "discarded 1");
    fs::write(world.folder.path().join("fixed"), "").unwrap();
    assert_eq!(output_of(&mut dead(1, "replay --rate 50").await).trim(), "replayed 1");
    consume.await_outcome("done", 3).await;

    publish(&["poisoned", "slow"]);
    eventually("the slow one runs", async || world.folder.path().join("started").exists()).await;
    consume.terminate();
    let mut ledger: Vec<_> =
        consume.read("ledger").lines().map(|line| line.split(" {").next().unwrap().to_owned()).collect();
    ledger.sort();
    assert_eq!(ledger, ["$(touch injected) 1 0 32", "flaky 2 1 32", "poisoned 1 1 32", "slow 1 0 32"]);
    world.close_leaving(bus, 0).await;
}

async fn a_message_that_cannot_be_read_does_not_wedge_in_silence(world: World) {
    let consume = Consume::start(&world, "", None).await;
    pika(&world, &["binary:a"]);
    eventually("it says why", async || consume.read("err").contains("not UTF-8")).await;
    eventually("it is not ready", async || http(consume.port, "/ready").contains("503")).await;
}

async fn bench_checks_its_counts_and_cleans_up(world: World) {
    let redis = Redis::start();
    for mode in ["flow", "publish", "consume"] {
        let flags =
            format!("bench --mode {mode} --messages 2000 --json --broker {} --dedup {}", world.url(), redis.url());
        assert!(json_lines(&mut ackord(&flags)).pop().unwrap()["per_second"].as_u64().unwrap() > 0);
    }
    eventually("no key is left", async || redis_cli(redis.port(), &["KEYS", "*"]).is_empty()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn publish_reads_a_file_as_people_save_it_and_names_each_bad_line() {
    let world = World::new(Link::Bundled);
    let mut consume = Consume::start(&world, "--concurrency 1", Some("echo $ACKORD_MESSAGE_ID $(cat) >> ledger")).await;
    let mut publish =
        ackord(&format!("publish --broker {} --key {} --id-field order.id --json", world.url(), world.queue));
    let untidy = "\u{feff}{\"order\":{\"id\":7}}\r\n\r\n  \n{\"Order\":{\"ID\":\"7\"}}\r\n{\"order\":{\"id\":7.0}}\n{\"order.id\":12345678901234567890123}";
    assert_eq!(with_input(&mut publish, untidy).stdout, b"{\"confirmed\":4,\"failed\":0,\"stored\":0}\n");

    let bad = [
        &b"{\"order\":"[..],
        b"[1]",
        b"{}",
        b"{\"order.id\":1.5}",
        b"{\"order.id\":null}",
        b"{\"order.id\":1,\"order.id\":2}",
        b"\xff\xfe{\0",
    ];
    let errors = stderr_of_failure(&with_input(&mut publish, [&bad[..], &[b"{\"order.id\":8}"]].concat().join(&b'\n')));
    for (line, cause) in
        (1..).zip(["JSON value", "object", "no field", "whole number", "null", "more than once", "UTF-8"])
    {
        assert!(
            errors.lines().any(|error| error.starts_with(&format!("line {line}:")) && error.contains(cause)),
            "{errors}"
        );
    }
    consume.await_outcome("done", 3).await;
    consume.terminate();
    assert_eq!(consume.read("ledger").lines().next(), Some(r#"7 {"order":{"id":7}}"#));
    assert!(consume.read("ledger").contains("\n12345678901234567890123 "));
}

#[tokio::test(flavor = "multi_thread")]
async fn what_a_broker_did_not_take_is_listed_and_relayed_and_survives_a_kill() {
    let (world, [amqp, metrics]) = (World::new(Link::InProcess), [free_port(), free_port()]);
    let (broker_url, outbox) = (url(amqp), world.sqlite("outbox"));
    let publish = format!("publish --broker {broker_url} --key q --id-field id");
    assert!(stderr_of_failure(&with_input(&mut ackord(&publish), "")).contains("no connection"));
    assert!(
        with_input(&mut ackord(&format!("{publish} --outbox {outbox}")), "{\"id\":1}\n{\"id\":2}\n{\"id\":3}")
            .status
            .success()
    );

    let data = world.folder.path().join("data").display().to_string();
    let mut broker =
        Daemon::start(&ackord(&format!("broker --data {data} --amqp 127.0.0.1:{amqp} --http 127.0.0.1:{metrics}")));
    let _relay =
        Daemon::start(&ackord(&format!("outbox relay --outbox {outbox} --broker {broker_url} --park-after 0s")));
    let parked = || json_lines(&mut ackord(&format!("outbox list --outbox {outbox} --parked --json")));
    eventually("all are parked", async || parked().len() == 3).await;
    let keyed = format!("{publish} --outbox {} --ordering-field customer", world.sqlite("keyed"));
    assert!(with_input(ackord(&keyed).args(["--delay", "1h"]), r#"{"id":1,"customer":"c-42"}"#).status.success());
    assert!(output_of(&mut ackord(&format!("outbox list --outbox {}", world.sqlite("keyed")))).contains("c-42"));
    assert!(parked()[0]["error"].as_str().unwrap().contains("unroutable"));
    assert!(http(metrics, "/metrics").contains("ackord_broker_"));

    let bus = ackord::Bus::connect(&broker_url).require(Subscription::new("q")).await.unwrap();
    assert_eq!(output_of(&mut ackord(&format!("outbox discard --outbox {outbox} --id 2 --yes"))).trim(), "discarded 1");
    assert_eq!(output_of(&mut ackord(&format!("outbox retry --outbox {outbox}"))).trim(), "retried 2");
    eventually("all are sent", async || output_of(&mut ackord(&format!("outbox list --outbox {outbox}"))).is_empty())
        .await;
    bus.close().await.unwrap();

    broker.kill();
    assert!(output_of(&mut ackord(&format!("broker check --data {data}"))).starts_with("2 messages are sound"));
    broker.restart();
    broker.await_output("listening");
    await_depth(&ackord::Bus::connect(&broker_url).await.unwrap(), "q", 2).await;
}

fn check_demo(command: &mut Command, orders: u64) {
    let folder = tempfile::tempdir().unwrap();
    let result = json_lines(command.arg("--json").env("TMPDIR", folder.path())).remove(0);
    assert_eq!((&result["once"], &result["charged"]), (&true.into(), &orders.into()), "{result}");
    for (injected, at_least) in [("duplicates_stopped", orders / 10 * 2), ("retried", orders / 20), ("returned", 1)] {
        assert!(result[injected].as_u64().unwrap() >= at_least, "{result}");
    }
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0, "it left files behind");
}

#[test]
fn the_demo_needs_no_server() {
    check_demo(&mut ackord("demo --orders 2000"), 2000);
}

#[test]
fn the_demo_runs_on_rabbitmq_and_redis_and_leaves_nothing() {
    let (rabbit, redis) = (RabbitMq::shared(), Redis::start());
    check_demo(&mut ackord(&format!("demo --orders 1000 --broker {} --dedup {}", rabbit.url(), redis.url())), 1000);
    assert!(!rabbit.ctl(&["list_queues", "name"]).contains("ackord-demo"));
    assert_eq!(redis_cli(redis.port(), &["KEYS", "*"]), "");
}

#[test]
fn the_demo_takes_a_file_and_refuses_one_with_a_bad_line() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut demo = ackord("demo --input");
    demo.arg(file.path());
    fs::write(&file, "{\"id\":1}\n\nnot json\n{\"id\":\"1\",\"cents\":5}\n{\"cents\":5}").unwrap();
    let errors = stderr_of_failure(&demo.output().unwrap());
    assert!(
        ["line 3: ", "line 4: order 1 is also on line 1", "line 5: "].iter().all(|text| errors.contains(text)),
        "{errors}"
    );

    fs::write(&file, "\u{feff}{\"order_id\":1}\r\n\r\n{\"ORDER_ID\":\"two\"}\r\n{\"order_id\": 1}\r\n").unwrap();
    check_demo(&mut demo, 2);
}

#[test]
fn help_shows_no_password_from_the_environment() {
    let help = output_of(ackord("consume --help").env("ACKORD_BROKER", "amqp://user:s3cret@127.0.0.1"));
    assert!(help.contains("ACKORD_BROKER") && !help.contains("s3cret"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_command_dies_with_consume_and_what_it_started_still_reads_the_whole_body() {
    let world = World::new(Link::Bundled);
    let script = r#"
        exec 3<&0
        (while [ ! -e go ] && [ -d "$PWD" ]; do sleep 0.05; done; wc -c <&3 > length) &
        echo $$ > pid; wait; sleep 100"#;
    let mut consume = Consume::start(&world, "", Some(script)).await;
    world.bus().await.publish(Message::to_queue(&world.queue, vec![b'x'; 1 << 20])).await.unwrap();
    eventually("the command runs", async || consume.read("pid").ends_with('\n')).await;
    let stat = format!("/proc/{}/stat", consume.read("pid").trim());
    let is_running = || fs::read_to_string(&stat).is_ok_and(|stat| !stat.contains(") Z"));
    assert!(is_running());
    consume.child.kill().unwrap();
    eventually("the command has died", async || !is_running()).await;
    fs::write(world.folder.path().join("go"), "").unwrap();
    eventually("the body is read", async || consume.read("length").ends_with('\n')).await;
    assert_eq!(consume.read("length").trim(), "1048576");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_hangup_lets_a_command_finish_and_it_is_given_no_password() {
    let world = World::new(Link::Bundled);
    let script = r#"env > env; touch started; while [ ! -e go ]; do sleep 0.05; done; echo done > ledger"#;
    let mut consume = Consume::start(&world, "", Some(script)).await;
    let bus = world.bus().await;
    world.send(&bus, ["a"]).await;
    eventually("the command runs", async || world.folder.path().join("started").exists()).await;
    kill_process(Pid::from_child(&consume.child), Signal::HUP).unwrap();
    eventually("it drains", async || http(consume.port, "/ready").contains("503")).await;
    fs::write(world.folder.path().join("go"), "").unwrap();
    assert_eq!((consume.child.wait().unwrap().code(), consume.read("ledger")), (Some(0), "done\n".into()));
    let has = |name: &str| consume.read("env").lines().any(|line| line.starts_with(&format!("{name}=")));
    assert_eq!(["ACKORD_BROKER", "ACKORD_OUTBOX", "ACKORD_DEDUP"].map(has), [false, false, true]);
    world.close_leaving(bus, 0).await;
}

#[test]
fn an_empty_filter_is_a_mistake() {
    let dead = format!("dead discard --yes --queue q --broker {}", url(free_port()));
    for command in [&dead, "outbox discard --yes --outbox sqlite://missing.db"] {
        for filter in [["--error", ""], ["--error", " "], ["--id", ""], ["--older-than", ""], ["--limit", ""]] {
            assert_eq!(ackord(command).args(filter).output().unwrap().status.code(), Some(2), "{command} {filter:?}");
        }
    }
}

#[test]
fn broker_check_names_damage_and_salvages_the_rest() {
    let parent = tempfile::tempdir().unwrap();
    let check = |arguments: &str| ackord(&format!("broker check {arguments}")).current_dir(&parent).output().unwrap();
    let said = |output: &Output| String::from_utf8_lossy(&output.stdout).into_owned();
    let kept = concat!(env!("CARGO_MANIFEST_DIR"), "/broker/tests/storage/kept/1");
    output_of(Command::new("cp").args(["-r", kept, "data"]).current_dir(&parent));
    let sound = check("--data data");
    assert!(sound.status.success(), "{sound:?}");
    let count: u64 = said(&sound).strip_suffix(" messages are sound\n").unwrap().parse().unwrap();

    let segment = parent.path().join("data/0000000004.log");
    let mut bytes = fs::read(&segment).unwrap();
    let last_digit = bytes.windows(5).position(|window| window == b"0016>").unwrap() + 3;
    bytes[last_digit] ^= 1;
    fs::write(&segment, bytes).unwrap();
    let damaged = check("--data data --salvage new");
    assert!(stderr_of_failure(&damaged).contains("data is damaged in 1 place"), "{damaged:?}");
    assert!(said(&damaged).contains("0000000004.log is damaged at offset"), "{damaged:?}");
    let salvaged = check("--data new");
    assert!(salvaged.status.success(), "{salvaged:?}");
    assert_eq!(said(&salvaged), format!("{} messages are sound\n", count - 1));
}
