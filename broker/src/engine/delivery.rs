//! A message's way out: expiry, dispatch to consumers, `basic.get`, and dropping from a full queue.

use amq_protocol::protocol::{AMQPClass, basic};

use super::dead_letter::Reason;
use super::refusal::Refusal;
use super::settlement::Unacked;
use super::timers::Timer;
use super::{ChannelKey, ConsumerKey, Engine, OUTBOX_BYTES, QueueKey};
use crate::store::{Entry, LaneId, Message};
use crate::wire::method::Envelope;
use crate::wire::properties::Properties;
use crate::wire::table::{Table, Value};

/// How many messages a queue may expire or drop before others get a turn.
const DISCARDS_PER_TURN: usize = 1024;

/// Who a message is handed to.
#[derive(Clone, Copy)]
enum Taker {
    Consumer(ConsumerKey),
    Get { channel: ChannelKey, no_ack: bool },
}

/// The properties with a quorum queue's `x-delivery-count`.
fn with_delivery_count(wire: &[u8], count: u32) -> Vec<u8> {
    let properties = Properties::parse(wire).expect("stored properties were checked");
    let mut headers = Table(properties.headers.unwrap_or_default()).without(&["x-delivery-count"]);
    Value::Integer(count.into()).put_field("x-delivery-count", &mut headers);
    let mut wire = Vec::new();
    Properties { headers: Some(&headers), ..properties }.encode(&mut wire);
    wire
}

impl Engine {
    /// Notes that a queue may have work. It is left for `serve_queues`, so as not to fall in the middle of something else.
    #[inline]
    pub(super) fn wake(&mut self, key: QueueKey) {
        if !std::mem::replace(&mut self.queues[key].awake, true) {
            self.awake.push_back(key);
        }
    }

    pub(super) fn resume_queue(&mut self, key: QueueKey) {
        if let Some(queue) = self.queues.get_mut(key) {
            queue.postponed = false;
            self.wake(key);
        }
    }

    #[inline]
    pub(super) fn serve_queues(&mut self) {
        while let Some(key) = self.awake.pop_front() {
            let Some(queue) = self.queues.get_mut(key) else { continue };
            queue.awake = false;
            if !queue.postponed && self.serve(key).is_none() {
                self.queues[key].postponed = true;
                self.postponed.push(key);
            }
        }
    }

    /// Delivers what consumers have room for. It gives nothing if it had to stop short.
    #[inline]
    pub(super) fn dispatch(&mut self, key: QueueKey, allowance: &mut usize) -> Option<()> {
        // A message whose deadline is this very moment may still go to a consumer that is ready for it.
        while !self.queues[key].rotation.is_empty()
            && let Some(lane) = self.first_live_lane(key, self.now, allowance)?
            && let Some(consumer) = self.next_consumer(key)
        {
            let entry = self.queues[key].take(&mut self.store, lane)?;
            self.hand_over(key, lane, entry, Taker::Consumer(consumer))?;
        }
        Some(())
    }

    #[inline]
    fn trim(&mut self, key: QueueKey, allowance: &mut usize) -> Option<()> {
        while self.queues[key].must_drop(&self.store)
            && let Some(lane) = self.queues[key].next_lane(&mut self.store)
        {
            self.discard_head(key, lane, Reason::MaxLength, allowance)?;
        }
        self.queues[key].trims_first = false;
        Some(())
    }

    /// Gives nothing if the queue has more to do than one turn allows.
    fn serve(&mut self, key: QueueKey) -> Option<()> {
        let mut allowance = DISCARDS_PER_TURN;
        if self.queues[key].trims_first {
            self.trim(key, &mut allowance)?;
        }
        self.dispatch(key, &mut allowance)?;
        // A message that has just come with a TTL of 0 pushes the head out before it expires.
        if self.queues[key].must_drop(&self.store) {
            self.first_live_lane(key, self.now, &mut allowance)?;
            self.trim(key, &mut allowance)?;
        }
        self.first_live_lane(key, self.now + 1, &mut allowance)?;
        self.trim(key, &mut allowance)?;
        let queue = &mut self.queues[key];
        if let Some(deadline) = queue.next_lane(&mut self.store).and_then(|lane| self.store.deadline(lane)) {
            self.timers.arm(&mut queue.timer, Timer::Queue(key), deadline.max(self.now + 1));
        }
        Some(())
    }

    /// Expires heads whose deadline is before `limit`, and gives the lane whose head is next to go out, if any.
    #[inline]
    fn first_live_lane(&mut self, key: QueueKey, limit: u64, allowance: &mut usize) -> Option<Option<LaneId>> {
        while let Some(lane) = self.queues[key].next_lane(&mut self.store) {
            let is_due = |deadline: Option<u64>| deadline.is_some_and(|deadline| deadline < limit);
            if !is_due(self.store.deadline(lane)) || !is_due(self.store.head(lane)?.deadline.map(u64::from)) {
                return Some(Some(lane));
            }
            self.discard_head(key, lane, Reason::Expired, allowance)?;
        }
        Some(None)
    }

