//! Confirms, returns, transactions, `user_id` and direct reply-to.

use std::assert_matches;

use amq_protocol::protocol::{BasicProperties, basic, confirm, queue, tx};
use serde_json::json;

use super::dead_letters::dying_into;
use crate::brokers::{Target, on_both};
use crate::client::{Channel, Received, Refused, consume, eventually, publish};

const REPLY_TO: &str = "amq.rabbitmq.reply-to";

fn transactional(broker: Target) -> Channel {
    let channel = broker.connect().channel();
    channel.must(tx::Select {});
    channel
}

fn stage(channel: &Channel, queue: &str, body: &str) {
    channel.post(publish("", queue), BasicProperties::default().with_delivery_mode(2), body);
}

#[test]
fn each_publish_is_confirmed_once_however_many_are_in_flight() {
    on_both(|broker| {
        let channel = broker.channel();
        let full = channel.queue(json!({"x-max-length": 0, "x-overflow": "reject-publish"}));
        let [classic, quorum] = ["classic", "quorum"].map(|kind| channel.queue(json!({"x-queue-type": kind})));
        let targets = [&*classic, &*quorum, &*full, "nowhere"];
        for batch in [1, 10, 400] {
            for (index, queue) in targets.iter().cycle().take(batch).enumerate() {
                channel.post(
                    publish("", queue),
                    BasicProperties::default().with_delivery_mode(1 + (index % 3) as u8 / 2),
                    "a",
                );
            }
            assert_eq!(channel.confirms(), (0..batch).map(|index| index % 4 != 2).collect::<Vec<_>>());
        }
        channel.await_ready(&classic, 104);
        channel.await_ready(&quorum, 103);
    });
}

#[test]
fn confirms_are_numbered_from_the_select() {
    on_both(|broker| {
        let channel = broker.connect().channel();
        stage(&channel, "nowhere", "before");
        channel.send(confirm::Select { nowait: true });
        stage(&channel, "nowhere", "after");
        assert_eq!(channel.expect::<basic::Ack>().fields::<basic::Ack>().delivery_tag, 1);
    });
}

#[test]
fn a_return_comes_whole_and_before_its_ack() {
    on_both(|broker| {
        let channel = broker.channel();
        let properties = BasicProperties::default().with_message_id("7".into());
        channel.post(basic::Publish { mandatory: true, ..publish("amq.direct", "nowhere") }, properties.clone(), "a");
        let [first, second] = [(); 2].map(|()| channel.connection.take(channel.number, Received::is_event).unwrap());
        let (exchange, routing_key) = ("amq.direct".into(), "nowhere".into());
        let expected = basic::Return { reply_code: 312, reply_text: "NO_ROUTE".into(), exchange, routing_key };
        assert_eq!((first.fields(), &first.properties, &*first.body), (&expected, &properties, &b"a"[..]));
        assert_eq!(second.fields::<basic::Ack>().delivery_tag, 1);
    });
}

#[test]
fn a_transactions_publishes_appear_at_the_commit_or_never() {
    on_both(|broker| {
        let (channel, watcher) = (transactional(broker), broker.channel());
        let queues = ["classic", "quorum"].map(|kind| watcher.queue(json!({"x-queue-type": kind})));
        queues.iter().for_each(|queue| stage(&channel, queue, "rolled-back"));
        channel.must(tx::Rollback {});
        queues.iter().for_each(|queue| stage(&channel, queue, "kept"));
        channel.post(basic::Publish { mandatory: true, ..publish("", "nowhere") }, BasicProperties::default(), "");
        channel.round_trip().unwrap();
        assert_eq!(queues.each_ref().map(|queue| watcher.drain(queue)), ["", ""]);
        assert_eq!(channel.connection.take_rest(), []);

        channel.must(tx::Commit {});
        assert_matches!(&channel.connection.take_rest()[..], [returned] if returned.is::<basic::Return>());
        queues.iter().for_each(|queue| stage(&channel, queue, "abandoned"));
        channel.close();
        assert_eq!(queues.map(|queue| watcher.drain(&queue)), ["kept", "kept"]);
    });
}

#[test]
fn a_transactions_acks_count_only_at_the_commit() {
    on_both(|broker| {
        let (channel, watcher) = (transactional(broker), broker.channel());
        let queue = watcher.queue(json!({}));
        watcher.put(&queue, "a b c");
        let [a, b, c] = [(); 3].map(|()| channel.fetch(&queue).tag);
        channel.ack(a);
        channel.must(tx::Rollback {});
        assert_eq!(watcher.inspect(&queue), Ok((0, 0)), "a rollback requeues nothing");
        channel.ack(a);
        channel.requeue(b);
        channel.must(tx::Commit {});
        watcher.await_ready(&queue, 1);
        channel.ack(c);
        channel.close();
        watcher.await_ready(&queue, 2);
        assert_eq!(watcher.drain(&queue), "b c");
    });
}

