//! What `publish` says when the broker confirms a message, nacks it, or returns it.

use ackord::{Bus, Message, Queue, Topology};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let room_for_one = Queue::new("packing")
        .argument("x-queue-type", "classic")
        .argument("x-max-length", 1)
        .argument("x-overflow", "reject-publish");
    // An outbox would keep what the broker does not take, and send it again. Without one, the caller is told.
    let bus = Bus::embedded(folder.path()).without_outbox().topology(Topology::new().queue(room_for_one)).await?;

    let mut handed_back = Vec::new();
    for (id, queue) in [("order-1", "packing"), ("order-2", "packing"), ("order-3", "gifts")] {
        match bus.publish(Message::to_queue(queue, "{}").with_id(id)).await {
            Ok(accepted) => println!("{}: confirmed", accepted.id()),
            Err(error) => {
                println!("{id}: {:?}", error.kind());
                handed_back.push(error.into_message());
            }
        }
    }

    // A message that is handed back keeps its ID, so sending it again is always safe.
    bus.declare(&Topology::new().queue(Queue::new("gifts"))).await?;
    for message in handed_back.into_iter().filter(|message| message.routing_key() == "gifts") {
        println!("{}: confirmed, now that it has a queue", bus.publish(message).await?.id());
    }
    Ok(bus.close().await?)
}
