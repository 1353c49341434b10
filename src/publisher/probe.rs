//! Tells a stuck channel from a slow broker: a copy of the oldest unconfirmed message, sent through another node,
//! overtakes it only if it is stuck.

use std::sync::Arc;

use super::Publisher;
use crate::link::{Channel, LinkEvent, on_other_nodes};
use crate::{Error, Message};

/// Gives a new channel, whose first message was this one and is confirmed.
pub(super) async fn overtake(publisher: Arc<Publisher>, message: Message) -> Box<dyn Channel> {
    on_other_nodes(&*publisher.link, || send_alone(&publisher, &message)).await
}

async fn send_alone(publisher: &Publisher, message: &Message) -> Result<Box<dyn Channel>, Error> {
    let mut channel = publisher.open(crate::topology::OnConflict::LogAndGoOn).await?;
    channel.publish(std::slice::from_ref(message));
    let mut events = Vec::new();
    channel.events(&mut events).await?;
    match events[..] {
        [LinkEvent::Confirmed { nacked: false, .. }] => Ok(channel),
        _ => Err(Error::Unreachable { address: channel.address().into(), source: "it did not take the copy".into() }),
    }
}