#[test]
fn a_commit_into_a_full_queue_closes_the_channel() {
    on_both(|broker| {
        let channel = transactional(broker);
        let queue = channel.queue(json!({"x-max-length": 1, "x-overflow": "reject-publish"}));
        ["a", "b"].into_iter().for_each(|body| stage(&channel, &queue, body));
        channel.call(tx::Commit {}).closes_channel(406, "partial tx completion");
        assert_eq!(broker.channel().drain(&queue), "a");
    });
}

#[test]
fn a_full_queue_drops_its_head_after_each_publish_of_a_commit() {
    on_both(|broker| {
        let (channel, watcher) = (transactional(broker), broker.channel());
        let dead = watcher.queue(json!({}));
        let queue = watcher.queue(dying_into(&dead, json!({"x-max-length": 1, "x-max-priority": 1})));
        for (priority, body) in [(0, "a"), (0, "b"), (1, "c")] {
            channel.post(publish("", &queue), BasicProperties::default().with_priority(priority), body);
        }
        channel.must(tx::Commit {});
        watcher.await_ready(&dead, 2);
        assert_eq!([watcher.drain(&dead), watcher.drain(&queue)], ["a c", "b"]);
    });
}

#[test]
fn transactions_and_confirms_exclude_each_other() {
    on_both(|broker| {
        broker.channel().call(tx::Select {}).closes_channel(406, "cannot switch from confirm to tx mode");
        transactional(broker).call(confirm::Select::default()).closes_channel(406, "cannot switch from tx to confirm");
        broker.channel().call(tx::Commit {}).closes_channel(406, "channel is not transactional");
        broker.channel().call(tx::Rollback {}).closes_channel(406, "channel is not transactional");
    });
}

#[test]
fn a_user_id_must_be_the_publishers_own() {
    on_both(|broker| {
        let channel = broker.channel();
        channel.publish("", "", BasicProperties::default().with_user_id("guest".into()), "");
        channel.post(publish("", ""), BasicProperties::default().with_user_id("other".into()), "");
        channel.answer().closes_channel(406, "user_id property set to 'other' but authenticated user was 'guest'");
    });
}

#[test]
fn a_direct_reply_reaches_the_asking_channel_while_it_listens() {
    on_both(|broker| {
        let (client, server) = (broker.channel(), broker.channel());
        let queue = server.queue(json!({}));
        server.start(consume(&queue));
        let tag = client.start(basic::Consume { no_ack: true, ..consume(REPLY_TO) });
        client.publish("", &queue, BasicProperties::default().with_reply_to(REPLY_TO.into()), "question");
        let address = server.delivery().properties.reply_to().clone().unwrap().to_string();
        assert!(address.starts_with("amq.rabbitmq.reply-to."), "{address}");
        assert_eq!(server.inspect(&address), Ok((0, 1)));

        server.post(basic::Publish { mandatory: true, ..publish("", &address) }, BasicProperties::default(), "answer");
        assert_eq!((server.confirms(), server.connection.take_rest()), (vec![true], vec![]));
        let answer = client.delivery();
        assert_eq!((&*answer.body, &answer.consumer), ("answer", &tag));

        client.cancel(&tag);
        let declare = queue::Declare { queue: address.into(), ..Default::default() };
        eventually(|| broker.channel().call(declare.clone()).is_err_and(|refusal| refusal.code == 404));
    });
}

#[test]
fn direct_reply_to_needs_one_consumer_that_does_not_ack() {
    on_both(|broker| {
        broker.channel().call(consume(REPLY_TO)).closes_channel(406, "reply consumer cannot acknowledge");
        let (channel, listen) = (broker.channel(), basic::Consume { no_ack: true, ..consume(REPLY_TO) });
        channel.must(queue::Declare { queue: REPLY_TO.into(), ..Default::default() });
        channel.start(listen.clone());
        channel.call(listen).closes_channel(406, "reply consumer already set");
        let channel = broker.channel();
        channel.post(publish("", ""), BasicProperties::default().with_reply_to(REPLY_TO.into()), "");
        channel.answer().closes_channel(406, "fast reply consumer does not exist");
    });
}
