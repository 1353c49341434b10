//! Moves a channel's jobs along. Those that need a claim or a mark at the same moment share one wait, and their
//! handlers share one timer, so a job on the usual way has no future of its own but its handler's.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, ready};

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::time::{Instant, Sleep, sleep_until};
use tokio_util::sync::WaitForCancellationFutureOwned;

use super::job::{Next, Source, Ticket};
use super::run::{Answer, Run};
use super::turn::Turn;
use crate::dedup::{Found, Step};

pub(super) struct Stages {
    source: Arc<Source>,
    claims: Group,
    marks: Group,
    /// Each gives `None` if the store was given up on.
    trips: FuturesUnordered<BoxFuture<'static, Option<Trip>>>,
    runs: FuturesUnordered<Unsupervised>,
    /// No later than the first duty of any of the runs.
    duty: Pin<Box<Sleep>>,
    out_of_grace: Pin<Box<WaitForCancellationFutureOwned>>,
    asides: FuturesUnordered<BoxFuture<'static, Option<Next>>>,
    /// Something has been added that has not been polled.
    is_stirred: bool,
    /// `None` stands for one or more deliveries that are left unacked.
    pub ended: Vec<Option<Ticket>>,
}

#[allow(clippy::vec_box, reason = "a turn stays in one box through all its stages")]
type Turns = Vec<Box<Turn>>;

#[derive(Default)]
struct Group {
    turns: Turns,
    steps: Vec<Step>,
}

/// A group that is back from the store.
struct Trip {
    turns: Turns,
    found: Vec<Found>,
    then: fn(Box<Turn>, Found) -> Next,
}

struct Unsupervised(Option<Run>);

impl Future for Unsupervised {
    type Output = (Run, Answer);

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let answer = ready!(self.0.as_mut().expect("it has not ended").poll(context));
        Poll::Ready((self.0.take().expect("it has not ended"), answer))
    }
}

impl Stages {
    pub fn new(source: Arc<Source>) -> Self {
        Self {
            claims: Group::default(),
            marks: Group::default(),
            trips: FuturesUnordered::new(),
            runs: FuturesUnordered::new(),
            duty: Box::pin(sleep_until(Instant::now())),
            out_of_grace: Box::pin(source.consumer.runtime.out_of_grace.clone().cancelled_owned()),
            asides: FuturesUnordered::new(),
            is_stirred: false,
            ended: Vec::new(),
            source,
        }
    }

    pub fn is_empty(&self) -> bool {
        !self.is_stirred && self.trips.is_empty() && self.runs.is_empty() && self.asides.is_empty()
    }

    /// Whether every job only waits for a retry, so that a new channel would cut nothing short.
    pub fn is_at_rest(&self) -> bool {
        let resting = self.source.resting.load(Ordering::Relaxed);
        !self.is_stirred && self.trips.is_empty() && self.runs.is_empty() && self.asides.len() == resting
    }

    pub fn advance(&mut self, next: Next, now: Instant) {
        match next {
            Next::Ack(ticket) => return self.ended.push(Some(ticket)),
            Next::Claim(turn) => self.claims.push(turn.lease.claim(), turn),
            Next::Mark(turn) => self.marks.push(turn.lease.finish(&turn.mark), turn),
            Next::Aside(wait) => self.asides.push(wait),
            Next::Run(turn) => match Run::start(turn, now) {
                Ok(run) => {
                    let due = run.first_duty();
                    if due < self.duty.deadline() || (self.runs.is_empty() && self.duty.deadline() <= now) {
                        self.duty.as_mut().reset(due);
                    }
                    self.runs.push(Unsupervised(Some(run)));
                }
                Err(instead) => self.advance(instead, now),
            },
        }
        self.is_stirred = true;
        self.send_groups(self.source.consumer.ledger.pipeline.batch_size);
    }

    /// Does all that can be done now, and wakes the task when there is more.
    pub fn poll(&mut self, context: &mut Context<'_>) {
        loop {
            self.is_stirred = false;
            self.poll_runs(context);
            while let Poll::Ready(Some(next)) = self.asides.poll_next_unpin(context) {
                match next {
                    Some(next) => self.advance(next, Instant::now()),
                    None => self.ended.push(None),
                }
            }
            self.send_groups(1);
            while let Poll::Ready(Some(trip)) = self.trips.poll_next_unpin(context) {
                let Some(Trip { turns, found, then }) = trip else {
                    self.ended.push(None);
                    continue;
                };
                let now = Instant::now();
                turns.into_iter().zip(found).for_each(|(turn, found)| self.advance(then(turn, found), now));
            }
            if !self.is_stirred {
                return;
            }
        }
    }

    fn poll_runs(&mut self, context: &mut Context<'_>) {
        let now = Instant::now();
        while let Poll::Ready(Some((run, answer))) = self.runs.poll_next_unpin(context) {
            self.advance(run.end(answer, now), now);
        }
        if !self.runs.is_empty()
            && (self.duty.poll_unpin(context).is_ready() || self.out_of_grace.poll_unpin(context).is_ready())
        {
            let runs = std::mem::take(&mut self.runs).into_iter().filter_map(|run| run.0);
            self.asides.extend(runs.map(|run| run.supervise().boxed()));
        }
    }

    /// Sends each group that has at least this many. A mark is never given up on, and a claim only at shutdown: one
    /// that was sent may have been made, and must be undone when the store is back.
    fn send_groups(&mut self, least: usize) {
        let stopping = &self.source.consumer.runtime.stopping;
        let groups: [(_, _, fn(_, _) -> _); 2] =
            [(&mut self.marks, None, Turn::marked), (&mut self.claims, Some(stopping), Turn::claimed)];
        for (group, give_up, then) in groups {
            if group.turns.len() >= least {
                let Group { turns, steps } = std::mem::take(group);
                let found = self.source.consumer.ledger.pipeline.steps(steps, give_up);
                self.trips.push(found.map(move |found| Some(Trip { turns, found: found?, then })).boxed());
            }
        }
    }
}

impl Group {
    fn push(&mut self, step: Step, turn: Box<Turn>) {
        self.steps.push(step);
        self.turns.push(turn);
    }
}
