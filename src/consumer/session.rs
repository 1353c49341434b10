//! One channel's life: it takes deliveries, starts a job for each when there is room, and acks what is settled.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::select;
use tokio::time::{Instant, sleep, sleep_until};

use super::acks::Acks;
use super::job::{Job, Source, Ticket};
use super::lanes::Lanes;
use super::prefetch::Prefetch;
use super::stages::Stages;
use super::vigil::Vigil;
use super::{Admission, Consumer};
use crate::Error;
use crate::link::{Channel, LinkEvent};

/// How long an ack behind an open delivery waits for the chance to be part of a cumulative one.
const ACK_DELAY: Duration = Duration::from_millis(5);
/// Deliveries are read when they can start, which keeps them in the processor's cache; but at least this often.
const READ_DELAY: Duration = Duration::from_millis(5);
/// Outside shutdown, how long running handlers get to be acked on a channel that is about to close.
/// Later ones still finish, and their messages come again as duplicates.
const LINGER: Duration = Duration::from_secs(1);

struct Session<'a> {
    consumer: &'a Consumer,
    acks: Acks,
    lanes: Lanes<Job>,
    waiting: VecDeque<Job>,
    admission: Option<BoxFuture<'a, Admission>>,
    stages: Stages,
    held_bytes: usize,
    /// A job has left its delivery unacked, the prefetch has changed, or it is time to move. Each takes a new channel.
    must_close: bool,
}

/// Returns when the channel has closed. Handlers that are still running then finish on their own.
pub(super) async fn run(
    consumer: &Arc<Consumer>,
    queue: &str,
    mut channel: Box<dyn Channel>,
    prefetch: &mut Prefetch,
    vigil: &mut Vigil,
) -> Result<(), Error> {
    let ending = consumer.runtime.stopping.child_token();
    let source = Arc::new(Source {
        consumer: consumer.clone(),
        queue: queue.into(),
        ending,
        closed: AtomicBool::new(false),
        resting: 0.into(),
    });
    let mut session = Session {
        consumer,
        acks: Acks::default(),
        lanes: Lanes::new(),
        waiting: VecDeque::new(),
        admission: None,
        stages: Stages::new(source.clone()),
        held_bytes: 0,
        must_close: false,
    };
    let mut result = session.consume(&mut *channel, &source, prefetch, vigil).await;
    source.ending.cancel();
    (session.lanes, session.waiting, session.admission) = (Lanes::new(), VecDeque::new(), None);
    if result.is_ok() {
        result = session.drain(&mut *channel).await;
    }
    source.closed.store(true, Ordering::Relaxed);
    let mut stages = session.stages;
    if !stages.is_empty() {
        consumer.runtime.spawn_consuming(poll_fn(move |context| {
            stages.poll(context);
            if stages.is_empty() { Poll::Ready(()) } else { Poll::Pending }
        }));
    }
    channel.close().await;
    result
}

async fn read(channel: &mut dyn Channel, after: Option<Instant>, events: &mut Vec<LinkEvent>) -> Result<(), Error> {
    if let Some(time) = after {
        sleep_until(time).await;
    }
    channel.events(events).await
}

