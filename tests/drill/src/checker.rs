//! Compares what was accepted with what took effect.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use crate::journal::{Deed, Entry, micros};
use crate::order::{Desk, Duty, Order};
use crate::plan::{Fault, LEASE, Marks};

/// One fault as it was logged. Times are microseconds since 1970.
#[derive(Clone, Debug)]
pub struct Strike {
    pub fault: Fault,
    pub during: Range<u64>,
    /// The worker that was killed or frozen.
    pub victim: Option<u32>,
    /// A deletion can take away what was accepted for this subscription in this time, and nothing else.
    pub exposed: Option<(Desk, Range<u64>)>,
}

/// The counts of one run. An order that two subscriptions take can count twice in all but `accepted`.
#[derive(Debug, Default, PartialEq)]
pub struct Verdict {
    /// Orders for which `publish` gave `Ok`, or whose transaction committed.
    pub accepted: usize,
    /// Accepted, without effect, and nowhere to be found.
    pub lost: usize,
    /// Accepted, without effect, and left in a queue, the dead letters or the outbox.
    pub stuck: usize,
    /// First took effect after a later order with its key, in the ordered subscription.
    pub out_of_order: usize,
    /// Rolled back, and took effect.
    pub invented: usize,
    /// Repeats that no logged fault and named gap accounts for, or of which the handler was not told.
    pub repeated: usize,
    /// Repeats in the named gap, of which the handler was told.
    pub repeated_and_told: usize,
    /// Repeats because a Redis primary died with writes that its replica did not have.
    pub forgotten_by_redis: usize,
    /// Taken away by the deletion of a queue or binding.
    pub deleted: usize,
    /// The first few that broke a promise.
    pub examples: Vec<String>,
}

impl Verdict {
    /// Whether every promise held.
    pub fn is_clean(&self) -> bool {
        self.accepted > 0 && self.lost + self.stuck + self.out_of_order + self.invented + self.repeated == 0
    }

    fn note(&mut self, what: &str, (order, desk): Duty, at: u64) {
        if self.examples.len() < 10 {
            self.examples.push(format!("{what}: order {} for {} at {at}", order.id(), desk.name()));
        }
    }
}

/// `left` has the IDs that remained somewhere when the run had ended.
pub fn check(entries: &[Entry], strikes: &[Strike], left: &HashSet<String>, marks: Marks) -> Verdict {
    let mut verdict = Verdict::default();
    let (mut accepted, mut rolled_back) = (Vec::new(), HashSet::<Order>::new());
    let mut effects = Vec::new();
    for entry in entries {
        match entry.deed {
            Deed::Accepted => accepted.push(entry),
            Deed::RolledBack => _ = rolled_back.insert(entry.order),
            Deed::Effect { desk, .. } => effects.push(((entry.order, desk), entry)),
            Deed::Relayed | Deed::Tasks => {}
        }
    }
    effects.sort_by_key(|(_, entry)| entry.at);

    let mut runs = HashMap::<Duty, Vec<&Entry>>::new();
    let mut highest = HashMap::new();
    for (duty @ (order, desk), entry) in effects {
        let runs = runs.entry(duty).or_default();
        runs.push(entry);
        if rolled_back.contains(&order) {
            verdict.invented += 1;
            verdict.note("invented", duty, entry.at);
        }
        if desk == Desk::Shipping && runs.len() == 1 {
            let highest = highest.entry(order.key()).or_insert(order.number);
            *highest = order.number.max(*highest);
            if order.number < *highest {
                verdict.out_of_order += 1;
                verdict.note("out of order", duty, entry.at);
            }
        }
    }

    verdict.accepted = accepted.len();
    for entry in accepted {
        for duty in entry.order.duties().filter(|duty| !runs.contains_key(duty)) {
            let mut exposures = strikes.iter().filter_map(|strike| strike.exposed.as_ref());
            if left.contains(&entry.order.id()) {
                verdict.stuck += 1;
                verdict.note("stuck", duty, entry.at);
            } else if exposures.any(|(desk, time)| *desk == duty.1 && time.contains(&entry.at)) {
                verdict.deleted += 1;
            } else {
                verdict.lost += 1;
                verdict.note("lost", duty, entry.at);
            }
        }
    }

    for (duty, runs) in runs.iter().filter(|(_, runs)| runs.len() > 1) {
        let causes = || strikes.iter().filter(|strike| strike.touches(runs)).map(|strike| strike.fault);
        // A worker that was frozen before its effect has it last, so the run that was not told need not be the first.
        let were_told = runs.iter().filter(|run| matches!(run.deed, Deed::Effect { told: false, .. })).count() <= 1;
        let is_replicated = matches!(marks, Marks::Sentinel | Marks::Cluster);
        if marks != Marks::Inbox && were_told && causes().any(opens_the_gap) {
            verdict.repeated_and_told += runs.len() - 1;
        } else if is_replicated && causes().any(|fault| matches!(fault, Fault::RedisFailover | Fault::RedisRestart)) {
            verdict.forgotten_by_redis += runs.len() - 1;
        } else {
            verdict.repeated += runs.len() - 1;
            verdict.note("repeated", *duty, runs[0].at);
        }
    }
    verdict
}

