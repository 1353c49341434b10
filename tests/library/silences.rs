//! Consumers that RabbitMQ keeps attached and serves no more.

use ackord::{Bus, Failure, Message, Subscription};
use ackord_test_servers::{RabbitMq, Redis};
use lapin::options::QueueDeclareOptions;
use lapin::types::{AMQPValue, FieldTable};
use lapin::{Channel, Connection};

use crate::world::{Link, Runs, World, eventually, ms};

async fn operator(node: &RabbitMq) -> (Connection, Channel) {
    let connection = Connection::connect(&node.url(), Default::default()).await.unwrap();
    let channel = connection.create_channel().await.unwrap();
    (connection, channel)
}

#[tokio::test(flavor = "multi_thread")]
async fn on_rabbitmq_3_a_queue_that_is_deleted_and_made_again_at_once_is_still_consumed() {
    let (world, runs) = (World::new(Link::InProcess), Runs::default());
    let rabbit = RabbitMq::start_version_3(world.folder.path(), "");
    let (_connection, operator) = operator(&rabbit).await;
    let mut quorum = FieldTable::default();
    quorum.insert("x-queue-type".into(), AMQPValue::LongString("quorum".into()));
    let declare =
        || operator.queue_declare(world.queue.as_str().into(), QueueDeclareOptions::durable(), quorum.clone());
    declare().await.unwrap();
    let bus = Bus::connect(rabbit.url()).dedup(Redis::shared().url()).await.unwrap();
    bus.subscribe(&world.queue).existing_queue().retry([]).handle(runs.succeeding()).await.unwrap();

    for round in 1..=10 {
        world.send(&bus, [round]).await;
        runs.reach(round).await;
        operator.queue_delete(world.queue.as_str().into(), Default::default()).await.unwrap();
        declare().await.unwrap();
    }
    runs.assert_each_once(1..=10);
    assert_eq!(rabbit.log().matches("channel exception precondition_failed").count(), 1, "{}", rabbit.log());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_consumer_leaves_a_node_whose_replica_is_down() {
    let (world, runs) = (World::new(Link::InProcess), Runs::default());
    let nodes = RabbitMq::start_cluster(&["a", "b", "c"].map(|node| world.folder.path().join(node)), "");
    let publisher = Bus::connect(nodes[2].url()).require(Subscription::new(&world.queue).ordered()).await.unwrap();
    let stop = |queue: &str| format!("ok = ra:stop_server(quorum_queues, {{'%2F_{queue}', node()}}).");
    nodes[0].ctl(&["eval", &stop(&world.queue)]);
    world.send(&publisher, 0..100).await;

    let urls = nodes.iter().map(RabbitMq::url).collect::<Vec<_>>().join(",");
    let bus = Bus::connect(&urls).dedup(Redis::shared().url()).await.unwrap();
    bus.subscribe(&world.queue).ordered().handle(runs.succeeding()).await.unwrap();
    runs.reach(100).await;
    assert_eq!(runs.ids(), (0..100).map(|id| id.to_string()).collect::<Vec<_>>());
    assert_eq!(runs.attempts(), [(1, false); 100]);

    // This replica goes down later, while its consumer has a message that waits for a retry.
    let (queue, runs) = (world.name("retrying"), Runs::default());
    let publisher = Bus::connect(nodes[2].url()).require(Subscription::new(&queue).ordered()).await.unwrap();
    let bus = Bus::connect(&urls).dedup(Redis::shared().url()).await.unwrap();
    let send =
        async |id: &str| publisher.publish(Message::to_queue(&queue, "").with_id(id).with_ordering_key(id)).await;
    send("failing").await.unwrap();
    let handler = runs.deciding(|order| if order.id() == "failing" { Err(Failure::retry("no")) } else { Ok(()) });
    bus.subscribe(&queue).ordered().retry([ms(3_600_000)]).handle(handler).await.unwrap();
    runs.reach(1).await;
    nodes[0].ctl(&["eval", &stop(&queue)]);
    send("other").await.unwrap();
    runs.reach(2).await;
    assert_eq!(runs.ids(), ["failing", "other"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_idle_consumer_does_not_leave_a_queue_that_would_be_deleted() {
    let (world, runs) = (World::new(Link::RabbitMq), Runs::default());
    let (_connection, operator) = operator(RabbitMq::shared()).await;
    let options = QueueDeclareOptions { auto_delete: true, ..QueueDeclareOptions::durable() };
    operator.queue_declare(world.queue.as_str().into(), options, Default::default()).await.unwrap();
    let bus = Bus::connect(format!("{0},{0}", world.url())).dedup(Redis::shared().url()).await.unwrap();
    bus.subscribe(&world.queue).existing_queue().retry([]).handle(runs.succeeding()).await.unwrap();

    let witness = world.name("witness");
    bus.subscribe(&witness).retry([]).handle(runs.succeeding()).await.unwrap();
    let connections = || RabbitMq::shared().log().matches(&format!("client-provided name: ackord {witness}")).count();
    eventually("a consumer of our own queue has moved", async || connections() > 1).await;
    tokio::time::sleep(ms(200)).await;
    world.send(&bus, ["a"]).await;
    runs.reach(1).await;
}
