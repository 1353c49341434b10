//! Declaring, purging and deleting queues, their lifetimes, and priorities.

use amq_protocol::protocol::{BasicProperties, basic, exchange, queue, tx};
use amq_protocol::types::AMQPValue;
use serde_json::json;

use crate::brokers::{Ackord, Target, on_both, unique, with_all_of_rabbitmq, with_both};
use crate::client::{Refused, consume, durable_queue, eventually, exchange, publish};

fn delete(name: &str) -> queue::Delete {
    queue::Delete { queue: name.into(), ..Default::default() }
}

#[track_caller]
fn await_deletion(broker: Target, queue: &str) {
    // A publish, unlike a passive declaration, does not count as using the queue.
    let channel = broker.channel();
    eventually(|| {
        channel.post(basic::Publish { mandatory: true, ..publish("", queue) }, BasicProperties::default(), "");
        channel.confirms();
        !channel.connection.take_rest().is_empty()
    });
    eventually(|| broker.channel().inspect(queue).is_err_and(|refusal| refusal.code == 404));
}

#[test]
fn the_server_names_a_queue_and_an_empty_name_means_the_last_one() {
    on_both(|broker| {
        broker.channel().call(consume("")).closes_channel(404, "no previously declared queue");
        let channel = broker.channel();
        let declare = || channel.must(queue::Declare { exclusive: true, ..Default::default() });
        let [first, name] = [declare(), declare()].map(|ok| ok.fields::<queue::DeclareOk>().queue.to_string());
        assert!(name.starts_with("amq.gen-") && name != first, "{name}");
        channel.must(queue::Bind { exchange: "amq.direct".into(), ..Default::default() });
        channel.publish("amq.direct", &name, BasicProperties::default(), "one");
        assert_eq!(channel.inspect(&name), Ok((1, 0)));
        assert_eq!(channel.drain(""), "one");
        channel.inspect("").closes_channel(404, "no queue ''");
        broker.channel().call(durable_queue("amq.mine", json!({}))).closes_channel(403, "reserved prefix 'amq.*'");
    });
}

#[test]
fn an_exclusive_queue_belongs_to_its_connection_and_ends_with_it() {
    on_both(|broker| {
        let (owner, name) = (broker.connect(), unique("queue"));
        let declare = queue::Declare { queue: name.as_str().into(), exclusive: true, ..Default::default() };
        owner.channel().must(declare.clone());
        let locked = "cannot obtain exclusive access to locked queue";
        broker.channel().call(declare.clone()).closes_channel(405, locked);
        broker.channel().inspect(&name).closes_channel(405, locked);
        broker.channel().call(consume(&name)).closes_channel(405, locked);
        broker.channel().call(delete(&name)).closes_channel(405, locked);
        let (queue, exchange) = (name.as_str().into(), owner.channel().exchange("fanout").into());
        let bind = queue::Bind { queue, exchange, ..Default::default() };
        let unbind = queue::Unbind { queue: bind.queue.clone(), exchange: bind.exchange.clone(), ..Default::default() };
        broker.channel().call(bind.clone()).closes_channel(405, locked);
        broker.channel().must(unbind.clone());
        owner.channel().must(bind);
        broker.channel().call(unbind).closes_channel(405, locked);
        owner.channel().call(queue::Declare { exclusive: false, ..declare }).closes_channel(405, locked);

        broker.channel().put(&name, "anyone");
        assert_eq!(owner.channel().drain(&name), "anyone");
        drop(owner);
        await_deletion(broker, &name);
    });
}

#[test]
fn an_auto_delete_queue_goes_with_its_last_consumer() {
    on_both(|broker| {
        let (channel, name) = (broker.channel(), unique("queue"));
        channel.must(queue::Declare { auto_delete: true, ..durable_queue(&name, json!({})) });
        assert!(channel.get(&name, true).is_none());
        let other = broker.channel();
        let (tag, _) = (channel.start(consume(&name)), other.start(consume(&name)));
        channel.cancel(&tag);
        assert_eq!(channel.inspect(&name), Ok((0, 1)));
        other.close();
        await_deletion(broker, &name);
    });
}

#[test]
fn x_expires_deletes_a_queue_once_it_is_unused() {
    on_both(|broker| {
        for kind in ["classic", "quorum"] {
            let queue = broker.channel().queue(json!({"x-queue-type": kind, "x-expires": 100}));
            await_deletion(broker, &queue);
        }
        let (channel, name) = (broker.channel(), unique("queue"));
        channel.send(queue::Declare { nowait: true, ..durable_queue(&name, json!({"x-expires": 2000})) });
        let tag = channel.start(consume(&name));
        await_deletion(broker, &channel.queue(json!({"x-expires": 2100})));
        assert_eq!(channel.inspect(&name), Ok((0, 1)));
        channel.cancel(&tag);
        await_deletion(broker, &name);
    });
}

#[test]
fn a_redeclaration_must_be_equivalent_in_what_rabbitmq_knows() {
    on_both(|broker| {
        let name = broker.channel().queue(json!({"x-max-length": 5, "x-unknown": "a"}));
        let mut same = durable_queue(&name, json!({"x-queue-type": "classic", "x-unknown": "b", "other": []}));
        same.arguments.insert("x-max-length".into(), AMQPValue::ShortShortInt(5));
        broker.channel().must(same.clone());
        let with = |arguments| durable_queue(&name, arguments);
        for (declare, argument, values) in [
            (queue::Declare { durable: false, ..same.clone() }, "durable", "'false' but current is 'true'"),
            (queue::Declare { auto_delete: true, ..same }, "auto_delete", "'true' but current is 'false'"),
            (with(json!({"x-max-length": 6})), "x-max-length", "'6' but current is '5'"),
            (with(json!({})), "x-max-length", "none but current is the value '5' of type 'long'"),
            (with(json!({"x-message-ttl": 1})), "x-message-ttl", "the value '1' of type 'long' but current is none"),
            (with(json!({"x-max-length": 5, "x-queue-type": "quorum"})), "x-queue-type", "'quorum' but current is"),
        ] {
            let words = format!("inequivalent arg '{argument}' for queue '{name}' in vhost '/': received {values}");
            broker.channel().call(declare).closes_channel(406, &words);
        }
    });
}

