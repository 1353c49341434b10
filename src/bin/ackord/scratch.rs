//! The throwaway set-up of `demo` and `bench`: the embedded broker and stores, unless others are given.

use ackord::{Bus, BusBuilder};
use anyhow::{Context, Result};
use tempfile::TempDir;

#[derive(clap::Args)]
pub struct Servers {
    /// Use this broker in place of the embedded one
    #[arg(long, value_name = "URL")]
    pub broker: Option<String>,
    /// Use this dedup store in place of a SQLite file
    #[arg(long, value_name = "URL")]
    pub dedup: Option<String>,
}

pub struct Scratch {
    pub servers: Servers,
    /// Starts every queue's name, so that runs and real queues never meet.
    pub prefix: String,
    folder: TempDir,
}

impl Scratch {
    pub fn new(servers: Servers, command: &str) -> Result<Self> {
        let folder = TempDir::with_prefix("ackord-").context("cannot make a temporary folder")?;
        Ok(Self { servers, prefix: format!("ackord-{command}-{:08x}", fastrand::u32(..)), folder })
    }

    pub fn bus(&self) -> BusBuilder {
        let file = |name| format!("sqlite://{}", self.folder.path().join(name).display());
        let bus = self.servers.broker.as_ref().map_or_else(|| Bus::embedded(self.folder.path()), Bus::connect);
        bus.outbox(file("outbox.db")).dedup(self.servers.dedup.clone().unwrap_or_else(|| file("dedup.db")))
    }

    /// A bus with an outbox would start without its broker, and wait.
    pub async fn check_broker(&self) -> Result<()> {
        if let Some(url) = &self.servers.broker {
            Bus::connect(url).await?.close().await?;
        }
        Ok(())
    }

    /// Removes what a closed bus has left on servers that are not ours.
    pub async fn clean_up(self, bus: &Bus, queues: &[String], marks: &[(&str, &[String])]) -> Result<()> {
        if let Some(url) = &self.servers.broker {
            let bus = Bus::connect(url).await?;
            for queue in queues {
                bus.delete_queue(queue).await?;
            }
            bus.close().await?;
        }
        if let Some(dedup) = bus.dedup().filter(|_| self.servers.dedup.is_some()) {
            for (subscription, ids) in marks {
                dedup.forget(subscription, ids).await?;
            }
        }
        Ok(())
    }
}