impl Session<'_> {
    /// Runs until the channel fails, or should be closed.
    async fn consume(
        &mut self,
        channel: &mut dyn Channel,
        source: &Arc<Source>,
        prefetch: &mut Prefetch,
        vigil: &mut Vigil,
    ) -> Result<(), Error> {
        let consumer = self.consumer;
        let hold_limit = consumer.settings.hold_limit;
        let may_hold_back = usize::from(prefetch.count()).saturating_sub(consumer.settings.concurrency) / 2;
        let mut paused = consumer.paused.subscribe();
        let mut interrupted =
            pin!(source.ending.run_until_cancelled(async { _ = paused.wait_for(|paused| *paused).await }));
        let (mut hold_timer, mut ack_timer) = (pin!(sleep(hold_limit)), pin!(sleep(ACK_DELAY)));
        let (mut idle_timer, mut busy_at) = (pin!(sleep(vigil.patience())), Instant::now());
        let mut read_at = Instant::now();
        let mut events = Vec::new();
        while !self.must_close {
            let was_holding_back = self.acks.held_back() > 0;
            let read_after = (!self.waiting.is_empty()).then(|| read_at + READ_DELAY);
            select! {
                biased;
                _ = &mut interrupted => break,
                () = &mut ack_timer, if was_holding_back => self.send_acks(channel, 0),
                () = &mut hold_timer => match self.acks.oldest().unwrap_or_else(Instant::now) + hold_limit {
                    due if due <= Instant::now() => break,
                    due => hold_timer.as_mut().reset(due),
                },
                () = &mut idle_timer => {
                    let is_idle = self.waiting.is_empty() && self.stages.is_at_rest() && self.acks.unsettled() < prefetch.count().into();
                    // No job is polled while the broker answers.
                    if is_idle && busy_at.elapsed() >= vigil.patience() {
                        source.ending.run_until_cancelled(vigil.check(channel, &source.queue)).await.transpose()?;
                        self.must_close |= vigil.next.is_some();
                        busy_at = Instant::now();
                    }
                    idle_timer.as_mut().reset(if is_idle { busy_at } else { Instant::now() } + vigil.patience());
                }
                () = poll_fn(|context| self.poll(context)) => {
                    busy_at = Instant::now();
                    self.send_acks(channel, may_hold_back);
                    if !was_holding_back && self.acks.held_back() > 0 {
                        ack_timer.as_mut().reset(busy_at + ACK_DELAY);
                    }
                }
                read = read(channel, read_after, &mut events) => {
                    read?;
                    read_at = Instant::now();
                    for event in events.drain(..) {
                        if let LinkEvent::Delivered { tag, redelivered, message } = event {
                            vigil.note_delivery();
                            self.acks.open(tag, read_at);
                            let (bytes, lane) = (message.body().len(), consumer.lane(&message));
                            self.held_bytes += bytes;
                            self.must_close |= prefetch.must_change(bytes, self.held_bytes, self.acks.unsettled());
                            let ticket = Ticket { tag, bytes, lane: lane.clone() };
                            let job = Job::new(source.clone(), ticket, message, redelivered);
                            self.waiting.extend(match lane {
                                Some(lane) => self.lanes.enter(lane, job),
                                None => Some(job),
                            });
                        }
                    }
                }
            }
        }
        Ok(())
    }

    /// Acks the running jobs as they finish. What arrives meanwhile goes back to the queue with the channel.
    async fn drain(&mut self, channel: &mut dyn Channel) -> Result<(), Error> {
        let stopping = &self.consumer.runtime.stopping;
        let mut linger = pin!(sleep(LINGER));
        let mut events = Vec::new();
        loop {
            self.send_acks(channel, 0);
            if self.stages.is_empty() {
                return Ok(());
            }
            select! {
                () = poll_fn(|context| self.poll(context)) => {}
                read = channel.events(&mut events) => read.map(|()| events.clear())?,
                () = &mut linger, if !stopping.is_cancelled() => return Ok(()),
            }
        }
    }

    /// Starts what it can, and is ready when some job has ended or the last waiting one has started.
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<()> {
        let mut has_news = false;
        loop {
            self.stages.poll(context);
            for ended in self.stages.ended.drain(..) {
                has_news = true;
                let Some(ticket) = ended else {
                    self.must_close = true;
                    continue;
                };
                self.acks.settle(ticket.tag);
                self.held_bytes -= ticket.bytes;
                self.waiting.extend(ticket.lane.and_then(|lane| self.lanes.leave(&lane)));
            }
            if self.must_close || !self.admit(context) {
                return if has_news { Poll::Ready(()) } else { Poll::Pending };
            }
            has_news |= self.waiting.is_empty();
        }
    }

    /// False if no waiting job may begin.
    fn admit(&mut self, context: &mut Context<'_>) -> bool {
        let (consumer, now, before) = (self.consumer, Instant::now(), self.waiting.len());
        while !self.waiting.is_empty() {
            let admitted = match self.admission.is_none().then(|| consumer.admit_now()).flatten() {
                Some(admitted) => admitted,
                None => {
                    let admission = self.admission.get_or_insert_with(|| consumer.admit().boxed());
                    let Poll::Ready(admitted) = admission.poll_unpin(context) else { break };
                    self.admission = None;
                    admitted
                }
            };
            self.stages.advance(self.waiting.pop_front().expect("one is waiting").begin(admitted, now), now);
        }
        self.waiting.len() < before
    }

    fn send_acks(&mut self, channel: &mut dyn Channel, may_hold_back: usize) {
        let acks = self.acks.take(may_hold_back);
        if !acks.is_empty() {
            channel.ack(&acks);
        }
    }
}
