//! A headers exchange routes by a message's headers: all of a binding's must match, or any one.

use ackord::{Binding, Bus, Delivery, Message};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let bus = Bus::embedded(folder.path()).await?;

    let (heard, mut lines) = tokio::sync::mpsc::unbounded_channel();
    for (name, matching) in [("special-handling", "any"), ("export-insurance", "all")] {
        let binding = Binding::new("amq.match", "")
            .argument("x-match", matching)
            .argument("fragile", true)
            .argument("abroad", true);
        let heard = heard.clone();
        bus.subscribe(name)
            .binding(binding)
            .handle(async move |parcel: Delivery<Message>| Ok(heard.send(format!("{name}: {}", parcel.id()))?))
            .await?;
    }

    for (id, abroad) in [("vase", false), ("mirror", true)] {
        let parcel = Message::new("amq.match", "", "{}").with_id(id);
        bus.publish(parcel.with_header("fragile", true).with_header("abroad", abroad)).await?;
    }
    for _ in 0..3 {
        println!("{}", lines.recv().await.unwrap_or_default());
    }
    Ok(bus.close().await?)
}
