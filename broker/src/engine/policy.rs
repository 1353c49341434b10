//! Policies: arguments that are given to queues and exchanges by the pattern of their names, while they live.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::arguments::{Arguments, LONGEST_TTL};
use super::exchange::ALTERNATE;
use super::{Engine, ExchangeKey, HostKey, QueueKey};
use crate::access::Pattern;
use crate::wire::table::{Table, Value};

/// Part of the stored format.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    #[default]
    All,
    Queues,
    ClassicQueues,
    QuorumQueues,
    Streams,
    Exchanges,
}

/// Part of the stored format.
#[derive(Clone, Serialize, Deserialize)]
pub struct Policy {
    pub name: Box<str>,
    pub pattern: Pattern,
    pub scope: Scope,
    pub priority: i64,
    /// A table whose names are those of arguments, without `x-`.
    pub definition: Box<[u8]>,
}

enum Valid {
    Name,
    Number(i64, i64),
    OneOf(&'static [&'static str]),
}

/// The queues that know a key. A policy with a key that a queue does not know passes that queue by.
#[derive(Clone, Copy, PartialEq, Eq)]
enum KnownTo {
    Both,
    Classic,
    Quorum,
    Neither,
}

const TTL: i64 = LONGEST_TTL as i64;
const COUNT: Valid = Valid::Number(0, i64::MAX);
/// Those after `alternate-exchange` only tell RabbitMQ how to store a queue. They are kept, and change nothing.
const KEYS: [(&str, Valid, KnownTo); 22] = [
    ("message-ttl", Valid::Number(0, TTL), KnownTo::Both),
    ("expires", Valid::Number(1, TTL), KnownTo::Both),
    ("max-length", COUNT, KnownTo::Both),
    ("max-length-bytes", COUNT, KnownTo::Both),
    ("overflow", Valid::OneOf(&["drop-head", "reject-publish", "reject-publish-dlx"]), KnownTo::Both),
    ("dead-letter-exchange", Valid::Name, KnownTo::Both),
    ("dead-letter-routing-key", Valid::Name, KnownTo::Both),
    ("dead-letter-strategy", Valid::OneOf(&["at-most-once", "at-least-once"]), KnownTo::Quorum),
    ("delivery-limit", Valid::Number(i64::MIN, i64::MAX), KnownTo::Quorum),
    ("consumer-timeout", COUNT, KnownTo::Both),
    (ALTERNATE, Valid::Name, KnownTo::Both),
    ("queue-mode", Valid::OneOf(&["default", "lazy"]), KnownTo::Classic),
    ("queue-version", Valid::Number(1, 2), KnownTo::Both),
    ("queue-leader-locator", Valid::OneOf(&["client-local", "balanced", "random", "least-leaders"]), KnownTo::Both),
    ("queue-master-locator", Valid::Name, KnownTo::Classic),
    ("max-in-memory-length", COUNT, KnownTo::Quorum),
    ("max-in-memory-bytes", COUNT, KnownTo::Quorum),
    ("target-group-size", COUNT, KnownTo::Quorum),
    ("max-age", Valid::Name, KnownTo::Neither),
    ("stream-max-segment-size-bytes", COUNT, KnownTo::Neither),
    ("stream-filter-size-bytes", Valid::Number(16, 255), KnownTo::Both),
    ("initial-cluster-size", COUNT, KnownTo::Neither),
];

impl Policy {
    /// The error names the key at fault.
    pub fn validate(&self) -> Result<(), String> {
        if self.definition.is_empty() {
            return Err("no policy provided".into());
        }
        Table(&self.definition).fields().try_for_each(|field| {
            let name = String::from_utf8_lossy(field.name);
            let known = KEYS.iter().find(|(key, ..)| *key == name);
            let expected = match (known.map(|(_, valid, _)| valid), field.value) {
                (None, _) => return Err(format!("'{name}' is not among the recognised policy settings")),
                (Some(Valid::Name), Value::Text(text)) if text.len() <= 255 => return Ok(()),
                (Some(Valid::Number(least, most)), Value::Integer(number)) if (least..=most).contains(&&number) => {
                    return Ok(());
                }
                (Some(Valid::OneOf(choices)), Value::Text(text)) if choices.iter().any(|it| it.as_bytes() == text) => {
                    return Ok(());
                }
                (Some(Valid::Name), _) => "a string of up to 255 bytes".to_owned(),
                (Some(Valid::Number(least, most)), _) => format!("a whole number from {least} to {most}"),
                (Some(Valid::OneOf(choices)), _) => format!("one of {}", choices.join(", ")),
            };
            Err(format!("'{name}' must be {expected}"))
        })
    }

