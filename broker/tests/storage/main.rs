//! The broker on real files: kills, damage, the folder's guards, backups, and space.
//!
//! A kill leaves the page cache intact, so what a power cut does is tested by the simulation in the crate itself.

#[path = "../../benches/load/client.rs"]
mod client;
mod damage;
mod folder;
mod kept;
mod kills;
mod orders;
mod server;
mod space;
#[path = "../../benches/load/traffic.rs"]
mod traffic;
