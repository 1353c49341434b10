//! Random client work, done to the engine and the model alike, and the checking of what comes back.

use std::collections::{BTreeMap, VecDeque};

use amq_protocol::protocol::{AMQPClass, basic, confirm, queue, tx};
use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, IteratorRandom};

use super::model::{CLASSIC, DEAD, IDLE, Model, Outcome, QUEUES, QUORUM, Route, TRANSIENT, is_quorum};
use super::protocol::{self, FANOUT};
use crate::engine::{ConnectionKey, Engine};
use crate::link::{Command, Event};

/// An answer that a client waits for.
#[derive(Debug)]
enum Expected {
    /// Any method, which promises that this step is durable.
    Answer(usize),
    Delivery {
        id: u64,
        count: u32,
        requeued: bool,
    },
}

/// A queue, and the serial of an item in it.
type Held = (&'static str, u64);

#[derive(Default)]
pub struct Client {
    link: ConnectionKey,
    transactional: bool,
    expected: VecDeque<Expected>,
    /// For each publish, the step that its confirm promises.
    confirms: Vec<usize>,
    last_tag: u64,
    unacked: BTreeMap<u64, Held>,
    staged_publishes: Vec<(Route, u64, bool)>,
    staged_settlements: Vec<(u64, Held, Outcome)>,
}

pub struct Work<'a> {
    pub engine: &'a mut Engine,
    pub model: &'a mut Model,
    pub random: &'a mut StdRng,
    pub next_id: &'a mut u64,
}

impl Client {
    pub fn open(engine: &mut Engine, transactional: bool) -> Self {
        let mut client = Self { link: engine.open_link(), transactional, ..Self::default() };
        let select = match transactional {
            true => AMQPClass::Tx(tx::AMQPMethod::Select(tx::Select {})),
            false => AMQPClass::Confirm(confirm::AMQPMethod::Select(confirm::Select { nowait: false })),
        };
        client.call(engine, Command::Method(select), 0);
        client
    }

    fn send(&self, engine: &mut Engine, command: Command) {
        assert!(engine.command(self.link, command).is_none(), "the simulation never congests the log");
    }

    fn call(&mut self, engine: &mut Engine, command: Command, promise: usize) {
        self.send(engine, command);
        self.expected.push_back(Expected::Answer(promise));
    }

    /// Checks what the engine has sent, and holds it to its promises.
    pub fn receive(&mut self, engine: &mut Engine, model: &mut Model) -> Result<(), String> {
        for event in engine.take_events(self.link).0 {
            if let Event::Method(AMQPClass::Basic(basic::AMQPMethod::Ack(ack))) = &event {
                model.promise(self.confirms[..ack.delivery_tag as usize].iter().copied().max().unwrap_or(0));
                continue;
            }
            match (self.expected.pop_front(), &event) {
                (Some(Expected::Answer(step)), Event::Method(method)) if !matches!(method, AMQPClass::Channel(_)) => {
                    model.promise(step);
                }
                (Some(Expected::Delivery { id, count, requeued }), Event::Deliver { content, redelivered, .. })
                    if protocol::identify(content)? == (id, count) && (*redelivered || !requeued) => {}
                (expected, _) => return Err(format!("expected {expected:?}, and got {event:?}")),
            }
        }
        engine.set_unread(self.link, 0);
        Ok(())
    }

    pub fn act(&mut self, work: &mut Work<'_>) {
        let any = *QUEUES.choose(work.random).unwrap();
        let busy = *[CLASSIC, CLASSIC, QUORUM, TRANSIENT, DEAD, DEAD].choose(work.random).unwrap();
        match work.random.random_range(0..100) {
            _ if !work.model.state.queues.contains_key(DEAD) => self.declare(work, DEAD),
            0..3 => self.publish(work, Some(IDLE), 1),
            3..8 => self.publish(work, None, 3),
            8..12 => self.publish(work, Some(any).filter(|&queue| queue != IDLE), 5),
            12..30 => self.publish(work, Some(busy), 20),
            30..54 => self.take(work, busy),
            54 => self.take(work, IDLE),
            55..80 => self.settle(work),
            80..88 if self.transactional => self.finish_transaction(work),
            80..94 => self.declare(work, any),
            94..97 => self.rebind(work, any),
            97 => self.purge(work, busy),
            98 if any != DEAD => self.delete(work, any),
            _ => self.reconnect(work),
        }
    }

    pub fn declare(&mut self, work: &mut Work<'_>, name: &'static str) {
        if !work.model.state.queues.contains_key(name) {
            work.model.state.queues.insert(name, Default::default());
            self.change(work, name, protocol::declare(name));
        }
    }

    /// Sends a command whose effect the model already has.
    fn change(&mut self, work: &mut Work<'_>, name: &str, command: Command) {
        let step = work.model.step();
        self.call(work.engine, command, if name == TRANSIENT { 0 } else { step });
    }

    fn rebind(&mut self, work: &mut Work<'_>, name: &'static str) {
        let (state, queue, exchange) = (&mut work.model.state, name.into(), FANOUT.into());
        let method = if state.bound.remove(name) {
            queue::AMQPMethod::Unbind(queue::Unbind { queue, exchange, ..Default::default() })
        } else if state.queues.contains_key(name) {
            state.bound.insert(name);
            queue::AMQPMethod::Bind(queue::Bind { queue, exchange, ..Default::default() })
        } else {
            return;
        };
        self.change(work, name, protocol::queue(method));
    }

