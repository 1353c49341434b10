//! Redis as it behaves in production: down, read-only, full, failing over, resharding, and behind TLS.

use std::assert_matches;
use std::sync::Arc;

use ackord::{Bus, Bytes, Delivery, Error, Subscription};
use ackord_test_servers::{Proxy, Redis, RedisCluster, RedisSentinel, free_port, output_of, program, redis_cli};
use tokio::sync::SetOnce;

use crate::certificates::Certificates;
use crate::world::{Link, Runs, World, eventually, ms};

/// One handler is running when the store fails, and more messages come while it does.
async fn pauses_and_resumes(url: String, mut set_failing: impl FnMut(bool)) {
    let (world, runs, gate) = (World::new(Link::Bundled), Runs::default(), Arc::new(SetOnce::new()));
    let bus = world.builder().dedup(url).await.unwrap();
    let (seen, wait) = (runs.clone(), gate.clone());
    let handler = async move |order: Delivery<Bytes>| {
        seen.note(&order);
        wait.wait().await;
        Ok(())
    };
    bus.subscribe(&world.queue).retry([]).handle(handler).await.unwrap();
    world.send(&bus, [0]).await;
    runs.reach(1).await;

    set_failing(true);
    gate.set(()).unwrap();
    eventually("the store fails", async || world.metric("ackord_store_errors_total") > 0).await;
    world.send(&bus, 0..100).await;
    let errors = world.metric("ackord_store_errors_total");
    eventually("it fails again", async || world.metric("ackord_store_errors_total") > errors + 1).await;
    assert_eq!((runs.len(), world.metric("ackord_deliveries_total done"), bus.is_ready()), (1, 0, false));

    set_failing(false);
    world.await_metric("ackord_deliveries_total done", 100).await;
    world.await_metric("ackord_duplicates_total", 1).await;
    runs.assert_each_once(0..100);
    assert_eq!((world.metric("ackord_consumer_nacks_total parked"), world.metric("ackord_lost_leases_total")), (0, 0));
    assert!(bus.is_ready());
    world.close_leaving(bus, 0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn consuming_pauses_while_redis_is_down() {
    let mut redis = Redis::start();
    pauses_and_resumes(redis.url(), |fails| if fails { redis.kill() } else { redis.restart() }).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn consuming_pauses_while_redis_is_silent() {
    let proxy = Proxy::to(Redis::shared().port());
    pauses_and_resumes(format!("redis://127.0.0.1:{}", proxy.port()), |fails| proxy.stall(fails)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn consuming_pauses_while_redis_is_read_only() {
    let (redis, nobody) = (Redis::start(), free_port().to_string());
    let set = |fails| {
        _ = redis_cli(
            redis.port(),
            &if fails { ["REPLICAOF", "127.0.0.1", &nobody] } else { ["REPLICAOF", "NO", "ONE"] },
        )
    };
    pauses_and_resumes(redis.url(), set).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn consuming_pauses_while_redis_is_full() {
    let redis = Redis::start();
    pauses_and_resumes(redis.url(), |fails| {
        _ = redis_cli(redis.port(), &["CONFIG", "SET", "maxmemory", if fails { "1" } else { "0" }])
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn consuming_pauses_while_too_few_replicas_take_the_writes() {
    let redis = Redis::start_with(&["--repl-diskless-sync-delay", "0"]);
    let mut replica = Redis::start_with(&["--replicaof", "127.0.0.1", &redis.port().to_string()]);
    pauses_and_resumes(format!("{}?wait_for_replicas=1", redis.url()), |fails| {
        if fails { replica.kill() } else { replica.restart() }
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn shutdown_does_not_wait_for_claims_that_cannot_be_made() {
    let (world, runs, mut redis) = (World::new(Link::Bundled), Runs::default(), Redis::start());
    let bus = world.builder().dedup(redis.url()).shutdown_grace(ms(3_600_000)).await.unwrap();
    bus.subscribe(&world.queue).retry([]).handle(runs.succeeding()).await.unwrap();
    redis.kill();
    world.send(&bus, 0..10).await;
    eventually("a claim has failed", async || world.metric("ackord_store_errors_total") > 0).await;
    world.close_leaving(bus, 10).await;
    assert_eq!(runs.len(), 0);
}

/// Marks from before `change` still stop copies after it, and new messages are handled during it.
async fn survives<Servers: Send + 'static>(url: String, change: impl FnOnce() -> Servers + Send + 'static) {
    let (world, runs) = (World::new(Link::Bundled), Runs::default());
    let bus = world.builder().dedup(url).await.unwrap();
    bus.subscribe(&world.queue).handle(runs.succeeding()).await.unwrap();
    world.send(&bus, 0..300).await;
    world.await_metric("ackord_deliveries_total done", 300).await;

    let (changing, mut sent) = (std::thread::spawn(change), 300);
    while !changing.is_finished() {
        world.send(&bus, sent..sent + 20).await;
        sent += 20;
        world.await_metric("ackord_deliveries_total done", sent).await;
    }
    let _servers = changing.join().unwrap();
    world.send(&bus, 0..sent + 100).await;
    world.await_metric("ackord_duplicates_total", sent).await;
    world.await_metric("ackord_deliveries_total done", sent + 100).await;
    runs.assert_each_once(0..sent + 100);
}

#[tokio::test(flavor = "multi_thread")]
async fn marks_survive_a_sentinel_failover() {
    let mut group = RedisSentinel::start();
    let url = format!("{}?wait_for_replicas=1", group.url());
    survives(url, move || {
        group.nodes[0].kill();
        let promoted = group.nodes[1].port().to_string();
        while !redis_cli(group.sentinel_ports()[0], &["SENTINEL", "GET-MASTER-ADDR-BY-NAME", RedisSentinel::PRIMARY])
            .contains(&promoted)
        {
            std::thread::sleep(ms(50));
        }
        // The sentinels make it a replica of the new primary, which the writes are waiting for.
        group.nodes[0].restart();
        group
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn marks_survive_a_cluster_resharding() {
    let cluster = RedisCluster::start(0);
    survives(cluster.url(), move || {
        let [from, to] = [0, 1].map(|index| redis_cli(cluster.nodes[index].port(), &["CLUSTER", "MYID"]));
        let mut reshard = program("redis-cli");
        reshard.args(["--cluster", "reshard", &format!("127.0.0.1:{}", cluster.nodes[0].port())]);
        output_of(reshard.args([
            "--cluster-from",
            &from,
            "--cluster-to",
            &to,
            "--cluster-slots",
            "600",
            "--cluster-yes",
        ]));
        cluster
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_redis_that_would_evict_is_refused_unless_allowed() {
    let (world, redis) =
        (World::new(Link::Bundled), Redis::start_with(&["--maxmemory", "100mb", "--maxmemory-policy", "volatile-lru"]));
    let Err(Error::Config(text)) = world.builder().dedup(redis.url()).await else { panic!("it was accepted") };
    assert!(["maxmemory-policy", "noeviction", "allow_eviction"].iter().all(|word| text.contains(word)), "{text}");

    let bus = world.builder().dedup(format!("{}?allow_eviction=true", redis.url())).await.unwrap();
    assert_eq!(bus.dedup().unwrap().report().await.unwrap().eviction.as_deref(), Some("volatile-lru"));
    assert_matches!(world.builder().dedup(format!("{}?allow_evicton=true", redis.url())).await, Err(Error::Config(_)));
}

#[tokio::test(flavor = "multi_thread")]
async fn tls_and_a_user_with_only_the_documented_rights_are_enough() {
    let (world, certificates, port) = (World::new(Link::Bundled), Certificates::new(), free_port().to_string());
    let [authority, certificate, key] = certificates.server_files();
    let tls = [
        "--tls-port",
        &port,
        "--tls-ca-cert-file",
        &authority,
        "--tls-cert-file",
        &certificate,
        "--tls-key-file",
        &key,
    ];
    let redis = Redis::start_with(&tls);
    let user = "ACL SETUSER shop on >p@ss ~ackord:* +set +get +pttl +del +eval +info +wait +select";
    assert_eq!(redis_cli(redis.port(), &user.split(' ').collect::<Vec<_>>()), "OK");

    let url = |password| format!("rediss://shop:{password}@127.0.0.1:{port}/2?{}", certificates.client_query());
    assert!(world.builder().dedup(url("wrong")).await.is_err());
    let (bus, runs): (Bus, _) = (world.builder().dedup(url("p%40ss")).await.unwrap(), Runs::default());
    let handler = runs.deciding(|order| if order.attempt() == 1 { Err("once".into()) } else { Ok(()) });
    bus.subscribe(Subscription::new(&world.queue)).retry([ms(10)]).shared_rate(1000).handle(handler).await.unwrap();
    world.send(&bus, ["a"]).await;
    world.await_metric("ackord_deliveries_total done", 1).await;
    assert_eq!(world.metric("ackord_store_errors_total"), 0);
}
