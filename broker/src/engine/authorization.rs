//! Which right each method needs, as RabbitMQ has it.

use std::sync::Arc;

use amq_protocol::protocol::{AMQPClass, basic, exchange, queue};
use amq_protocol::types::{AMQPValue, FieldTable, ShortString};

use super::exchange::ALTERNATE;
use super::refusal::{Code, Refusal};
use super::reply_to::REPLY_QUEUE;
use super::{ChannelKey, ConnectionKey, Engine, ExchangeKey};
use crate::access::Permissions;
use crate::access::Right::{self, Configure, Read, Write};

/// What permissions and the HTTP API call the exchange whose name is empty.
pub const DEFAULT_EXCHANGE: &str = "amq.default";

/// What a connection may do in its virtual host.
#[derive(Clone, Default)]
pub enum Grant {
    #[default]
    Nothing,
    Only(Arc<Permissions>),
    /// For the process that holds the data folder.
    Everything,
}

impl From<Option<Arc<Permissions>>> for Grant {
    fn from(permissions: Option<Arc<Permissions>>) -> Self {
        permissions.map_or(Self::Nothing, Self::Only)
    }
}

fn text_argument<'a>(arguments: &'a FieldTable, name: &str) -> Option<&'a [u8]> {
    arguments.inner().get(name).and_then(AMQPValue::as_long_string).map(|text| text.as_bytes())
}

impl Engine {
    fn check_right(&self, key: ChannelKey, right: Right, kind: &str, name: &str) -> Result<(), Refusal> {
        let connection = &self.connections[self.channels[key].connection];
        match &connection.grant {
            Grant::Everything => return Ok(()),
            Grant::Only(permissions) if permissions.allow(right, name) => return Ok(()),
            _ => {}
        }
        let right = match right {
            Configure => "configure",
            Write => "write",
            Read => "read",
        };
        let (resource, user) = (self.describe(kind, name, connection.host), &connection.user);
        Err(Code::AccessRefused.because(format!("{right} access to {resource} refused for user '{user}'")))
    }

    pub(super) fn check_queue_right(&self, key: ChannelKey, right: Right, name: &str) -> Result<(), Refusal> {
        self.check_right(key, right, "queue", self.expand_queue_name(key, name)?)
    }

    pub(super) fn check_exchange_right(&self, key: ChannelKey, right: Right, name: &[u8]) -> Result<(), Refusal> {
        let name = if name.is_empty() { DEFAULT_EXCHANGE.into() } else { String::from_utf8_lossy(name) };
        self.check_right(key, right, "exchange", &name)
    }

    /// The exchange that a channel publishes to. The last one is remembered, so a stream matches no pattern.
    #[inline]
    pub(super) fn find_writable_exchange(&mut self, key: ChannelKey, name: &[u8]) -> Result<ExchangeKey, Refusal> {
        let channel = &self.channels[key];
        let found = self.find_exchange(channel.host, name);
        if found.as_ref().is_ok_and(|&exchange| exchange == channel.writable) {
            return found;
        }
        self.check_exchange_right(key, Write, name)?;
        found.inspect(|&exchange| self.channels[key].writable = exchange)
    }

    /// Checks every method but `basic.publish`. A passive declaration needs no right.
    pub(super) fn authorize(&mut self, key: ChannelKey, method: &AMQPClass) -> Result<(), Refusal> {
        use {basic::AMQPMethod as Basic, exchange::AMQPMethod as Exchange, queue::AMQPMethod as Queue};
        let on_queue = |right, name: &ShortString| self.check_queue_right(key, right, name.as_str());
        // The default exchange has a refusal of its own.
        let on_exchange = |right, name: &ShortString| match name.as_str() {
            "" => Ok(()),
            name => self.check_exchange_right(key, right, name.as_bytes()),
        };
        match method {
            AMQPClass::Basic(Basic::Consume(consume)) if consume.queue.as_str() == REPLY_QUEUE => Ok(()),
            AMQPClass::Basic(Basic::Consume(basic::Consume { queue, .. }) | Basic::Get(basic::Get { queue, .. }))
            | AMQPClass::Queue(Queue::Purge(queue::Purge { queue, .. })) => on_queue(Read, queue),
            AMQPClass::Queue(Queue::Declare(declare)) if !declare.passive => self.authorize_queue(key, declare),
            AMQPClass::Queue(Queue::Delete(delete)) => on_queue(Configure, &delete.queue),
            AMQPClass::Queue(
                Queue::Bind(queue::Bind { queue, exchange, .. }) | Queue::Unbind(queue::Unbind { queue, exchange, .. }),
            ) => on_queue(Write, queue).and_then(|()| on_exchange(Read, exchange)),
            AMQPClass::Exchange(Exchange::Declare(declare)) if !declare.passive => {
                on_exchange(Configure, &declare.exchange)?;
                let exists = self.find_exchange(self.channels[key].host, declare.exchange.as_str().as_bytes()).is_ok();
                let Some(alternate) = text_argument(&declare.arguments, ALTERNATE).filter(|_| !exists) else {
                    return Ok(());
                };
                on_exchange(Read, &declare.exchange).and_then(|()| self.check_exchange_right(key, Write, alternate))
            }
            AMQPClass::Exchange(Exchange::Delete(delete)) => on_exchange(Configure, &delete.exchange),
            AMQPClass::Exchange(
                Exchange::Bind(exchange::Bind { source, destination, .. })
                | Exchange::Unbind(exchange::Unbind { source, destination, .. }),
            ) => on_exchange(Write, destination).and_then(|()| on_exchange(Read, source)),
            _ => Ok(()),
        }
    }

    fn authorize_queue(&mut self, key: ChannelKey, declare: &queue::Declare) -> Result<(), Refusal> {
        let name = match declare.queue.as_str() {
            "" => &self.generate_name("amq.gen-"),
            name if name.starts_with(REPLY_QUEUE) => return Ok(()),
            name => name,
        };
        self.check_queue_right(key, Configure, name)?;
        let host = self.channels[key].host;
        if self.hosts[host].queues.contains_key(name.as_bytes()) {
            return Ok(());
        }
        if let Some(exchange) = text_argument(&declare.arguments, "x-dead-letter-exchange") {
            self.check_queue_right(key, Read, name)?;
            self.check_exchange_right(key, Write, exchange)?;
        }
        self.check_queue_limit(host, name)
    }

    /// Changes what an open connection may do. A channel that consumes what it may no longer read is closed.
    pub(super) fn regrant(&mut self, key: ConnectionKey, grant: Grant) {
        self.connections[key].grant = grant;
        for channel in self.connections[key].channels.values().copied().collect::<Vec<_>>() {
            self.channels[channel].writable = ExchangeKey::default();
            let mut queues = self.channels[channel].consumers.values().map(|&consumer| self.consumers[consumer].queue);
            if let Err(refusal) =
                queues.try_for_each(|queue| self.check_queue_right(channel, Read, &self.queues[queue].name))
            {
                self.fail_channel(channel, refusal, (0, 0));
            }
        }
    }
}
