//! Workers that share one subscription name share its messages. A task that fails is tried again.

use std::time::Duration;

use ackord::{Bus, Delivery, Event};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
struct PrintLabel {
    parcel: u32,
}

impl Event for PrintLabel {
    const NAME: &str = "label.print";
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let bus = Bus::embedded(folder.path()).await?;

    let (printed, mut labels) = tokio::sync::mpsc::unbounded_channel();
    // Each of these would be a process of its own.
    for worker in ["left", "right"] {
        let printed = printed.clone();
        bus.subscribe("printers")
            .concurrency(1)
            .retry([Duration::from_millis(100)])
            .handle(async move |task: Delivery<PrintLabel>| {
                if task.parcel == 3 && task.attempt() == 1 {
                    return Err("paper jam".into());
                }
                Ok(printed.send(format!("label {} at attempt {}, by {worker}", task.parcel, task.attempt()))?)
            })
            .await?;
    }

    for parcel in 1..=6 {
        bus.publish(&PrintLabel { parcel }).await?;
    }
    for _ in 1..=6 {
        println!("{}", labels.recv().await.unwrap_or_default());
    }
    Ok(bus.close().await?)
}
