//! Outages, failover, logins, TLS and a broker that blocks publishers.

use std::assert_matches;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use ackord::broker::{Broker, Tls};
use ackord::dedup::{DedupStore, Entry, Step};
use ackord::{Bus, Error, Message, PublishErrorKind, Subscription};
use ackord_test_servers::{Proxy, RabbitMq, Redis, free_port};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

use crate::certificates::Certificates;
use crate::command::http;
use crate::world::{Link, Runs, World, accepted, await_depth, eventually, listening, ms, url};

on_each_broker!(
    consumers_come_back_after_ten_outages_and_are_not_ready_meanwhile,
    a_stall_ends_a_publish_and_readiness,
    a_consumer_that_the_broker_drops_in_silence_comes_back,
    with_an_outbox_a_service_starts_while_the_broker_is_down,
    nothing_is_sent_until_what_it_requires_has_been_declared,
    the_next_url_takes_over,
    publishes_that_a_cluster_loses_are_sent_again_in_order,
    a_node_that_connects_and_never_confirms_is_left,
    a_consume_call_that_a_cluster_loses_is_made_again_and_leaves_no_consumer_behind,
    a_wrong_login_is_a_clear_error_without_the_password,
);

async fn consumers_come_back_after_ten_outages_and_are_not_ready_meanwhile(world: World) {
    let (proxy, runs) = (Proxy::to(world.port()), Runs::default());
    let bus =
        Bus::connect(url(proxy.port())).dedup(Redis::shared().url()).outbox(world.sqlite("outbox")).await.unwrap();
    bus.subscribe(&world.queue).retry([]).handle(runs.succeeding()).await.unwrap();
    for round in 0..10 {
        eventually("it is ready", async || bus.is_ready()).await;
        let before = bus.publish_all((0..50).map(|id| world.message(round * 100 + id)));
        accepted(tokio::join!(before, async { (proxy.refuse(true), proxy.cut()) }).0);
        eventually("it is not ready", async || !bus.is_ready()).await;
        world.send(&bus, round * 100 + 50..round * 100 + 100).await;
        proxy.refuse(false);
    }
    world.await_metric("ackord_deliveries_total done", 1000).await;
    runs.assert_each_once(0..1000);
}

/// A proxy that lets `meddle` change or delay each read from a client.
async fn meddling_proxy<F>(broker: u16, meddle: impl Fn(Vec<u8>) -> F + Clone + Send + 'static) -> u16
where
    F: Future<Output = Vec<u8>> + Send,
{
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let meddle = meddle.clone();
            tokio::spawn(async move {
                let (mut from_broker, mut to_broker) = TcpStream::connect(("127.0.0.1", broker)).await?.into_split();
                let ((mut from_client, mut to_client), mut buffer) = (client.into_split(), vec![0; 8192]);
                tokio::spawn(async move { tokio::io::copy(&mut from_broker, &mut to_client).await });
                while let length @ 1.. = from_client.read(&mut buffer).await? {
                    let meddled = meddle(buffer[..length].into());
                    to_broker.write_all(&meddled.await).await?;
                }
                std::io::Result::Ok(())
            });
        }
    });
    port
}

/// Hides from the broker that a client can be told of a cancelled consumer.
async fn without_cancel_notices(mut bytes: Vec<u8>) -> Vec<u8> {
    if let Some(at) = bytes.windows(13).position(|bytes| bytes == b"cancel_notify") {
        bytes[at] = b'x';
    }
    bytes
}

async fn a_consumer_that_the_broker_drops_in_silence_comes_back(world: World) {
    let (port, runs) = (meddling_proxy(world.port(), without_cancel_notices).await, Runs::default());
    let bus = Bus::connect(url(port)).dedup(Redis::shared().url()).await.unwrap();
    bus.subscribe(&world.queue).retry([]).handle(runs.succeeding()).await.unwrap();
    world.bus().await.delete_queue(&world.queue).await.unwrap();
    world.send(&world.builder().require(Subscription::new(&world.queue)).await.unwrap(), ["after"]).await;
    runs.reach(1).await;
}

