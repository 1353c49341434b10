//! Access control and the management API, on the bundled broker and, where the two should agree, on a real RabbitMQ.

#[allow(dead_code, reason = "shared with the compatibility tests")]
#[path = "../compatibility/brokers.rs"]
mod brokers;
#[allow(dead_code, unused_imports, reason = "shared with the compatibility tests")]
#[path = "../compatibility/client/mod.rs"]
mod client;

mod api;
mod nodes;
mod script;

mod accounts;
mod configuration;
mod connections;
mod definitions;
mod extensions;
mod hosts;
mod logins;
mod metrics;
mod permissions;
mod policies;
mod resources;
mod restarts;
mod roles;
mod tls;
mod tools;
