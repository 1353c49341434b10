//! Consumers: their making and cancelling, prefetch, priority, and the single active one.

use std::cmp::Reverse;

use amq_protocol::protocol::{AMQPClass, basic};

use super::arguments::Arguments;
use super::refusal::{Code, Refusal};
use super::reply_to::REPLY_QUEUE;
use super::{ChannelKey, ConsumerKey, Engine, QueueKey};
use crate::wire::table::Table;

/// What a quorum queue takes a prefetch of 0 for.
const QUORUM_PREFETCH: u16 = 2000;

pub struct Consumer {
    pub channel: ChannelKey,
    pub queue: QueueKey,
    pub tag: Box<str>,
    pub no_ack: bool,
    pub exclusive: bool,
    pub priority: i64,
    /// 0 for no limit.
    pub prefetch: u16,
    pub unacked: u64,
    /// It left its queue's rotation for want of room.
    pub parked: bool,
    /// It is the single active one, and gives way to one of higher priority once its deliveries are settled.
    yielding: bool,
    /// Higher than that of every earlier consumer of its queue.
    serial: u64,
}

impl Engine {
    pub(super) fn set_prefetch(&mut self, key: ChannelKey, qos: &basic::Qos) {
        let channel = &mut self.channels[key];
        if qos.global {
            channel.shared_prefetch = qos.prefetch_count;
        } else {
            (channel.consumer_prefetch, channel.shared_prefetch) = (qos.prefetch_count, 0);
        }
        self.unpark_channel(key);
        self.send(key, AMQPClass::Basic(basic::AMQPMethod::QosOk(basic::QosOk {})));
    }

    pub(super) fn consume(&mut self, key: ChannelKey, consume: &basic::Consume) -> Result<(), Refusal> {
        let tag = match consume.consumer_tag.as_str() {
            "" => self.generate_name("amq.ctag-"),
            tag => tag.to_owned(),
        };
        let channel = &self.channels[key];
        if channel.consumers.contains_key(&*tag)
            || channel.reply_consumer.as_ref().is_some_and(|reply| *reply.tag == tag)
        {
            return Err(Code::NotAllowed.because(format!("attempt to reuse consumer tag '{tag}'")));
        }
        if consume.queue.as_str() == REPLY_QUEUE {
            self.add_reply_consumer(key, &tag, consume.no_ack)?;
        } else {
            self.add_consumer(key, &tag, consume)?;
        }
        if !consume.nowait {
            self.send(
                key,
                AMQPClass::Basic(basic::AMQPMethod::ConsumeOk(basic::ConsumeOk { consumer_tag: tag.into() })),
            );
        }
        Ok(())
    }

    fn add_consumer(&mut self, key: ChannelKey, tag: &str, consume: &basic::Consume) -> Result<(), Refusal> {
        let queue_key = self.find_queue(key, consume.queue.as_str())?;
        let (queue, channel) = (&self.queues[queue_key], &self.channels[key]);
        let resource = || self.describe_queue(queue_key);
        let arguments = self.encode_arguments(&consume.arguments)?;
        let priority =
            Arguments { table: Table(&arguments), resource: &resource() }.consumer_priority(queue.settings.quorum)?;
        if queue.settings.quorum && channel.shared_prefetch != 0 {
            return Err(Code::NotImplemented.because(format!("{} does not support global qos", resource())));
        }
        let exclusive = consume.exclusive && !queue.settings.quorum;
        let taken = queue.consumers.first().is_some_and(|&first| exclusive || self.consumers[first].exclusive);
        if taken || (exclusive && queue.settings.single_active_consumer) {
            return Err(Code::AccessRefused.because(format!("{} in exclusive use", resource())));
        }
        let prefetch = match channel.consumer_prefetch {
            0 if queue.settings.quorum => QUORUM_PREFETCH,
            prefetch => prefetch,
        };
        let consumer = self.consumers.insert(Consumer {
            serial: queue.consumers_made,
            channel: key,
            queue: queue_key,
            tag: tag.into(),
            no_ack: consume.no_ack,
            exclusive,
            priority,
            prefetch,
            unacked: 0,
            parked: false,
            yielding: false,
        });
        self.channels[key].consumers.insert(tag.into(), consumer);
        let queue = &mut self.queues[queue_key];
        queue.consumers_made += 1;
        if queue.settings.single_active_consumer && !queue.consumers.is_empty() {
            self.join_waiting(consumer);
            self.review_active(queue_key);
        } else {
            queue.consumers.push(consumer);
            self.activate(consumer);
        }
        Ok(())
    }

    fn activate(&mut self, key: ConsumerKey) {
        self.join_rotation(key);
        self.wake(self.consumers[key].queue);
    }

