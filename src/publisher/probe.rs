//! Tells a stuck channel from a slow broker: a copy of the oldest unconfirmed message, sent on a new connection,
//! overtakes it only if it is stuck.

use std::future::pending;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::Publisher;
use crate::link::{Channel, LinkEvent, later_tries};
use crate::topology::OnConflict;
use crate::{Error, Message};

/// Watches one message, for as long as it is the oldest. While the confirms keep coming, however late, none is copied.
#[derive(Default)]
pub(super) struct Probe(Option<(u64, BoxFuture<'static, Box<dyn Channel>>)>);

impl Probe {
    /// Does nothing if it has one already.
    pub fn watch(&mut self, publisher: &Arc<Publisher>, number: u64, message: &Message) {
        self.0.get_or_insert_with(|| (number, overtake(publisher.clone(), message.clone()).boxed()));
    }

    pub fn stop_unless(&mut self, oldest: Option<u64>) {
        self.0.take_if(|(number, _)| Some(*number) != oldest);
    }

    /// Gives a new channel, whose first message was the copy and is confirmed. Cancel-safe.
    pub async fn overtaken(&mut self) -> Box<dyn Channel> {
        let Some((_, overtaking)) = &mut self.0 else { return pending().await };
        let channel = overtaking.await;
        self.0 = None;
        channel
    }
}

async fn overtake(publisher: Arc<Publisher>, message: Message) -> Box<dyn Channel> {
    later_tries(&*publisher.link, || send_alone(&publisher, &message)).await
}

async fn send_alone(publisher: &Publisher, message: &Message) -> Result<Box<dyn Channel>, Error> {
    let mut channel = publisher.open(OnConflict::LogAndGoOn).await?;
    channel.publish(std::slice::from_ref(message));
    let mut events = Vec::new();
    channel.events(&mut events).await?;
    match events[..] {
        [LinkEvent::Confirmed { nacked: false, .. }] => Ok(channel),
        _ => Err(Error::unreachable(channel.address(), "it did not take the copy")),
    }
}
