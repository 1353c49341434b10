//! Several consumers on virtual time, with crashes, pauses, cuts and lost replies, held to the guarantees:
//! acked means settled; one handler at a time and none after success; and a repeat only in the named gap.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ackord::dedup::{Action, DedupStore, Entry, Step};
use ackord::testing::{Fault, MemoryDedup, Sandbox};
use ackord::{Bus, Bytes, Delivery, Error, Failure, Message, Subscription, async_trait};
use tokio::time::{Instant, sleep, sleep_until};

use crate::world::{accepted, ms};

const LEASE: Duration = Duration::from_secs(3);
const CONCURRENCY: usize = 4;
const ORDERS: usize = 40;
const LONGEST_TRIP_MS: u64 = 20;
const SEEDS: u64 = 150;

#[derive(Clone, Copy, PartialEq)]
enum Sabotage {
    None,
    /// A release or renewal goes through whoever owns the key.
    NoOwnerCheck,
    /// The mark is reported written before it is, so the ack comes first.
    AckBeforeMark,
}

#[derive(Default)]
struct Order {
    /// The processes that are in its handler.
    running: Vec<usize>,
    /// The process behind each effect.
    effects: Vec<usize>,
    marked_at: Option<Instant>,
}

struct Process {
    frozen_until: Instant,
    /// When it was last killed, or kept from the store for long enough to lose a lease.
    unreliable_until: Option<Instant>,
    unmarked: HashSet<String>,
}

struct State {
    random: fastrand::Rng,
    orders: HashMap<String, Order>,
    processes: Vec<Process>,
    violations: Vec<String>,
}

#[derive(Clone)]
struct Simulation {
    state: Arc<Mutex<State>>,
    store: Arc<MemoryDedup>,
    sabotage: Sabotage,
}

impl Simulation {
    fn with<T>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        work(&mut self.state.lock().unwrap())
    }

    async fn thaw(&self, process: usize) {
        sleep_until(self.with(|state| state.processes[process].frozen_until)).await;
    }

    async fn start(&self, sandbox: &Sandbox) -> (usize, Bus) {
        let process = self.with(|state| {
            state.processes.push(Process {
                frozen_until: Instant::now(),
                unreliable_until: None,
                unmarked: HashSet::new(),
            });
            state.processes.len() - 1
        });
        let bus = sandbox.bus().dedup(Arc::new(Wire { simulation: self.clone(), process })).await.unwrap();
        let simulation = self.clone();
        let subscription = bus.subscribe("q").concurrency(CONCURRENCY).lease(LEASE).retry([ms(500); 100]).breaker(0);
        subscription.handle(async move |order: Delivery<Bytes>| simulation.handle(process, order).await).await.unwrap();
        (process, bus)
    }

    async fn handle(&self, process: usize, delivery: Delivery<Bytes>) -> Result<(), Failure> {
        let id = delivery.id();
        let (takes, fails) = self.with(|State { random, orders, processes, violations }| {
            let order = orders.entry(id.into()).or_default();
            let is_reliable =
                |other: &usize| processes[*other].unreliable_until.is_none_or(|until| until < Instant::now());
            // A process that is itself coming out of a freeze may act on a claim that it no longer has.
            if is_reliable(&process) {
                let checks = [
                    // A worker that lost its lease can write the mark while its successor's claim is being answered.
                    (order.marked_at.is_some_and(|at| at.elapsed() > ms(LONGEST_TRIP_MS)), "ran after its mark"),
                    (order.running.iter().any(is_reliable), "ran twice at once"),
                    (
                        order.effects.iter().any(|other| processes[*other].unreliable_until.is_none()),
                        "repeated without a fault",
                    ),
                    (!order.effects.is_empty() && !delivery.is_possible_repeat(), "repeated without being told"),
                ];
                violations
                    .extend(checks.iter().filter(|(broken, _)| *broken).map(|(_, what)| format!("order {id} {what}")));
            }
            order.running.push(process);
            (ms(random.u64(..5000)), random.u8(..) < 90)
        });
        sleep(takes).await;
        self.thaw(process).await;
        self.with(|State { orders, processes, violations, .. }| {
            let order = orders.get_mut(id).unwrap();
            order.running.retain(|other| *other != process);
            if fails {
                return Err("on purpose".into());
            }
            order.effects.push(process);
            processes[process].unmarked.insert(id.into());
            if processes[process].unmarked.len() > CONCURRENCY {
                violations.push("a crash now would repeat more than the concurrency".into());
            }
            Ok(())
        })
    }

    async fn write(&self, process: usize, mut step: Step) -> Option<Entry> {
        let apply = async |step| self.store.apply("q", &[step]).await.unwrap().remove(0);
        if let (Sabotage::NoOwnerCheck, Action::Swap { at_most, value, keep, .. }) = (self.sabotage, &step.action)
            && at_most.as_secs() > 1 << 30
        {
            step.action = Action::Put { value: value.clone(), keep: *keep };
        }
        if matches!(&step.action, Action::Put { value, .. } if value == "1") {
            let id = step.key.rsplit(':').next().unwrap();
            self.with(|state| {
                state.orders.get_mut(id).unwrap().marked_at.get_or_insert_with(Instant::now);
                state.processes[process].unmarked.remove(id);
            });
        }
        apply(step).await
    }
}

