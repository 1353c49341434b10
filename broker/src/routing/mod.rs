//! Which bindings of one exchange a message matches. The cost does not depend on unrelated bindings.

mod headers;
mod topic;

use std::sync::Arc;

use foldhash::HashMap;

use crate::engine::{ExchangeKey, QueueKey};
use crate::wire::table::Table;

pub use headers::Mode;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Destination {
    Queue(QueueKey),
    Exchange(ExchangeKey),
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Binding {
    pub source: ExchangeKey,
    pub destination: Destination,
    pub key: Box<str>,
    /// A table's bytes, with the fields in order of name.
    pub arguments: Box<[u8]>,
}

/// Bindings that match together, oldest first.
#[derive(Default)]
pub struct Bucket(Vec<Arc<Binding>>);

impl Bucket {
    /// Returns whether the bucket is now empty.
    fn remove(&mut self, binding: &Arc<Binding>) -> bool {
        if let Some(index) = self.0.iter().rposition(|held| Arc::ptr_eq(held, binding)) {
            self.0.remove(index);
        }
        self.0.is_empty()
    }

    fn route(&self, found: &mut Vec<Destination>) {
        found.extend(self.0.iter().map(|binding| binding.destination));
    }
}

/// Buckets by key, with no empty one.
#[derive(Default)]
pub struct Buckets(HashMap<Box<[u8]>, Bucket>);

impl Buckets {
    fn add(&mut self, key: &[u8], binding: Arc<Binding>) {
        self.0.entry(key.into()).or_default().0.push(binding);
    }

    fn remove(&mut self, key: &[u8], binding: &Arc<Binding>) {
        if self.0.get_mut(key).is_some_and(|bucket| bucket.remove(binding)) {
            self.0.remove(key);
        }
    }
}

pub enum Router {
    Direct(Buckets),
    Fanout(Bucket),
    Topic(topic::Trie),
    Headers(headers::Index),
}

impl Router {
    pub fn new(kind: &str) -> Option<Self> {
        match kind {
            "direct" => Some(Self::Direct(Buckets::default())),
            "fanout" => Some(Self::Fanout(Bucket::default())),
            "topic" => Some(Self::Topic(topic::Trie::default())),
            "headers" => Some(Self::Headers(headers::Index::default())),
            _ => None,
        }
    }

    pub fn kind(&self) -> &'static str {
        match self {
            Self::Direct(_) => "direct",
            Self::Fanout(_) => "fanout",
            Self::Topic(_) => "topic",
            Self::Headers(_) => "headers",
        }
    }

    pub fn add(&mut self, binding: Arc<Binding>) {
        match self {
            Self::Direct(buckets) => buckets.add(binding.key.as_bytes(), binding.clone()),
            Self::Fanout(bucket) => bucket.0.push(binding),
            Self::Topic(trie) => trie.add(binding),
            Self::Headers(index) => index.add(binding),
        }
    }

    /// `binding` is the very one that was added.
    pub fn remove(&mut self, binding: &Arc<Binding>) {
        match self {
            Self::Direct(buckets) => buckets.remove(binding.key.as_bytes(), binding),
            Self::Fanout(bucket) => drop(bucket.remove(binding)),
            Self::Topic(trie) => trie.remove(binding),
            Self::Headers(index) => index.remove(binding),
        }
    }

    /// Appends the matching bindings' destinations, perhaps more than once each.
    pub fn route<'a>(
        &mut self,
        keys: impl Iterator<Item = &'a [u8]>,
        headers: Table<'_>,
        found: &mut Vec<Destination>,
    ) {
        match self {
            Self::Direct(buckets) => keys.filter_map(|key| buckets.0.get(key)).for_each(|bucket| bucket.route(found)),
            Self::Fanout(bucket) => bucket.route(found),
            Self::Topic(trie) => keys.for_each(|key| trie.route(key, found)),
            Self::Headers(index) => index.route(headers, found),
        }
    }
}
