//! The set-ups, the faults, and which meets which.

use std::path::PathBuf;
use std::time::Duration;

use clap::ValueEnum;

/// Short, so that faults can follow each other closely. The heartbeat is shortened with it.
pub const LEASE: Duration = Duration::from_secs(4);
pub const HEARTBEAT_SECONDS: u32 = 2;
/// A relay's lease on the outbox, which is not a setting.
pub const HOLD: Duration = Duration::from_secs(5);
/// How soon work must resume once a server is back, or a lease has lapsed.
pub const PROMPTLY: Duration = Duration::from_secs(5);

/// What carries the messages.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Broker {
    /// The bundled broker, in a process of its own.
    Bundled,
    /// The bundled broker inside the one process that publishes, relays and consumes.
    Embedded,
    /// Three nodes of RabbitMQ 4.
    RabbitCluster,
    /// One node of RabbitMQ 3.10.
    Rabbit3,
}

/// Where the dedup marks are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Marks {
    /// One Redis with an append-only file.
    Redis,
    /// A primary, a replica and three sentinels.
    Sentinel,
    /// Three primaries with a replica each.
    Cluster,
    /// The PostgreSQL inbox.
    Inbox,
    /// The embedded default.
    Sqlite,
}

/// A choice of servers and workers.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    /// Its name on the command line.
    pub name: &'static str,
    /// What carries the messages.
    pub broker: Broker,
    /// Where the dedup marks are.
    pub marks: Marks,
    /// Whether the outbox is in PostgreSQL, and not in SQLite.
    pub postgres: bool,
    /// Whether the workers follow the tutorial recipe, and not Ackord.
    pub is_control: bool,
    /// Orders a second.
    pub rate: u32,
}

const fn setup(name: &'static str, broker: Broker, marks: Marks, postgres: bool, rate: u32) -> Setup {
    Setup { name, broker, marks, postgres, is_control: false, rate }
}

/// The set-ups of the whole campaign.
pub const SETUPS: [Setup; 7] = [
    setup("bundled", Broker::Bundled, Marks::Redis, false, 1000),
    setup("embedded", Broker::Embedded, Marks::Sqlite, false, 1000),
    setup("sentinel", Broker::RabbitCluster, Marks::Sentinel, true, 100),
    setup("cluster", Broker::RabbitCluster, Marks::Cluster, true, 100),
    setup("inbox", Broker::RabbitCluster, Marks::Inbox, true, 100),
    setup("rabbitmq3", Broker::Rabbit3, Marks::Redis, false, 100),
    Setup { is_control: true, ..setup("recipe", Broker::Bundled, Marks::Redis, false, 100) },
];

/// Something that goes wrong.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Fault {
    /// SIGKILL to a publisher.
    KillPublisher,
    /// SIGKILL to the relay that holds the outbox.
    KillRelay,
    /// SIGKILL to the consumer that holds the ordered queue, or to the service with the embedded broker.
    KillConsumer,
    /// SIGSTOP to a publisher.
    FreezePublisher,
    /// SIGSTOP to the relay that holds the outbox, past its hold.
    FreezeRelay,
    /// SIGSTOP to the consumer that holds the ordered queue, past its lease.
    FreezeConsumer,
    /// SIGTERM to each worker in turn.
    Redeploy,
    /// SIGKILL to the broker, or to the node that leads a queue.
    KillBroker,
    /// SIGTERM to each broker node in turn.
    RollingRestart,
    /// SIGKILL to a Redis primary, which stays down until its replica has taken over.
    RedisFailover,
    /// SIGKILL to a Redis primary, which starts again at once.
    RedisRestart,
    /// Slots move between Redis primaries.
    RedisReshard,
    /// PostgreSQL crashes and recovers.
    PostgresRestart,
    /// Every connection to the broker is reset.
    ResetBroker,
    /// Traffic to and from the broker is held, and then goes on.
    StallBroker,
    /// Traffic in one direction is held, and then lost.
    CutBroker,
    /// Every connection to PostgreSQL or a lone Redis is reset.
    ResetStore,
    /// Their traffic is held, and then goes on.
    StallStore,
    /// Their traffic in one direction is held, and then lost.
    CutStore,
    /// The broker blocks publishers: RabbitMQ for memory, the bundled one for disk.
    Alarm,
    /// A broker node's disk, which also has any SQLite files, fills to the last byte.
    FullDisk,
    /// A subscription's queue is deleted.
    DeleteQueue,
    /// The only binding of a route is deleted.
    DeleteOnlyBinding,
    /// One of a route's two bindings is deleted, and put back a second later.
    DeleteOneBinding,
    /// Messages that cannot be decoded, always fail, panic, or kill the process.
    Poison,
}

impl Fault {
    pub(crate) fn name(self) -> String {
        self.to_possible_value().expect("no fault is hidden").get_name().into()
    }
}

impl Setup {
    /// The set-up of this name among [`SETUPS`].
    pub fn named(name: &str) -> Result<Self, String> {
        let unknown = || format!("the set-ups are {}", SETUPS.map(|setup| setup.name).join(", "));
        SETUPS.into_iter().find(|setup| setup.name == name).ok_or_else(unknown)
    }

    /// The faults that can happen to it.
    pub fn faults(&self) -> Vec<Fault> {
        use Fault::*;
        let applies = |fault: &Fault| match fault {
            KillConsumer | FreezeConsumer | Redeploy | Alarm | FullDisk | DeleteOneBinding => true,
            // The recipe would never mend these, and all that follows would count against it.
            DeleteQueue | DeleteOnlyBinding | Poison => !self.is_control,
            _ if self.broker == Broker::Embedded => false,
            KillRelay | FreezeRelay => !self.is_control,
            RedisFailover => matches!(self.marks, Marks::Sentinel | Marks::Cluster),
            RedisRestart => self.marks != Marks::Inbox,
            RedisReshard => self.marks == Marks::Cluster,
            PostgresRestart => self.postgres,
            _ => true,
        };
        Fault::value_variants().iter().copied().filter(applies).collect()
    }
}

/// One run of the drill.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The `drill` program, which the workers run.
    pub program: PathBuf,
    /// The servers and workers.
    pub setup: Setup,
    /// Each of these strikes once in each round.
    pub faults: Vec<Fault>,
    /// How many rounds.
    pub rounds: u32,
    /// Decides the order of the faults, their timing and their targets.
    pub seed: u64,
}

impl Plan {
    /// Whether the brokers' data must be on small disks of their own, which takes the right to mount.
    pub fn fills_disks(&self) -> bool {
        let is_bundled = matches!(self.setup.broker, Broker::Bundled | Broker::Embedded);
        self.faults.contains(&Fault::FullDisk) || (is_bundled && self.faults.contains(&Fault::Alarm))
    }
}
