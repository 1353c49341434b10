//! Chooses each next step, and keeps clear of what RabbitMQ does in no fixed order or is known to do differently.

use amq_protocol::protocol::{basic, channel, confirm, exchange, queue, tx};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use super::ledger::{Held, Holdings, Ledger, NO_ACK};
use super::session::{Action, CLIENTS, Step};
use super::vocabulary::{NAMES, Vocabulary, pick};
use crate::client::{Method, consume, publish, table};

/// Gives nothing if the step does not suit the client as it stands.
type Choice<'a> = fn(&mut Author<'a>) -> Option<Action>;

pub struct Author<'a> {
    pub ledger: Ledger,
    vocabulary: &'a Vocabulary,
    random: StdRng,
    /// How many steps were chosen, which makes bodies and consumer tags unique.
    count: usize,
    client: usize,
    /// Whether a prefetch may be global. RabbitMQ's consumers race for one, so each then acks and is alone on its queue.
    has_global_prefetch: bool,
    queue_bindings: Vec<exchange::Bind>,
    exchange_bindings: Vec<exchange::Bind>,
}

fn call(method: impl Method) -> Option<Action> {
    Some(Action::Call(method.wrap()))
}

fn cast(method: impl Method) -> Option<Action> {
    Some(Action::Cast(method.wrap()))
}

fn any_two<'a>(held: impl Iterator<Item = &'a Held> + Clone, test: impl Fn(&Held, &Held) -> bool) -> bool {
    held.clone().any(|one| held.clone().any(|other| one.tag < other.tag && test(one, other)))
}

/// Whether RabbitMQ takes these back in no fixed order when their channel closes. A quorum queue goes consumer by
/// consumer, with each `basic.get` as one, and one queue's dead letters race what another is given back.
fn race_on_close(vocabulary: &Vocabulary, one: &Held, other: &Held) -> bool {
    if one.queue != other.queue {
        return vocabulary.has_dead_letters();
    }
    vocabulary.is_quorum(&one.queue) && (one.consumer != other.consumer || one.consumer.is_none())
}

/// The same when one method settles them. Then a classic queue goes consumer by consumer too.
fn race_on_settling(vocabulary: &Vocabulary, one: &Held, other: &Held) -> bool {
    race_on_close(vocabulary, one, other) || (one.queue == other.queue && one.consumer != other.consumer)
}

