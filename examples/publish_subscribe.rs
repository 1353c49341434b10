//! Each subscription gets its own copy of an event, and handles it once however often it is sent.

use ackord::{Bus, Delivery, Event, Subscription};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
struct OrderPlaced {
    order_id: u64,
}

impl Event for OrderPlaced {
    const NAME: &str = "order.placed";

    fn id(&self) -> Option<String> {
        Some(format!("order-{}", self.order_id))
    }
}

const SERVICES: [&str; 3] = ["billing", "stock", "mail"];

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let mut bus = Bus::embedded(folder.path());
    for service in SERVICES {
        // Its events wait for a required subscription, even before it has first run.
        bus = bus.require(Subscription::new(service).event::<OrderPlaced>());
    }
    let bus = bus.await?;
    for order_id in [7, 7, 8] {
        bus.publish(&OrderPlaced { order_id }).await?;
    }

    let (handled, mut lines) = tokio::sync::mpsc::unbounded_channel();
    for service in SERVICES {
        let handled = handled.clone();
        bus.subscribe(service)
            .handle(async move |order: Delivery<OrderPlaced>| Ok(handled.send(format!("{service}: {}", order.id()))?))
            .await?;
    }
    for _ in 0..SERVICES.len() * 2 {
        println!("{}", lines.recv().await.unwrap_or_default());
    }
    Ok(bus.close().await?)
}
