//! Exchanges: declaring and deleting them.

use std::sync::Arc;

use amq_protocol::protocol::{AMQPClass, exchange};
use foldhash::HashSet;

use super::arguments::Arguments;
use super::catalog::ExchangeDefinition;
use super::policy::Policy;
use super::refusal::{Code, Refusal, check_flags, inequivalent};
use super::{ChannelKey, Engine, ExchangeKey, HostKey};
use crate::routing::{Binding, Router};
use crate::wire::table::Table;

pub const ALTERNATE: &str = "alternate-exchange";
/// Each virtual host has these: the name, the type, and whether it is internal.
const PREDECLARED: [(&str, &str, bool); 7] = [
    ("", "direct", false),
    ("amq.direct", "direct", false),
    ("amq.fanout", "fanout", false),
    ("amq.topic", "topic", false),
    ("amq.headers", "headers", false),
    ("amq.match", "headers", false),
    ("amq.rabbitmq.trace", "topic", true),
];

pub struct Exchange {
    pub host: HostKey,
    pub name: Box<str>,
    pub durable: bool,
    pub auto_delete: bool,
    pub internal: bool,
    pub arguments: Box<[u8]>,
    pub alternate: Option<Box<[u8]>>,
    pub policy: Option<Arc<Policy>>,
    pub router: Router,
    /// The bindings that it is the source of.
    pub outbound: HashSet<Arc<Binding>>,
    /// The bindings that it is the destination of.
    pub inbound: HashSet<Arc<Binding>>,
    /// The last routing walk that passed it, which is how cycles end.
    pub last_walk: u64,
}

pub fn check_not_default(name: &str) -> Result<(), Refusal> {
    if name.is_empty() {
        Err(Code::AccessRefused.because("operation not permitted on the default exchange"))
    } else {
        Ok(())
    }
}

impl Engine {
    #[inline]
    pub(super) fn find_exchange(&self, host: HostKey, name: &[u8]) -> Result<ExchangeKey, Refusal> {
        let missing = || Code::NotFound.because(format!("no {}", self.describe("exchange", name, host)));
        self.hosts[host].exchanges.get(name).copied().ok_or_else(missing)
    }

    pub(super) fn predeclare_exchanges(&mut self, host: HostKey) {
        for (name, kind, internal) in PREDECLARED {
            let definition = ExchangeDefinition { kind, auto_delete: false, internal, arguments: &[] };
            self.add_exchange(host, name, &definition, Router::new(kind).expect("the type is built in"), true);
        }
    }

    pub(super) fn declare_exchange(&mut self, channel: ChannelKey, declare: &exchange::Declare) -> Result<(), Refusal> {
        let (host, name) = (self.channels[channel].host, declare.exchange.as_str());
        check_not_default(name)?;
        if declare.passive {
            self.find_exchange(host, name.as_bytes())?;
        } else {
            self.ensure_exchange(host, declare)?;
        }
        let ok = exchange::AMQPMethod::DeclareOk(exchange::DeclareOk {});
        self.reply_when_durable(channel, declare.nowait, AMQPClass::Exchange(ok));
        Ok(())
    }

    fn ensure_exchange(&mut self, host: HostKey, declare: &exchange::Declare) -> Result<(), Refusal> {
        let &exchange::Declare { durable, auto_delete, internal, .. } = declare;
        let (name, kind) = (declare.exchange.as_str(), declare.kind.as_str());
        let router = Router::new(kind)
            .ok_or_else(|| Code::PreconditionFailed.because(format!("unknown exchange type '{kind}'")))?;
        let (arguments, resource) =
            (&self.encode_arguments(&declare.arguments)?, &self.describe("exchange", name, host));
        let received = Arguments { table: Table(arguments), resource };
        if let Some(&key) = self.hosts[host].exchanges.get(name.as_bytes()) {
            let current = &self.exchanges[key];
            if current.router.kind() != kind {
                return Err(inequivalent(
                    "type",
                    resource,
                    format!("'{kind}'"),
                    format!("'{}'", current.router.kind()),
                ));
            }
            let flags = [
                ("durable", durable, current.durable),
                ("auto_delete", auto_delete, current.auto_delete),
                ("internal", internal, current.internal),
            ];
            check_flags(resource, &flags)?;
            return received.check_same(ALTERNATE, Table(&current.arguments));
        }
        if name.starts_with("amq.") {
            return Err(Code::AccessRefused.because(format!("exchange name '{name}' contains reserved prefix 'amq.*'")));
        }
        received.exchange_name(ALTERNATE)?;
        let definition = ExchangeDefinition { kind, auto_delete, internal, arguments };
        if durable {
            self.define_exchange(host, name, &definition);
        }
        self.add_exchange(host, name, &definition, router, durable);
        Ok(())
    }

    pub(super) fn add_exchange(
        &mut self,
        host: HostKey,
        name: &str,
        definition: &ExchangeDefinition<'_>,
        router: Router,
        durable: bool,
    ) {
        let key = self.exchanges.insert(Exchange {
            host,
            name: name.into(),
            durable,
            auto_delete: definition.auto_delete,
            internal: definition.internal,
            arguments: definition.arguments.into(),
            alternate: None,
            policy: None,
            router,
            outbound: HashSet::default(),
            inbound: HashSet::default(),
            last_walk: 0,
        });
        self.hosts[host].exchanges.insert(name.as_bytes().into(), key);
        self.apply_exchange_policy(key);
    }

    pub(super) fn delete_exchange(&mut self, channel: ChannelKey, delete: &exchange::Delete) -> Result<(), Refusal> {
        let (host, name) = (self.channels[channel].host, delete.exchange.as_str());
        check_not_default(name)?;
        let resource = self.describe("exchange", name, host);
        if name.starts_with("amq.") {
            return Err(Code::AccessRefused.because(format!("deletion of system {resource} not allowed")));
        }
        if let Some(&key) = self.hosts[host].exchanges.get(name.as_bytes()) {
            if delete.if_unused && !self.exchanges[key].outbound.is_empty() {
                return Err(Code::PreconditionFailed.because(format!("{resource} in use")));
            }
            self.remove_exchanges(vec![key]);
        }
        let ok = exchange::AMQPMethod::DeleteOk(exchange::DeleteOk {});
        self.reply_when_durable(channel, delete.nowait, AMQPClass::Exchange(ok));
        Ok(())
    }

    /// Removes exchanges, and the auto-delete ones that this leaves unused.
    pub(super) fn remove_exchanges(&mut self, mut doomed: Vec<ExchangeKey>) {
        while let Some(key) = doomed.pop() {
            let Some(exchange) = self.exchanges.get(key) else { continue };
            let bindings: Vec<_> = exchange.outbound.union(&exchange.inbound).cloned().collect();
            doomed.extend(self.detach_bindings(bindings));
            if self.exchanges[key].durable {
                self.undefine_exchange(key);
            }
            let exchange = self.exchanges.remove(key).expect("the exchange exists");
            self.hosts[exchange.host].exchanges.remove(exchange.name.as_bytes());
        }
    }
}
