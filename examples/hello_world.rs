//! One typed message, from a publisher to a subscriber.

use ackord::{Bus, Delivery, Event};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
struct Greeting {
    name: String,
}

impl Event for Greeting {
    const NAME: &str = "greeting";
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    // On a server: Bus::connect("amqp://localhost").dedup("redis://localhost")
    let bus = Bus::embedded(folder.path()).await?;

    let (heard, mut greetings) = tokio::sync::mpsc::unbounded_channel();
    bus.subscribe("greeter")
        .handle(async move |greeting: Delivery<Greeting>| {
            println!("Hello, {}!", greeting.name);
            Ok(heard.send(())?)
        })
        .await?;

    bus.publish(&Greeting { name: "world".into() }).await?;
    Ok(bus.run_until(greetings.recv()).await?)
}
