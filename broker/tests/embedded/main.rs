//! The broker as a host program sees it: links, restarts, the data folder, alarms and metrics.

mod client;
mod links;