    fn purge(&mut self, work: &mut Work<'_>, name: &'static str) {
        if work.model.state.queues.contains_key(name) {
            work.model.items(name).retain(|item| item.out);
            let purge = queue::Purge { queue: name.into(), nowait: false };
            self.change(work, name, protocol::queue(queue::AMQPMethod::Purge(purge)));
        }
    }

    fn delete(&mut self, work: &mut Work<'_>, name: &'static str) {
        if work.model.delete(name) {
            let delete = queue::Delete { queue: name.into(), ..Default::default() };
            self.change(work, name, protocol::queue(queue::AMQPMethod::Delete(delete)));
        }
    }

    fn publish(&mut self, work: &mut Work<'_>, queue: Option<&'static str>, most: usize) {
        for _ in 0..work.random.random_range(1..=most) {
            *work.next_id += 1;
            let (id, persistent) = (*work.next_id, work.random.random_bool(0.9));
            self.send(work.engine, protocol::publish(queue, id, persistent));
            let targets = work.model.route(queue);
            if self.transactional {
                self.staged_publishes.push((targets, id, persistent));
            } else {
                let durable = work.model.publish(&targets, id, persistent);
                let step = work.model.step();
                self.confirms.push(if durable { step } else { 0 });
            }
        }
    }

    /// Takes one message with `basic.get`, or several with a consumer that is cancelled at once.
    fn take(&mut self, work: &mut Work<'_>, name: &'static str) {
        if !work.model.state.queues.contains_key(name) {
            return;
        }
        let count = work.random.random_range(1..30);
        if count > 1 {
            let qos = basic::Qos { prefetch_count: count, global: false };
            self.call(work.engine, protocol::basic(basic::AMQPMethod::Qos(qos)), 0);
            let consume = basic::Consume { queue: name.into(), consumer_tag: "tag".into(), ..Default::default() };
            self.call(work.engine, protocol::basic(basic::AMQPMethod::Consume(consume)), 0);
        }
        let before = self.last_tag;
        for item in (0..count).map_while(|_| work.model.take(name)) {
            self.last_tag += 1;
            self.unacked.insert(self.last_tag, (name, item.serial));
            let count = if is_quorum(name) { item.returns } else { 0 };
            self.expected.push_back(Expected::Delivery { id: item.id, count, requeued: item.rank.is_some() });
        }
        if count > 1 {
            let cancel = basic::Cancel { consumer_tag: "tag".into(), nowait: false };
            self.call(work.engine, protocol::basic(basic::AMQPMethod::Cancel(cancel)), 0);
        } else if self.last_tag == before {
            self.call(work.engine, protocol::get(name, false), 0);
        } else {
            self.send(work.engine, protocol::get(name, false));
        }
    }

    fn settle(&mut self, work: &mut Work<'_>) {
        let Some(&delivery_tag) = self.unacked.keys().choose(work.random) else { return };
        let multiple = work.random.random_bool(0.7);
        let outcomes = [Outcome::Ack, Outcome::Ack, Outcome::Ack, Outcome::Reject, Outcome::Requeue];
        let outcome = *outcomes.choose(work.random).unwrap();
        let method = match outcome {
            Outcome::Ack => basic::AMQPMethod::Ack(basic::Ack { delivery_tag, multiple }),
            _ => basic::AMQPMethod::Nack(basic::Nack { delivery_tag, multiple, requeue: outcome == Outcome::Requeue }),
        };
        self.send(work.engine, protocol::basic(method));
        for (tag, held) in self.unacked.extract_if(..=delivery_tag, |&tag, _| multiple || tag == delivery_tag) {
            if self.transactional {
                self.staged_settlements.push((tag, held, outcome));
            } else {
                work.model.settle(held.0, held.1, outcome);
                work.model.step();
            }
        }
    }

    fn finish_transaction(&mut self, work: &mut Work<'_>) {
        if work.random.random_bool(0.2) {
            self.forget_transaction();
            return self.call(
                work.engine,
                Command::Method(AMQPClass::Tx(tx::AMQPMethod::Rollback(tx::Rollback {}))),
                0,
            );
        }
        for (targets, id, persistent) in self.staged_publishes.drain(..) {
            work.model.publish(&targets, id, persistent);
        }
        for (_, (queue, serial), outcome) in self.staged_settlements.drain(..) {
            work.model.settle(queue, serial, outcome);
        }
        let step = work.model.step();
        self.call(work.engine, Command::Method(AMQPClass::Tx(tx::AMQPMethod::Commit(tx::Commit {}))), step);
    }

    fn forget_transaction(&mut self) {
        self.staged_publishes.clear();
        self.unacked.extend(self.staged_settlements.drain(..).map(|(tag, held, _)| (tag, held)));
    }

    pub fn disconnect(&mut self, work: &mut Work<'_>) {
        self.forget_transaction();
        work.engine.disconnect(self.link);
        for (queue, serial) in std::mem::take(&mut self.unacked).into_values() {
            work.model.settle(queue, serial, Outcome::Requeue);
            work.model.step();
        }
    }

    fn reconnect(&mut self, work: &mut Work<'_>) {
        self.disconnect(work);
        *self = Self::open(work.engine, self.transactional);
    }
}