    fn suits_queue(&self, quorum: bool) -> bool {
        let (scope, kind) =
            if quorum { (Scope::QuorumQueues, KnownTo::Quorum) } else { (Scope::ClassicQueues, KnownTo::Classic) };
        let mut foreign = KEYS.iter().filter(|(.., known)| ![KnownTo::Both, kind].contains(known));
        [Scope::All, Scope::Queues, scope].contains(&self.scope)
            && !foreign.any(|(key, ..)| Table(&self.definition).get(key).is_some())
    }

    /// A queue's arguments under this policy. Of two limits the lower holds. Otherwise the queue's own argument does,
    /// except for a quorum queue's overflow.
    fn merge(&self, own: Table<'_>, quorum: bool) -> Vec<u8> {
        let definition = Table(&self.definition);
        let has_exchange = own.get("x-dead-letter-exchange").or(definition.get("dead-letter-exchange")).is_some();
        let mut merged = Vec::new();
        for &(key, ..) in KEYS.iter().take_while(|(key, ..)| *key != ALTERNATE) {
            let (Some(given), name) = (definition.get(key), format!("x-{key}")) else { continue };
            let wins = match (given, own.get(&name)) {
                _ if key == "dead-letter-routing-key" && !has_exchange => false,
                (_, None) => true,
                // A negative number stands for no limit.
                (Value::Integer(given), Some(Value::Integer(own))) => (given as u64) < own as u64,
                _ => quorum && key == "overflow",
            };
            if wins {
                given.put_field(name, &mut merged);
            }
        }
        // The first field of a name is the one that is read.
        [&merged, own.0].concat()
    }
}

impl Engine {
    /// In order of name.
    pub fn policies(&self, host: HostKey) -> impl Iterator<Item = &Arc<Policy>> {
        self.hosts[host].policies.values()
    }

    /// Adds or replaces valid policies.
    pub fn set_policies(&mut self, host: HostKey, policies: impl IntoIterator<Item = Policy>) {
        for policy in policies {
            self.define_policy(host, &policy.name, Some(&policy));
            self.hosts[host].policies.insert(policy.name.clone(), Arc::new(policy));
        }
        self.apply_policies(host);
    }

    /// Returns whether there was such a policy.
    pub fn remove_policy(&mut self, host: HostKey, name: &str) -> bool {
        self.define_policy(host, name, None);
        let removed = self.hosts[host].policies.remove(name);
        self.apply_policies(host);
        removed.is_some()
    }

    pub(super) fn apply_policies(&mut self, host: HostKey) {
        let mut queues: Vec<_> = self.hosts[host].queues.values().copied().collect();
        queues.sort_unstable();
        queues.into_iter().for_each(|queue| self.apply_queue_policy(queue));
        for exchange in self.hosts[host].exchanges.values().copied().collect::<Vec<_>>() {
            self.apply_exchange_policy(exchange);
        }
    }

    /// The policy of highest priority, and of those the first by name.
    fn choose_policy(&self, host: HostKey, name: &str, suits: impl Fn(&Policy) -> bool) -> Option<Arc<Policy>> {
        let candidates = self.hosts[host].policies.values().rev();
        let matching = candidates.filter(|policy| policy.pattern.matches(name) && suits(policy));
        matching.max_by_key(|policy| policy.priority).cloned()
    }

    pub(super) fn apply_queue_policy(&mut self, key: QueueKey) {
        let queue = &self.queues[key];
        let quorum = queue.settings.quorum;
        let policy = self.choose_policy(queue.host, &queue.name, |policy| policy.suits_queue(quorum));
        if policy.as_ref().map(Arc::as_ptr) == queue.policy.as_ref().map(Arc::as_ptr) {
            return;
        }
        let merged = policy.as_ref().map(|policy| policy.merge(Table(&queue.arguments), quorum));
        let arguments = Arguments { table: Table(merged.as_deref().unwrap_or(&queue.arguments)), resource: "" };
        let settings = arguments.queue_settings().expect("the arguments and the policy are valid");
        let queue = &mut self.queues[key];
        (queue.settings, queue.policy) = (settings, policy);
        self.note_use(key);
        self.wake(key);
    }

    pub(super) fn apply_exchange_policy(&mut self, key: ExchangeKey) {
        let exchange = &self.exchanges[key];
        let suits =
            |policy: &Policy| matches!(policy.scope, Scope::All | Scope::Exchanges) && !exchange.name.is_empty();
        let policy = self.choose_policy(exchange.host, &exchange.name, suits);
        let tables = [Some(&exchange.arguments), policy.as_ref().map(|policy| &policy.definition)];
        let alternate =
            tables.into_iter().flatten().find_map(|table| Table(table).get(ALTERNATE)?.text()).map(Box::from);
        let exchange = &mut self.exchanges[key];
        (exchange.alternate, exchange.policy) = (alternate, policy);
    }
}
