//! What a team operates: metrics, dashboards, alerts, deployment files, examples and the runbook, on real servers.
//!
//! The examples must be built, which `cargo test` does unless it is given `--test`; then add `--examples`.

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