async fn a_stall_ends_a_publish_and_readiness(world: World) {
    let (proxy, runs) = (Proxy::to(world.port()), Runs::default());
    let bus = Bus::connect(format!("{}?heartbeat=2", url(proxy.port()))).dedup(Redis::shared().url());
    let bus = bus.confirm_timeout(ms(2000)).await.unwrap();
    bus.subscribe(&world.queue).retry([]).handle(runs.succeeding()).await.unwrap();
    proxy.stall(true);
    let error = bus.publish(world.message("a")).await.unwrap_err();
    assert_eq!(error.kind(), PublishErrorKind::Unknown);
    eventually("it is not ready", async || !bus.is_ready()).await;
    eventually("the broker has dropped the silent consumer", async || {
        world.bus().await.queue(&world.queue).await.unwrap().unwrap().consumers == 0
    })
    .await;

    proxy.stall(false);
    eventually("it is ready", async || bus.is_ready()).await;
    accepted(bus.publish_all([error.into_message(), world.message("b")]).await);
    world.await_metric("ackord_deliveries_total done", 2).await;
    runs.assert_each_once(["a", "b"]);
}

async fn with_an_outbox_a_service_starts_while_the_broker_is_down(world: World) {
    let (proxy, runs) = (Proxy::to(world.port()), Runs::default());
    proxy.refuse(true);
    let builder = || Bus::connect(url(proxy.port())).dedup(Redis::shared().url());
    assert_matches!(builder().await, Err(Error::Unreachable { .. }));

    // Its whole allowance is one attempt, so an outage that spent any would park the rows.
    let with_outbox = || builder().outbox(world.sqlite("outbox")).park_after(ms(0));
    let first = with_outbox().await.unwrap();
    assert!(
        accepted(first.publish_all((0..100).map(|id| world.message(id))).await).iter().all(|sent| sent.is_stored())
    );
    first.close().await.unwrap();

    let bus = with_outbox().await.unwrap();
    bus.subscribe(&world.queue).retry([]).handle(runs.succeeding()).await.unwrap();
    assert!(!bus.is_ready());
    assert!(bus.outbox().unwrap().list(0, 1000, None).await.unwrap().iter().all(|row| row.attempts == 0));
    proxy.refuse(false);
    world.await_metric("ackord_deliveries_total done", 100).await;
    runs.assert_each_once(0..100);
}

async fn nothing_is_sent_until_what_it_requires_has_been_declared(world: World) {
    let (proxy, stock) = (Proxy::to(world.port()), world.name("stock"));
    let operator = world.builder().require(Subscription::new(&stock).ordered()).await.unwrap();
    operator.close().await.unwrap();
    proxy.refuse(true);
    let bus = Bus::connect(url(proxy.port())).outbox(world.sqlite("outbox"));
    let bus = bus.require(Subscription::new(&world.queue)).require(Subscription::new(&stock)).await.unwrap();
    world.send(&bus, ["a"]).await;
    proxy.refuse(false);

    let operator = world.bus().await;
    for _ in 0..2 {
        eventually("it has tried to declare", async || operator.queue(&world.queue).await.unwrap().is_some()).await;
        assert!(!bus.is_ready());
        operator.delete_queue(&world.queue).await.unwrap();
    }
    operator.delete_queue(&stock).await.unwrap();
    await_depth(&operator, &world.queue, 1).await;
}

async fn the_next_url_takes_over(world: World) {
    let [first, second] = [Proxy::to(world.port()), Proxy::to(world.port())];
    let urls = [free_port(), first.port(), second.port()].map(url).join(", ");
    let bus = Bus::connect(urls).require(Subscription::new(&world.queue)).await.unwrap();
    world.send(&bus, ["a"]).await;
    first.refuse(true);
    first.cut();
    eventually("a publish goes through the other", async || bus.publish(world.message("b")).await.is_ok()).await;
    await_depth(&bus, &world.queue, 2).await;
}

const BASIC_CONSUME: [u8; 4] = [0, 60, 0, 20];
const BASIC_PUBLISH: [u8; 4] = [0, 60, 0, 40];

/// A node at which the reads that start with `method`, counted from 0, each wait for a pass if they are among `held`.
async fn node_that_holds(world: &World, method: [u8; 4], held: Range<usize>) -> (String, Arc<Semaphore>) {
    let (passes, seen) = (Arc::new(Semaphore::new(0)), Arc::new(AtomicUsize::new(0)));
    let gate = passes.clone();
    let hold = move |bytes: Vec<u8>| {
        let is_held = bytes.get(7..11) == Some(&method) && held.contains(&seen.fetch_add(1, Ordering::SeqCst));
        let gate = gate.clone();
        async move {
            if is_held {
                gate.acquire().await.unwrap().forget();
            }
            bytes
        }
    };
    (format!("{}?heartbeat=3600", url(meddling_proxy(world.port(), hold).await)), passes)
}

