//! The durable topology as keys and values in the store's catalog. docs/storage.md describes them.
//!
//! These types are part of the stored format. A new kind of thing is a new variant at the end of [`Key`],
//! and a new field goes at the end of its definition, where older values simply lack it.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::accounts::Account;
use super::arguments::{Arguments, Settings};
use super::host::HostDefinition;
use super::policy::Policy;
use super::{DEFAULT_HOST, Engine, ExchangeKey, HostKey, QueueKey, VirtualHost};
use crate::Error;
use crate::access::{Permissions, User};
use crate::routing::{Binding, Destination, Router};
use crate::store::LaneId;
use crate::wire::table::Table;

/// Encoded keys sort by variant, so each thing is restored after those that it refers to.
#[derive(Serialize, Deserialize)]
enum Key<'a> {
    Host { name: &'a str },
    Exchange { host: &'a str, name: &'a str },
    Queue { host: &'a str, name: &'a str },
    Binding { host: &'a str, source: &'a str, to_queue: bool, destination: &'a str, key: &'a str, arguments: &'a [u8] },
    User { name: &'a str },
    Permissions { host: &'a str, user: &'a str },
    Policy { host: &'a str, name: &'a str },
}

#[derive(Serialize, Deserialize)]
pub struct ExchangeDefinition<'a> {
    pub kind: &'a str,
    pub auto_delete: bool,
    pub internal: bool,
    pub arguments: &'a [u8],
}

#[derive(Serialize, Deserialize)]
pub struct QueueDefinition {
    pub auto_delete: bool,
    pub arguments: Box<[u8]>,
    pub lanes: Box<[LaneId]>,
    pub limbo: Option<LaneId>,
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_vec(value).expect("a vector takes any value")
}

impl Engine {
    fn define_or_undefine(&mut self, key: Vec<u8>, value: Option<&impl Serialize>) {
        match value {
            Some(value) => self.store.define(key, encode(value)),
            None => self.store.undefine(&key),
        }
    }

    pub(super) fn define_host(&mut self, name: &str, definition: Option<&HostDefinition>) {
        self.define_or_undefine(encode(&Key::Host { name }), definition);
    }

    pub(super) fn define_user(&mut self, name: &str, user: Option<&User>) {
        self.define_or_undefine(encode(&Key::User { name }), user);
    }

    pub(super) fn define_permissions(&mut self, host: HostKey, user: &str, permissions: Option<&Permissions>) {
        self.define_or_undefine(encode(&Key::Permissions { host: &self.hosts[host].name, user }), permissions);
    }

    pub(super) fn define_policy(&mut self, host: HostKey, name: &str, policy: Option<&Policy>) {
        self.define_or_undefine(encode(&Key::Policy { host: &self.hosts[host].name, name }), policy);
    }

    pub(super) fn define_exchange(&mut self, host: HostKey, name: &str, definition: &ExchangeDefinition<'_>) {
        self.store.define(encode(&Key::Exchange { host: &self.hosts[host].name, name }), encode(definition));
    }

    pub(super) fn undefine_exchange(&mut self, key: ExchangeKey) {
        let exchange = &self.exchanges[key];
        self.store.undefine(&encode(&Key::Exchange { host: &self.hosts[exchange.host].name, name: &exchange.name }));
    }

    pub(super) fn define_queue(&mut self, host: HostKey, name: &str, definition: &QueueDefinition) {
        self.store.define(encode(&Key::Queue { host: &self.hosts[host].name, name }), encode(definition));
    }

    pub(super) fn undefine_queue(&mut self, key: QueueKey) {
        let queue = &self.queues[key];
        self.store.undefine(&encode(&Key::Queue { host: &self.hosts[queue.host].name, name: &queue.name }));
    }

    pub(super) fn define_binding(&mut self, binding: &Binding) {
        if let Some(key) = self.binding_key(binding) {
            self.store.define(key, Vec::new());
        }
    }

    pub(super) fn undefine_binding(&mut self, binding: &Binding) {
        if let Some(key) = self.binding_key(binding) {
            self.store.undefine(&key);
        }
    }

    /// A binding is stored if both of its ends are.
    fn binding_key(&self, binding: &Binding) -> Option<Vec<u8>> {
        let source = &self.exchanges[binding.source];
        let (to_queue, destination, stored) = match binding.destination {
            Destination::Queue(key) => (true, &self.queues[key].name, self.queues[key].is_stored()),
            Destination::Exchange(key) => (false, &self.exchanges[key].name, self.exchanges[key].durable),
        };
        let (host, key, arguments) = (&self.hosts[source.host].name, &binding.key, &binding.arguments);
        (stored && source.durable)
            .then(|| encode(&Key::Binding { host, source: &source.name, to_queue, destination, key, arguments }))
    }

    /// Builds the topology from the catalog. Only a salvaged folder has loose ends, and they are tied up here.
    pub(super) fn restore(&mut self) -> Result<(), Error> {
        let is_new = self.store.catalog().is_empty();
        let mut unclaimed: BTreeSet<LaneId> = self.store.lanes().collect();
        let mut laneless = Vec::new();
        for (bytes, value) in self.store.catalog().clone() {
            let unreadable = |_| self.store.unreadable_catalog();
            match postcard::from_bytes(&bytes).map_err(unreadable)? {
                Key::Host { name } => {
                    let definition = postcard::from_bytes(&value).map_err(unreadable)?;
                    let host = self.ensure_host(name);
                    self.hosts[host].definition = definition;
                }
                Key::Exchange { host, name } => {
                    let definition: ExchangeDefinition = postcard::from_bytes(&value).map_err(unreadable)?;
                    let router = Router::new(definition.kind).ok_or_else(|| self.store.unreadable_catalog())?;
                    let host = self.ensure_host(host);
                    self.add_exchange(host, name, &definition, router, true);
                }
                Key::Queue { host, name } => {
                    let definition: QueueDefinition = postcard::from_bytes(&value).map_err(unreadable)?;
                    let settings = Arguments { table: Table(&definition.arguments), resource: name }.queue_settings();
                    let settings = settings.map_err(|_| self.store.unreadable_catalog())?;
                    let lanes = definition.lanes.iter().chain(&definition.limbo);
                    let lost: Vec<_> = lanes.copied().filter(|lane| !unclaimed.remove(lane)).collect();
                    let host = self.ensure_host(host);
                    let key = self.add_queue(host, name, definition, settings);
                    laneless.extend((!lost.is_empty()).then_some((key, lost)));
                }
                Key::Binding { host, source, to_queue, destination, key, arguments } => {
                    let host = self.ensure_host(host);
                    let VirtualHost { exchanges, queues, .. } = &self.hosts[host];
                    let destination = match to_queue {
                        true => queues.get(destination.as_bytes()).copied().map(Destination::Queue),
                        false => exchanges.get(destination.as_bytes()).copied().map(Destination::Exchange),
                    };
                    match exchanges.get(source.as_bytes()).copied().zip(destination) {
                        Some((source, destination)) => {
                            self.add_binding(Binding {
                                source,
                                destination,
                                key: key.into(),
                                arguments: arguments.into(),
                            });
                        }
                        None => self.store.undefine(&bytes),
                    }
                }
                Key::User { name } => {
                    let user = postcard::from_bytes(&value).map_err(unreadable)?;
                    self.accounts.insert(name.into(), Account { user, proven: None });
                }
                Key::Permissions { user, .. } if self.user(user).is_none() => self.store.undefine(&bytes),
                Key::Permissions { host, user } => {
                    let permissions = postcard::from_bytes(&value).map_err(unreadable)?;
                    let host = self.ensure_host(host);
                    self.hosts[host].permissions.insert(user.into(), Arc::new(permissions));
                }
                Key::Policy { host, name } => {
                    let policy = postcard::from_bytes(&value).map_err(unreadable)?;
                    let host = self.ensure_host(host);
                    self.hosts[host].policies.insert(name.into(), Arc::new(policy));
                }
            }
        }
        if is_new {
            let host = self.provide_host(DEFAULT_HOST);
            self.add_default_user(host);
        }
        laneless.into_iter().for_each(|(key, lost)| self.replace_lanes(key, &lost));
        unclaimed.into_iter().for_each(|lane| self.adopt_lane(lane));
        self.hosts.keys().collect::<Vec<_>>().into_iter().for_each(|host| self.apply_policies(host));
        for key in self.queues.keys().collect::<Vec<_>>() {
            self.note_use(key);
            self.on_queue_timer(key);
        }
        Ok(())
    }

    fn replace_lanes(&mut self, key: QueueKey, lost: &[LaneId]) {
        let queue = &mut self.queues[key];
        for lane in queue.lanes.iter_mut().chain(&mut queue.limbo).filter(|lane| lost.contains(lane)) {
            *lane = self.store.open_lane(true);
        }
        let (arguments, lanes) = (queue.arguments.clone(), queue.lanes.clone());
        let definition = QueueDefinition { auto_delete: queue.auto_delete, arguments, lanes, limbo: queue.limbo };
        let (host, name) = (queue.host, queue.name.clone());
        self.define_queue(host, &name, &definition);
    }

    /// Messages whose queue's definition was lost get a queue of their own.
    fn adopt_lane(&mut self, lane: LaneId) {
        if self.store.ready(lane).messages == 0 {
            return self.store.drop_lane(lane);
        }
        let host = self.provide_host(DEFAULT_HOST);
        let mut names = (1..).map(|number| format!("salvaged.{number}"));
        let name =
            names.find(|name| !self.hosts[host].queues.contains_key(name.as_bytes())).expect("numbers never end");
        tracing::warn!("messages whose queue was lost are now in the queue {name}");
        let definition =
            QueueDefinition { auto_delete: false, arguments: Box::default(), lanes: [lane].into(), limbo: None };
        self.define_queue(host, &name, &definition);
        self.add_queue(host, &name, definition, Settings::default());
    }
}
