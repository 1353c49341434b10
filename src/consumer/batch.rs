//! Batch handlers. Each message keeps its own claim, outcome and ack; only the call is shared.

use std::panic::AssertUnwindSafe;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::handler::{Handler, handler};
use super::{Delivery, Failure, Handled};
use crate::Payload;
use crate::error::describe_panic;

/// One result for each delivery, in their order; or one failure for them all.
pub type BatchResult = Result<Vec<Result<(), Failure>>, Failure>;

type Member<T> = (Delivery<T>, oneshot::Sender<Result<(), Failure>>);

pub(super) fn batching<T, F, Done>(size: usize, wait: Duration, run: F) -> Handler
where
    T: Payload,
    F: FnOnce(Vec<Delivery<T>>) -> Done + Clone + Send + Sync + 'static,
    Done: Future<Output = BatchResult> + Send + 'static,
{
    let collector = Arc::new(OnceLock::new());
    handler(move |delivery: Delivery<T>| async move {
        let collector = collector.get_or_init(|| {
            let (members, incoming) = mpsc::unbounded_channel();
            tokio::spawn(collect(incoming, size, wait, run));
            members
        });
        let (reply, result) = oneshot::channel();
        _ = collector.send((delivery, reply));
        result.await.unwrap_or_else(|_| Err(Failure::retry("its batch was cut short"))).map(|()| Handled::default())
    })
}

async fn collect<T, F, Done>(mut incoming: mpsc::UnboundedReceiver<Member<T>>, size: usize, wait: Duration, run: F)
where
    T: Payload,
    F: FnOnce(Vec<Delivery<T>>) -> Done + Clone + Send + 'static,
    Done: Future<Output = BatchResult> + Send + 'static,
{
    while let Some(first) = incoming.recv().await {
        let mut members = vec![first];
        let fill = async {
            while let room @ 1.. = size - members.len()
                && incoming.recv_many(&mut members, room).await > 0
            {}
        };
        _ = timeout(wait, fill).await;
        let (deliveries, mut replies): (Vec<_>, Vec<_>) =
            members.into_iter().filter(|(_, reply)| !reply.is_closed()).unzip();
        let (count, run) = (deliveries.len(), run.clone());
        tokio::spawn(async move {
            let call = AssertUnwindSafe(async { run(deliveries).await }).catch_unwind();
            let mut gone: FuturesUnordered<_> = replies.iter_mut().map(oneshot::Sender::closed).collect();
            // A member that has timed out is about to be released, and must not still be running here.
            let result = tokio::select! { biased; _ = gone.next() => return, result = call => result };
            drop(gone);
            let results = match result {
                Ok(Ok(results)) if results.len() == count => results,
                Ok(Ok(results)) => {
                    vec![Err(format!("the handler gave {} results for {count} messages", results.len()).into()); count]
                }
                Ok(Err(failure)) => vec![Err(failure); count],
                Err(panic) => vec![Err(format!("the handler panicked: {}", describe_panic(&*panic)).into()); count],
            };
            replies.into_iter().zip(results).for_each(|(reply, result)| _ = reply.send(result));
        });
    }
}
