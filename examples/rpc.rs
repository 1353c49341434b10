//! A request and its reply. A request that is repeated with its ID gets the first reply, and runs nothing.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use ackord::{Bus, Delivery, Event};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
struct IssueInvoice {
    order_id: u64,
}

impl Event for IssueInvoice {
    const NAME: &str = "invoice.issue";

    fn id(&self) -> Option<String> {
        Some(format!("invoice-for-{}", self.order_id))
    }
}

static NEXT_NUMBER: AtomicU32 = AtomicU32::new(1001);

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let bus = Bus::embedded(folder.path()).await?;

    bus.subscribe("invoicing")
        .respond(async |_: Delivery<IssueInvoice>| Ok(NEXT_NUMBER.fetch_add(1, Ordering::Relaxed)))
        .await?;

    for order_id in [7, 7, 8] {
        let number: u32 = bus.request(&IssueInvoice { order_id }, Duration::from_secs(30)).await?;
        println!("order {order_id} has invoice {number}");
    }
    Ok(bus.close().await?)
}
