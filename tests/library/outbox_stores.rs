//! The contract of an outbox store, on every implementation.

use std::sync::Arc;
use std::time::Duration;

use ackord::OutboxSource;
use ackord::outbox::RowState::{self, Behind, Parked, Ready, Retrying, Scheduled};
use ackord::outbox::{NewRow, OutboxStore, ROWS_PER_KEY, Setback, Settlement};
use ackord::sqlx::PgPool;
use ackord::testing::MemoryOutbox;
use ackord_test_servers::Postgres;
use futures_util::future::join_all;

use crate::world::{Link, World, eventually, ms};

const HOUR: Duration = Duration::from_secs(3600);

#[tokio::test(flavor = "multi_thread")]
async fn memory() {
    let store = Arc::new(MemoryOutbox::default());
    keeps_the_contract(|| store.clone().into()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn sqlite() {
    let world = World::new(Link::InProcess);
    keeps_the_contract(|| world.sqlite("outbox").into()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn postgres() {
    let url = Postgres::shared().new_database();
    keeps_the_contract(|| url.clone().into()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_row_that_commits_below_a_backlog_comes_before_those_added_after_it() {
    let (world, pool) = (World::new(Link::Bundled), PgPool::connect(&Postgres::shared().new_database()).await.unwrap());
    let bus = world.builder().outbox(pool.clone()).without_relay().await.unwrap();
    let store = &**bus.outbox().unwrap().store();
    let add = async || store.insert(&vec![row("", None, Ready, Duration::ZERO); 20]).await.unwrap();
    let take = async || {
        let sent: Vec<_> = store.ready(&[], 7, 1 << 20).await.unwrap().iter().map(|row| row.number).collect();
        settle(store, Settlement { sent: sent.clone(), ..Default::default() }).await;
        sent
    };
    let mut late = pool.begin().await.unwrap();
    bus.publish_in(&mut late, world.message("late")).await.unwrap();
    add().await;
    let mut taken = take().await;
    late.commit().await.unwrap();
    add().await;
    while store.outlook().await.unwrap().ready {
        taken.extend(take().await);
    }
    let place = |number| taken.iter().position(|taken| *taken == number).unwrap();
    assert!(taken.len() == 41 && place(1) < place(22), "{taken:?}");
}

async fn keeps_the_contract(source: impl Fn() -> OutboxSource) {
    let world = World::new(Link::Bundled);
    let replicas = join_all((0..6).map(|_| world.builder().outbox(source()).without_relay().into_future())).await;
    let replicas: Vec<_> = replicas.into_iter().map(Result::unwrap).collect();
    let store = &**replicas[0].outbox().unwrap().store();
    rows_come_in_order_within_both_limits(store).await;
    one_relay_has_the_hold_and_only_it_settles(store).await;
    only_the_sent_rows_go_from_among_long_runs(store).await;
    a_held_key_is_reported_and_advances_a_page_at_a_time(store).await;
    a_row_that_is_set_free_comes_before_the_rest_of_a_backlog(store).await;
    scheduled_rows_come_due_or_are_cancelled(store).await;
}

fn row(id: impl ToString, key: Option<&str>, state: RowState, wait: Duration) -> NewRow {
    let (id, ordering_key) = (id.to_string(), key.map(Into::into));
    NewRow { content: format!("{id:>10}").into(), id, ordering_key, state, wait, attempts: 0, error: None }
}

async fn numbers(store: &dyn OutboxStore) -> Vec<i64> {
    store.list(0, 1000, None).await.unwrap().iter().map(|row| row.number).collect()
}

async fn states(store: &dyn OutboxStore) -> Vec<RowState> {
    store.list(0, 1000, None).await.unwrap().iter().map(|row| row.state).collect()
}

async fn settle(store: &dyn OutboxStore, settlement: Settlement) {
    assert!(
        store.hold("relay", HOUR).await.unwrap() && store.settle("relay", Duration::ZERO, &settlement).await.unwrap()
    );
}

async fn clear(store: &dyn OutboxStore) {
    store.discard(&numbers(store).await).await.unwrap();
    let outlook = store.outlook().await.unwrap();
    assert_eq!((outlook.ready, outlook.next_due, store.backlog().await.unwrap()), (false, None, Default::default()));
}

async fn rows_come_in_order_within_both_limits(store: &dyn OutboxStore) {
    let rows: Vec<_> = (0..150).map(|id| row(id, None, Ready, Duration::ZERO)).collect();
    store.insert(&rows).await.unwrap();
    assert!(store.outlook().await.unwrap().ready);
    let contents = async |limit, bytes| {
        store.ready(&[], limit, bytes).await.unwrap().into_iter().map(|row| row.content).collect::<Vec<_>>()
    };
    assert_eq!(contents(1000, 1 << 20).await, rows.iter().map(|row| row.content.clone()).collect::<Vec<_>>());
    assert_eq!(
        [contents(7, 1 << 20).await.len(), contents(1000, 35).await.len(), contents(1000, 1).await.len()],
        [7, 3, 1]
    );

    let before = numbers(store).await;
    assert_eq!(
        store.list(before[9], 2, None).await.unwrap().iter().map(|row| &*row.id).collect::<Vec<_>>(),
        ["10", "11"]
    );
    let rest = store.ready(&[before[0], before[2]], 3, 1 << 20).await.unwrap();
    assert_eq!(rest.iter().map(|row| row.number).collect::<Vec<_>>(), [before[1], before[3], before[4]]);
    assert_eq!(store.list(0, 10, Some("77")).await.unwrap()[0].number, before[77]);
    clear(store).await;
    store.insert(&rows[..1]).await.unwrap();
    assert!(numbers(store).await[0] > before[149], "a number was used again");
    clear(store).await;
}

async fn one_relay_has_the_hold_and_only_it_settles(store: &dyn OutboxStore) {
    store.insert(&[row("a", None, Ready, Duration::ZERO)]).await.unwrap();
    let settlement = Settlement { sent: numbers(store).await, ..Default::default() };
    assert!(store.hold("first", HOUR).await.unwrap() && !store.hold("second", HOUR).await.unwrap());
    assert!(store.hold("first", ms(50)).await.unwrap());
    eventually("the hold lapses", async || store.hold("second", HOUR).await.unwrap()).await;

    assert!(!store.settle("first", HOUR, &settlement).await.unwrap());
    assert_eq!(states(store).await, [Ready]);
    assert!(store.settle("second", Duration::ZERO, &settlement).await.unwrap());
    assert_eq!(states(store).await, []);
}

async fn only_the_sent_rows_go_from_among_long_runs(store: &dyn OutboxStore) {
    store.insert(&(0..900).map(|id| row(id, None, Ready, Duration::ZERO)).collect::<Vec<_>>()).await.unwrap();
    let mut sent = numbers(store).await;
    let kept = [0, 400, 403, 899].map(|index| sent[index]);
    sent.retain(|number| !kept.contains(number));
    fastrand::Rng::with_seed(1).shuffle(&mut sent);
    settle(store, Settlement { sent, ..Default::default() }).await;
    assert_eq!(numbers(store).await, kept);
    clear(store).await;
}

async fn a_held_key_is_reported_and_advances_a_page_at_a_time(store: &dyn OutboxStore) {
    let key = "k'\"\\é";
    store
        .insert(&(0..ROWS_PER_KEY + 3).map(|id| row(id, Some(key), Ready, Duration::ZERO)).collect::<Vec<_>>())
        .await
        .unwrap();
    let all = numbers(store).await;
    let fail = |wait| vec![Setback { number: all[0], attempts: 2, error: "it's \"bad\"".into(), wait }];
    settle(
        store,
        Settlement {
            setbacks: fail(Some(HOUR)),
            behind: all[1..].into(),
            keys: vec![key.into()],
            ..Default::default()
        },
    )
    .await;
    assert_eq!(states(store).await[..3], [Retrying, Behind, Behind]);
    let first = store.list(0, 1, None).await.unwrap().remove(0);
    assert_eq!((first.attempts, first.error.as_deref(), first.wait > HOUR / 2), (2, Some("it's \"bad\""), true));

    store
        .insert(&[row("fresh", Some(key), Ready, Duration::ZERO), row("other", Some("other"), Ready, Duration::ZERO)])
        .await
        .unwrap();
    let held =
        async || store.ready(&[], 10, 1 << 20).await.unwrap().iter().map(|row| row.first_held).collect::<Vec<_>>();
    assert_eq!(held().await, [Some(all[0]), None]);

    settle(store, Settlement { setbacks: fail(None), ..Default::default() }).await;
    assert_eq!((states(store).await[0], store.backlog().await.unwrap().parked), (Parked, 1));
    assert_eq!(store.retry(&all).await.unwrap(), 1);
    assert_eq!(held().await, [Some(all[1]), Some(all[1]), None]);

    assert_eq!(store.discard(&all[..1]).await.unwrap(), 1);
    assert_eq!(states(store).await, [vec![Ready; ROWS_PER_KEY], vec![Behind, Behind, Ready, Ready]].concat());
    settle(store, Settlement { sent: all[..=ROWS_PER_KEY].into(), keys: vec![key.into()], ..Default::default() }).await;
    assert_eq!(states(store).await, [Ready; 4]);
    clear(store).await;
}

async fn a_row_that_is_set_free_comes_before_the_rest_of_a_backlog(store: &dyn OutboxStore) {
    store.insert(&(0..100).map(|id| row(id, Some("k"), Ready, Duration::ZERO)).collect::<Vec<_>>()).await.unwrap();
    let parked = numbers(store).await[0];
    let setbacks = vec![Setback { number: parked, attempts: 1, error: "bad".into(), wait: None }];
    settle(store, Settlement { setbacks, ..Default::default() }).await;
    assert_eq!(store.ready(&[], 5, 1 << 20).await.unwrap()[0].first_held, Some(parked));
    store.retry(&[parked]).await.unwrap();
    assert_eq!(store.ready(&[], 5, 1 << 20).await.unwrap()[0].number, parked);
    clear(store).await;
}

async fn scheduled_rows_come_due_or_are_cancelled(store: &dyn OutboxStore) {
    let rows = [
        row("late", Some("k"), Scheduled, HOUR),
        row("soon", None, Scheduled, ms(50)),
        row("again", None, Retrying, ms(50)),
    ];
    store.insert(&rows).await.unwrap();
    assert!(!store.outlook().await.unwrap().ready);
    eventually("two are due", async || {
        store.promote(10).await.is_ok() && states(store).await == [Scheduled, Ready, Ready]
    })
    .await;
    assert!(store.outlook().await.unwrap().next_due.unwrap() > HOUR / 2);

    store.insert(&[row("now", Some("k"), Ready, Duration::ZERO)]).await.unwrap();
    assert!(
        store.ready(&[], 10, 1 << 20).await.unwrap().iter().all(|row| row.first_held.is_none()),
        "a scheduled row holds its key"
    );
    assert_eq!(
        [store.cancel("soon").await.unwrap(), store.cancel("late").await.unwrap(), store.cancel("late").await.unwrap()],
        [false, true, false]
    );
    assert!(store.backlog().await.unwrap().oldest >= ms(45));
    clear(store).await;
}
