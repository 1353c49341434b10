//! The library and the command, on real servers.

#[macro_use]
mod world;

mod certificates;
mod command;
mod connections;
mod consuming;
mod dead_letters;
mod dedup_stores;
mod flow_control;
mod handlers;
mod inbox;
mod leases;
mod ordering;
mod outbox_stores;
mod publishing;
mod redis;
mod relay;
mod sandbox;
mod silences;
mod simulation;
mod trace_context;
