//! The names that one sequence uses, and the random declarations, bindings and messages made of them.

use amq_protocol::protocol::{BasicProperties, exchange, queue};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use crate::client::{durable_queue, exchange, table};

pub const NAMES: usize = 3;
const KEYS: [&str; 6] = ["a", "a", "b", "a.b", "a.b.c", ""];
const PATTERNS: [&str; 10] = ["a", "a", "b", "a.b", "", "#", "*", "a.*", "a.#", "#.b.#"];

pub fn pick<T: Clone>(random: &mut StdRng, choices: &[T]) -> T {
    choices.choose(random).unwrap().clone()
}

/// An object with each of some fields, or not, by its own chance.
fn some_of(random: &mut StdRng, fields: &[(f64, &str, &[Value])]) -> Value {
    let mut object = json!({});
    for &(chance, name, values) in fields {
        if random.random_bool(chance) {
            object[name] = pick(random, values);
        }
    }
    object
}

pub struct Vocabulary {
    pub queues: [String; NAMES],
    pub exchanges: [String; NAMES],
    /// Whether it has messages with a TTL of 0. No other TTL that runs out would do so at the same step on both.
    pub expires: bool,
    /// Whether the first queue is a quorum queue. Those are slow to declare.
    quorum: bool,
    deaths: Deaths,
}

/// Where dead letters go. Two queues that fed a third would race.
#[derive(Clone, Copy, PartialEq)]
enum Deaths {
    Nowhere,
    /// From the first queue alone, to an exchange.
    Exchange,
    /// From each queue but the last, to the next.
    Chain,
    /// From the last to the first as well.
    Ring,
}

impl Vocabulary {
    pub fn new(seed: u64) -> Self {
        let mut random = StdRng::seed_from_u64(!seed);
        let names = |kind: &str| std::array::from_fn(|index| format!("{seed}-{kind}{index}"));
        Self {
            queues: names("q"),
            exchanges: names("x"),
            expires: random.random_bool(0.25),
            quorum: random.random_bool(0.3),
            deaths: pick(&mut random, &[Deaths::Nowhere, Deaths::Exchange, Deaths::Chain, Deaths::Ring]),
        }
    }

    pub fn is_quorum(&self, queue: &str) -> bool {
        self.quorum && self.queues[0] == queue
    }

    pub fn has_dead_letters(&self) -> bool {
        self.deaths != Deaths::Nowhere
    }

    /// Whether dead letters go to a quorum queue. They could overtake a message's own copy or, by priority, each other,
    /// so messages then go to one queue and have no priority.
    fn feeds_quorum(&self) -> bool {
        self.quorum && self.deaths == Deaths::Ring
    }

    /// The brokers count a quorum queue's consumers differently.
    pub fn comparable_consumers(&self, queue: &str, count: u32) -> u32 {
        if self.is_quorum(queue) { 0 } else { count }
    }

    fn ttl(&self, random: &mut StdRng) -> u32 {
        if self.expires && random.random_bool(0.7) { 0 } else { 3_600_000 }
    }