    fn discard_head(&mut self, key: QueueKey, lane: LaneId, reason: Reason, allowance: &mut usize) -> Option<()> {
        let writes = self.queues[key].settings.dead_letter_exchange.is_some();
        let must_wait = writes && (self.store.is_congested() || self.scratch.commit_room == Some(0));
        *allowance = allowance.checked_sub(1).filter(|_| !must_wait)?;
        let entry = self.queues[key].take(&mut self.store, lane)?;
        self.bury(key, lane, &entry, reason);
        match &mut self.scratch.commit_room {
            Some(room) if writes => *room = room.saturating_sub(entry.location.length),
            Some(_) => {}
            None => self.store.boundary(),
        }
        Some(())
    }

    /// The next consumer with room. Those without leave the rotation until something makes room for them.
    #[inline]
    fn next_consumer(&mut self, key: QueueKey) -> Option<ConsumerKey> {
        loop {
            let candidate = *self.queues[key].rotation.front()?;
            let consumer = &mut self.consumers[candidate];
            let channel = &self.channels[consumer.channel];
            let outbox = &mut self.connections[channel.connection].outbox;
            let is_full = |count: u64, limit: u16| limit != 0 && count >= limit.into();
            let limited = is_full(consumer.unacked, consumer.prefetch)
                || (is_full(channel.prefetched, channel.shared_prefetch) && !self.queues[key].settings.quorum);
            let starved = outbox.backlog() >= OUTBOX_BYTES;
            outbox.starved |= starved;
            if starved || (limited && !consumer.no_ack) {
                consumer.parked = true;
                self.queues[key].rotation.pop_front();
                continue;
            }
            let queue = &mut self.queues[key];
            // A quorum queue's consumer gives up its place as soon as it is full, and not when next offered one.
            consumer.parked =
                queue.settings.quorum && !consumer.no_ack && is_full(consumer.unacked + 1, consumer.prefetch);
            if consumer.parked {
                queue.rotation.pop_front();
            } else if queue.rotation.len() > 1 {
                queue.rotation.pop_front();
                self.join_rotation(candidate);
            }
            return Some(candidate);
        }
    }

    /// Sends a message that was taken from a lane. It gives nothing if the store has failed.
    #[inline]
    fn hand_over(&mut self, key: QueueKey, lane: LaneId, entry: Entry, taker: Taker) -> Option<()> {
        let queue = &mut self.queues[key];
        let (channel_key, no_ack, consumer) = match taker {
            Taker::Consumer(consumer) => {
                (self.consumers[consumer].channel, self.consumers[consumer].no_ack, Some(consumer))
            }
            Taker::Get { channel, no_ack } => (channel, no_ack, None),
        };
        let channel = &mut self.channels[channel_key];
        channel.last_tag += 1;
        let (tag, redelivered) = (channel.last_tag, self.store.is_redelivery(lane, &entry));
        let envelope = match consumer {
            Some(consumer) => Envelope::Deliver { consumer: &self.consumers[consumer].tag, tag, redelivered },
            None => Envelope::GetOk { tag, redelivered, remaining: queue.message_count(&self.store) },
        };
        let message = self.store.read(&entry)?;
        let outbox = self.post.touch(channel.connection, &mut self.connections[channel.connection].outbox);
        if queue.settings.quorum && entry.returns > 0 {
            let properties = &with_delivery_count(message.properties, entry.returns);
            outbox.content(channel.number, envelope, &Message { properties, ..message });
        } else {
            outbox.content(channel.number, envelope, &message);
        }
        channel.traffic.count_delivery(redelivered);
        queue.traffic.count_delivery(redelivered);
        if no_ack {
            channel.has_settled = true;
            self.store.settle(lane, entry.sequence);
            return Some(());
        }
        queue.unacked += 1;
        if let Some(consumer) = consumer {
            self.consumers[consumer].unacked += 1;
            channel.prefetched += 1;
        }
        let timeout = queue.settings.consumer_timeout.unwrap_or(self.config.consumer_timeout.as_millis() as u64);
        let unacked = Unacked { queue: key, lane, sequence: entry.sequence, consumer, since: self.now, timeout };
        self.track(channel_key, tag, unacked);
        Some(())
    }

    pub(super) fn get(&mut self, channel: ChannelKey, get: &basic::Get) -> Result<(), Refusal> {
        let key = self.find_queue(channel, get.queue.as_str())?;
        self.check_get(key)?;
        self.note_use(key);
        if self.get_head(key, channel, get.no_ack).is_none() {
            self.send(channel, AMQPClass::Basic(basic::AMQPMethod::GetEmpty(basic::GetEmpty {})));
        }
        self.wake(key);
        Ok(())
    }

    fn get_head(&mut self, key: QueueKey, channel: ChannelKey, no_ack: bool) -> Option<()> {
        let mut allowance = DISCARDS_PER_TURN;
        let lane = self.first_live_lane(key, self.now + 1, &mut allowance)??;
        let entry = self.queues[key].take(&mut self.store, lane)?;
        // What has expired behind it is not counted as left, except by a quorum queue that awaits an ack.
        if no_ack || !self.queues[key].settings.quorum {
            self.first_live_lane(key, self.now + 1, &mut allowance);
        }
        self.hand_over(key, lane, entry, Taker::Get { channel, no_ack })
    }
}
