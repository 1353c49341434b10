//! Publishing through lapin, and reading its confirms so that no return is missed.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};

use futures_util::future::{BoxFuture, ready};
use futures_util::stream::FuturesUnordered;
use futures_util::task::AtomicWaker;
use futures_util::{FutureExt, StreamExt};
use lapin::options::BasicPublishOptions;
use lapin::{Confirmation, PublisherConfirm};

use super::channel::read;
use crate::Message;
use crate::link::LinkEvent;

pub(super) struct Confirms {
    channel: Arc<lapin::Channel>,
    /// lapin writes in order, so only the first of these is watched.
    unwritten: VecDeque<BoxFuture<'static, lapin::Result<PublisherConfirm>>>,
    written: u64,
    unconfirmed: FuturesUnordered<Numbered>,
    /// Confirms that have resolved, held back until every return that could belong to them has been seen.
    resolved: Vec<LinkEvent>,
    woken: Arc<Woken>,
}

impl Confirms {
    pub fn new(channel: lapin::Channel) -> Self {
        Self {
            channel: Arc::new(channel),
            unwritten: VecDeque::new(),
            written: 0,
            unconfirmed: FuturesUnordered::new(),
            resolved: Vec::new(),
            woken: Arc::default(),
        }
    }

    pub fn publish(&mut self, message: &Message) {
        let (channel, parts) = (self.channel.clone(), message.0.clone());
        let mut write = Box::pin(async move {
            let options = BasicPublishOptions { mandatory: !parts.may_be_unroutable, immediate: false };
            let (exchange, key) = ((*parts.exchange).into(), (*parts.routing_key).into());
            channel.basic_publish(exchange, key, options, &parts.body, parts.properties()).await
        });
        // The first poll queues the frames.
        self.unwritten.push_back(match write.as_mut().now_or_never() {
            Some(written) => Box::pin(ready(written)),
            None => write,
        });
    }

    /// lapin hangs a return on whichever confirm resolves next, which is never later than its own message's.
    /// So once no resolved confirm is left unread, every return for those read so far has been seen.
    pub fn poll(&mut self, context: &Context<'_>, events: &mut Vec<LinkEvent>) -> Vec<lapin::Error> {
        let mut failures = Vec::new();
        self.woken.task.register(context.waker());
        let waker = Waker::from(self.woken.clone());
        let context = &mut Context::from_waker(&waker);
        loop {
            self.woken.flag.store(false, Ordering::SeqCst);
            while let Some(Poll::Ready(written)) = self.unwritten.front_mut().map(|write| write.poll_unpin(context)) {
                self.unwritten.pop_front();
                self.written += 1;
                match written {
                    Ok(confirm) => self.unconfirmed.push(Numbered(self.written, confirm)),
                    Err(error) => failures.push(error),
                }
            }
            while let Poll::Ready(Some((number, answer))) = self.unconfirmed.poll_next_unpin(context) {
                match answer {
                    Ok((nacked, returned)) => {
                        self.resolved.push(LinkEvent::Confirmed { number, multiple: false, nacked });
                        events.extend(returned.map(LinkEvent::Returned));
                    }
                    Err(error) => failures.push(error),
                }
            }
            // A wake means that a write or a confirm has ended meanwhile, or that the set has stopped early.
            if !self.woken.flag.load(Ordering::SeqCst) {
                events.append(&mut self.resolved);
                return failures;
            }
        }
    }
}

/// Gives its number, whether it is a nack, and the return that came with it.
struct Numbered(u64, PublisherConfirm);

impl Future for Numbered {
    type Output = (u64, lapin::Result<(bool, Option<Message>)>);

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let answer = std::task::ready!(self.1.poll_unpin(context));
        let read = |answer: Confirmation| (!answer.is_ack(), answer.take_message().map(|back| read(back.delivery)));
        Poll::Ready((self.0, answer.map(read)))
    }
}

#[derive(Default)]
struct Woken {
    flag: AtomicBool,
    task: AtomicWaker,
}

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.flag.store(true, Ordering::SeqCst);
        self.task.wake();
    }
}
