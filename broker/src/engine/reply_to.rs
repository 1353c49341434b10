//! Direct reply-to: answers go straight to the asking channel, through no queue.

use super::refusal::{Code, Refusal};
use super::{ChannelKey, Engine};
use crate::store::Message;
use crate::wire::method::Envelope;

pub const REPLY_QUEUE: &str = "amq.rabbitmq.reply-to";

pub struct ReplyConsumer {
    pub tag: Box<str>,
    address: Box<[u8]>,
}

impl Engine {
    pub(super) fn add_reply_consumer(&mut self, key: ChannelKey, tag: &str, no_ack: bool) -> Result<(), Refusal> {
        if self.channels[key].reply_consumer.is_some() {
            return Err(Code::PreconditionFailed.because("reply consumer already set"));
        } else if !no_ack {
            return Err(Code::PreconditionFailed.because("reply consumer cannot acknowledge"));
        }
        let address: Box<[u8]> = self.generate_name(&format!("{REPLY_QUEUE}.")).into_bytes().into();
        self.reply_channels.insert(address.clone(), key);
        self.channels[key].reply_consumer = Some(Box::new(ReplyConsumer { tag: tag.into(), address }));
        Ok(())
    }

    pub(super) fn cancel_reply_consumer(&mut self, key: ChannelKey) {
        if let Some(consumer) = self.channels[key].reply_consumer.take() {
            self.reply_channels.remove(&consumer.address);
        }
    }

    /// What replaces a `reply_to` property that asks for a direct reply.
    #[inline]
    pub(super) fn reply_address(&self, key: ChannelKey, reply_to: Option<&[u8]>) -> Result<Option<&[u8]>, Refusal> {
        match &self.channels[key].reply_consumer {
            _ if reply_to != Some(REPLY_QUEUE.as_bytes()) => Ok(None),
            Some(consumer) => Ok(Some(&consumer.address)),
            None => Err(Code::PreconditionFailed.because("fast reply consumer does not exist")),
        }
    }

    /// A reply is dropped if its client is gone, or has stopped reading.
    pub(super) fn deliver_reply(&mut self, key: ChannelKey, message: &Message<'_>) {
        let Some(channel) = self.channels.get_mut(key) else { return };
        let outbox = &mut self.connections[channel.connection].outbox;
        let has_room = outbox.backlog() <= self.config.max_message_bytes as usize + super::OUTBOX_BYTES;
        if let Some(consumer) = channel.reply_consumer.as_ref().filter(|_| has_room) {
            channel.last_tag += 1;
            let envelope = Envelope::Deliver { consumer: &consumer.tag, tag: channel.last_tag, redelivered: false };
            self.post.touch(channel.connection, outbox).content(channel.number, envelope, message);
        }
    }
}
