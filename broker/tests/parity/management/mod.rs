//! Access control and the management API, on the bundled broker and, where the two should agree, on a real RabbitMQ.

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
