//! The queue takes a burst at once, and the subscription passes it on at the rate that the warehouse can bear.

use std::time::Instant;

use ackord::{Bus, Delivery, Event};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
struct OrderPlaced {
    order_id: u32,
}

impl Event for OrderPlaced {
    const NAME: &str = "order.placed";
}

const ORDERS: u32 = 300;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let bus = Bus::embedded(folder.path()).await?;

    let (picked, mut orders) = tokio::sync::mpsc::unbounded_channel();
    bus.subscribe("warehouse")
        // `shared_rate` holds one rate over all replicas.
        .rate(100)
        .handle(async move |order: Delivery<OrderPlaced>| Ok(picked.send(order.order_id)?))
        .await?;

    let started = Instant::now();
    let burst: Vec<_> = (0..ORDERS).map(|order_id| OrderPlaced { order_id }).collect();
    for result in bus.publish_all(&burst).await {
        result?;
    }
    println!("accepted {ORDERS} orders in {} ms", started.elapsed().as_millis());

    for count in 1..=ORDERS {
        orders.recv().await;
        if count % 100 == 0 {
            println!("handled {count} after {} ms", started.elapsed().as_millis());
        }
    }
    Ok(bus.close().await?)
}
