//! From an exchange to queues, through other exchanges and alternates.

use super::{ChannelKey, Engine, ExchangeKey, QueueKey};
use crate::routing::Destination;
use crate::store::Target;
use crate::wire::table::Table;

/// Where a message goes, with no place twice.
#[derive(Clone, Default)]
pub struct Route {
    pub queues: Vec<QueueKey>,
    /// Channels that wait for a direct reply.
    pub replies: Vec<ChannelKey>,
}

impl Route {
    pub fn is_empty(&self) -> bool {
        self.queues.is_empty() && self.replies.is_empty()
    }
}

/// Buffers that are used again, so that a publish allocates nothing.
#[derive(Default)]
pub struct Scratch {
    pub route: Route,
    pub targets: Vec<Target>,
    pub body: Vec<u8>,
    /// How many times the message in hand has been dead-lettered by queues that refused it.
    pub spills: u8,
    /// During a commit, how many more bytes of dead letters its batch has room for.
    pub commit_room: Option<u32>,
    found: Vec<Destination>,
    /// Counts walks, so that an exchange can tell that this one has passed it.
    walk: u64,
}

impl Engine {
    /// Replaces `route` with where `exchange` sends a message.
    #[inline]
    pub(super) fn route<'a>(
        &mut self,
        exchange: ExchangeKey,
        keys: impl Iterator<Item = &'a [u8]> + Clone,
        headers: Table<'_>,
        route: &mut Route,
    ) {
        route.queues.clear();
        route.replies.clear();
        let Scratch { found, walk, .. } = &mut self.scratch;
        *walk += 1;
        found.push(Destination::Exchange(exchange));
        while let Some(destination) = found.pop() {
            let exchange = match destination {
                Destination::Exchange(key) => &mut self.exchanges[key],
                Destination::Queue(key) => {
                    route.queues.push(key);
                    continue;
                }
            };
            let host = &self.hosts[exchange.host];
            if std::mem::replace(&mut exchange.last_walk, *walk) == *walk {
                continue;
            } else if exchange.name.is_empty() {
                for key in keys.clone() {
                    match host.queues.get(key) {
                        Some(&queue) => route.queues.push(queue),
                        None => route.replies.extend(
                            self.reply_channels
                                .get(key)
                                .filter(|&&channel| self.channels[channel].host == exchange.host),
                        ),
                    }
                }
                continue;
            }
            let before = found.len();
            exchange.router.route(keys.clone(), headers, found);
            if found.len() == before {
                let alternate = exchange.alternate.as_ref().and_then(|name| host.exchanges.get(name));
                found.extend(alternate.copied().map(Destination::Exchange));
            }
        }
        if route.queues.len() + route.replies.len() > 1 {
            route.queues.sort_unstable();
            route.queues.dedup();
            route.replies.sort_unstable();
            route.replies.dedup();
        }
    }
}