#[test]
fn arguments_are_accepted_and_refused_in_rabbitmqs_own_words() {
    let names = "x-expires x-message-ttl x-dead-letter-exchange x-dead-letter-routing-key x-dead-letter-strategy \
        x-max-length x-max-length-bytes x-max-in-memory-length x-max-priority x-overflow x-queue-mode x-queue-version \
        x-single-active-consumer x-quorum-initial-group-size x-max-age x-queue-leader-locator";
    let values = [json!(-1), json!(0), json!(400_000_000_000_u64), json!("other"), json!(true)];
    with_both(|ackord, rabbitmq| {
        let connections = [ackord.connect(), rabbitmq.connect()];
        for (name, value) in names.split(' ').flat_map(|name| values.iter().map(move |value| (name, value))) {
            for kind in ["classic", "quorum"] {
                // Without `durable` a quorum queue is refused after its arguments, and so costs nothing.
                let arguments = json!({name: value, "x-queue-type": kind});
                let declare = queue::Declare { durable: false, ..durable_queue(&unique("queue"), arguments) };
                let [ours, theirs] = connections.each_ref().map(|connection| {
                    let channel = connection.channel();
                    channel.call(declare.clone()).map(|_| channel.close())
                });
                assert_eq!(ours, theirs, "for {name} = {value} in a {kind} queue");
            }
        }
    });
}

#[test]
fn a_purge_drops_ready_messages_only() {
    on_both(|broker| {
        let channel = broker.channel();
        let queue = channel.queue(json!({}));
        channel.put(&queue, "a b c");
        let held = channel.fetch(&queue);
        let purged = channel.must(queue::Purge { queue: queue.as_str().into(), nowait: false });
        assert_eq!(purged.fields::<queue::PurgeOk>().message_count, 2);
        channel.requeue(held.tag);
        assert_eq!(channel.drain(&queue), "a");
    });
}

#[test]
fn a_delete_can_depend_on_messages_and_consumers() {
    on_both(|broker| {
        let channel = broker.channel();
        let queue = channel.queue(json!({}));
        channel.put(&queue, "a b c");
        channel.prefetch(1);
        channel.start(consume(&queue));
        broker.channel().call(queue::Delete { if_empty: true, ..delete(&queue) }).closes_channel(406, "not empty");
        broker.channel().call(queue::Delete { if_unused: true, ..delete(&queue) }).closes_channel(406, "in use");
        for count in [2, 0] {
            assert_eq!(channel.must(delete(&queue)).fields::<queue::DeleteOk>().message_count, count);
        }
        channel.ack(channel.delivery().tag);
        channel.round_trip().unwrap();
    });
}

#[test]
fn higher_priorities_go_first_up_to_the_queues_maximum() {
    on_both(|broker| {
        let channel = broker.channel();
        for (arguments, expected) in [(json!({"x-max-priority": 3}), "3 9 2 1 none 0"), (json!({}), "none 1 3 0 9 2")] {
            let queue = channel.queue(arguments);
            channel.put(&queue, "none");
            for priority in [1, 3, 0, 9, 2] {
                channel.publish("", &queue, BasicProperties::default().with_priority(priority), &priority.to_string());
            }
            assert_eq!(channel.drain(&queue), expected);
        }
    });
}

fn check_durability(broker: Target, restart: impl FnOnce()) {
    let persistent = || BasicProperties::default().with_delivery_mode(2);
    let (channel, [name, queue, transient]) = (broker.channel(), ["exchange", "queue", "queue"].map(unique));
    channel.must(exchange::Declare { durable: true, ..exchange(&name, "fanout") });
    channel.must(durable_queue(&queue, json!({})));
    channel.must(queue::Bind { exchange: name.as_str().into(), ..Default::default() });
    channel.must(queue::Declare { queue: transient.as_str().into(), ..Default::default() });
    channel.publish(&name, "", persistent(), "confirmed");
    channel.publish(&name, "", BasicProperties::default(), "transient");
    let transaction = broker.connect().channel();
    transaction.must(tx::Select {});
    ["first", "second"].into_iter().for_each(|body| transaction.post(publish(&name, ""), persistent(), body));
    transaction.must(tx::Commit {});
    transaction.post(publish(&name, ""), persistent(), "uncommitted");
    transaction.round_trip().unwrap();

    restart();
    let channel = broker.channel();
    channel.publish(&name, "", persistent(), "later");
    assert_eq!(channel.drain(&queue), "confirmed first second later");
    channel.inspect(&transient).closes_channel(404, "no queue");
}

#[test]
fn what_is_durable_survives_a_restart_of_ackord() {
    let mut ackord = Ackord::start(|_| {});
    check_durability(ackord.target(), || ackord.restart());
}

#[test]
fn what_is_durable_survives_a_restart_of_rabbitmq() {
    with_all_of_rabbitmq(|broker, rabbitmq| {
        check_durability(broker, || drop(rabbitmq.ctl(&["eval", "rabbit:stop(), rabbit:start()."])));
    });
}
