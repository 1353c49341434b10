//! Users and their permissions, and what a change to them does to open connections.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::connection::Phase;
use super::{ConnectionKey, DEFAULT_HOST, Engine, HostKey};
use crate::access::{ADMINISTRATOR, DEFAULT_USER, Fingerprint, Password, Permissions, Role, User};

pub struct Account {
    pub user: User,
    /// The guess that last passed the slow hash, so that the same one need not pass it again.
    pub proven: Option<Fingerprint>,
}

impl Engine {
    pub fn user(&self, name: &str) -> Option<&User> {
        self.accounts.get(name).map(|account| &account.user)
    }

    /// In order of name.
    pub fn users(&self) -> impl Iterator<Item = (&str, &User)> {
        self.accounts.iter().map(|(name, account)| (&**name, &account.user))
    }

    /// Returns whether the user is new.
    pub fn set_user(&mut self, name: &str, user: User) -> bool {
        self.define_user(name, Some(&user));
        let proven = self.accounts.get(name).and_then(|account| account.proven);
        self.accounts.insert(name.into(), Account { user, proven }).is_none()
    }

    /// Closes the user's connections. Returns whether there was such a user.
    pub fn remove_user(&mut self, name: &str) -> bool {
        if self.accounts.remove(name).is_none() {
            return false;
        }
        for key in self.sockets_of(name) {
            self.force_close(key, &format!("user '{name}' is deleted"));
        }
        for host in self.hosts.keys().collect::<Vec<_>>() {
            self.set_permissions(host, name, None);
        }
        self.define_user(name, None);
        true
    }

    /// By user.
    pub fn permissions(&self, host: HostKey) -> &BTreeMap<Box<str>, Arc<Permissions>> {
        &self.hosts[host].permissions
    }

    /// Grants, replaces or revokes the permissions of a user that exists. Returns whether it had any before.
    pub fn set_permissions(&mut self, host: HostKey, user: &str, permissions: Option<Permissions>) -> bool {
        self.define_permissions(host, user, permissions.as_ref());
        let (held, permissions) = (&mut self.hosts[host].permissions, permissions.map(Arc::new));
        let earlier = match permissions.clone() {
            Some(permissions) => held.insert(user.into(), permissions),
            None => held.remove(user),
        };
        for key in self.sockets_of(user) {
            if self.connections[key].host == host && self.connections[key].phase == Phase::Open {
                self.regrant(key, permissions.clone().into());
            }
        }
        earlier.is_some()
    }

    /// What a new data folder starts with.
    pub(super) fn add_default_user(&mut self, host: HostKey) {
        self.set_user(DEFAULT_USER, User { password: Password::guest(), tags: vec![ADMINISTRATOR.into()] });
        self.set_permissions(host, DEFAULT_USER, Some(Permissions::all()));
    }

    /// Makes the configured administrator so, whatever became of it since the last start. When it is new, it takes
    /// the place of a default user that still has the default password.
    pub fn appoint_administrator(&mut self, name: &str, password: Password) {
        let mut user = User { password, tags: self.user(name).map(|user| user.tags.clone()).unwrap_or_default() };
        if !user.has(Role::Administrator) {
            user.tags.push(ADMINISTRATOR.into());
        }
        if !self.set_user(name, user) {
            return;
        }
        if let Some(host) = self.host(DEFAULT_HOST) {
            self.set_permissions(host, name, Some(Permissions::all()));
        }
        if self.user(DEFAULT_USER).is_some_and(|guest| guest.password == Password::guest()) {
            self.remove_user(DEFAULT_USER);
        }
    }

    /// In-process links only borrow a user's name.
    fn sockets_of(&self, user: &str) -> Vec<ConnectionKey> {
        let sockets = self.connections.iter().filter(|(_, connection)| connection.peer.is_some());
        sockets.filter(|(_, connection)| *connection.user == *user).map(|(key, _)| key).collect()
    }
}
