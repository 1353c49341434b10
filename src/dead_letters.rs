//! Reading, replaying and discarding parked messages.
//!
//! AMQP has no peek. Letters are taken without an ack, and those that are kept go back when the channel closes.

use std::collections::VecDeque;
use std::time::{Duration, SystemTime};

use futures_util::FutureExt;
use tokio::time::{Instant, sleep, timeout};

use crate::consumer::{Acks, copies};
use crate::link::{Channel, LinkEvent};
use crate::message::{check_short_text, from_unix_millis, headers};
use crate::publisher::Origin;
use crate::topology::{Declaration, dead_queue};
use crate::{Accepted, Bus, Error, Message, PublishError, QueueState, Receipt};

/// One consumer's prefetch. Unacked letters use it up, and then a further consumer brings the next page.
const PAGE: u16 = 256;
/// How long to wait for a letter before asking whether any are left.
const QUIET: Duration = Duration::from_millis(500);
/// How long the end of a pass waits to see its letters back in the queue.
const GIVING_BACK: Duration = Duration::from_secs(2);

/// A parked message.
#[derive(Debug)]
pub struct DeadLetter {
    tag: u64,
    message: Message,
}

impl DeadLetter {
    /// The message, with its body, first route and headers.
    pub fn message(&self) -> &Message {
        &self.message
    }

    /// The message ID, if it has one.
    pub fn id(&self) -> Option<&str> {
        self.message.senders_id()
    }

    /// Why it was parked. `None` for a message that something else put in the queue.
    pub fn error(&self) -> Option<&str> {
        self.message.0.text_header(headers::ERROR)
    }

    /// How many attempts it had.
    pub fn attempts(&self) -> u64 {
        self.message.0.number_header(headers::DEAD_ATTEMPTS).unwrap_or(0)
    }

    /// When it was parked.
    pub fn parked_at(&self) -> Option<SystemTime> {
        self.message.0.number_header(headers::DEAD_AT).map(from_unix_millis)
    }

    /// Whether it is older than the retention, so that the store may have forgotten a success of another copy.
    pub fn is_past_retention(&self) -> bool {
        copies::is_forgotten(&self.message)
    }
}

/// One pass over a subscription's dead letters, oldest first. End it with [`close`](Self::close).
///
/// Reading removes nothing. A letter is removed only by `discard`, or once its replay is confirmed,
/// so an interrupted pass loses none. While a pass is open, other readers do not see the letters it holds.
pub struct DeadLetters {
    bus: Bus,
    subscription: String,
    queue: Declaration,
    channel: Box<dyn Channel>,
    /// The queue before the pass began.
    before: QueueState,
    /// How many more may be given out. Letters that are parked again during the pass are not.
    left: u32,
    /// How many more the consumers may bring before one is added.
    credit: usize,
    arrived: VecDeque<DeadLetter>,
    acks: Acks,
    replaying: VecDeque<(u64, Receipt)>,
    /// The channel has ended, so the broker has every unacked letter back, and a replay would double it.
    is_lost: bool,
}

impl DeadLetters {
    pub(crate) async fn open(bus: Bus, subscription: &str) -> Result<Self, Error> {
        let queue = Declaration::ExistingQueue { name: dead_queue(subscription).name().into() };
        queue.validate()?;
        let mut channel = bus.runtime().publisher.link.open("dead letters").await?;
        let before = match channel.declare(&queue).await {
            Err(Error::Refused { code: crate::link::NOT_FOUND, .. }) => {
                return Err(Error::Config(format!(
                    "there is no subscription {subscription}: {} does not exist",
                    queue.name()
                )));
            }
            state => state?,
        };
        let (subscription, arrived, acks, replaying) =
            (subscription.into(), VecDeque::new(), Acks::default(), VecDeque::new());
        Ok(Self {
            bus,
            subscription,
            queue,
            channel,
            before,
            left: before.messages,
            credit: 0,
            arrived,
            acks,
            replaying,
            is_lost: false,
        })
    }

    /// How many letters there were when the pass began.
    pub fn total(&self) -> u32 {
        self.before.messages
    }

    /// The next letter. Dropping it keeps it in the queue.
    pub async fn next(&mut self) -> Result<Option<DeadLetter>, Error> {
        self.catch_up()?;
        while self.left > 0 && self.arrived.is_empty() {
            self.flush().await?;
            if self.credit == 0 {
                self.channel.consume(self.queue.name(), PAGE, None).await?;
                self.credit = PAGE.into();
            }
            match timeout(QUIET, self.receive()).await {
                Ok(read) => read?,
                // Another reader has the rest, unless they were on their way.
                Err(_) if self.channel.declare(&self.queue).await?.messages == 0 => {
                    match timeout(QUIET, self.receive()).await {
                        Ok(read) => read?,
                        Err(_) => self.left = 0,
                    }
                }
                Err(_) => {}
            }
        }
        let Some(left) = self.left.checked_sub(1) else { return Ok(None) };
        self.left = left;
        Ok(self.arrived.pop_front())
    }