/// Whether a fault kills a consumer, or can keep one from its store for longer than a lease.
fn opens_the_gap(fault: Fault) -> bool {
    use Fault::*;
    matches!(
        fault,
        KillConsumer | Poison | FreezeConsumer | StallStore | CutStore | RedisFailover | RedisRestart | FullDisk
    )
}

impl Strike {
    /// Whether one of these runs can have been under way when the fault struck its worker.
    fn touches(&self, runs: &[&Entry]) -> bool {
        let time = self.during.start.saturating_sub(micros(LEASE))..self.during.end;
        runs.iter().any(|run| time.contains(&run.at) && self.victim.is_none_or(|victim| victim == run.worker))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000;

    fn entry(second: u64, worker: u32, deed: Deed, number: u32) -> Entry {
        Entry { at: second * SECOND, worker, deed, order: Order { publisher: 1, number, born: 0 } }
    }

    fn billed(second: u64, worker: u32, told: bool, number: u32) -> Entry {
        entry(second, worker, Deed::Effect { desk: Desk::Billing, told }, number)
    }

    fn strike(fault: Fault, victim: Option<u32>) -> Strike {
        Strike { fault, during: 10 * SECOND..20 * SECOND, victim, exposed: None }
    }

    #[test]
    fn a_missing_effect_is_lost_stuck_or_deleted() {
        let entries =
            [(1, 2), (1, 4), (15, 6), (15, 7), (1, 8)].map(|(at, number)| entry(at, 1, Deed::Accepted, number));
        let entries = [&entries[..], &[billed(2, 2, false, 8)]].concat();
        let exposed = Some((Desk::Billing, 10 * SECOND..20 * SECOND));
        let strikes = [Strike { exposed, ..strike(Fault::DeleteQueue, None) }];
        let verdict = check(&entries, &strikes, &["1-4".to_owned()].into(), Marks::Redis);
        // Order 7 was owed to shipping too, whose queue nobody deleted.
        assert_eq!((verdict.accepted, verdict.lost, verdict.stuck, verdict.deleted), (5, 2, 1, 2));
    }

    #[test]
    fn overtaking_within_a_key_and_effects_of_a_rollback_are_found() {
        let shipped = |second, number| entry(second, 2, Deed::Effect { desk: Desk::Shipping, told: false }, number);
        let entries = [shipped(1, 257), shipped(2, 1), shipped(3, 3), entry(1, 1, Deed::RolledBack, 3)];
        let verdict = check(&entries, &[], &HashSet::new(), Marks::Redis);
        assert_eq!((verdict.out_of_order, verdict.invented), (1, 1));
    }

    #[test]
    fn a_repeat_is_excused_only_by_its_own_fault() {
        let counts = |first_at, told, strike, marks| {
            let entries = [billed(first_at, 2, false, 2), billed(30, 3, told, 2)];
            let verdict = check(&entries, &[strike], &HashSet::new(), marks);
            [verdict.repeated, verdict.repeated_and_told, verdict.forgotten_by_redis]
        };
        let kill = |victim| strike(Fault::KillConsumer, Some(victim));
        assert_eq!(counts(9, true, kill(2), Marks::Redis), [0, 1, 0]);
        assert_eq!(counts(9, false, strike(Fault::RedisFailover, None), Marks::Sentinel), [0, 0, 1]);
        for (why, counts) in [
            ("not told", counts(9, false, kill(2), Marks::Redis)),
            ("long before the fault", counts(1, true, kill(2), Marks::Redis)),
            ("another worker died", counts(9, true, kill(4), Marks::Redis)),
            ("the inbox has no gap", counts(9, true, kill(2), Marks::Inbox)),
            ("not a named gap", counts(9, true, strike(Fault::KillBroker, None), Marks::Redis)),
            ("a lone Redis keeps its file", counts(9, false, strike(Fault::RedisRestart, None), Marks::Redis)),
        ] {
            assert_eq!(counts, [1, 0, 0], "{why}");
        }
    }
}
