use std::assert_matches;
use std::time::Duration;

use ackord_broker::link::{Connector, Event, Stopped};
use ackord_broker::{Broker, Config};
use amq_protocol::protocol::{AMQPClass, basic, channel, connection};
use amq_protocol::types::AMQPValue;

use crate::client::{Client, persistent, table, text};

fn start() -> (tempfile::TempDir, Broker) {
    let folder = tempfile::tempdir().unwrap();
    let broker = Broker::start(Config::new(folder.path())).unwrap();
    (folder, broker)
}

#[tokio::test]
async fn a_backlog_larger_than_a_links_buffer_arrives_in_order() {
    let (_folder, broker) = start();
    let mut client = Client::open(&broker.connector()).await;
    client.declare("orders", table([])).await;
    let bodies = || (0..10_000).map(|number| format!("{number:0200}"));
    client.publish("orders", bodies()).await;
    client.consume("orders", 0).await;
    for body in bodies() {
        assert_eq!(client.delivery().await.content.body, body);
    }
}

#[tokio::test]
async fn a_return_comes_before_its_confirm() {
    let (_folder, broker) = start();
    let mut client = Client::open(&broker.connector()).await;
    client.start_publishing(vec![persistent("nowhere", "lost")]);
    assert_matches!(client.next().await, Some(Event::Return { content }) if content.body == "lost");
    client.await_confirms().await;
}

#[tokio::test]
async fn a_dropped_link_applies_its_acks_and_gives_back_the_rest() {
    let (_folder, broker) = start();
    let mut first = Client::open(&broker.connector()).await;
    first.declare("orders", table([])).await;
    first.publish("orders", ["a", "b"]).await;
    first.consume("orders", 2).await;
    let (a, _) = (first.delivery().await, first.delivery().await);
    first.ack(a.tag);
    drop(first);

    let mut second = Client::open(&broker.connector()).await;
    second.consume("orders", 2).await;
    let b = second.delivery().await;
    assert_eq!((&b.content.body[..], b.redelivered), (&b"b"[..], true));
}

#[tokio::test]
async fn a_channel_error_ends_the_link() {
    let (_folder, broker) = start();
    let mut client = Client::open(&broker.connector()).await;
    client.send(AMQPClass::Basic(basic::AMQPMethod::Get(basic::Get { queue: "missing".into(), no_ack: false })));
    let AMQPClass::Channel(channel::AMQPMethod::Close(close)) = client.method().await else { panic!("not closed") };
    assert_eq!(close.reply_code, 404);
    assert!(client.next().await.is_none());
}

#[tokio::test]
async fn stopping_confirms_what_was_sent_and_closes_links() {
    let (_folder, broker) = start();
    let connector = broker.connector();
    let mut client = Client::open(&connector).await;
    client.declare("orders", table([])).await;
    client.start_publishing(vec![persistent("orders", "last")]);
    broker.stop().unwrap();
    client.await_confirms().await;
    assert_matches!(client.method().await, AMQPClass::Connection(connection::AMQPMethod::Close(_)));
    assert!(client.next().await.is_none());
    assert_eq!(client.sender.send(Vec::new()), Err(Stopped));
    assert!(connector.open().1.recv().await.is_none());
}

#[tokio::test]
async fn a_retry_queue_keeps_its_message_until_the_target_exists() {
    let (_folder, broker) = start();
    let mut client = Client::open(&broker.connector()).await;
    let arguments = table([
        ("x-queue-type", text("quorum")),
        ("x-message-ttl", AMQPValue::LongInt(0)),
        ("x-dead-letter-exchange", text("")),
        ("x-dead-letter-routing-key", text("orders")),
        ("x-dead-letter-strategy", text("at-least-once")),
        ("x-overflow", text("reject-publish")),
    ]);
    client.declare("retry", arguments).await;
    client.publish("retry", ["again"]).await;
    client.declare("orders", table([])).await;
    client.consume("orders", 1).await;
    assert_eq!(client.delivery().await.content.body, "again");
}

#[tokio::test(start_paused = true)]
async fn an_in_memory_broker_expires_messages_on_virtual_time() {
    let mut client = Client::open(&Connector::in_memory()).await;
    let arguments = table([
        ("x-message-ttl", AMQPValue::LongInt(100_000)),
        ("x-dead-letter-exchange", text("")),
        ("x-dead-letter-routing-key", text("orders")),
    ]);
    client.declare("delay", arguments).await;
    client.declare("orders", table([])).await;
    let started = tokio::time::Instant::now();
    client.publish("delay", (0..3000).map(|_| [7; 5000])).await;
    client.consume("orders", 0).await;
    for _ in 0..3000 {
        assert_eq!(client.delivery().await.content.body, [7; 5000][..]);
    }
    assert_eq!(started.elapsed(), Duration::from_secs(100));
}

#[tokio::test]
async fn an_in_memory_broker_ends_with_its_last_handle() {
    let connector = Connector::in_memory();
    let tasks = tokio::runtime::Handle::current().metrics();
    let (sender, mut receiver) = connector.open();
    assert_eq!(tasks.num_alive_tasks(), 1);
    drop((connector, sender));
    assert!(receiver.recv().await.is_none());
    assert_eq!(tasks.num_alive_tasks(), 0);
}