    /// Sends the letter back to its subscription alone, with a fresh allowance of attempts.
    /// One that [is past the retention](DeadLetter::is_past_retention) is refused, and kept.
    pub async fn replay(&mut self, letter: DeadLetter) -> Result<(), Error> {
        if letter.is_past_retention() {
            let id = letter.id().unwrap_or("without an ID");
            return Err(Error::Config(format!(
                "dead letter {id} is older than the retention, so a replay must allow a repeat"
            )));
        }
        self.send_back(letter, false).await
    }

    /// Like [`replay`](Self::replay), for a letter of any age. Its handler is told that it may be a repeat.
    pub async fn replay_allowing_repeat(&mut self, letter: DeadLetter) -> Result<(), Error> {
        self.send_back(letter, true).await
    }

    /// Deletes the letter for good.
    pub fn discard(&mut self, letter: DeadLetter) {
        self.acks.settle(letter.tag);
    }

    /// Waits for the replays to be confirmed, and gives the other letters back to the queue.
    pub async fn close(mut self) -> Result<(), Error> {
        let flushed = self.flush().await;
        // A round trip shows that the channel was still open for the acks.
        let acked = self.channel.declare(&self.queue).await;
        self.channel.close().await;
        // RabbitMQ takes them back only after it has closed the channel, and a pass that began now would miss them.
        let given_back = async {
            while let Ok(Some(now)) = self.bus.queue(self.queue.name()).await
                && now.consumers > self.before.consumers
            {
                sleep(Duration::from_millis(10)).await;
            }
        };
        _ = timeout(GIVING_BACK, given_back).await;
        flushed.and(acked.map(drop))
    }

    async fn send_back(&mut self, letter: DeadLetter, allow_repeat: bool) -> Result<(), Error> {
        self.catch_up()?;
        let source = letter.message.0.text_header(headers::DEAD_QUEUE);
        let is_partition =
            |queue: &&str| queue.strip_prefix(&self.subscription).is_some_and(|rest| rest.starts_with(".part."));
        let queue = source.filter(is_partition).filter(|queue| check_short_text("queue", queue).is_ok());
        let mut copy = copies::copy(&letter.message, queue.unwrap_or(&self.subscription), true);
        if allow_repeat {
            copy = copy.with_header(headers::ALLOW_REPEAT, true);
        }
        self.replaying.push_back((letter.tag, self.bus.runtime().publisher.send(copy, Origin::Runtime).await));
        Ok(())
    }

    /// Waits for at least one event. Cancel-safe.
    async fn receive(&mut self) -> Result<(), Error> {
        let mut events = Vec::new();
        self.channel.events(&mut events).await.inspect_err(|_| self.is_lost = true)?;
        for event in events {
            if let LinkEvent::Delivered { tag, message, .. } = event {
                self.acks.open(tag, Instant::now());
                self.credit = self.credit.saturating_sub(1);
                self.arrived.push_back(DeadLetter { tag, message });
            }
        }
        Ok(())
    }

    /// Without waiting, notices a channel that has ended, and acks the replays that are confirmed.
    /// So however slow a pass is, its end leaves few letters both replayed and parked.
    fn catch_up(&mut self) -> Result<(), Error> {
        if self.is_lost {
            return Err(Error::unreachable(self.channel.address(), "the channel of this pass has ended"));
        }
        while self.receive().now_or_never().transpose()?.is_some() {}
        while let Some((tag, receipt)) = self.replaying.front_mut()
            && let (tag, Some(verdict)) = (*tag, receipt.now_or_never())
        {
            self.replaying.pop_front();
            self.settle_replay(tag, verdict)?;
        }
        self.send_acks();
        Ok(())
    }

    async fn flush(&mut self) -> Result<(), Error> {
        let mut result = Ok(());
        while let Some((tag, receipt)) = self.replaying.pop_front() {
            result = result.and(self.settle_replay(tag, receipt.await));
        }
        self.send_acks();
        result
    }

    fn settle_replay(&mut self, tag: u64, verdict: Result<Accepted, PublishError>) -> Result<(), Error> {
        verdict.map(|_| self.acks.settle(tag)).map_err(|error| Error::Replay(Box::new(error)))
    }

    fn send_acks(&mut self) {
        if self.acks.held_back() > 0 {
            self.credit += self.acks.held_back();
            self.channel.ack(&self.acks.take(0));
        }
    }
}
