//! The task that owns the publishing channel: it sends, reads the broker's answers and reconnects.

use std::collections::{HashMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::select;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::probe::Probe;
use super::window::{InFlight, Window};
use super::{Hook, Origin, Outgoing, PublishErrorKind, Publisher, Refusal, Safe};
use crate::backoff::Backoff;
use crate::error::describe;
use crate::link::{Channel, LinkEvent, NOT_FOUND, first_to_answer};
use crate::topology::{OnConflict, declare_all};
use crate::{Error, Message};

const BATCH: usize = 1024;
/// How long an exchange that the broker reported missing is taken to be missing.
const MISSING_FOR: Duration = Duration::from_millis(500);
const LONGEST_TICK: Duration = Duration::from_millis(250);
const REPAIR_INTERVAL: Duration = Duration::from_secs(2);

impl AsRef<Message> for Outgoing {
    fn as_ref(&self) -> &Message {
        &self.message
    }
}

struct Outage {
    reason: String,
    /// Until then messages wait for it to end. With an outbox there is no need to.
    patience_ends: Instant,
}

pub(crate) struct Sender {
    publisher: Arc<Publisher>,
    incoming: mpsc::UnboundedReceiver<Outgoing>,
    unsent: VecDeque<Outgoing>,
    outage: Option<Outage>,
    /// How many may be in flight. It drops to one when some message closes the channel, to find out which.
    allowance: usize,
    missing_exchanges: HashMap<String, (Instant, Refusal)>,
    repair: JoinSet<()>,
    repaired_at: Option<Instant>,
}

impl Sender {
    pub(super) fn new(publisher: Arc<Publisher>, incoming: mpsc::UnboundedReceiver<Outgoing>) -> Self {
        Self {
            publisher,
            incoming,
            unsent: VecDeque::new(),
            outage: None,
            allowance: usize::MAX,
            missing_exchanges: HashMap::new(),
            repair: JoinSet::new(),
            repaired_at: None,
        }
    }

    /// The first connection. A wrong login or topology is an error; with an outbox, a broker that is down is not.
    pub async fn start(mut self, stop: CancellationToken) -> Result<impl Future<Output = ()> + use<>, Error> {
        let channel = match self.publisher.open(OnConflict::Fail).await {
            Ok(channel) => Some(channel),
            Err(error @ Error::Unreachable { .. }) if self.publisher.to_outbox.is_some() => {
                self.begin_outage(describe(&error));
                None
            }
            Err(error) => return Err(error),
        };
        self.publisher.available.send_replace(channel.is_some());
        Ok(self.run(channel, stop))
    }

    async fn run(mut self, mut first: Option<Box<dyn Channel>>, stop: CancellationToken) {
        // Until the topology has been declared once, a send could miss a subscription that is required.
        let mut on_conflict = OnConflict::Fail;
        loop {
            let mut channel = match first.take() {
                Some(channel) => channel,
                None => select! { channel = self.reconnect(on_conflict) => channel, () = stop.cancelled() => return },
            };
            on_conflict = OnConflict::LogAndGoOn;
            let mut window = Window::new();
            select! {
                error = self.pump(&mut channel, &mut window) => self.recover(&error, window.abandon()),
                () = stop.cancelled() => return channel.close().await,
            }
        }
    }

    async fn reconnect(&mut self, on_conflict: OnConflict) -> Box<dyn Channel> {
        let publisher = self.publisher.clone();
        let mut backoff = Backoff::new();
        // After a refusal the connection is sound, and others are waiting.
        let mut delay = if self.outage.is_some() { backoff.delay() } else { Duration::ZERO };
        loop {
            let open = |()| first_to_answer(&*publisher.link, || publisher.open(on_conflict));
            let mut opening = pin!(sleep(delay).then(open));
            let opened = loop {
                self.turn_away_unsent();
                let patience_ends = self.outage.as_ref().map(|outage| outage.patience_ends);
                select! {
                    opened = &mut opening => break opened,
                    Some(outgoing) = self.incoming.recv() => self.unsent.push_back(outgoing),
                    () = sleep_until(patience_ends.unwrap_or_else(Instant::now)),
                        if patience_ends.is_some() && !self.unsent.is_empty() => {}
                }
            };
            match opened {
                Ok(channel) => {
                    publisher.metrics.reconnects.increment(1);
                    self.end_outage();
                    return channel;
                }
                Err(error) => self.begin_outage(describe(&error)),
            }
            delay = backoff.delay();
        }
    }

    /// Runs until the channel is of no more use.
    async fn pump(&mut self, channel: &mut Box<dyn Channel>, window: &mut Window<Outgoing>) -> Error {
        let confirm_timeout = self.publisher.settings.confirm_timeout;
        let (mut events, mut arrived) = (Vec::new(), Vec::new());
        let mut clock = interval((confirm_timeout / 10).min(LONGEST_TICK));
        clock.set_missed_tick_behavior(MissedTickBehavior::Skip);
        let mut probe = Probe::default();
        loop {
            self.turn_away_unsent();
            self.send_unsent(&mut **channel, window);
            probe.stop_unless(self.outage.is_none().then(|| window.first_number()));
            self.publisher.metrics.in_flight.set(window.len() as f64);
            select! {
                biased;
                read = channel.events(&mut events) => match read {
                    Ok(()) => self.take_events(&mut events, window),
                    Err(error) => return error,
                },
                other = probe.overtaken() => {
                    tracing::warn!(address = channel.address(), "a publish got no answer, and a new connection took it");
                    *channel = other;
                    self.start_over(window);
                }
                _ = clock.tick(), if window.len() + self.unsent.len() > 0 => {
                    let Some(InFlight { item, sent_at, .. }) = window.oldest() else { continue };
                    if sent_at.elapsed() >= confirm_timeout {
                        let reason = format!("no confirm in {confirm_timeout:?}");
                        // A blocked connection is still good, and a new one would only be blocked too.
                        let Some(blocked) = &self.outage else { channel.note_unanswered(); return Error::unreachable(channel.address(), reason); };
                        let refusal = Refusal::new(PublishErrorKind::Unknown, format!("{reason}: {}", blocked.reason));
                        window.abandon().into_iter().for_each(|outgoing| self.fail(outgoing, refusal.clone()));
                    } else {
                        probe.watch(&self.publisher, window.first_number(), &item.message);
                    }
                }
                _ = self.incoming.recv_many(&mut arrived, BATCH) => self.unsent.extend(arrived.drain(..)),
            }
        }
    }

    /// Moves to the channel on which a copy of the oldest message was confirmed. The others are sent again.
    fn start_over(&mut self, window: &mut Window<Outgoing>) {
        let mut in_flight = VecDeque::from(std::mem::replace(window, Window::new()).abandon());
        let now = Instant::now();
        window.push(in_flight.pop_front().expect("the oldest is in flight"), now);
        window.answer(1, false, |entry| self.answered(entry, false, now));
        in_flight.append(&mut self.unsent);
        self.unsent = in_flight;
        self.publisher.metrics.reconnects.increment(1);
    }

    fn send_unsent(&mut self, channel: &mut dyn Channel, window: &mut Window<Outgoing>) {
        if self.outage.is_some() || self.unsent.is_empty() {
            return;
        }
        let now = Instant::now();
        self.missing_exchanges.retain(|_, (seen_at, _)| now < *seen_at + MISSING_FOR);
        let mut batch = Vec::with_capacity(self.unsent.len());
        while window.len() < self.allowance
            && let Some(outgoing) = self.unsent.pop_front()
        {
            if let Some((_, refusal)) = self.missing_exchanges.get(&*outgoing.message.0.exchange) {
                self.fail(outgoing, refusal.clone());
            } else {
                batch.push(outgoing.message.clone());
                window.push(outgoing, now);
            }
        }
        if !batch.is_empty() {
            channel.publish(&batch);
        }
    }

    fn take_events(&mut self, events: &mut Vec<LinkEvent>, window: &mut Window<Outgoing>) {
        let now = Instant::now();
        for event in events.drain(..) {
            match event {
                LinkEvent::Confirmed { number, multiple, nacked } => {
                    window.answer(number, multiple, |entry| self.answered(entry, nacked, now));
                }
                LinkEvent::Returned(message) => {
                    window.mark_returned(&message);
                    self.repair_topology(now);
                }
                LinkEvent::Blocked(blocked) => {
                    self.publisher.metrics.blocked.set(u8::from(blocked));
                    match blocked {
                        true => {
                            self.begin_outage("the broker is short of memory or disk, and blocks publishers".into())
                        }
                        false => self.end_outage(),
                    }
                }
                LinkEvent::Delivered { .. } => {}
            }
        }
    }

    fn answered(&mut self, entry: InFlight<Outgoing>, nacked: bool, now: Instant) {
        let InFlight { item: outgoing, sent_at, returned } = entry;
        let Publisher { settings, metrics, .. } = &*self.publisher;
        self.allowance = self.allowance.saturating_add(1);
        metrics.confirm_seconds.record(now - sent_at);
        if returned {
            metrics.returns.increment(1);
            call(&settings.on_return, &outgoing);
            let parts = &outgoing.message.0;
            let reason = format!("no queue matches key {:?} on exchange {:?}", &*parts.routing_key, &*parts.exchange);
            self.fail(outgoing, Refusal::new(PublishErrorKind::Unroutable, reason));
        } else if nacked {
            metrics.nacks.increment(1);
            call(&settings.on_nack, &outgoing);
            self.fail(outgoing, Refusal::new(PublishErrorKind::Rejected, "the broker nacked it; a queue may be full"));
        } else {
            metrics.confirms.increment(1);
            call(&settings.on_confirm, &outgoing);
            outgoing.finish(Ok(Safe::Confirmed), metrics);
        }
    }

    /// A return may mean that someone deleted a queue or binding that this bus needs.
    fn repair_topology(&mut self, now: Instant) {
        self.repair.try_join_next();
        if !self.repair.is_empty() || self.repaired_at.is_some_and(|at| now < at + REPAIR_INTERVAL) {
            return;
        }
        self.repaired_at = Some(now);
        let (link, topology) = (self.publisher.link.clone(), self.publisher.known_topology());
        if !topology.is_empty() {
            self.repair.spawn(async move {
                if let Ok(channel) = declare_all(&*link, "topology", &topology, OnConflict::LogAndGoOn).await {
                    channel.close().await;
                }
            });
        }
    }

    /// Decides what becomes of the messages that were in flight when the channel ended.
    fn recover(&mut self, error: &Error, mut in_flight: Vec<Outgoing>) {
        self.publisher.metrics.blocked.set(0);
        self.publisher.metrics.in_flight.set(0);
        if let Error::Refused { code, reason } = error {
            let refusal = Refusal::new(PublishErrorKind::Rejected, error.to_string());
            let mut exchanges = in_flight.iter().map(|outgoing| &*outgoing.message.0.exchange);
            if let Some(exchange) =
                exchanges.find(|name| *code == NOT_FOUND && reason.contains(&format!("exchange '{name}'")))
            {
                self.missing_exchanges.insert(exchange.into(), (Instant::now(), refusal));
            } else if in_flight.len() == 1 {
                self.fail(in_flight.remove(0), refusal);
            } else {
                self.allowance = 1;
            }
        } else {
            self.begin_outage(describe(error));
            let refusal = Refusal::new(PublishErrorKind::Unknown, describe(error));
            in_flight.drain(..).for_each(|outgoing| self.fail(outgoing, refusal.clone()));
        }
        // The messages for a missing exchange fail now, since reconnecting may take longer than it stays on the list.
        for outgoing in in_flight.into_iter().rev() {
            match self.missing_exchanges.get(&*outgoing.message.0.exchange) {
                Some((_, refusal)) => self.fail(outgoing, refusal.clone()),
                None => self.unsent.push_front(outgoing),
            }
        }
    }

    fn begin_outage(&mut self, reason: String) {
        let patience =
            if self.publisher.to_outbox.is_some() { Duration::ZERO } else { self.publisher.settings.confirm_timeout };
        let outage = self
            .outage
            .get_or_insert_with(|| Outage { reason: String::new(), patience_ends: Instant::now() + patience });
        if outage.reason != reason {
            tracing::warn!(%reason, "publishing is interrupted");
            outage.reason = reason;
        }
        self.publisher.available.send_replace(false);
    }

    fn end_outage(&mut self) {
        if self.outage.take().is_some() {
            tracing::info!("publishing resumes");
        }
        self.publisher.available.send_replace(true);
    }

    fn turn_away_unsent(&mut self) {
        if let Some(outage) = self.outage.as_ref().filter(|outage| outage.patience_ends <= Instant::now()) {
            let refusal = Refusal::new(PublishErrorKind::Unknown, &outage.reason);
            while let Some(outgoing) = self.unsent.pop_front() {
                self.fail(outgoing, refusal.clone());
            }
        }
    }

    fn fail(&self, outgoing: Outgoing, refusal: Refusal) {
        match &self.publisher.to_outbox {
            Some(outbox) if outgoing.origin == Origin::Caller => _ = outbox.send((outgoing, Some(refusal))),
            _ => outgoing.finish(Err(refusal), &self.publisher.metrics),
        }
    }
}

fn call(hook: &Option<Hook>, outgoing: &Outgoing) {
    if let Some(hook) = hook.as_ref().filter(|_| outgoing.origin != Origin::Runtime) {
        // The panic has been printed. It must not take the other messages with it.
        _ = catch_unwind(AssertUnwindSafe(|| hook(&outgoing.message)));
    }
}