/// One process's way to the store.
struct Wire {
    simulation: Simulation,
    process: usize,
}

#[async_trait]
impl DedupStore for Wire {
    async fn apply(&self, _: &str, steps: &[Step]) -> Result<Vec<Option<Entry>>, Error> {
        let (simulation, process) = (&self.simulation, self.process);
        let (delay, luck) = simulation.with(|state| (ms(state.random.u64(..LONGEST_TRIP_MS)), state.random.u8(..)));
        sleep(delay).await;
        simulation.thaw(process).await;
        if luck < 8 {
            return Err(Error::store("store", "the request was lost"));
        }
        let mut found = Vec::new();
        for step in steps {
            if simulation.sabotage == Sabotage::AckBeforeMark && matches!(step.action, Action::Put { .. }) {
                let (simulation, step) = (simulation.clone(), step.clone());
                tokio::spawn(async move {
                    sleep(ms(1000)).await;
                    if simulation.with(|state| state.processes[process].unreliable_until.is_none()) {
                        simulation.write(process, step).await;
                    }
                });
                found.push(None);
            } else {
                found.push(simulation.write(process, step.clone()).await);
            }
        }
        sleep(delay).await;
        simulation.thaw(process).await;
        if luck < 20 { Err(Error::store("store", "the reply was lost")) } else { Ok(found) }
    }
}

async fn simulate(seed: u64, sabotage: Sabotage) -> Vec<String> {
    // The library's own jitter comes from this thread's generator.
    fastrand::seed(seed);
    let mut random = fastrand::Rng::with_seed(seed);
    let state = State { random: random.fork(), orders: HashMap::new(), processes: Vec::new(), violations: Vec::new() };
    let simulation = Simulation { state: Arc::new(Mutex::new(state)), store: Arc::default(), sabotage };
    let sandbox = Sandbox::with([Fault::Reorder(seed)]);
    let publisher = sandbox.bus().require(Subscription::new("q")).await.unwrap();
    let mut workers =
        vec![simulation.start(&sandbox).await, simulation.start(&sandbox).await, simulation.start(&sandbox).await];

    for order in 0..ORDERS {
        let ids = [order, random.usize(..=order)].into_iter().take(random.usize(1..=2));
        accepted(publisher.publish_all(ids.map(|id| Message::to_queue("q", "").with_id(id.to_string()))).await);
        sleep(ms(random.u64(..1500))).await;
        let (victim, now) = (random.usize(..workers.len()), Instant::now());
        let process = workers[victim].0;
        match random.u8(..12) {
            0 => {
                simulation
                    .with(|state| state.processes[process].unreliable_until = Some(now + Duration::from_secs(1 << 20)));
                drop(workers.swap_remove(victim));
                workers.push(simulation.start(&sandbox).await);
            }
            1 | 2 => simulation.with(|state| {
                let until = state.processes[process].frozen_until.max(now + ms(random.u64(..10_000)));
                // Its handlers from before the freeze may run for a while after it.
                (state.processes[process].frozen_until, state.processes[process].unreliable_until) =
                    (until, Some(until + ms(5100)));
            }),
            3 => publisher.interrupt().await.unwrap(),
            _ => {}
        }
    }
    sandbox.settle().await;
    for (_, worker) in &workers {
        worker.close().await.unwrap();
    }

    let mut violations = simulation.with(|state| std::mem::take(&mut state.violations));
    for queue in ["q", "q.dead", "q.retry.500ms"] {
        assert_eq!(publisher.queue(queue).await.unwrap().unwrap().messages, 0, "seed {seed}: {queue} is not empty");
    }
    for id in (0..ORDERS).map(|id| id.to_string()) {
        let found = simulation
            .store
            .apply("q", &[Step { key: format!("ackord:q:{id}").into(), action: Action::Read }])
            .await
            .unwrap();
        if found[0].as_ref().is_none_or(|entry| entry.value != "1")
            || simulation.with(|state| state.orders[&id].effects.is_empty())
        {
            violations.push(format!("order {id} was acked without its mark"));
        }
    }
    violations
}

fn run(seed: u64, sabotage: Sabotage) -> Vec<String> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(simulate(seed, sabotage))
}

/// `ACKORD_SEEDS` runs more.
#[test]
fn the_guarantees_hold() {
    for seed in 0..std::env::var("ACKORD_SEEDS").map_or(SEEDS, |count| count.parse().unwrap()) {
        assert_eq!(run(seed, Sabotage::None), Vec::<String>::new(), "seed {seed}");
    }
}

#[test]
fn it_fails_without_the_owner_check() {
    let is_caught = |seed| {
        run(seed, Sabotage::NoOwnerCheck).iter().any(|what| what.contains("ran after") || what.contains("twice"))
    };
    assert!((0..SEEDS).any(is_caught));
}

#[test]
fn it_fails_when_the_ack_comes_before_the_mark() {
    assert!(
        (0..SEEDS).any(|seed| run(seed, Sabotage::AckBeforeMark).iter().any(|what| what.contains("acked without")))
    );
}
