//! The broker's settings.

mod administrator;
mod file;
mod tls;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;

pub use administrator::Administrator;
pub use tls::Tls;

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
    /// With a certificate, both ports speak only TLS.
    pub tls: Option<Tls>,
    /// A user to manage the broker with, in place of `guest`.
    pub administrator: Option<Administrator>,
    /// How many different wrong passwords one address may try for one user within `failed_login_window`.
    pub max_failed_logins: u16,
    /// How long a wrong password counts.
    #[serde(with = "humantime_serde")]
    pub failed_login_window: Duration,
    /// The largest body of an HTTP request.
    pub max_request_bytes: usize,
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
            tls: None,
            administrator: None,
            max_failed_logins: 10,
            failed_login_window: Duration::from_secs(60),
            max_request_bytes: 32 << 20,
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

    pub(crate) fn validate(&self) -> Result<(), Error> {
        self.mistake().map_or(Ok(()), |(key, problem)| Err(Error::Config(format!("{key}: {problem}"))))
    }

    /// The first key that is wrong, and why.
    fn mistake(&self) -> Option<(&'static str, String)> {
        if self.data.as_os_str().is_empty() {
            return Some(("data", "the name of the folder is empty".into()));
        }
        if let Some(Err(problem)) = self.administrator.as_ref().map(Administrator::check) {
            return Some(("administrator", problem));
        }
        let milliseconds = |duration: Duration| u64::try_from(duration.as_millis()).unwrap_or(u64::MAX);
        let year = 365 * 24 * 3600 * 1000;
        let ranges = [
            ("max_failed_logins", self.max_failed_logins.into(), 1, 1000),
            ("failed_login_window (in milliseconds)", milliseconds(self.failed_login_window), 1, year),
            ("max_connections", self.max_connections as u64, 1, u32::MAX.into()),
            ("max_request_bytes", self.max_request_bytes as u64, 1024, 1024 * MIB),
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
        let (name, value, least, most) =
            ranges.into_iter().find(|(_, value, least, most)| !(least..=most).contains(&value))?;
        let (key, unit) = name.split_at(name.find(' ').unwrap_or(name.len()));
        Some((key, format!("{value}{unit} is not within {least} to {most}")))
    }
}
