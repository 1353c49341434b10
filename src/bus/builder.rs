//! Describing a bus and starting it.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::{Access, Bus, DedupSource, OutboxSource, Runtime};
use crate::consumer::handler::Middleware;
use crate::link::{Link, RemoteLink};
use crate::outbox::{Intake, Outbox, Relay, RetryPolicy};
use crate::publisher::{Publisher, Settings};
use crate::{Error, Message, Subscription, Topology};

const MAX_WINDOW: u32 = 65_536;
const MAX_TIMEOUT: Duration = Duration::from_secs(86_400);

pub(crate) enum Broker {
    Remote(String),
    #[cfg(feature = "broker")]
    Embedded(Box<ackord_broker::Config>),
    #[cfg(feature = "testing")]
    Simulated(Arc<dyn Link>),
}

/// A bus being described. `.await` it to connect.
#[must_use = "a bus starts when it is awaited"]
pub struct BusBuilder {
    broker: Broker,
    dedup: Option<DedupSource>,
    outbox: Option<OutboxSource>,
    topology: Topology,
    publishing: Settings,
    connect_timeout: Duration,
    grace: Duration,
    park_after: Duration,
    outbox_limit: u64,
    access: Access,
    relays: bool,
    pub(crate) middleware: Vec<Middleware>,
    pub(crate) is_sole_writer: bool,
}

impl BusBuilder {
    pub(crate) fn new(broker: Broker) -> Self {
        Self {
            broker,
            dedup: None,
            outbox: None,
            topology: Topology::new(),
            publishing: Settings {
                window: 1024,
                confirm_timeout: Duration::from_secs(10),
                max_body_bytes: 16 << 20,
                on_confirm: None,
                on_nack: None,
                on_return: None,
            },
            connect_timeout: Duration::from_secs(3),
            grace: Duration::from_secs(25),
            park_after: Duration::from_secs(24 * 3600),
            outbox_limit: 10_000_000,
            access: Access::Create,
            relays: true,
            middleware: Vec::new(),
            is_sole_writer: false,
        }
    }

    /// Where subscriptions record what they have handled. All replicas of a subscription must share it.
    pub fn dedup(self, store: impl Into<DedupSource>) -> Self {
        Self { dedup: Some(store.into()), ..self }
    }

    /// Where messages wait when the broker cannot take them. With an outbox, a service starts and publishes while
    /// the broker is down, and can use [`Bus::publish_in`], delays and ordering across failures.
    ///
    /// Ackord's tables are created if they are missing, unless [`existing_tables`](Self::existing_tables) is set.
    pub fn outbox(self, store: impl Into<OutboxSource>) -> Self {
        Self { outbox: Some(store.into()), ..self }
    }

    /// For an embedded bus, which has an outbox by default: what the broker does not take is an error to the caller.
    pub fn without_outbox(self) -> Self {
        Self { outbox: None, ..self }
    }

    /// Creates no table, and fails if they are missing: the team's own migrations run `ackord::schema`.
    pub fn existing_tables(self) -> Self {
        Self { access: Access::Existing, ..self }
    }

    /// Leaves the outbox's rows to a relay in another process, such as `ackord outbox relay`.
    pub fn without_relay(self) -> Self {
        Self { relays: false, ..self }
    }

    /// Declares a subscription before anything is sent, so that it misses nothing even if it is not deployed yet.
    /// A broker returns a message only when no queue at all matches.
    pub fn require(self, subscription: Subscription) -> Self {
        self.topology(Topology::new().subscription(subscription))
    }

    /// Declares exchanges, queues and subscriptions before anything is sent, and after each reconnect.
    pub fn topology(mut self, topology: Topology) -> Self {
        self.topology.merge(topology);
        self
    }

    /// How many messages may await their verdict. A body takes a further place for each 32 KiB. The default is 1,024.
    pub fn window(mut self, places: u32) -> Self {
        self.publishing.window = places;
        self
    }

    /// How long a confirm may take, and without an outbox, how long publishes wait for an outage to end.
    /// The default is 10 seconds.
    pub fn confirm_timeout(mut self, timeout: Duration) -> Self {
        self.publishing.confirm_timeout = timeout;
        self
    }

    /// How long connecting to one broker may take. The default is 3 seconds.
    pub fn connect_timeout(self, timeout: Duration) -> Self {
        Self { connect_timeout: timeout, ..self }
    }

    /// The largest body to accept. The default is 16 MiB, which is also what the brokers take by default.
    pub fn max_body_bytes(mut self, bytes: usize) -> Self {
        self.publishing.max_body_bytes = bytes;
        self
    }

