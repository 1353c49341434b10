//! How each fault is inflicted and mended, and from which moment its recovery is timed.

use std::collections::HashSet;
use std::thread::sleep;
use std::time::Duration;

use ackord_test_servers::Proxy;
use anyhow::{Context, Result};

use crate::drill::{Drill, PATIENCE, SHORT_PATIENCE};
use crate::journal::{Deed, micros, now};
use crate::order::{Desk, KEYED, PLAIN};
use crate::plan::{Fault, HOLD, LEASE, PROMPTLY};
use crate::rig::{Brokers, RedisGroup};
use crate::worker::{POISONS, Role};

const SECOND: Duration = Duration::from_secs(1);
/// Below the free space at which the bundled broker blocks publishers.
const NEARLY_FULL: u64 = 32 << 20;

impl Drill<'_> {
    /// Gives how long recovery took, and how long it may take.
    pub fn inflict(&mut self, fault: Fault) -> Result<(Duration, Duration)> {
        use Fault::*;
        let took = match fault {
            KillPublisher => return self.kill(Role::Publisher, Duration::ZERO),
            KillRelay => return self.kill(Role::Relay, HOLD),
            KillConsumer => return self.kill(Role::Consumer, LEASE),
            FreezePublisher => return self.freeze(Role::Publisher, LEASE),
            FreezeRelay => return self.freeze(Role::Relay, HOLD),
            FreezeConsumer => return self.freeze(Role::Consumer, LEASE),
            Redeploy => self.redeploy(),
            KillBroker => self.kill_broker(),
            RollingRestart => self.rolling_restart(),
            RedisFailover | RedisRestart => self.kill_redis(fault == RedisFailover),
            RedisReshard => {
                self.rig.redis.as_mut().expect("a Redis").reshard(&mut self.rng);
                self.resumption(now())
            }
            PostgresRestart => {
                let postgres = self.rig.postgres.as_mut().expect("a PostgreSQL");
                postgres.kill();
                sleep(SECOND);
                postgres.restart();
                self.resumption(now())
            }
            ResetBroker | StallBroker | CutBroker | ResetStore | StallStore | CutStore => self.break_links(fault),
            Alarm => self.alarm(),
            FullDisk => self.fill_disk(),
            DeleteQueue | DeleteOneBinding => self.delete(fault),
            DeleteOnlyBinding => {
                self.operator.set_binding(Desk::Billing, PLAIN, false)?;
                self.strikes_now();
                self.resumption(now())
            }
            Poison => self.poison(),
        };
        Ok((took?, PROMPTLY))
    }

    /// For a fault that took some time to aim.
    fn strikes_now(&mut self) -> u64 {
        self.current().during.start = now();
        self.current().during.start
    }

    /// The worker of this role that has the most to lose.
    fn victim(&mut self, role: Role) -> usize {
        let busiest = match role {
            Role::Relay => self.progress.last_to(|deed| deed == Deed::Relayed),
            Role::Consumer => self.progress.last_to(|deed| matches!(deed, Deed::Effect { desk: Desk::Shipping, .. })),
            _ => None,
        };
        let workers = &self.crew.workers;
        let of_role: Vec<_> =
            (0..workers.len()).filter(|index| [role, Role::Service].contains(&workers[*index].role)).collect();
        let any = self.rng.choice(of_role).expect("a worker of each role");
        let index = workers.iter().position(|worker| Some(worker.number) == busiest).unwrap_or(any);
        self.current().victim = Some(self.crew.workers[index].number);
        index
    }

    /// How long after the fault all that its victim can have held was done.
    fn takeover(&mut self) -> Duration {
        let struck = self.current().during.start;
        Duration::from_micros(self.catch_up(struck + micros(SECOND / 2), PATIENCE).saturating_sub(struck))
    }

    fn kill(&mut self, role: Role, lease: Duration) -> Result<(Duration, Duration)> {
        let victim = self.victim(role);
        let struck = self.strikes_now();
        self.crew.replace(victim);
        Ok((self.takeover().max(self.resumption(struck)?), lease + PROMPTLY))
    }

    fn freeze(&mut self, role: Role, lease: Duration) -> Result<(Duration, Duration)> {
        let victim = self.victim(role);
        // Nobody can take over from a worker that holds SQLite's write lock, or is the only one.
        let has_heir = self.crew.workers.len() > 1 && (role == Role::Consumer || self.plan.setup.postgres);
        let thaw = self.strikes_now() + micros(lease + SECOND);
        self.crew.workers[victim].process.signal("STOP");
        let takeover = has_heir.then(|| self.takeover());
        self.watch(PATIENCE, |_| (now() > thaw).then_some(()));
        self.crew.workers[victim].process.signal("CONT");
        let resumption = self.resumption(now())?;
        Ok(match takeover {
            Some(took) if resumption <= PROMPTLY => (took, lease + PROMPTLY),
            _ => (resumption, PROMPTLY),
        })
    }

    fn redeploy(&mut self) -> Result<Duration> {
        for index in 0..self.crew.workers.len() {
            self.crew.workers[index].process.terminate();
            self.crew.replace(index);
            self.crew.await_start();
        }
        self.resumption(now())
    }

    /// A cluster has to go on without the node, so there the time runs from the kill.
    fn kill_broker(&mut self) -> Result<Duration> {
        let desk = Desk::ALL[self.rng.usize(..2)];
        let node = self.rig.brokers.leader_of(desk.name());
        self.strikes_now();
        self.bounce(node, false)
    }

    /// The time runs from each node's return. With one node just back, RabbitMQ can take 7 s to elect a leader.
    fn rolling_restart(&mut self) -> Result<Duration> {
        (0..self.rig.disks.len()).try_fold(Duration::ZERO, |longest, node| Ok(longest.max(self.bounce(node, true)?)))
    }

    fn bounce(&mut self, node: usize, gently: bool) -> Result<Duration> {
        self.rig.brokers.stop(node, gently);
        let must_go_on = !gently && self.rig.disks.len() > 1;
        let without = if must_go_on { self.resumption(now())? } else { Duration::ZERO };
        self.pass(SECOND);
        self.rig.brokers.restart(node);
        Ok(without.max(self.resumption(now())?))
    }

    fn redis(&mut self) -> &mut RedisGroup {
        self.rig.redis.as_mut().expect("a Redis")
    }

    fn kill_redis(&mut self, fail_over: bool) -> Result<Duration> {
        let mut rng = self.rng.fork();
        let dead = self.redis().kill_primary(&mut rng);
        let mut took = Duration::ZERO;
        if fail_over {
            self.redis().await_failover(dead);
            took = self.resumption(now())?;
        }
        self.redis().restart(dead);
        took = took.max(self.resumption(now())?);
        self.redis().await_replicas();
        Ok(took)
    }

    fn break_links(&mut self, fault: Fault) -> Result<Duration> {
        use Fault::*;
        let proxies: Vec<&Proxy> = match fault {
            ResetBroker | StallBroker | CutBroker => self.rig.broker_proxies.iter().collect(),
            _ => self.rig.store_proxies(),
        };
        // From shorter than any timeout to longer than the heartbeat's and the lease.
        let time = Duration::from_millis(self.rng.u64(2000..7000));
        // The directions take turns, so that two rounds have both.
        let outwards = self.strikes.iter().filter(|strike| strike.fault == fault).count() % 2 == 0;
        let (requests, replies) = match fault {
            StallBroker | StallStore => (true, true),
            CutBroker | CutStore => (outwards, !outwards),
            _ => (false, false),
        };
        proxies.iter().for_each(|proxy| proxy.hold(requests, replies));
        if requests || replies {
            sleep(time);
        }
        for proxy in proxies {
            if !(requests && replies) {
                proxy.cut();
            }
            proxy.stall(false);
        }
        self.resumption(now())
    }

    fn alarm(&mut self) -> Result<Duration> {
        let node = self.rng.usize(..self.rig.disks.len());
        let set = |drill: &Self, on| match &drill.rig.brokers {
            Brokers::Rabbit(nodes) => {
                _ = nodes[node].ctl(&["set_vm_memory_high_watermark", if on { "0.0001" } else { "0.6" }])
            }
            _ if on => drill.rig.disks[node].fill(NEARLY_FULL),
            _ => drill.rig.disks[node].free(),
        };
        set(self, true);
        self.await_standstill().context("the alarm stopped nothing")?;
        self.pass(SECOND * 2);
        set(self, false);
        self.resumption(now())
    }

    fn await_standstill(&mut self) -> Option<()> {
        self.watch(PATIENCE, |drill| {
            let last = drill.progress.entries.iter().rfind(|entry| matches!(entry.deed, Deed::Effect { .. }))?;
            (now() > last.at + micros(SECOND)).then_some(())
        })
    }

    /// Nothing is started while the disk is full. Afterwards RabbitMQ, parts of which crash, is always restarted,
    /// and the bundled broker only if it has stopped.
    fn fill_disk(&mut self) -> Result<Duration> {
        let node = self.rng.usize(..self.rig.disks.len());
        self.rig.disks[node].fill(NEARLY_FULL);
        sleep(SECOND * 2);
        for _ in 0..30 {
            self.rig.disks[node].fill(0);
            sleep(SECOND / 10);
        }
        self.rig.disks[node].free();
        match &mut self.rig.brokers {
            Brokers::Rabbit(nodes) => nodes[node].restart_if_able(),
            Brokers::Bundled(process, _) => {
                if process.pid().is_none() {
                    self.restarts += 1;
                    self.rig.brokers.restart(node);
                }
            }
            Brokers::Embedded(..) => {}
        }
        let took = self.resumption(now())?;
        Ok(if self.rig.disks.len() > 1 { took.max(self.rebuild(node)?) } else { took })
    }

    /// A full disk can corrupt a node's logs, so that it starts without some replica, or not at all. Work must resume
    /// even so, but until an operator replaces the node, the next one to go would take a majority along.
    fn rebuild(&mut self, node: usize) -> Result<Duration> {
        let Brokers::Rabbit(nodes) = &mut self.rig.brokers else { unreachable!("only RabbitMQ has several nodes") };
        let peer = (node + 1) % nodes.len();
        let [damaged, peer] = nodes.get_disjoint_mut([node, peer])?;
        self.rig.broker_proxies[node].refuse(true);
        damaged.rebuild(peer);
        self.rig.broker_proxies[node].refuse(false);
        self.resumption(now())
    }

    fn delete(&mut self, fault: Fault) -> Result<Duration> {
        let desk = Desk::ALL[self.rng.usize(..2)];
        self.pass(Duration::ZERO);
        let exposed_from = self.progress.oldest_open().unwrap_or_else(now);
        if fault == Fault::DeleteQueue {
            self.operator.delete_queue(desk)?;
        } else {
            self.operator.set_binding(desk, KEYED, false)?;
            sleep(SECOND);
            self.operator.set_binding(desk, KEYED, true)?;
        }
        let back = self.strikes_now();
        let took = self.resumption(back)?;
        // A queue is declared again before its bindings, so the time ends only once they have carried an order.
        let exposed_until = back + micros(took);
        self.current().exposed = Some((desk, exposed_from..exposed_until));
        self.catch_up(exposed_until, SHORT_PATIENCE);
        Ok(took)
    }

    /// The time runs from when the last of them is parked.
    fn poison(&mut self) -> Result<Duration> {
        let serial = self.strikes.len();
        self.operator.poison(serial)?;
        let are_parked = |drill: &mut Self| {
            sleep(SECOND / 2);
            let parked: HashSet<_> = drill.operator.ids_in("billing.dead", false).ok()?.into_iter().collect();
            POISONS.iter().all(|kind| parked.contains(&format!("{kind}-{serial}"))).then_some(())
        };
        self.watch(PATIENCE * 2, are_parked).context("the poison was not parked")?;
        // These deaths were the fault itself.
        self.restarts = 0;
        self.resumption(now())
    }
}