    /// Puts a consumer in line behind the single active one: by priority, in a quorum queue then by prefetch, and
    /// then by age.
    fn join_waiting(&mut self, key: ConsumerKey) {
        let queue = &mut self.queues[self.consumers[key].queue];
        let claim = |key: ConsumerKey| {
            let Consumer { priority, prefetch, serial, .. } = self.consumers[key];
            (priority, queue.settings.quorum.then_some(prefetch), Reverse(serial))
        };
        let ahead = queue.consumers[1..].partition_point(|&other| claim(other) > claim(key));
        queue.consumers.insert(1 + ahead, key);
    }

    /// In a quorum queue, the single active consumer gets no more once it is outranked, and then gives way.
    fn review_active(&mut self, key: QueueKey) {
        let queue = &mut self.queues[key];
        let (active_key, rival) =
            (queue.consumers[0], queue.consumers.get(1).map(|&next| self.consumers[next].priority));
        let active = &mut self.consumers[active_key];
        active.yielding |= queue.settings.quorum && rival > Some(active.priority);
        if active.yielding {
            active.parked = false;
            queue.rotation.clear();
            if active.unacked == 0 {
                active.yielding = false;
                self.join_waiting(active_key);
                self.queues[key].consumers.remove(0);
                self.activate(self.queues[key].consumers[0]);
            }
        }
    }

    pub(super) fn cancel(&mut self, key: ChannelKey, basic::Cancel { consumer_tag, nowait }: basic::Cancel) {
        let channel = &mut self.channels[key];
        if let Some(consumer) = channel.consumers.remove(consumer_tag.as_str()) {
            self.remove_consumer(consumer);
        } else if channel.reply_consumer.as_ref().is_some_and(|reply| *reply.tag == *consumer_tag.as_str()) {
            self.cancel_reply_consumer(key);
        }
        if !nowait {
            self.send(key, AMQPClass::Basic(basic::AMQPMethod::CancelOk(basic::CancelOk { consumer_tag })));
        }
    }

    /// Takes a consumer, which its channel has already forgotten, off its queue. Its deliveries stay unacked.
    pub(super) fn remove_consumer(&mut self, key: ConsumerKey) {
        let queue_key = self.consumers.remove(key).expect("the consumer exists").queue;
        let queue = &mut self.queues[queue_key];
        let was_first = queue.consumers.first() == Some(&key);
        queue.consumers.retain(|&other| other != key);
        queue.rotation.retain(|&other| other != key);
        match queue.consumers.first() {
            None if queue.auto_delete && !self.stopping => self.remove_queue(queue_key),
            None => self.note_use(queue_key),
            Some(&next) if was_first && queue.settings.single_active_consumer => self.activate(next),
            Some(_) => {}
        }
    }

    /// Ends a consumer whose queue is being deleted, and tells its client.
    pub(super) fn evict_consumer(&mut self, key: ConsumerKey) {
        let Consumer { channel: channel_key, tag, .. } = self.consumers.remove(key).expect("the consumer exists");
        let channel = &mut self.channels[channel_key];
        channel.consumers.remove(&tag);
        if self.connections[channel.connection].capabilities.cancel_notify {
            let cancel = basic::Cancel { consumer_tag: (*tag).into(), nowait: true };
            self.send(channel_key, AMQPClass::Basic(basic::AMQPMethod::Cancel(cancel)));
        }
    }

    /// Puts a consumer behind all others of its priority or higher.
    pub(super) fn join_rotation(&mut self, key: ConsumerKey) {
        let Consumer { queue, priority, .. } = self.consumers[key];
        let rotation = &mut self.queues[queue].rotation;
        rotation.insert(rotation.partition_point(|&other| self.consumers[other].priority >= priority), key);
    }

    /// One of a consumer's deliveries is settled.
    #[inline]
    pub(super) fn return_credit(&mut self, key: ChannelKey, consumer_key: ConsumerKey) {
        if let Some(consumer) = self.consumers.get_mut(consumer_key) {
            consumer.unacked -= 1;
            match (consumer.yielding, consumer.queue) {
                (true, queue) => self.review_active(queue),
                (false, _) => self.unpark(consumer_key),
            }
        }
        let channel = &mut self.channels[key];
        channel.prefetched -= 1;
        if channel.prefetched + 1 == u64::from(channel.shared_prefetch) {
            self.unpark_channel(key);
        }
    }

    /// Unparks a channel's consumers, starting with a different one each time so that none is starved.
    pub(super) fn unpark_channel(&mut self, key: ChannelKey) {
        let channel = &mut self.channels[key];
        let mut consumers: Vec<_> = channel.consumers.values().copied().collect();
        channel.unparkings += 1;
        let first = channel.unparkings % consumers.len().max(1);
        consumers.rotate_left(first);
        // One that its own prefetch holds up would get a place in the rotation too early.
        consumers.retain(|&key| {
            let Consumer { prefetch, unacked, .. } = self.consumers[key];
            prefetch == 0 || unacked < prefetch.into()
        });
        consumers.into_iter().for_each(|consumer| self.unpark(consumer));
    }

    #[inline]
    fn unpark(&mut self, key: ConsumerKey) {
        if std::mem::take(&mut self.consumers[key].parked) {
            self.activate(key);
        }
    }
}
