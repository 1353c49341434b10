//! The broker's settings.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;

use crate::Error;

const MIB: u64 = 1 << 20;

/// The broker's settings. The TOML file uses the same names.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Config {
    /// The data folder, created if it is missing.
    pub data: PathBuf,
    /// Where to serve AMQP. Port 0 picks a free port.
    pub amqp: Option<SocketAddr>,
    /// Where to serve HTTP. Port 0 picks a free port.
    pub http: Option<SocketAddr>,
    /// The largest frame offered to clients.
    pub max_frame_bytes: u32,
    /// The largest message body.
    pub max_message_bytes: u32,
    /// The most that one transaction may publish.
    pub max_transaction_bytes: u32,
    /// How deeply tables and arrays may nest in message headers.
    pub max_table_depth: u8,
    /// The most channels on one connection.
    pub max_channels: u16,
    /// The most TCP connections.
    pub max_connections: usize,
    /// How long a client has to open its connection, or to answer a close.
    #[serde(with = "humantime_serde")]
    pub handshake_timeout: Duration,
    /// The heartbeat offered to clients.
    #[serde(with = "humantime_serde")]
    pub heartbeat: Duration,
    /// How long a delivery may stay unacked before its channel is closed.
    #[serde(with = "humantime_serde")]
    pub consumer_timeout: Duration,
    /// Publishers are blocked while the disk has less free than this.
    pub min_free_disk_bytes: u64,
    /// Publishers are blocked while clients' buffers and unacked deliveries take more than this.
    pub max_memory_bytes: u64,
    /// The size at which the log moves to a new file.
    pub segment_bytes: u32,
}

impl Default for Config {
    fn default() -> Self {
        Self::new("ackord-data")
    }
}

impl Config {
    /// The default settings, with no port open.
    pub fn new(data: impl Into<PathBuf>) -> Self {
        Self {
            data: data.into(),
            amqp: None,
            http: None,
            max_frame_bytes: 128 << 10,
            max_message_bytes: 16 << 20,
            max_transaction_bytes: 256 << 20,
            max_table_depth: 64,
            max_channels: 2047,
            max_connections: 10_000,
            handshake_timeout: Duration::from_secs(10),
            heartbeat: Duration::from_secs(60),
            consumer_timeout: Duration::from_secs(30 * 60),
            min_free_disk_bytes: 128 * MIB,
            max_memory_bytes: 1024 * MIB,
            segment_bytes: 32 << 20,
        }
    }

    /// Reads a TOML file. An error names the line and key of the mistake.
    pub fn from_file(path: &Path) -> Result<Self, Error> {
        let text = std::fs::read_to_string(path).map_err(|source| Error::File {
            action: "read",
            path: path.into(),
            source: Arc::new(source),
        })?;
        toml::from_str(&text).map_err(|error| Error::Config(format!("{}: {error}", path.display())))
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        let milliseconds = |duration: Duration| u64::try_from(duration.as_millis()).unwrap_or(u64::MAX);
        let year = 365 * 24 * 3600 * 1000;
        let ranges = [
            ("max_frame_bytes", self.max_frame_bytes.into(), 8192, 16 * MIB),
            ("max_message_bytes", self.max_message_bytes.into(), 1, 512 * MIB),
            ("max_transaction_bytes", self.max_transaction_bytes.into(), 1, 1024 * MIB),
            ("max_table_depth", self.max_table_depth.into(), 4, 64),
            ("max_channels", self.max_channels.into(), 1, u16::MAX.into()),
            ("handshake_timeout (in milliseconds)", milliseconds(self.handshake_timeout), 1, year),
            ("heartbeat (in seconds)", self.heartbeat.as_secs(), 0, u16::MAX.into()),
            ("consumer_timeout (in milliseconds)", milliseconds(self.consumer_timeout), 1, 100 * year),
            ("segment_bytes", self.segment_bytes.into(), 4096, 1024 * MIB),
        ];
        match ranges.into_iter().find(|(_, value, least, most)| !(least..=most).contains(&value)) {
            Some((key, value, least, most)) => Err(Error::Config(format!("{key} is {value}, not {least} to {most}"))),
            None => Ok(()),
        }
    }
}
