//! For the person on call: where is this message, and is anything set up to lose one?
//!
//! ```no_run
//! use ackord::diagnosis::{Deployment, Severity};
//!
//! # async fn run() {
//! let shop = Deployment {
//!     broker: Some("amqp://localhost".into()),
//!     dedup: Some("redis://localhost".into()),
//!     subscriptions: vec!["billing".into()],
//!     ..Deployment::default()
//! };
//! assert!(shop.trace("order-7").await.is_found());
//! assert!(shop.doctor(Default::default()).await.iter().all(|finding| finding.severity != Severity::Problem));
//! # }
//! ```

mod doctor;
mod management;
mod trace;

pub use doctor::{Finding, Load, Severity};
pub use trace::{Standing, Whereabouts};

use management::{ListedQueue, Management};

use crate::error::describe;
use crate::{Bus, Error, QueueState};

/// Where a service's parts are. What is left out is reported as not checked, and nothing is created.
#[derive(Clone, Default)]
pub struct Deployment {
    /// The broker's URL, or several separated by commas.
    pub broker: Option<String>,
    /// The dedup store's URL.
    pub dedup: Option<String>,
    /// The outbox's URL. Subscriptions with an inbox keep their marks there too.
    pub outbox: Option<String>,
    /// The broker's management API, such as `http://localhost:15672`. Without a login of its own it takes the broker's.
    pub management: Option<String>,
    /// The subscriptions to look at. If there are none, the management API is asked for all of them.
    pub subscriptions: Vec<String>,
}

/// Why something was not checked.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Gap {
    /// The [`Deployment`] lacks this.
    #[error("no {0} was given")]
    NotGiven(&'static str),
    /// The server did not answer or refused, or another reader holds what was to be read.
    #[error("{0}")]
    Failed(String),
}

impl From<Error> for Gap {
    fn from(error: Error) -> Self {
        Self::Failed(describe(&error))
    }
}

/// An answer, or why there is none.
pub type Checked<T> = Result<T, Gap>;

fn given<'a>(url: &'a Option<String>, what: &'static str) -> Checked<&'a str> {
    url.as_deref().ok_or(Gap::NotGiven(what))
}

impl Deployment {
    async fn connect(&self) -> Checked<Bus> {
        Ok(Bus::connect(given(&self.broker, "broker URL")?).await?)
    }

    fn management(&self) -> Checked<Management> {
        Ok(Management::new(given(&self.management, "management URL")?, self.broker.as_deref())?)
    }
}

/// Each subscription that has ever run has a queue for its dead letters.
fn subscriptions_among(queues: &[ListedQueue]) -> Vec<String> {
    let names: std::collections::BTreeSet<_> = queues.iter().map(|queue| &*queue.name).collect();
    let subscriptions = names.iter().filter_map(|name| name.strip_suffix(".dead")).filter(|name| names.contains(name));
    subscriptions.map(Into::into).collect()
}

/// How many of a subscription's dead letters were in readers' hands at the management API's last sample, if any.
fn held_letters(queues: &[ListedQueue], subscription: &str) -> Option<u64> {
    let dead = queues.iter().find(|queue| queue.name.strip_suffix(".dead") == Some(subscription))?;
    dead.messages_unacknowledged.filter(|held| *held > 0)
}

/// AMQP neither shows nor counts the letters that another reader has taken and not acked.
fn describe_held(subscription: &str, held: Option<u64>) -> String {
    let holds = held.map_or("may hold".into(), |count| format!("holds {count}"));
    format!("another reader, such as a replay, {holds} dead letter(s) of {subscription}")
}

/// The messages in all of a subscription's partitions, and the consumers of the one that has fewest.
async fn backlog(bus: &Bus, subscription: &str) -> Checked<QueueState> {
    let missing = || Gap::Failed(format!("the broker has no queue {subscription}"));
    let mut total = bus.queue(subscription).await?.ok_or_else(missing)?;
    for partition in 1..crate::message::SLOTS {
        let Some(state) = bus.queue(&format!("{subscription}.part.{partition}")).await? else { break };
        total.messages = total.messages.saturating_add(state.messages);
        total.consumers = total.consumers.min(state.consumers);
    }
    Ok(total)
}
