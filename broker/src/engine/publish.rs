//! A message's way in: checks, routing, queue limits, and the store.

use std::num::NonZeroU64;

use super::arguments::{LONGEST_TTL, Overflow};
use super::dead_letter::Reason;
use super::notes::Notes;
use super::refusal::{Code, Refusal};
use super::route::Route;
use super::{ChannelKey, Engine, ExchangeKey, QueueKey};
use crate::store::{Message, Target};
use crate::wire::method::{Envelope, Publish};
use crate::wire::properties::Properties;
use crate::wire::table::{TOO_DEEP, Table, Value};

/// Full queues that dead-letter into each other would otherwise pass a message along every path between them.
const MOST_SPILLS: u8 = 32;

/// What queues need to know of a message.
#[derive(Clone, Copy)]
pub struct Attributes {
    pub persistent: bool,
    pub priority: Option<u8>,
    /// In milliseconds.
    pub ttl: Option<u64>,
}

/// What became of a message.
#[derive(Clone, Copy)]
pub struct Receipt {
    /// No queue refused it.
    pub accepted: bool,
    /// It must be synced before it is confirmed.
    pub durable: bool,
}

fn parse_expiration(text: &[u8]) -> Result<u64, Refusal> {
    let text = String::from_utf8_lossy(text);
    let problem = match text.parse::<i64>().map(u64::try_from) {
        Ok(Ok(ttl)) if ttl <= LONGEST_TTL => return Ok(ttl),
        Ok(Ok(ttl)) => format!("{{value_too_large,{ttl}}}"),
        Ok(Err(_)) => format!("{{value_negative,{text}}}"),
        Err(_) => "no_integer".to_owned(),
    };
    Err(Code::PreconditionFailed.because(format!("invalid expiration '{text}': {problem}")))
}

impl Engine {
    pub(super) fn check_body_size(&self, size: u64) -> Result<(), Refusal> {
        let most = self.config.max_message_bytes;
        if size > most.into() {
            let reason = format!("message size {size} is larger than configured max size {most}");
            return Err(Code::PreconditionFailed.because(reason));
        }
        Ok(())
    }

    #[inline]
    pub(super) fn publish(
        &mut self,
        key: ChannelKey,
        publish: Publish<'_>,
        wire: &[u8],
        body: &[u8],
    ) -> Result<(), Refusal> {
        let exchange = self.check_publish(key, publish, body)?;
        let properties = Properties::parse(wire).map_err(|error| Code::FrameError.because(error))?;
        let attributes = self.check_properties(key, &properties)?;
        let notes = Notes {
            blind_copies: properties.headers.and_then(|headers| Table(headers).get("BCC")),
            ..Notes::default()
        };
        let rewritten = self.rewrite_properties(key, &properties, notes)?;
        let (wire, stored_notes) = rewritten.as_ref().map_or((wire, &[][..]), |[wire, notes]| (wire, notes));
        let Publish { routing_key, mandatory, .. } = publish;
        let message = Message { exchange: publish.exchange, routing_key, properties: wire, body, notes: stored_notes };
        self.channels[key].traffic.published += 1;

        let mut route = std::mem::take(&mut self.scratch.route);
        match properties.headers.map(Table) {
            None => self.route(exchange, std::iter::once(routing_key), Table::default(), &mut route),
            Some(headers) => self.route(exchange, notes.keys(routing_key, headers), headers, &mut route),
        }
        if self.channels[key].transaction.is_some() {
            return self.stage(key, &message, attributes, route, mandatory);
        }
        let Receipt { accepted, durable } = self.distribute(key, &message, attributes, &route, mandatory);
        self.scratch.route = route;
        self.owe_confirm(key, accepted, durable);
        self.serve_queues();
        Ok(())
    }

    #[inline]
    fn check_publish(&mut self, key: ChannelKey, publish: Publish<'_>, body: &[u8]) -> Result<ExchangeKey, Refusal> {
        if publish.immediate {
            return Err(Code::NotImplemented.because("immediate=true"));
        }
        self.check_body_size(body.len() as u64)?;
        let exchange = self.find_writable_exchange(key, publish.exchange)?;
        if self.exchanges[exchange].internal {
            let exchange = self.describe("exchange", publish.exchange, self.channels[key].host);
            return Err(Code::AccessRefused.because(format!("cannot publish to internal {exchange}")));
        }
        Ok(exchange)
    }