async fn publishes_that_a_cluster_loses_are_sent_again_in_order(world: World) {
    let ((node, _), runs) = (node_that_holds(&world, BASIC_PUBLISH, 0..1).await, Runs::default());
    let bus = Bus::connect(format!("{node},{node}")).confirm_timeout(ms(60_000));
    let bus = bus.require(Subscription::new(&world.queue)).await.unwrap();
    world.send(&bus, 0..100).await;

    let reader = world.bus().await;
    reader.subscribe(&world.queue).concurrency(1).retry([]).handle(runs.succeeding()).await.unwrap();
    runs.reach(100).await;
    assert_eq!(runs.ids(), (0..100).map(|id| id.to_string()).collect::<Vec<_>>());
}

async fn a_node_that_connects_and_never_confirms_is_left(world: World) {
    let (node, _) = node_that_holds(&world, BASIC_PUBLISH, 0..usize::MAX).await;
    let bus = Bus::connect(format!("{node},{}", world.url())).confirm_timeout(ms(1000));
    let bus = bus.require(Subscription::new(&world.queue)).await.unwrap();
    eventually("a publish goes through the other", async || bus.publish(world.message("a")).await.is_ok()).await;
}

async fn a_consume_call_that_a_cluster_loses_is_made_again_and_leaves_no_consumer_behind(world: World) {
    let ((node, passes), runs) = (node_that_holds(&world, BASIC_CONSUME, 1..2).await, Runs::default());
    let bus = Bus::connect(format!("{node},{node}")).dedup(Redis::shared().url()).await.unwrap();
    bus.subscribe(&world.queue).retry([]).handle(runs.succeeding()).await.unwrap();
    bus.delete_queue(&world.queue).await.unwrap();
    world.await_metric("ackord_consumer_reconnects_total", 1).await;

    passes.add_permits(1);
    eventually("the lost call has gone on", async || passes.available_permits() == 0).await;
    world.send(&bus, 0..100).await;
    runs.reach(100).await;
    runs.assert_each_once(0..100);
}

async fn a_wrong_login_is_a_clear_error_without_the_password(world: World) {
    let port = world.port();
    for url in [format!("amqp://guest:s3cret@127.0.0.1:{port}"), format!("{}/no-such-host", world.url())] {
        let error = Bus::connect(url).outbox(world.sqlite("outbox")).await.unwrap_err();
        assert_matches!(error, Error::Login { .. });
        assert!(!format!("{error:?}").contains("s3cret"));
    }
    Bus::connect(format!("{}/", world.url())).await.unwrap();
    Bus::connect(format!("{}/%2f", world.url().replace("amqp", "AMQP"))).await.unwrap();
}

#[tokio::test]
async fn no_error_about_a_url_quotes_its_password() {
    let port = free_port();
    let logins = [
        "user:s3cret@127.0.0.1:PORT",
        "user:s3cret/x@127.0.0.1",
        "user:12#s3cret@127.0.0.1",
        "user:s3cret@127.0.0.1:port",
    ];
    for login in logins.map(|login| login.replace("PORT", &port.to_string())) {
        for scheme in ["amqp://", "redis://", "redis+cluster://", "redis+sentinel://", "postgres://", "http://", ""] {
            let url = format!("{scheme}{login}");
            let errors = [Bus::connect(&url).await.err(), ackord::dedup::Dedup::open(&url).await.err()];
            assert!(
                errors.iter().all(|error| error.is_some() && !format!("{error:?}").contains("s3cret")),
                "{errors:?}"
            );
        }
    }
}

