//! What a team operates: metrics, dashboards, alerts, deployment files, examples and the runbook, on real servers.
//!
//! `cargo test` builds the examples unless it is given `--test`. Then run `cargo build --examples` first.

#[macro_use]
mod site;

mod alerts;
mod dashboards;
mod dead;
mod deploy;
mod doctor;
mod examples;
mod files;
mod monitoring;
mod moving;
mod prometheus;
mod runbook;
mod shop;
mod trace;