    #[inline]
    fn check_properties(&self, key: ChannelKey, properties: &Properties<'_>) -> Result<Attributes, Refusal> {
        if let Some(claimed) = properties.user_id {
            let user = &self.connections[self.channels[key].connection].user;
            if claimed != user.as_bytes() {
                let claimed = String::from_utf8_lossy(claimed);
                let reason = format!("user_id property set to '{claimed}' but authenticated user was '{user}'");
                return Err(Code::PreconditionFailed.because(reason));
            }
        }
        if let Some(headers) = properties.headers.map(Table) {
            let code = |error| if error == TOO_DEEP { Code::PreconditionFailed } else { Code::FrameError };
            headers.validate(self.config.max_table_depth).map_err(|error| code(error).because(error))?;
            let mut keys = headers.fields().filter(|field| matches!(field.name, b"CC" | b"BCC"));
            if let Some(field) = keys.find(|field| !matches!(field.value, Value::Array(_))) {
                let name = String::from_utf8_lossy(field.name);
                let reason = format!("invalid message: {{unacceptable_type_in_header,\"{name}\"}}");
                return Err(Code::PreconditionFailed.because(reason));
            }
        }
        let ttl = properties.expiration.map(parse_expiration).transpose()?;
        Ok(Attributes { persistent: properties.delivery_mode == Some(2), priority: properties.priority, ttl })
    }

    /// The properties as consumers are to see them and the notes to store, unless the message is to stay as it is.
    #[inline]
    fn rewrite_properties(
        &self,
        key: ChannelKey,
        properties: &Properties<'_>,
        notes: Notes<'_>,
    ) -> Result<Option<[Vec<u8>; 2]>, Refusal> {
        let reply_to = self.reply_address(key, properties.reply_to)?;
        let blind = notes.blind_copies.and(properties.headers.map(Table));
        if reply_to.is_none() && blind.is_none() {
            return Ok(None);
        }
        let (headers, mut wire) = (blind.map(|headers| headers.without(&["BCC"])), Vec::new());
        let (headers, reply_to) = (headers.as_deref().or(properties.headers), reply_to.or(properties.reply_to));
        Properties { headers, reply_to, ..*properties }.encode(&mut wire);
        Ok(Some([wire, notes.encode()]))
    }

    /// Sends a channel's message along its route, or returns it.
    #[inline]
    pub(super) fn distribute(
        &mut self,
        key: ChannelKey,
        message: &Message<'_>,
        attributes: Attributes,
        route: &Route,
        mandatory: bool,
    ) -> Receipt {
        if route.is_empty() {
            let channel = &mut self.channels[key];
            channel.traffic.unroutable += 1;
            if mandatory {
                channel.traffic.returned += 1;
                let (connection, number) = (channel.connection, channel.number);
                self.outbox(connection).content(number, Envelope::Return, message);
            }
        }
        route.replies.iter().for_each(|&channel| self.deliver_reply(channel, message));
        self.enqueue(message, attributes, &route.queues, true)
    }

    /// Stores a message once for all the queues that have room for it.
    /// A quorum queue always has room for a dead letter.
    pub(super) fn enqueue(
        &mut self,
        message: &Message<'_>,
        attributes: Attributes,
        queues: &[QueueKey],
        fresh: bool,
    ) -> Receipt {
        let (mut targets, mut refusing) = (std::mem::take(&mut self.scratch.targets), Vec::new());
        let (mut persistent, mut stored) = (attributes.persistent, false);
        for &key in queues {
            let queue = &mut self.queues[key];
            if (fresh || !queue.settings.quorum) && queue.refuses(&self.store, message.body.len()) {
                refusing.push(key);
                continue;
            }
            let ttl = [attributes.ttl, queue.settings.message_ttl].into_iter().flatten().min();
            let deadline = ttl.and_then(|ttl| NonZeroU64::new(self.now + ttl));
            targets.push(Target { lane: queue.lane_for(attributes.priority), deadline });
            persistent |= queue.settings.quorum;
            stored |= queue.is_stored();
            queue.traffic.published += 1;
            self.wake(key);
        }
        if !targets.is_empty() {
            self.store.append(message, persistent, &targets);
        }
        targets.clear();
        self.scratch.targets = targets;
        refusing.iter().for_each(|&key| self.spill(key, message));
        Receipt { accepted: refusing.is_empty(), durable: persistent && stored }
    }

    /// Dead-letters a message that a queue has refused, if the queue says so. The next queue may do the same.
    fn spill(&mut self, key: QueueKey, message: &Message<'_>) {
        let earlier = self.scratch.spills;
        if self.queues[key].settings.overflow == Overflow::RejectPublishDeadLetter && earlier < MOST_SPILLS {
            self.scratch.spills += 1;
            self.dead_letter(key, message, Reason::MaxLength);
        }
        if earlier == 0 {
            self.scratch.spills = 0;
        }
    }
}