    pub fn queue(&self, random: &mut StdRng, index: usize) -> queue::Declare {
        let ttl = self.ttl(random);
        let mut arguments = some_of(
            random,
            &[
                (0.3, "x-max-length", &[json!(0), json!(1), json!(2), json!(4)]),
                (0.1, "x-max-length-bytes", &[json!(8), json!(20)]),
                (0.2, "x-message-ttl", &[json!(ttl)]),
                (0.2, "x-single-active-consumer", &[json!(true)]),
            ],
        );
        let quorum = self.is_quorum(&self.queues[index]);
        let next = &self.queues[(index + 1) % NAMES];

        // A quorum queue is not given its own dead letters, since RabbitMQ takes them for redeliveries.
        match self.deaths {
            Deaths::Exchange if index == 0 && !quorum => {
                arguments["x-dead-letter-exchange"] = pick(random, &self.exchanges).into();
                if random.random_bool(0.3) {
                    arguments["x-dead-letter-routing-key"] = "a.dead".into();
                }
            }
            Deaths::Chain if index + 1 == NAMES => {}
            Deaths::Ring if quorum => {}
            Deaths::Chain | Deaths::Ring if random.random_bool(0.8) => {
                arguments["x-dead-letter-exchange"] = "".into();
                arguments["x-dead-letter-routing-key"] = next.as_str().into();
            }
            _ => {}
        }
        // RabbitMQ does not at once expire a message that its priority puts at the head. And a dead letter could
        // overtake the message that caused it.
        let may_rank = !self.expires && (!self.has_dead_letters() || (index == 0 && self.deaths != Deaths::Ring));
        let own = match quorum {
            // The brokers differ in when a full quorum queue refuses, so here it drops its head.
            true => some_of(
                random,
                &[
                    (1.0, "x-queue-type", &[json!("quorum")]),
                    (0.5, "x-delivery-limit", &[json!(0), json!(1), json!(2)]),
                ],
            ),
            false => some_of(
                random,
                &[
                    (0.5, "x-overflow", &["drop-head", "reject-publish", "reject-publish-dlx"].map(Value::from)),
                    (if may_rank { 0.5 } else { 0.0 }, "x-max-priority", &[json!(1), json!(5)]),
                ],
            ),
        };
        arguments.as_object_mut().unwrap().extend(own.as_object().unwrap().clone());
        queue::Declare {
            durable: quorum || random.random_bool(0.3),
            exclusive: !quorum && random.random_bool(0.05),
            auto_delete: !quorum && random.random_bool(0.1),
            ..durable_queue(&self.queues[index], arguments)
        }
    }

    pub fn exchange(&self, random: &mut StdRng, index: usize) -> exchange::Declare {
        let alternate = pick(random, &self.exchanges);
        exchange::Declare {
            durable: random.random_bool(0.3),
            auto_delete: random.random_bool(0.15),
            internal: random.random_bool(0.05),
            arguments: table(some_of(random, &[(0.25, "alternate-exchange", &[json!(alternate)])])),
            ..exchange(&self.exchanges[index], pick(random, &["direct", "fanout", "topic", "topic", "headers"]))
        }
    }

    /// A binding to a queue or to an exchange.
    pub fn binding(&self, random: &mut StdRng, destinations: &[String]) -> exchange::Bind {
        let modes = ["all", "any", "all-with-x", "any-with-x"].map(Value::from);
        let mut arguments = headers(random);
        if random.random_bool(0.5) {
            arguments["x-match"] = pick(random, &modes);
        }
        exchange::Bind {
            source: pick(random, &self.exchanges).into(),
            destination: pick(random, destinations).into(),
            routing_key: pick(random, &PATTERNS).into(),
            arguments: table(arguments),
            nowait: false,
        }
    }

    /// An exchange and a routing key.
    pub fn address(&self, random: &mut StdRng) -> (String, String) {
        match self.feeds_quorum() || random.random_bool(0.5) {
            true => (String::new(), pick(random, &self.queues)),
            false => (pick(random, &self.exchanges), pick(random, &KEYS).into()),
        }
    }

    pub fn properties(&self, random: &mut StdRng) -> BasicProperties {
        let mut properties = BasicProperties::default();
        if random.random_bool(0.6) {
            let mut headers = headers(random);
            for name in ["CC", "BCC"] {
                if !self.feeds_quorum() && random.random_bool(0.1) {
                    // RabbitMQ hides any key from `x-death` if `BCC` had the same.
                    let may_repeat = name == "CC" || !self.has_dead_letters();
                    headers[name] = json!([if may_repeat { self.address(random).1 } else { "a.blind".into() }]);
                }
            }
            properties = properties.with_headers(table(headers));
        }
        if !self.feeds_quorum() && random.random_bool(0.4) {
            properties = properties.with_priority(random.random_range(0..8));
        }
        if random.random_bool(0.3) {
            properties = properties.with_delivery_mode(random.random_range(1..=2));
        }
        if random.random_bool(0.2) {
            properties = properties.with_expiration(self.ttl(random).to_string().into());
        }
        if random.random_bool(0.05) {
            properties = properties.with_user_id(pick(random, &["guest", "guest", "other"]).into());
        }
        properties
    }
}

fn headers(random: &mut StdRng) -> Value {
    let values = [json!(1), json!(1), json!("1"), Value::Null];
    some_of(random, &[(0.4, "size", &values), (0.3, "shape", &values), (0.2, "x-kind", &values)])
}
