//! The contract of a dedup store, on every implementation.

use std::sync::Arc;
use std::time::Duration;

use ackord::dedup::{Action, DedupStore, Entry, Progress, Step};
use ackord::testing::MemoryDedup;
use ackord::{Bus, Bytes, DedupSource};
use ackord_test_servers::{Postgres, Redis, RedisCluster, RedisSentinel};
use futures_util::future::join_all;

use crate::world::{Link, Runs, World, eventually, ms, unique};

const HOUR: Duration = Duration::from_secs(3600);

#[tokio::test(flavor = "multi_thread")]
async fn memory() {
    let store = Arc::new(MemoryDedup::default());
    keeps_the_contract(|| store.clone().into()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn redis() {
    keeps_the_contract(|| Redis::shared().url().into()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn redis_sentinel() {
    let group = RedisSentinel::start();
    keeps_the_contract(|| format!("{}/3", group.url()).into()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn redis_cluster() {
    let cluster = RedisCluster::start(0);
    keeps_the_contract(|| cluster.url().into()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn sqlite() {
    let world = World::new(Link::InProcess);
    keeps_the_contract(|| world.sqlite("marks").into()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn postgres() {
    let url = Postgres::shared().new_database();
    keeps_the_contract(|| url.clone().into()).await;
}

/// Three replicas start together, each with its own connection to the store.
async fn keeps_the_contract(source: impl Fn() -> DedupSource) {
    let world = World::new(Link::Bundled);
    let buses = join_all((0..3).map(|_| world.builder().dedup(source()).into_future())).await;
    let buses: Vec<_> = buses.into_iter().map(Result::unwrap).collect();
    let stores: Vec<_> = buses.iter().map(|bus| bus.dedup().unwrap().store().clone()).collect();
    each_action_writes_only_when_it_should(&*stores[0]).await;
    values_expire(&*stores[0]).await;
    one_of_many_racing_claims_wins(&stores).await;
    replicas_handle_each_message_once(&world, &buses).await;
}

async fn apply(store: &dyn DedupStore, key: &str, actions: impl IntoIterator<Item = Action>) -> Vec<Option<Entry>> {
    let steps: Vec<_> = actions.into_iter().map(|action| Step { key: key.into(), action }).collect();
    store.apply("contract", &steps).await.unwrap()
}

fn swap(expected: &'static str, at_most: Duration, value: &'static str, keep: Duration) -> Action {
    Action::Swap { expected: expected.into(), at_most, value: value.into(), keep }
}

async fn each_action_writes_only_when_it_should(store: &dyn DedupStore) {
    let binary = Bytes::from_static(b"1::\0\xff\r\n");
    let script: [(Action, Option<Bytes>); 13] = [
        (Action::Read, None),
        (swap("", HOUR, "never", HOUR), None),
        (Action::Claim { value: "a".into(), keep: HOUR }, None),
        (Action::Claim { value: "b".into(), keep: HOUR }, Some("a".into())),
        (swap("b", HOUR, "wrong owner", HOUR), Some("a".into())),
        (swap("a", HOUR / 2, "too early", HOUR), Some("a".into())),
        (swap("a", HOUR, "c", HOUR), Some("a".into())),
        (swap("c", HOUR, "", Duration::ZERO), Some("c".into())),
        (Action::Read, None),
        (Action::Put { value: "d".into(), keep: HOUR }, None),
        (Action::Put { value: binary.clone(), keep: HOUR * 2 + ms(1) }, Some("d".into())),
        (Action::Read, Some(binary.clone())),
        (Action::Read, Some(binary)),
    ];
    let (actions, expected): (Vec<_>, Vec<_>) = script.into_iter().unzip();
    let together = apply(store, &unique("ackord:'{\"é}%:"), actions.clone()).await;
    let (key, mut one_by_one) = (unique("ackord:"), Vec::new());
    for action in actions {
        one_by_one.extend(apply(store, &key, [action]).await);
    }
    for found in [together, one_by_one] {
        assert!((HOUR..=HOUR * 2 + ms(1)).contains(&found[12].as_ref().unwrap().remaining.unwrap()));
        assert_eq!(found.into_iter().map(|entry| entry.map(|entry| entry.value)).collect::<Vec<_>>(), expected);
    }
}

async fn values_expire(store: &dyn DedupStore) {
    let key = unique("ackord:");
    apply(store, &key, [Action::Put { value: "1".into(), keep: ms(100) }]).await;
    let claim = Action::Claim { value: "0".into(), keep: HOUR };
    eventually("the key can be claimed again", async || apply(store, &key, [claim.clone()]).await == [None]).await;
}

async fn one_of_many_racing_claims_wins(stores: &[Arc<dyn DedupStore>]) {
    let keys: Vec<Arc<str>> = (0..1000).map(|_| unique("ackord:").into()).collect();
    let race = async |store: &Arc<dyn DedupStore>| {
        let mut keys = keys.clone();
        fastrand::shuffle(&mut keys);
        let claim = |key| Step { key, action: Action::Claim { value: "0".into(), keep: HOUR } };
        let steps: Vec<_> = keys.into_iter().map(claim).collect();
        let found = join_all(steps.chunks(100).map(|steps| store.apply("contract", steps))).await;
        found.into_iter().flat_map(Result::unwrap).filter(Option::is_none).count()
    };
    assert_eq!(join_all(stores.iter().map(race)).await.iter().sum::<usize>(), keys.len());
}

async fn replicas_handle_each_message_once(world: &World, buses: &[Bus]) {
    let runs = Runs::default();
    for bus in buses {
        let handler =
            runs.deciding(|order| if order.id() == "7" && order.attempt() == 1 { Err("once".into()) } else { Ok(()) });
        bus.subscribe(&world.queue).retry([ms(10)]).handle(handler).await.unwrap();
    }
    world.send(&buses[0], (0..300).flat_map(|id| [id; 3])).await;
    world.await_metric("ackord_duplicates_total", 600).await;
    runs.assert_each_once((0..300).chain([7]));

    let dedup = buses[0].dedup().unwrap();
    assert_eq!(dedup.trace(&world.queue, "7").await.unwrap().unwrap().progress, Progress::Done);
    assert_eq!(dedup.trace(&world.queue, "unseen").await.unwrap(), None);
}