/// Publishes end and acks flow while `block(true)` holds, and the outbox drains afterwards.
async fn check_blocking(world: &World, url: &str, mut block: impl AsyncFnMut(bool)) {
    let builder = || Bus::connect(url).dedup(Redis::shared().url()).confirm_timeout(ms(1500));
    let filler = builder().confirm_timeout(ms(60_000)).require(Subscription::new(&world.queue)).await.unwrap();
    world.send(&filler, 0..200).await;
    block(true).await;

    let (bare, bus) =
        (builder().await.unwrap(), builder().outbox(world.sqlite("outbox")).park_after(ms(0)).await.unwrap());
    // A broker blocks a connection only once it publishes, and that first message may still get through.
    eventually("a publish is held up", async || bare.publish(world.message(0)).await.is_err()).await;
    let error = bare.publish(world.message(0)).await.unwrap_err();
    assert!(error.kind() == PublishErrorKind::Unknown && error.to_string().contains("blocks publishers"), "{error}");
    bare.close().await.unwrap();
    eventually("a publish is stored", async || bus.publish(world.message(0)).await.unwrap().is_stored()).await;
    world.send(&bus, 200..250).await;
    assert!(!bus.is_ready());

    let runs = Runs::default();
    bus.subscribe(&world.queue).retry([]).handle(runs.succeeding()).await.unwrap();
    runs.reach(200).await;
    block(false).await;
    world.await_metric("ackord_deliveries_total done", 250).await;
    runs.assert_each_once(0..250);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bundled_broker_that_blocks_publishers_loses_nothing() {
    let (world, folder) = (World::new(Link::InProcess), TempDir::new().unwrap());
    let mut config = listening(&folder);
    let mut broker = Some(Broker::start(config.clone()).unwrap());
    config.amqp = broker.as_ref().unwrap().amqp_address();
    check_blocking(&world, &url(config.amqp.unwrap().port()), async |blocks| {
        broker.take().unwrap().stop().unwrap();
        config.min_free_disk_bytes = if blocks { u64::MAX / 2 } else { 0 };
        broker = Some(Broker::start(config.clone()).unwrap());
    })
    .await;
}

/// One server of its own serves all that needs special settings, since it takes seconds to start.
#[tokio::test(flavor = "multi_thread")]
async fn rabbitmq_with_tls_virtual_hosts_and_an_alarm() {
    let (world, certificates, port) = (World::new(Link::InProcess), Certificates::new(), free_port());
    let [authority, certificate, key] = certificates.server_files();
    let rabbit = RabbitMq::start_with(&format!(
        "listeners.ssl.default = 127.0.0.1:{port}\nssl_options.cacertfile = {authority}\nssl_options.certfile = {certificate}\n\
         ssl_options.keyfile = {key}\nssl_options.verify = verify_peer\nssl_options.fail_if_no_peer_cert = true\n\
         default_vhost = shop/eu\n"
    ));
    eventually("the TLS port is open", async || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok()).await;
    let secure = format!("amqps://guest:guest@127.0.0.1:{port}/shop%2feu");
    assert!(Bus::connect(&secure).await.is_err(), "an unknown authority was trusted");
    assert!(
        Bus::connect(format!("{secure}?cacertfile={authority}")).await.is_err(),
        "no client certificate was needed"
    );
    let secure = format!("{secure}?{}", certificates.client_query());
    let bus = Bus::connect(&secure).require(Subscription::new("over-tls")).await.unwrap();
    bus.publish(Message::to_queue("over-tls", vec![7; 1 << 20])).await.unwrap();

    let set_watermark =
        async |blocks| _ = rabbit.ctl(&["set_vm_memory_high_watermark", if blocks { "0" } else { "0.6" }]);
    check_blocking(&world, &format!("{}/shop%2feu", url(rabbit.port())), set_watermark).await;
}

#[tokio::test]
async fn a_plain_url_for_a_tls_port_is_told_of_amqps() {
    let (folder, certificates) = (TempDir::new().unwrap(), Certificates::new());
    let ([_, certificate, key], mut config) = (certificates.server_files(), listening(&folder));
    config.tls = Some(Tls { certificate: certificate.into(), key: key.into() });
    let broker = Broker::start(config).unwrap();
    let error = Bus::connect(url(broker.amqp_address().unwrap().port())).await.unwrap_err();
    assert!(format!("{error:?}").contains("amqps://"), "{error:?}");
}

struct PanickingStore;

#[ackord::async_trait]
impl DedupStore for PanickingStore {
    async fn apply(&self, _: &str, _: &[Step]) -> Result<Vec<Option<Entry>>, Error> {
        panic!("a bug in the store")
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_panic_in_a_task_of_the_bus_ends_readiness_liveness_and_the_run() {
    let (world, port) = (World::new(Link::Bundled), ackord::telemetry::serve("127.0.0.1:0").await.unwrap().port());
    let bus = world.builder().dedup(Arc::new(PanickingStore)).shutdown_grace(ms(100)).await.unwrap();
    bus.subscribe(&world.queue).handle(Runs::default().succeeding()).await.unwrap();
    assert!(bus.is_ready() && http(port, "/live").contains("200 OK"));
    world.send(&bus, ["a"]).await;
    eventually("it is not ready", async || !bus.is_ready()).await;
    eventually("it is not live", async || http(port, "/live").contains("503")).await;
    let error = bus.run_until(std::future::pending::<()>()).await.unwrap_err();
    assert!(format!("{error:?}").contains("a bug in the store"), "{error:?}");
    await_depth(&world.bus().await, &world.queue, 1).await;
}
