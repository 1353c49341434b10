//! Acks, nacks, requeues, and the limit on how long a delivery may stay unacked.

use super::dead_letter::Reason;
use super::refusal::{Code, Refusal};
use super::timers::Timer;
use super::{ChannelKey, ConsumerKey, Engine, QueueKey};
use crate::store::LaneId;

/// A delivery that waits for its ack. Its queue and consumer may be gone by then.
#[derive(Clone, Copy)]
pub struct Unacked {
    pub queue: QueueKey,
    pub lane: LaneId,
    pub sequence: u64,
    /// Nothing for `basic.get`.
    pub consumer: Option<ConsumerKey>,
    pub since: u64,
    pub timeout: u64,
}

impl Unacked {
    fn deadline(&self) -> u64 {
        self.since.saturating_add(self.timeout)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Ack,
    Reject,
    Requeue,
}

impl Engine {
    #[inline]
    pub(super) fn track(&mut self, key: ChannelKey, tag: u64, unacked: Unacked) {
        let channel = &mut self.channels[key];
        self.timers.arm(&mut channel.timer, Timer::Channel(key), unacked.deadline());
        channel.unacked.push(tag, unacked);
    }

    /// Makes deliveries whose settlement was rolled back unacked again.
    pub(super) fn track_again(&mut self, key: ChannelKey, settlements: &[(u64, Unacked, Outcome)]) {
        let channel = &mut self.channels[key];
        if let Some(deadline) = settlements.iter().map(|(_, unacked, _)| unacked.deadline()).min() {
            self.timers.arm(&mut channel.timer, Timer::Channel(key), deadline);
            channel.unacked.restore(settlements.iter().map(|&(tag, unacked, _)| (tag, unacked)));
        }
    }

    #[inline]
    pub(super) fn acknowledge(&mut self, key: ChannelKey, tag: u64, multiple: bool) -> Result<(), Refusal> {
        self.settle_tags(key, tag, multiple, Outcome::Ack)
    }

    /// With `multiple`, every tag up to `tag`, where 0 means all.
    #[inline]
    pub(super) fn settle_tags(
        &mut self,
        key: ChannelKey,
        tag: u64,
        multiple: bool,
        outcome: Outcome,
    ) -> Result<(), Refusal> {
        let unknown = || Code::PreconditionFailed.because(format!("unknown delivery tag {tag}"));
        let channel = &mut self.channels[key];
        if !multiple {
            let unacked = channel.unacked.remove(tag).ok_or_else(unknown)?;
            self.settle_or_stage(key, tag, unacked, outcome);
            return Ok(());
        }
        if tag != 0 && !channel.unacked.contains(tag) {
            return Err(unknown());
        }
        // A dead letter can cause deliveries on the way, which the client has not seen.
        let last = if tag == 0 { channel.last_tag } else { tag };
        while let Some((tag, unacked)) = self.channels[key].unacked.pop_through(last) {
            self.settle_or_stage(key, tag, unacked, outcome);
            self.store.boundary();
        }
        Ok(())
    }

    pub(super) fn recover(&mut self, key: ChannelKey, requeue: bool) -> Result<(), Refusal> {
        if !requeue {
            return Err(Code::NotImplemented.because("requeue=false"));
        }
        self.requeue_all(key);
        Ok(())
    }

    pub(super) fn requeue_all(&mut self, key: ChannelKey) {
        let last = self.channels[key].last_tag;
        while let Some((_, unacked)) = self.channels[key].unacked.pop_through(last) {
            self.settle(key, unacked, Outcome::Requeue);
            self.store.boundary();
        }
    }

    #[inline]
    fn settle_or_stage(&mut self, key: ChannelKey, tag: u64, unacked: Unacked, outcome: Outcome) {
        match &mut self.channels[key].transaction {
            Some(transaction) => transaction.settlements.push((tag, unacked, outcome)),
            None => self.settle(key, unacked, outcome),
        }
    }

    #[inline]
    pub(super) fn settle(&mut self, key: ChannelKey, unacked: Unacked, outcome: Outcome) {
        let Unacked { queue: queue_key, lane, sequence, .. } = unacked;
        let channel = &mut self.channels[key];
        channel.has_settled = true;
        channel.traffic.acked += u64::from(outcome == Outcome::Ack);
        if let Some(consumer) = unacked.consumer {
            self.return_credit(key, consumer);
        }
        let Some(queue) = self.queues.get_mut(queue_key) else { return };
        queue.unacked -= 1;
        if outcome == Outcome::Ack {
            queue.traffic.acked += 1;
            return self.store.settle(lane, sequence);
        }
        *if outcome == Outcome::Reject { &mut self.counters.rejected } else { &mut self.counters.requeued } += 1;
        let entry = self.store.entry(lane, sequence);
        if outcome == Outcome::Reject {
            self.bury(queue_key, lane, &entry, Reason::Rejected);
        } else if !self.stopping && queue.settings.delivery_limit.is_some_and(|limit| u64::from(entry.returns) >= limit)
        {
            self.bury(queue_key, lane, &entry, Reason::DeliveryLimit);
        } else {
            // A quorum queue serves requeued messages in the order of their return, and a classic one in place.
            queue.requeues += u64::from(queue.settings.quorum);
            queue.trims_first = !queue.settings.quorum;
            self.store.requeue(lane, sequence, queue.requeues);
            self.wake(queue_key);
        }
    }

    pub(super) fn on_channel_timer(&mut self, key: ChannelKey) {
        let channel = &mut self.channels[key];
        let Some(oldest) = channel.unacked.values().min_by_key(|unacked| unacked.deadline()) else { return };
        if oldest.deadline() > self.now {
            return self.timers.arm(&mut channel.timer, Timer::Channel(key), oldest.deadline());
        }
        let reason = format!(
            "delivery acknowledgement on channel {} timed out. Timeout value used: {} ms",
            channel.number, oldest.timeout
        );
        self.fail_channel(key, Code::PreconditionFailed.because(reason), (0, 0));
    }
}
