//! A few clients of one broker: taking a step, and seeing all that came of it.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};
use std::thread::sleep;
use std::time::{Duration, Instant};

use amq_protocol::protocol::{AMQPClass, BasicProperties, basic, channel, confirm, exchange, queue};

use super::vocabulary::Vocabulary;
use crate::brokers::Target;
use crate::client::{Channel, Method, Received, Refusal, content, encode, eventually, json, table};

pub const CLIENTS: usize = 3;
/// Past this, a message with a TTL of 0 has expired on a clock that counts milliseconds.
const CLOCK_TICK: Duration = Duration::from_millis(2);

pub enum Action {
    Call(AMQPClass),
    /// A method that has no answer.
    Cast(AMQPClass),
    Publish(basic::Publish, Box<BasicProperties>, String),
    Reconnect,
}

pub struct Step {
    pub client: usize,
    pub action: Action,
}

#[derive(Default, PartialEq)]
pub struct Outcome {
    pub answer: Option<Received>,
    pub refusal: Option<Refusal>,
    confirms: Vec<bool>,
    /// The deliveries, returns and cancellations of each client.
    pub events: [Vec<Received>; CLIENTS],
    /// The ready messages and consumers of each queue, or the code with which asking for them is refused.
    pub counts: BTreeMap<String, Result<(u32, u32), u16>>,
}

/// Each has its own connection, since RabbitMQ closes the channels of one in no fixed order.
struct Client {
    channel: Channel,
    /// Asks for counts, so that a missing queue does not close the other channel.
    probe: Channel,
    confirming: bool,
}

impl Client {
    fn connect(broker: Target) -> Self {
        let connection = broker.connect();
        Self { channel: connection.channel(), probe: connection.channel(), confirming: false }
    }
}

pub struct Session<'a> {
    broker: Target,
    vocabulary: &'a Vocabulary,
    clients: [Client; CLIENTS],
    /// The queues that may exist, each with a client that is not locked out of it.
    queues: BTreeMap<String, usize>,
}

impl<'a> Session<'a> {
    pub fn open(broker: Target, vocabulary: &'a Vocabulary) -> Self {
        Self { broker, vocabulary, clients: std::array::from_fn(|_| Client::connect(broker)), queues: BTreeMap::new() }
    }

    /// The bundled broker has done all that follows from a step by the time it answers the next method.
    pub fn record(&mut self, step: &Step) -> Outcome {
        let mut outcome = self.take(step);
        self.observe(&mut outcome);
        self.finish(outcome)
    }

    /// RabbitMQ's queues work in the background, so it is watched until it has done what is expected. Anything that
    /// it does beyond that shows in the next step.
    pub fn replay(&mut self, step: &Step, expected: &Outcome, patience: Duration) -> Outcome {
        let mut outcome = self.take(step);
        let (deadline, mut pause) = (Instant::now() + patience, Duration::from_millis(1));
        self.observe(&mut outcome);
        while outcome != *expected && outcome.answer == expected.answer && Instant::now() < deadline {
            sleep(pause);
            pause += pause / 2;
            self.observe(&mut outcome);
        }
        self.finish(outcome)
    }

    pub fn clean_up(self) {
        self.clients.iter().for_each(|client| client.channel.connection.close());
        let connection = self.broker.connect();
        let mut channel = connection.channel();
        for name in &self.vocabulary.queues {
            // RabbitMQ can keep an exclusive queue locked for a moment after its connection has closed.
            let delete = queue::Delete { queue: name.as_str().into(), ..Default::default() };
            eventually(|| channel.call(delete.clone()).inspect_err(|_| channel = connection.channel()).is_ok());
        }
        for name in &self.vocabulary.exchanges {
            channel.must(exchange::Delete { exchange: name.as_str().into(), if_unused: false, nowait: false });
        }
        connection.close();
    }