impl<'a> Author<'a> {
    const WEIGHTED: [(u32, Choice<'a>); 14] = [
        (36, Self::publish),
        (10, Self::get),
        (10, Self::consume),
        (30, Self::settle),
        (14, Self::end_transaction),
        (4, Self::set_prefetch),
        (4, Self::cancel),
        (2, Self::recover),
        (2, Self::close),
        (4, Self::declare_queue),
        (1, Self::declare_exchange),
        (3, Self::bind),
        (2, Self::unbind),
        (3, Self::remove),
    ];

    pub fn new(vocabulary: &'a Vocabulary, seed: u64) -> Self {
        let (ledger, mut random) = (Ledger::default(), StdRng::seed_from_u64(seed));
        Self {
            ledger,
            vocabulary,
            has_global_prefetch: random.random_bool(0.2),
            random,
            count: 0,
            client: 0,
            queue_bindings: vec![],
            exchange_bindings: vec![],
        }
    }

    pub fn next_step(&mut self) -> Step {
        loop {
            self.client = self.random.random_range(0..CLIENTS);
            if let Some(action) = self.choose() {
                self.count += 1;
                return Step { client: self.client, action };
            }
        }
    }

    fn choose(&mut self) -> Option<Action> {
        let vocabulary = self.vocabulary;
        match self.count {
            count if count < NAMES => call(vocabulary.queue(&mut self.random, count)),
            count if count < 2 * NAMES => call(vocabulary.exchange(&mut self.random, count - NAMES)),
            count if count < 3 * NAMES + 2 => self.bind(),
            _ if !self.holdings().is_set_up => self.select_mode(),
            _ if !self.may_close() => match self.holdings().staged.is_empty() && !self.holdings().has_published {
                true => self.settle(),
                false => self.end_transaction(),
            },
            _ => Self::WEIGHTED.choose_weighted(&mut self.random, |(weight, _)| *weight).unwrap().1(self),
        }
    }

    fn holdings(&self) -> &Holdings {
        &self.ledger.clients[self.client]
    }

    /// Nearly any step can be refused, which gives back all that the channel holds.
    fn may_close(&self) -> bool {
        !any_two(self.holdings().held(), |one, other| race_on_close(self.vocabulary, one, other))
    }

    fn chance(&mut self, chance: f64) -> bool {
        self.random.random_bool(chance)
    }

    /// Mostly one that exists.
    fn any_queue(&mut self) -> String {
        let any = self.ledger.queues.is_empty() || self.chance(0.1);
        pick(&mut self.random, if any { &self.vocabulary.queues } else { &self.ledger.queues })
    }

    fn select_mode(&mut self) -> Option<Action> {
        self.ledger.clients[self.client].is_set_up = true;
        match self.random.random_range(0..10) {
            0..5 => call(confirm::Select::default()),
            5..7 => call(tx::Select {}),
            _ => self.set_prefetch(),
        }
    }

    /// In a commit RabbitMQ lets settlements overtake publishes, and dead letters race both.
    fn may_stage(&self, is_publish: bool) -> bool {
        let (has_published, has_settled) = (self.holdings().has_published, !self.holdings().staged.is_empty());
        let (same, other) = if is_publish { (has_published, has_settled) } else { (has_settled, has_published) };
        !(other || (same && self.vocabulary.has_dead_letters()))
    }

    fn publish(&mut self) -> Option<Action> {
        if !self.may_stage(true) {
            return None;
        }
        let (exchange, key) = self.vocabulary.address(&mut self.random);
        let publish = basic::Publish { mandatory: self.chance(0.5), ..publish(&exchange, &key) };
        let body = format!("m{}{}", self.count, ".".repeat(self.random.random_range(0..6)));
        Some(Action::Publish(publish, self.vocabulary.properties(&mut self.random).into(), body))
    }

    fn get(&mut self) -> Option<Action> {
        call(basic::Get { queue: self.any_queue().into(), no_ack: self.chance(0.3) })
    }

    /// Two queues would race for a channel's delivery tags, and so would two consumers of a quorum queue.
    fn consume(&mut self) -> Option<Action> {
        let queue = self.any_queue();
        if self.holdings().consumers.iter().any(|(_, other)| *other != queue || self.vocabulary.is_quorum(other)) {
            return None;
        }
        let mut consumers = self.ledger.clients.iter().flat_map(|client| &client.consumers);
        if self.has_global_prefetch && consumers.any(|(_, other)| *other == queue) {
            return None;
        }
        let no_ack = !self.has_global_prefetch && self.chance(0.15);
        let arguments =
            if self.chance(0.25) { json!({"x-priority": self.random.random_range(-1..=1)}) } else { json!({}) };
        call(basic::Consume {
            consumer_tag: format!("{}-{}", if no_ack { NO_ACK } else { "c" }, self.count).into(),
            no_ack,
            exclusive: self.chance(0.05),
            arguments: table(arguments),
            ..consume(&queue)
        })
    }

    fn cancel(&mut self) -> Option<Action> {
        let (tag, _) = self.ledger.clients[self.client].consumers.choose(&mut self.random)?;
        call(basic::Cancel { consumer_tag: tag.as_str().into(), nowait: false })
    }

    fn set_prefetch(&mut self) -> Option<Action> {
        let Holdings { unacked, staged, .. } = self.holdings();
        let counts_alike = staged.is_empty() && unacked.iter().all(|held| held.consumer.is_some());
        let global = self.has_global_prefetch && counts_alike && self.chance(0.7);
        call(basic::Qos { prefetch_count: pick(&mut self.random, &[0, 1, 1, 2, 3]), global })
    }

    fn settle(&mut self) -> Option<Action> {
        let known = self.ledger.clients[self.client].unacked.choose(&mut self.random)?.tag;
        let delivery_tag = if self.may_close() && self.chance(0.03) { known + 100 } else { known };
        let (multiple, requeue) = (self.chance(0.3), self.chance(0.5));
        let Holdings { unacked, staged, .. } = self.holdings();
        let settled = unacked.iter().filter(|held| held.tag == delivery_tag || (multiple && held.tag < delivery_tag));
        // RabbitMQ's priority queues dead-letter a batch by priority.
        let is_ranked = any_two(settled.clone(), |one, other| one.priority != other.priority);
        let requeue = requeue || (is_ranked && self.vocabulary.has_dead_letters());
        if !self.may_stage(false)
            || any_two(settled.chain(staged), |one, other| race_on_settling(self.vocabulary, one, other))
        {
            return None;
        }
        match self.random.random_range(0..5) {
            // Under a global prefetch, the room that a requeue makes can reach RabbitMQ's queue before the message.
            _ if requeue && self.has_global_prefetch => cast(basic::Ack { delivery_tag, multiple }),
            0 | 1 => cast(basic::Ack { delivery_tag, multiple }),
            2 => cast(basic::Reject { delivery_tag, requeue }),
            _ => cast(basic::Nack { delivery_tag, multiple, requeue }),
        }
    }

    fn recover(&mut self) -> Option<Action> {
        let races = any_two(self.holdings().held(), |one, other| race_on_settling(self.vocabulary, one, other));
        call(basic::Recover { requeue: true }).filter(|_| !races && !self.has_global_prefetch)
    }

    fn end_transaction(&mut self) -> Option<Action> {
        if !self.holdings().transactional && !self.chance(0.02) {
            return None;
        }
        // A full queue fails a commit, and the channel's close would then race the commit's dead letters.
        let Holdings { has_published, lost_a_queue, consumers, unacked, .. } = self.holdings();
        let may_race = *has_published && self.vocabulary.has_dead_letters() && consumers.len() + unacked.len() > 0;
        if !lost_a_queue && !may_race && self.chance(0.8) { call(tx::Commit {}) } else { call(tx::Rollback {}) }
    }

    fn close(&mut self) -> Option<Action> {
        if self.chance(0.3) {
            Some(Action::Reconnect)
        } else {
            call(channel::Close { reply_code: 200, ..Default::default() })
        }
    }

    /// RabbitMQ would settle what is left of a deleted queue against its namesake.
    fn declare_queue(&mut self) -> Option<Action> {
        let index = self.random.random_range(0..NAMES);
        let name = &self.vocabulary.queues[index];
        let is_held = self.ledger.clients.iter().flat_map(Holdings::held).any(|held| held.queue == *name);
        let suits = if self.ledger.queues.contains(name) { self.chance(0.3) } else { !is_held };
        call(self.vocabulary.queue(&mut self.random, index)).filter(|_| suits)
    }

    fn declare_exchange(&mut self) -> Option<Action> {
        let index = self.random.random_range(0..NAMES);
        call(self.vocabulary.exchange(&mut self.random, index))
    }

    fn bind(&mut self) -> Option<Action> {
        if self.chance(0.2) {
            let bind = self.vocabulary.binding(&mut self.random, &self.vocabulary.exchanges);
            self.exchange_bindings.push(bind.clone());
            return call(bind);
        }
        let bind = self.vocabulary.binding(&mut self.random, &self.vocabulary.queues);
        self.queue_bindings.push(bind.clone());
        let exchange::Bind { source, destination, routing_key, arguments, nowait } = bind;
        call(queue::Bind { exchange: source, queue: destination, routing_key, arguments, nowait })
    }

    fn unbind(&mut self) -> Option<Action> {
        let of_exchange = self.chance(0.2);
        let bindings = if of_exchange { &self.exchange_bindings } else { &self.queue_bindings };
        let exchange::Bind { source, destination, routing_key, arguments, nowait } =
            bindings.choose(&mut self.random)?.clone();
        match of_exchange {
            true => call(exchange::Unbind { source, destination, routing_key, arguments, nowait }),
            false => call(queue::Unbind { exchange: source, queue: destination, routing_key, arguments }),
        }
    }

    fn remove(&mut self) -> Option<Action> {
        let (queue, if_unused, if_empty) = (self.any_queue().into(), self.chance(0.3), self.chance(0.3));
        let exchange = pick(&mut self.random, &self.vocabulary.exchanges).into();
        match self.random.random_range(0..5) {
            0 | 1 => call(queue::Purge { queue, nowait: false }),
            2 | 3 => call(queue::Delete { queue, if_unused, if_empty, nowait: false }),
            _ => call(exchange::Delete { exchange, if_unused, nowait: false }),
        }
    }
}