    /// How long running handlers get to finish at shutdown. The default is 25 seconds.
    pub fn shutdown_grace(self, grace: Duration) -> Self {
        Self { grace, ..self }
    }

    /// How long the relay retries a row that the broker keeps refusing, before it parks it. The default is 24 hours.
    pub fn park_after(self, time: Duration) -> Self {
        Self { park_after: time, ..self }
    }

    /// At how many rows the outbox is full, and refuses more. The default is ten million.
    pub fn outbox_limit(self, rows: u64) -> Self {
        Self { outbox_limit: rows, ..self }
    }

    /// Called for each message that the broker confirms and does not return. Hooks must be quick: sending waits.
    pub fn on_confirm(mut self, hook: impl Fn(&Message) + Send + Sync + 'static) -> Self {
        self.publishing.on_confirm = Some(Box::new(hook));
        self
    }

    /// Called each time the broker nacks a message, the relay's resends included.
    pub fn on_nack(mut self, hook: impl Fn(&Message) + Send + Sync + 'static) -> Self {
        self.publishing.on_nack = Some(Box::new(hook));
        self
    }

    /// Called each time the broker returns a message as unroutable, the relay's resends included.
    pub fn on_return(mut self, hook: impl Fn(&Message) + Send + Sync + 'static) -> Self {
        self.publishing.on_return = Some(Box::new(hook));
        self
    }

    async fn start(mut self) -> Result<Bus, Error> {
        if !(1..=MAX_WINDOW).contains(&self.publishing.window) {
            return Err(Error::Config(format!("the window must have between 1 and {MAX_WINDOW} places")));
        }
        let is_sensible = |timeout| (Duration::from_millis(10)..=MAX_TIMEOUT).contains(timeout);
        if ![self.publishing.confirm_timeout, self.connect_timeout].iter().all(is_sensible) {
            return Err(Error::Config("a timeout must be between 10 ms and a day".into()));
        }
        let declarations = self.topology.declarations()?;
        let link: Arc<dyn Link> = match self.broker {
            Broker::Remote(urls) => Arc::new(RemoteLink::new(&urls, self.connect_timeout)?),
            #[cfg(feature = "broker")]
            Broker::Embedded(config) => crate::link::HostedLink::start(*config).await?,
            #[cfg(feature = "testing")]
            Broker::Simulated(link) => link,
        };
        let dedup = match self.dedup.take() {
            Some(source) => Some(source.open(self.access).await?),
            None => None,
        };
        let intake = match self.outbox.take() {
            Some(source) => {
                let (outbox, policy) =
                    (Outbox(source.open(self.access).await?), RetryPolicy { park_after: self.park_after });
                Some(Arc::new(Intake::new(outbox, policy, self.outbox_limit, self.is_sole_writer)))
            }
            None => None,
        };

        let (to_outbox, diverted) = mpsc::unbounded_channel();
        let (publisher, sender) =
            Publisher::new(link, self.publishing, declarations, intake.as_ref().map(|_| to_outbox));
        let runtime = Arc::new(Runtime {
            publisher: publisher.clone(),
            intake: intake.clone(),
            dedup,
            #[cfg(any(feature = "sqlite", feature = "postgres"))]
            access: self.access,
            middleware: self.middleware,
            replies: Default::default(),
            suspects: Default::default(),
            stopping: CancellationToken::new(),
            out_of_grace: CancellationToken::new(),
            grace: self.grace,
            consumers: Default::default(),
            consuming: Default::default(),
            relaying: Default::default(),
            sending: Default::default(),
            killed: CancellationToken::new(),
            closed: Default::default(),
            panic: Default::default(),
        });
        let Runtime { relaying, sending, .. } = &*runtime;
        runtime.spawn(sending.tasks.track_future(sender.start(sending.stop.clone()).await?));
        if let Some(intake) = intake {
            if self.relays {
                runtime.spawn(
                    relaying
                        .tasks
                        .track_future(Relay::new(intake.clone(), publisher.clone()).run(relaying.stop.clone())),
                );
            }
            if !intake.sole_writer {
                runtime.spawn(intake.clone().keep_count());
            }
            runtime.spawn(intake.run(publisher, diverted));
        }
        crate::telemetry::watch(&runtime);
        Ok(Bus::new(runtime))
    }
}

impl IntoFuture for BusBuilder {
    type Output = Result<Bus, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.start())
    }
}