    fn take(&mut self, step: &Step) -> Outcome {
        let (mut outcome, client) = (Outcome::default(), &mut self.clients[step.client]);
        let channel = &client.channel;
        let answer = match &step.action {
            Action::Call(method) => channel.call(method.clone()).map(Some),
            Action::Cast(method) => {
                channel.send(method.clone());
                channel.round_trip().map(|_| None)
            }
            Action::Publish(publish, properties, body) if client.confirming => {
                channel.post(publish.clone(), *properties.clone(), body);
                channel.round_trip().map(|_| outcome.confirms = channel.confirms()).map(|()| None)
            }
            Action::Publish(publish, properties, body) => {
                let frames = content(channel.number, publish.clone(), *properties.clone(), body.as_bytes());
                channel.connection.write(&encode(&frames));
                channel.round_trip().map(|_| None)
            }
            Action::Reconnect => {
                channel.connection.close();
                Ok(None)
            }
        };
        match answer {
            Ok(answer) => outcome.answer = answer.map(comparable),
            // RabbitMQ lets Erlang's notation into one of its texts.
            Err(refusal) => {
                outcome.refusal = Some(Refusal { text: refusal.text.replace(r#"<<"quorum">>"#, "quorum"), ..refusal })
            }
        }
        if let Action::Call(method) = &step.action {
            client.confirming |= confirm::Select::within(method).is_some() && outcome.answer.is_some();
        }
        if let Some(AMQPClass::Queue(queue::AMQPMethod::DeclareOk(ok))) =
            outcome.answer.as_mut().map(|ok| &mut ok.method)
        {
            ok.consumer_count = self.vocabulary.comparable_consumers(ok.queue.as_str(), ok.consumer_count);
            self.queues.insert(ok.queue.to_string(), step.client);
        }
        self.reopen_if_closed(step, &outcome);
        outcome
    }

    fn reopen_if_closed(&mut self, step: &Step, outcome: &Outcome) {
        let client = &mut self.clients[step.client];
        if matches!(step.action, Action::Reconnect) || outcome.refusal.as_ref().is_some_and(|it| it.ends_connection) {
            *client = Client::connect(self.broker);
        } else if outcome.ends_channel(step) {
            client.channel = Channel::open(&client.channel.connection, client.channel.number).unwrap();
            client.confirming = false;
            // A commit that fails may or may not deliver something to its own channel before that closes.
            client.channel.connection.take_rest();
        }
    }

    fn observe(&mut self, outcome: &mut Outcome) {
        for (name, &client) in &self.queues {
            let probe = &mut self.clients[client].probe;
            let counts = probe.inspect(name).map_err(|refusal| refusal.code);
            if counts.is_err() {
                *probe = Channel::open(&probe.connection, probe.number).unwrap();
            }
            let counts =
                counts.map(|(ready, consumers)| (ready, self.vocabulary.comparable_consumers(name, consumers)));
            outcome.counts.insert(name.clone(), counts);
        }
        self.clients.iter().for_each(|client| client.channel.send(channel::Flow { active: true }));
        for (Client { channel, .. }, events) in self.clients.iter().zip(&mut outcome.events) {
            channel.answer().unwrap();
            events.extend(channel.connection.take_rest().into_iter().map(comparable));
            // Only deliveries, and returns, have an order among themselves.
            events.sort_by_key(|event| {
                (
                    event.is::<basic::Return>(),
                    basic::Cancel::within(&event.method).map(|it| it.consumer_tag.to_string()),
                )
            });
        }
    }

    fn finish(&mut self, outcome: Outcome) -> Outcome {
        self.queues.retain(|name, _| outcome.counts[name].is_ok());
        if self.vocabulary.expires {
            sleep(CLOCK_TICK);
        }
        outcome
    }
}

/// Leaves out the time of a death.
fn comparable(mut received: Received) -> Received {
    if let Some(headers) = received.properties.headers().as_ref().map(json) {
        received.properties = received.properties.with_headers(table(headers));
    }
    received
}

impl Outcome {
    pub fn ends_channel(&self, step: &Step) -> bool {
        let is_closed = self.answer.as_ref().is_some_and(Received::is::<channel::CloseOk>);
        is_closed || self.refusal.is_some() || matches!(step.action, Action::Reconnect)
    }
}

/// A method with its content, less the fields that are not set.
fn describe(method: &impl fmt::Debug, properties: &BasicProperties, body: &[u8]) -> String {
    let mut text = format!("{method:?}");
    if !body.is_empty() {
        let headers = properties.headers().as_ref().map(json).unwrap_or_default();
        let (priority, mode, expiration) = (properties.priority(), properties.delivery_mode(), properties.expiration());
        let body = String::from_utf8_lossy(body);
        text += &format!(" {body:?} priority: {priority:?}, mode: {mode:?}, ttl: {expiration:?}, headers: {headers}");
    }
    text.replace("ShortString", "")
}

impl Display for Step {
    fn fmt(&self, formatter: &mut Formatter<'_>) -> fmt::Result {
        let action = match &self.action {
            Action::Call(method) | Action::Cast(method) => describe(method, &BasicProperties::default(), &[]),
            Action::Publish(publish, properties, body) => describe(publish, properties, body.as_bytes()),
            Action::Reconnect => "reconnects".into(),
        };
        write!(formatter, "client {}: {action}", self.client)
    }
}

impl Display for Outcome {
    fn fmt(&self, formatter: &mut Formatter<'_>) -> fmt::Result {
        let received = |it: &Received| describe(&it.method, &it.properties, &it.body);
        let mut lines: Vec<_> = self.answer.iter().map(received).collect();
        lines.extend(self.refusal.iter().map(|refusal| format!("{refusal:?}")));
        lines.extend(self.confirms.iter().map(|acked| format!("acked: {acked}")));
        for (client, events) in self.events.iter().enumerate() {
            lines.extend(events.iter().map(|event| format!("to client {client}: {}", received(event))));
        }
        lines.push(format!("counts: {:?}", self.counts));
        lines.iter().try_for_each(|line| writeln!(formatter, "    {line}"))
    }
}
