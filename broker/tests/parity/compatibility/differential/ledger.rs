//! What each client holds, as far as the choice of its next step depends on it.

use amq_protocol::protocol::{AMQPClass, basic, tx};

use super::session::{Action, CLIENTS, Outcome, Step};
use crate::client::{Method, Received};

/// An unacked delivery.
#[derive(Clone)]
pub struct Held {
    pub tag: u64,
    pub queue: String,
    /// Nothing for `basic.get`.
    pub consumer: Option<String>,
    pub priority: Option<u8>,
}

#[derive(Default)]
pub struct Holdings {
    /// Its channel has had its chance to enter a mode.
    pub is_set_up: bool,
    pub transactional: bool,
    /// Its open transaction has a publish.
    pub has_published: bool,
    /// A queue was deleted since its transaction began, so RabbitMQ may fail the commit.
    pub lost_a_queue: bool,
    /// Tags and their queues.
    pub consumers: Vec<(String, String)>,
    pub unacked: Vec<Held>,
    /// Settled in a transaction that is still open.
    pub staged: Vec<Held>,
}

#[derive(Default)]
pub struct Ledger {
    pub clients: [Holdings; CLIENTS],
    pub queues: Vec<String>,
}

impl Holdings {
    pub fn held(&self) -> impl Iterator<Item = &Held> + Clone {
        self.unacked.iter().chain(&self.staged)
    }

    fn settle(&mut self, tag: u64, multiple: bool) {
        let is_settled = |held: &mut Held| held.tag == tag || (multiple && (held.tag < tag || tag == 0));
        let settled: Vec<_> = self.unacked.extract_if(.., is_settled).collect();
        if self.transactional {
            self.staged.extend(settled);
        }
    }

    fn note_method(&mut self, method: &AMQPClass, outcome: &Outcome) {
        use basic::AMQPMethod::{Ack, Cancel, Consume, Get, Nack, Recover, Reject};
        match method {
            AMQPClass::Basic(Ack(ack)) => self.settle(ack.delivery_tag, ack.multiple),
            AMQPClass::Basic(Nack(nack)) => self.settle(nack.delivery_tag, nack.multiple),
            AMQPClass::Basic(Reject(reject)) => self.settle(reject.delivery_tag, false),
            AMQPClass::Basic(Recover(_)) => self.unacked.clear(),
            AMQPClass::Basic(Consume(it)) => self.consumers.push((it.consumer_tag.to_string(), it.queue.to_string())),
            AMQPClass::Basic(Cancel(cancel)) => self.forget(cancel),
            AMQPClass::Basic(Get(get)) if !get.no_ack => {
                if let Some(answer) = &outcome.answer
                    && let Some(got) = basic::GetOk::within(&answer.method)
                {
                    let (queue, priority) = (get.queue.to_string(), *answer.properties.priority());
                    self.unacked.push(Held { tag: got.delivery_tag, queue, consumer: None, priority });
                }
            }
            AMQPClass::Tx(tx::AMQPMethod::Select(_)) => self.transactional = true,
            AMQPClass::Tx(tx::AMQPMethod::Commit(_)) => {
                self.staged.clear();
                self.has_published = false;
            }
            AMQPClass::Tx(tx::AMQPMethod::Rollback(_)) => {
                self.unacked.append(&mut self.staged);
                (self.has_published, self.lost_a_queue) = (false, false);
            }
            _ => {}
        }
    }

    fn note_event(&mut self, event: &Received) {
        if let Some(cancel) = basic::Cancel::within(&event.method) {
            self.forget(cancel);
        } else if let Some(deliver) = basic::Deliver::within(&event.method)
            && let Some((consumer, queue)) = self.consumers.iter().find(|(tag, _)| tag == deliver.consumer_tag.as_str())
            && !consumer.starts_with(NO_ACK)
        {
            self.unacked.push(Held {
                tag: deliver.delivery_tag,
                queue: queue.clone(),
                consumer: Some(consumer.clone()),
                priority: *event.properties.priority(),
            });
        }
    }

    fn forget(&mut self, cancel: &basic::Cancel) {
        self.consumers.retain(|(tag, _)| tag != cancel.consumer_tag.as_str());
    }
}

/// How the tag of a consumer that does not ack starts.
pub const NO_ACK: &str = "no-ack";

impl Ledger {
    pub fn note(&mut self, step: &Step, outcome: &Outcome) {
        let client = &mut self.clients[step.client];
        if outcome.ends_channel(step) {
            *client = Holdings::default();
        } else if let Action::Call(method) | Action::Cast(method) = &step.action {
            client.note_method(method, outcome);
        } else {
            client.has_published = client.transactional;
        }
        for (client, events) in self.clients.iter_mut().zip(&outcome.events) {
            events.iter().for_each(|event| client.note_event(event));
            client.lost_a_queue |= client.transactional && outcome.counts.values().any(Result::is_err);
        }
        self.queues =
            outcome.counts.iter().filter(|(_, counts)| counts.is_ok()).map(|(name, _)| name.clone()).collect();
    }
}
