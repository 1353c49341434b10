//! What the broker keeps beside a message, where no client can read or forge it. Most messages have none.

use crate::wire::table::{Table, Value};

/// The keys in a `CC` or `BCC` header.
fn extra_keys(header: Option<Value<'_>>) -> impl Iterator<Item = &[u8]> + Clone {
    let array = if let Some(Value::Array(array)) = header { array } else { Default::default() };
    array.values().filter_map(Value::text)
}

/// Stored as a field table, so that later releases can add to it.
#[derive(Clone, Copy, Default)]
pub struct Notes<'a> {
    /// The `BCC` header that was taken out of the message.
    pub blind_copies: Option<Value<'a>>,
    /// The `x-death` header is this broker's own record, and not something that a publisher sent.
    pub died: bool,
    /// A dead-letter routing key has replaced all of its keys, so the `CC` header no longer routes it.
    pub rekeyed: bool,
}

impl<'a> Notes<'a> {
    pub fn parse(stored: &'a [u8]) -> Self {
        let table = Table(stored);
        Self {
            blind_copies: table.get("BCC"),
            died: table.get("died").is_some(),
            rekeyed: table.get("rekeyed").is_some(),
        }
    }

    pub fn encode(self) -> Vec<u8> {
        let flag = |is_set: bool| is_set.then_some(Value::Void);
        let mut stored = Vec::new();
        for (name, value) in [("BCC", self.blind_copies), ("died", flag(self.died)), ("rekeyed", flag(self.rekeyed))] {
            value.into_iter().for_each(|value| value.put_field(name, &mut stored));
        }
        stored
    }

    /// The keys that route the message and that its consumers may know of.
    pub fn open_keys(self, routing_key: &'a [u8], headers: Table<'a>) -> impl Iterator<Item = &'a [u8]> + Clone {
        [routing_key].into_iter().chain(extra_keys(headers.get("CC").filter(|_| !self.rekeyed)))
    }

    /// All the keys that route the message.
    pub fn keys(self, routing_key: &'a [u8], headers: Table<'a>) -> impl Iterator<Item = &'a [u8]> + Clone {
        self.open_keys(routing_key, headers).chain(extra_keys(self.blind_copies))
    }
}
