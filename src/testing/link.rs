//! The link to the broker in memory, with the faults that happen on the way.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ackord_broker::link::Connector;
use async_trait::async_trait;
use tokio::select;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::Fault;
use crate::link::{Ack, Channel, Link, LinkEvent, QueueState, embedded};
use crate::message::headers;
use crate::topology::Declaration;
use crate::{Error, Message};

/// Deliveries within this time of one another count as arriving together.
const GATHER: Duration = Duration::from_millis(10);

/// The queues and IDs whose first ack has been lost.
type LostAcks = Arc<Mutex<HashSet<(String, String)>>>;

pub(super) struct FaultyLink {
    connector: Connector,
    faults: Vec<Fault>,
    interruption: Mutex<CancellationToken>,
    acks_lost: LostAcks,
}

impl FaultyLink {
    pub fn new(faults: Vec<Fault>) -> Self {
        Self { connector: Connector::in_memory(), faults, interruption: Mutex::default(), acks_lost: Arc::default() }
    }
}

#[async_trait]
impl Link for FaultyLink {
    async fn open(&self, purpose: &str) -> Result<Box<dyn Channel>, Error> {
        let seed =
            self.faults.iter().find_map(|fault| if let Fault::Reorder(seed) = fault { Some(*seed) } else { None });
        Ok(Box::new(FaultyChannel {
            inner: embedded::open(&self.connector),
            purpose: purpose.into(),
            cut: self.interruption.lock().unwrap().child_token(),
            duplicates: self.faults.contains(&Fault::Duplicate).then(|| embedded::open(&self.connector)),
            shuffler: seed.map(fastrand::Rng::with_seed),
            gathered: Vec::new(),
            gathered_by: Instant::now(),
            acks_lost: self.faults.contains(&Fault::CrashBeforeAck).then(|| self.acks_lost.clone()),
            unacked: BTreeMap::new(),
        }))
    }

    async fn interrupt(&self) -> Result<(), Error> {
        std::mem::take(&mut *self.interruption.lock().unwrap()).cancel();
        Ok(())
    }
}

struct FaultyChannel {
    inner: Box<dyn Channel>,
    /// For a subscription's channel, the name of its queue.
    purpose: String,
    cut: CancellationToken,
    duplicates: Option<Box<dyn Channel>>,
    shuffler: Option<fastrand::Rng>,
    gathered: Vec<LinkEvent>,
    gathered_by: Instant,
    acks_lost: Option<LostAcks>,
    unacked: BTreeMap<u64, String>,
}

#[async_trait]
impl Channel for FaultyChannel {
    fn address(&self) -> &str {
        self.inner.address()
    }

    async fn declare(&mut self, declaration: &Declaration) -> Result<QueueState, Error> {
        if matches!(declaration, Declaration::Queue { arguments, .. } if arguments.contains_key("x-single-active-consumer"))
        {
            self.shuffler = None;
        }
        self.inner.declare(declaration).await
    }

    async fn delete_queue(&mut self, name: &str) -> Result<(), Error> {
        self.inner.delete_queue(name).await
    }

    async fn enable_confirms(&mut self) -> Result<(), Error> {
        self.shuffler = None;
        self.inner.enable_confirms().await
    }

    async fn consume(&mut self, queue: &str, prefetch: u16, priority: Option<i32>) -> Result<(), Error> {
        // Replies and dead letters are read without faults.
        if queue != self.purpose {
            (self.shuffler, self.acks_lost) = (None, None);
        }
        self.inner.consume(queue, prefetch, priority).await
    }

    fn publish(&mut self, messages: &[Message]) {
        self.inner.publish(messages);
        if let Some(duplicates) = &mut self.duplicates {
            let originals = messages.iter().filter(|message| message.header(headers::EXCHANGE).is_none());
            duplicates.publish(&originals.cloned().map(Message::allow_unroutable).collect::<Vec<_>>());
        }
    }

    fn ack(&mut self, acks: &[Ack]) {
        if let Some(lost) = &self.acks_lost {
            for &Ack { tag, multiple } in acks {
                for (_, id) in self.unacked.extract_if(if multiple { 0..=tag } else { tag..=tag }, |_, _| true) {
                    if lost.lock().unwrap().insert((self.purpose.clone(), id)) {
                        self.cut.cancel();
                    }
                }
            }
        }
        if !self.cut.is_cancelled() {
            self.inner.ack(acks);
        }
    }

    async fn events(&mut self, events: &mut Vec<LinkEvent>) -> Result<(), Error> {
        while self.gathered.is_empty() || self.shuffler.is_some() {
            let is_first = self.gathered.is_empty();
            select! {
                biased;
                () = self.cut.cancelled() => return Err(embedded::lost("it was cut on purpose".into())),
                () = sleep_until(self.gathered_by), if !is_first => break,
                read = self.inner.events(&mut self.gathered) => read?,
            }
            if is_first {
                self.gathered_by = Instant::now() + GATHER;
            }
        }
        if let Some(shuffler) = &mut self.shuffler {
            shuffler.shuffle(&mut self.gathered);
        }
        for event in self.gathered.iter().filter(|_| self.acks_lost.is_some()) {
            if let LinkEvent::Delivered { tag, message, .. } = event {
                self.unacked.insert(*tag, message.id().unwrap_or_default().into());
            }
        }
        events.append(&mut self.gathered);
        Ok(())
    }

    async fn close(self: Box<Self>) {
        self.inner.close().await;
    }
}
