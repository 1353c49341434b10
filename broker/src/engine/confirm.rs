//! Publisher confirms: in order, cumulative, and only after the sync that they rely on.

use std::collections::VecDeque;

use amq_protocol::protocol::{AMQPClass, confirm};

use super::refusal::{Code, Refusal};
use super::{ChannelKey, Engine};
use crate::store::Ticket;

/// Consecutive publishes with one answer.
struct Run {
    ticket: Ticket,
    last: u64,
    accepted: bool,
}

#[derive(Default)]
pub struct Confirms {
    published: u64,
    answered: u64,
    owed: VecDeque<Run>,
}

impl Confirms {
    pub fn unanswered(&self) -> u64 {
        self.published - self.answered
    }
}

impl Engine {
    pub(super) fn select_confirms(&mut self, key: ChannelKey, nowait: bool) -> Result<(), Refusal> {
        let channel = &mut self.channels[key];
        if channel.transaction.is_some() {
            return Err(Code::PreconditionFailed.because("cannot switch from tx to confirm mode"));
        }
        channel.confirms.get_or_insert_default();
        if !nowait {
            self.send(key, AMQPClass::Confirm(confirm::AMQPMethod::SelectOk(confirm::SelectOk {})));
        }
        Ok(())
    }

    /// Notes the answer to a channel's latest publish, if the channel is in confirm mode.
    #[inline]
    pub(super) fn owe_confirm(&mut self, key: ChannelKey, accepted: bool, durable: bool) {
        let Some(confirms) = &mut self.channels[key].confirms else { return };
        let ticket = if durable { self.store.commit_messages() } else { Ticket::default() };
        confirms.published += 1;
        match confirms.owed.back_mut() {
            Some(run) if run.accepted == accepted && run.ticket >= ticket => run.last = confirms.published,
            last => {
                if last.is_none() {
                    self.confirming.push(key);
                }
                confirms.owed.push_back(Run { ticket, last: confirms.published, accepted });
            }
        }
    }

    pub(super) fn send_confirms(&mut self) {
        let mut confirming = std::mem::take(&mut self.confirming);
        confirming.retain(|&key| self.answer_through(key, self.store.synced()));
        self.confirming = confirming;
    }

    /// Whether a confirm that waits for no sync is yet to be sent.
    pub(super) fn owes_ready_confirms(&self) -> bool {
        let mut oldest =
            self.confirming.iter().filter_map(|&key| self.channels.get(key)?.confirms.as_ref()?.owed.front());
        oldest.any(|run| run.ticket <= self.store.synced())
    }

    /// Queues every confirm that a closing channel still owes, to go out after their sync.
    pub(super) fn finish_confirms(&mut self, key: ChannelKey) {
        let channel = &self.channels[key];
        if let Some(ticket) = channel.confirms.iter().flat_map(|confirms| &confirms.owed).map(|run| run.ticket).max() {
            self.hold(channel.connection, ticket);
            self.answer_through(key, ticket);
        }
    }

    /// Returns whether the channel still owes any.
    fn answer_through(&mut self, key: ChannelKey, synced: Ticket) -> bool {
        let Some(channel) = self.channels.get_mut(key) else { return false };
        let confirms = channel.confirms.as_mut().expect("the channel is in confirm mode");
        while let Some(Run { last, accepted, .. }) = confirms.owed.pop_front_if(|run| run.ticket <= synced) {
            if confirms.owed.front().is_some_and(|next| next.ticket <= synced && next.accepted == accepted) {
                continue;
            }
            let count = last - std::mem::replace(&mut confirms.answered, last);
            *if accepted { &mut channel.traffic.confirmed } else { &mut channel.traffic.nacked } += count;
            let outbox = self.post.touch(channel.connection, &mut self.connections[channel.connection].outbox);
            outbox.confirm(channel.number, accepted, last, count > 1);
        }
        !confirms.owed.is_empty()
    }
}
