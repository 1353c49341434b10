//! Binding and unbinding queues and exchanges.

use std::sync::Arc;

use amq_protocol::protocol::{AMQPClass, exchange, queue};
use amq_protocol::types::{FieldTable, ShortString};
use foldhash::HashSet;

use super::exchange::check_not_default;
use super::refusal::{Code, Refusal};
use super::{ChannelKey, Engine, ExchangeKey, QueueKey};
use crate::routing::{Binding, Destination, Mode, Router};
use crate::wire::table::Table;

impl Engine {
    pub(super) fn bind_queue(&mut self, channel: ChannelKey, bind: &queue::Bind) -> Result<(), Refusal> {
        let source = self.find_bindable(channel, &bind.exchange)?;
        let queue = self.find_queue(channel, bind.queue.as_str())?;
        let key = self.expand_key(queue, &bind.queue, &bind.routing_key);
        self.bind(self.new_binding(source, Destination::Queue(queue), key, &bind.arguments)?)?;
        self.reply_when_durable(channel, bind.nowait, AMQPClass::Queue(queue::AMQPMethod::BindOk(queue::BindOk {})));
        Ok(())
    }

    pub(super) fn unbind_queue(&mut self, channel: ChannelKey, unbind: &queue::Unbind) -> Result<(), Refusal> {
        check_not_default(unbind.exchange.as_str())?;
        let source = self.find_bindable(channel, &unbind.exchange).ok();
        let name = self.expand_queue_name(channel, unbind.queue.as_str())?;
        let queue = self.hosts[self.channels[channel].host].queues.get(name.as_bytes()).copied();
        if let Some((source, queue)) = source.zip(queue) {
            let key = self.expand_key(queue, &unbind.queue, &unbind.routing_key);
            let binding = self.new_binding(source, Destination::Queue(queue), key, &unbind.arguments)?;
            // Another connection's exclusive queue is locked only if there is something to remove.
            if self.exchanges[source].outbound.contains(&binding) {
                self.look_up_queue(channel, name)?;
                self.unbind(&binding);
            }
        }
        self.reply_when_durable(channel, false, AMQPClass::Queue(queue::AMQPMethod::UnbindOk(queue::UnbindOk {})));
        Ok(())
    }

    pub(super) fn bind_exchange(&mut self, channel: ChannelKey, bind: &exchange::Bind) -> Result<(), Refusal> {
        check_not_default(bind.destination.as_str())?;
        let source = self.find_bindable(channel, &bind.source)?;
        let destination = Destination::Exchange(self.find_bindable(channel, &bind.destination)?);
        self.bind(self.new_binding(source, destination, bind.routing_key.as_str(), &bind.arguments)?)?;
        let ok = exchange::AMQPMethod::BindOk(exchange::BindOk {});
        self.reply_when_durable(channel, bind.nowait, AMQPClass::Exchange(ok));
        Ok(())
    }

    pub(super) fn unbind_exchange(&mut self, channel: ChannelKey, unbind: &exchange::Unbind) -> Result<(), Refusal> {
        let names = [&unbind.source, &unbind.destination];
        names.into_iter().try_for_each(|name| check_not_default(name.as_str()))?;
        if let [Ok(source), Ok(destination)] = names.map(|name| self.find_bindable(channel, name)) {
            let destination = Destination::Exchange(destination);
            self.unbind(&self.new_binding(source, destination, unbind.routing_key.as_str(), &unbind.arguments)?);
        }
        let ok = exchange::AMQPMethod::UnbindOk(exchange::UnbindOk {});
        self.reply_when_durable(channel, unbind.nowait, AMQPClass::Exchange(ok));
        Ok(())
    }

    fn find_bindable(&self, channel: ChannelKey, name: &ShortString) -> Result<ExchangeKey, Refusal> {
        check_not_default(name.as_str())?;
        self.find_exchange(self.channels[channel].host, name.as_str().as_bytes())
    }

    /// With neither a queue's name nor a key, the key is the name of the queue that is meant.
    fn expand_key<'a>(&'a self, queue: QueueKey, name: &ShortString, key: &'a ShortString) -> &'a str {
        if name.is_empty() && key.is_empty() { &self.queues[queue].name } else { key.as_str() }
    }

    fn new_binding(
        &self,
        source: ExchangeKey,
        destination: Destination,
        key: &str,
        arguments: &FieldTable,
    ) -> Result<Binding, Refusal> {
        Ok(Binding { source, destination, key: key.into(), arguments: self.encode_arguments(arguments)? })
    }

    fn bind(&mut self, binding: Binding) -> Result<(), Refusal> {
        let source = &self.exchanges[binding.source];
        if matches!(source.router, Router::Headers(_)) && Mode::of(Table(&binding.arguments)).is_none() {
            let reason = "Invalid x-match field value; expected all, any, all-with-x, or any-with-x";
            return Err(Code::PreconditionFailed.because(reason));
        }
        if !source.outbound.contains(&binding) {
            self.define_binding(&binding);
            self.add_binding(binding);
        }
        Ok(())
    }

    fn unbind(&mut self, binding: &Binding) {
        let held = self.exchanges[binding.source].outbound.get(binding).cloned();
        self.remove_bindings(held.into_iter().collect());
    }

    /// Adds a new binding to memory.
    pub(super) fn add_binding(&mut self, binding: Binding) {
        let binding = Arc::new(binding);
        self.inbound(binding.destination).insert(binding.clone());
        let source = &mut self.exchanges[binding.source];
        source.outbound.insert(binding.clone());
        source.router.add(binding);
    }

    /// Removes bindings, and the auto-delete exchanges that this leaves unused.
    pub(super) fn remove_bindings(&mut self, bindings: Vec<Arc<Binding>>) {
        let unused = self.detach_bindings(bindings);
        self.remove_exchanges(unused);
    }

    /// Removes bindings, and returns the auto-delete exchanges that this leaves unused.
    pub(super) fn detach_bindings(&mut self, mut bindings: Vec<Arc<Binding>>) -> Vec<ExchangeKey> {
        // Sets have no order, and what is written must depend only on what was done.
        bindings.sort_unstable();
        let mut unused = Vec::new();
        for binding in bindings {
            self.undefine_binding(&binding);
            self.inbound(binding.destination).remove(&binding);
            let source = &mut self.exchanges[binding.source];
            source.outbound.remove(&binding);
            source.router.remove(&binding);
            if source.auto_delete && source.outbound.is_empty() {
                unused.push(binding.source);
            }
        }
        unused
    }

    fn inbound(&mut self, destination: Destination) -> &mut HashSet<Arc<Binding>> {
        match destination {
            Destination::Queue(key) => &mut self.queues[key].bindings,
            Destination::Exchange(key) => &mut self.exchanges[key].inbound,
        }
    }
}
