//! The asking side of request and reply.

use std::collections::HashMap;
use std::mem::DropGuard;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use serde::de::DeserializeOwned;
use tokio::sync::{oneshot, watch};
use uuid::Uuid;

use crate::backoff::Backoff;
use crate::bus::Runtime;
use crate::link::{Ack, Channel, Link, LinkEvent, first_to_answer};
use crate::publisher::Origin;
use crate::topology::{Declaration, OnConflict, declare_all};
use crate::{Error, Message, PublishError, PublishErrorKind};

const PREFETCH: u16 = 1024;

/// Why a request has no reply.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RequestError {
    /// The request is invalid, unroutable or rejected.
    #[error(transparent)]
    Publish(PublishError),
    /// The handler may have run, or may yet. Asking again with this ID gets the reply without a second run.
    #[error("no reply to request {id} in time")]
    Timeout {
        /// The request's message ID.
        id: String,
    },
    /// The reply is not the JSON that was expected.
    #[error("the reply cannot be decoded")]
    Reply(#[source] crate::error::Cause),
}

/// One private queue takes the replies to all of a bus's requests. It is made at the first, and anew after an outage.
#[derive(Default)]
pub(crate) struct Replies {
    listening: OnceLock<()>,
    queue: watch::Sender<Option<String>>,
    awaited: Mutex<HashMap<String, oneshot::Sender<Message>>>,
}

pub(crate) async fn request<Reply: DeserializeOwned>(
    runtime: &Arc<Runtime>,
    message: Message,
    timeout: Duration,
) -> Result<Reply, RequestError> {
    let Runtime { publisher, replies, .. } = &**runtime;
    let correlation_id = Uuid::now_v7().to_string();
    let (message, valid) = publisher.prepare(message.with_correlation_id(&correlation_id).with_expiry(timeout));
    valid.map_err(|refusal| RequestError::Publish(refusal.of(message.clone())))?;
    replies.listening.get_or_init(|| runtime.spawn(listen(runtime.clone())));
    let (sender, reply) = oneshot::channel();
    replies.awaited.lock().unwrap().insert(correlation_id.clone(), sender);
    let _awaited = DropGuard::new(&correlation_id, |id| _ = replies.awaited.lock().unwrap().remove(id));

    // A reply to a queue that has gone is lost, so the request is sent again, and answered from the store.
    let keep_asking = async {
        let (mut queue, mut backoff) = (replies.queue.subscribe(), Backoff::new());
        loop {
            let name = queue.borrow_and_update().clone();
            if let Some(name) = name {
                match publisher.send(message.clone().with_reply_to(name), Origin::Runtime).await.await {
                    Ok(_) => {}
                    Err(error) if error.kind() != PublishErrorKind::Unknown => return RequestError::Publish(error),
                    Err(_) => {
                        backoff.wait().await;
                        continue;
                    }
                }
            }
            _ = queue.changed().await;
        }
    };
    tokio::select! {
        biased;
        Ok(reply) = reply => serde_json::from_slice(reply.body()).map_err(|error| RequestError::Reply(error.into())),
        error = keep_asking => Err(error),
        () = tokio::time::sleep(timeout) => Err(RequestError::Timeout { id: message.id().unwrap_or_default().into() }),
    }
}

async fn listen(runtime: Arc<Runtime>) {
    let mut backoff = Backoff::new();
    loop {
        let Err(error) = take_replies(&runtime).await;
        if runtime.replies.queue.send_replace(None).is_some() {
            tracing::warn!(error = crate::error::describe(&error), "replies are interrupted");
            backoff = Backoff::new();
        }
        backoff.wait().await;
    }
}

async fn open_reply_queue(link: &dyn Link) -> Result<(Box<dyn Channel>, String), Error> {
    let name = format!("ackord.reply.{}", Uuid::now_v7());
    let queue = [Declaration::PrivateQueue { name: name.clone() }];
    let mut channel = declare_all(link, "replies", &queue, OnConflict::Fail).await?;
    channel.consume(&name, PREFETCH, None).await?;
    Ok((channel, name))
}

async fn take_replies(runtime: &Runtime) -> Result<!, Error> {
    let link = &*runtime.publisher.link;
    let (mut channel, name) = first_to_answer(link, || open_reply_queue(link)).await?;
    runtime.replies.queue.send_replace(Some(name));
    let mut events = Vec::new();
    loop {
        channel.events(&mut events).await?;
        let mut last = None;
        for event in events.drain(..) {
            let LinkEvent::Delivered { tag, message, .. } = event else { continue };
            last = Some(Ack { tag, multiple: true });
            if let Some(sender) =
                message.correlation_id().and_then(|id| runtime.replies.awaited.lock().unwrap().remove(id))
            {
                _ = sender.send(message);
            }
        }
        channel.ack(last.as_slice());
    }
}
