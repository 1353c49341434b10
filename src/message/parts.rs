//! What a message is made of.

use std::ops::{Deref, DerefMut};
use std::sync::LazyLock;
use std::time::Duration;

use amq_protocol::types::FieldTable;
use bytes::Bytes;
use bytestring::ByteString;

#[derive(Clone, Default, PartialEq)]
pub(crate) struct Parts {
    pub exchange: ByteString,
    pub routing_key: ByteString,
    pub body: Bytes,
    pub headers: FieldTable,
    pub id: Option<ByteString>,
    pub kind: Option<ByteString>,
    pub content_type: Option<ByteString>,
    pub transient: bool,
    pub may_be_unroutable: bool,
    pub rare: Apart,
}

/// What most messages lack. Without it they are half the size, and twice as many fit in the processor's cache.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Rare {
    pub content_encoding: Option<ByteString>,
    pub correlation_id: Option<ByteString>,
    pub reply_to: Option<ByteString>,
    pub expiration: Option<ByteString>,
    pub app_id: Option<ByteString>,
    pub user_id: Option<ByteString>,
    pub priority: Option<u8>,
    pub timestamp: Option<u64>,
    pub delay: Option<Duration>,
    /// What a builder method could not do. It surfaces when the message is published.
    pub defect: Option<Box<str>>,
}

static NOTHING_RARE: LazyLock<Rare> = LazyLock::new(Rare::default);

/// A [`Rare`] that takes room only once it is written to.
#[derive(Clone, Default)]
pub(crate) struct Apart(Option<Box<Rare>>);

impl From<Rare> for Apart {
    fn from(rare: Rare) -> Self {
        Self((rare != *NOTHING_RARE).then(|| Box::new(rare)))
    }
}

impl Deref for Apart {
    type Target = Rare;

    fn deref(&self) -> &Rare {
        self.0.as_deref().unwrap_or(&NOTHING_RARE)
    }
}

impl DerefMut for Apart {
    fn deref_mut(&mut self) -> &mut Rare {
        self.0.get_or_insert_default()
    }
}

impl PartialEq for Apart {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}
