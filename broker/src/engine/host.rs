//! Virtual hosts, and their limits.

use std::collections::BTreeMap;
use std::sync::Arc;

use amq_protocol::protocol::queue;
use amq_protocol::types::AMQPValue;
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::connection::Phase;
use super::policy::Policy;
use super::refusal::{Code, Refusal};
use super::traffic::Traffic;
use super::{ConnectionKey, Engine, ExchangeKey, HostKey, QueueKey};
use crate::access::Permissions;

/// Part of the stored format.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct HostDefinition {
    pub description: String,
    pub tags: Vec<String>,
    /// A queue that is declared with no type is a quorum queue, if it can be one.
    pub quorum_by_default: bool,
    pub max_connections: Option<u64>,
    pub max_queues: Option<u64>,
}

/// A namespace of exchanges and queues. Nothing is routed from one to another.
#[derive(Default)]
pub struct VirtualHost {
    pub name: Box<str>,
    pub definition: HostDefinition,
    pub exchanges: HashMap<Box<[u8]>, ExchangeKey>,
    pub queues: HashMap<Box<[u8]>, QueueKey>,
    /// By user.
    pub permissions: BTreeMap<Box<str>, Arc<Permissions>>,
    pub policies: BTreeMap<Box<str>, Arc<Policy>>,
    /// What its channels that have closed carried.
    pub past_traffic: Traffic,
}

impl Engine {
    pub fn host(&self, name: &str) -> Option<HostKey> {
        self.host_names.get(name).copied()
    }

    /// In order of name.
    pub fn hosts(&self) -> impl Iterator<Item = HostKey> {
        self.host_names.values().copied()
    }

    pub fn host_name(&self, key: HostKey) -> &str {
        &self.hosts[key].name
    }

    pub fn host_definition(&self, key: HostKey) -> &HostDefinition {
        &self.hosts[key].definition
    }

    /// Creates or changes a virtual host.
    pub fn set_host(&mut self, name: &str, definition: HostDefinition) -> HostKey {
        self.define_host(name, Some(&definition));
        let key = self.ensure_host(name);
        self.hosts[key].definition = definition;
        key
    }

    /// The virtual host, which is created if it is missing.
    pub(super) fn provide_host(&mut self, name: &str) -> HostKey {
        self.host(name).unwrap_or_else(|| self.set_host(name, HostDefinition::default()))
    }

    /// Adds a virtual host to memory, unless it is there.
    pub(super) fn ensure_host(&mut self, name: &str) -> HostKey {
        self.host(name).unwrap_or_else(|| {
            let key = self.hosts.insert(VirtualHost { name: name.into(), ..VirtualHost::default() });
            self.host_names.insert(name.into(), key);
            self.predeclare_exchanges(key);
            key
        })
    }

    /// Removes a virtual host with all that is in it, and closes its connections.
    pub fn remove_host(&mut self, key: HostKey) {
        let name = self.hosts[key].name.clone();
        for connection in self.open_connections(key).collect::<Vec<_>>() {
            self.force_close(connection, &format!("vhost '{name}' is down"));
        }
        // Maps have no order, and what is written must depend only on what was done.
        let mut queues: Vec<_> = self.hosts[key].queues.values().copied().collect();
        queues.sort_unstable();
        queues.into_iter().for_each(|queue| self.remove_queue(queue));
        let mut exchanges: Vec<_> = self.hosts[key].exchanges.values().copied().collect();
        exchanges.sort_unstable();
        self.remove_exchanges(exchanges);
        for user in std::mem::take(&mut self.hosts[key].permissions).into_keys() {
            self.define_permissions(key, &user, None);
        }
        for policy in std::mem::take(&mut self.hosts[key].policies).into_keys() {
            self.define_policy(key, &policy, None);
        }
        self.define_host(&name, None);
        self.host_names.remove(&name);
        self.counters.past_traffic += self.hosts.remove(key).expect("the virtual host exists").past_traffic;
    }

    fn open_connections(&self, host: HostKey) -> impl Iterator<Item = ConnectionKey> {
        let open = self.connections.iter().filter(|(_, connection)| connection.phase == Phase::Open);
        open.filter(move |(_, connection)| connection.host == host).map(|(key, _)| key)
    }

    /// Lets a connection that has logged in into a virtual host.
    pub(super) fn enter_host(&mut self, key: ConnectionKey, name: &str) -> Result<(), Refusal> {
        let host = self.host(name).ok_or_else(|| Code::NotAllowed.because(format!("vhost {name} not found")))?;
        let user = &self.connections[key].user;
        let refused = format!("access to vhost '{name}' refused for user '{user}'");
        let Some(permissions) = self.hosts[host].permissions.get(user).cloned() else {
            return Err(Code::NotAllowed.because(refused));
        };
        let sockets = || self.open_connections(host).filter(|&other| self.connections[other].peer.is_some()).count();
        if let Some(most) = self.hosts[host].definition.max_connections.filter(|&most| sockets() as u64 >= most) {
            return Err(Code::NotAllowed.because(format!("{refused}: connection limit ({most}) is reached")));
        }
        let connection = &mut self.connections[key];
        (connection.host, connection.grant) = (host, Some(permissions).into());
        Ok(())
    }

    pub(super) fn check_queue_limit(&self, key: HostKey, queue: &str) -> Result<(), Refusal> {
        let VirtualHost { name, definition, queues, .. } = &self.hosts[key];
        let Some(most) = definition.max_queues.filter(|&most| queues.len() as u64 >= most) else { return Ok(()) };
        let reason = format!("cannot declare queue '{queue}': queue limit in vhost '{name}' ({most}) is reached");
        Err(Code::PreconditionFailed.because(reason))
    }

    pub(super) fn with_default_type(&self, key: HostKey, mut declare: queue::Declare) -> queue::Declare {
        let fits = declare.durable && !declare.exclusive && !declare.auto_delete;
        if self.hosts[key].definition.quorum_by_default && fits && !declare.arguments.contains_key("x-queue-type") {
            declare.arguments.insert("x-queue-type".into(), AMQPValue::LongString("quorum".into()));
        }
        declare
    }
}
