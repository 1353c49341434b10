//! A direct exchange gives a message to the subscriptions that are bound with exactly its routing key.

use ackord::{Bus, Delivery, Exchange, ExchangeKind, Json, Message, Subscription, Topology};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let shipping = Topology::new().exchange(Exchange::new("shipping", ExchangeKind::Direct));
    let bus = Bus::embedded(folder.path()).topology(shipping).await?;

    let courier = Subscription::new("courier").bind("shipping", "express");
    let post = Subscription::new("post").bind("shipping", "standard").bind("shipping", "economy");
    let (shipped, mut lines) = tokio::sync::mpsc::unbounded_channel();
    for (carrier, subscription) in [("courier", courier), ("post", post)] {
        let shipped = shipped.clone();
        bus.subscribe(subscription)
            .handle(async move |parcel: Delivery<Json<u32>>| {
                Ok(shipped.send(format!("{carrier} takes parcel {}", parcel.0))?)
            })
            .await?;
    }

    for (parcel, speed) in [(1, "express"), (2, "standard"), (3, "economy")] {
        bus.publish(Message::json("shipping", speed, &parcel)).await?;
        println!("{}", lines.recv().await.unwrap_or_default());
    }
    Ok(bus.close().await?)
}
