//! A topic exchange matches routing keys against patterns: `*` is one word, and `#` none or more.

use ackord::{Bus, Delivery, Message};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let bus = Bus::embedded(folder.path()).await?;

    let (heard, mut lines) = tokio::sync::mpsc::unbounded_channel();
    for (name, pattern) in [("eu-tax", "order.eu.*"), ("refunds", "order.*.refunded.#")] {
        let heard = heard.clone();
        bus.subscribe(name)
            // An exchange that does not exist is created as a topic exchange.
            .bind("orders", pattern)
            .handle(async move |order: Delivery<Message>| Ok(heard.send(format!("{name}: {}", order.routing_key()))?))
            .await?;
    }

    for key in ["order.eu.paid", "order.eu.refunded", "order.us.refunded.partly", "order.us.paid"] {
        // Nobody listens to the last one. Without `allow_unroutable` it would wait in the outbox until somebody did.
        bus.publish(Message::new("orders", key, "{}").allow_unroutable()).await?;
    }
    for _ in 0..4 {
        println!("{}", lines.recv().await.unwrap_or_default());
    }
    Ok(bus.close().await?)
}
