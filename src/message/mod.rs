//! A message: its body, its route and its properties.

mod event;
pub(crate) mod headers;
mod parts;
mod properties;
mod sendable;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use bytestring::ByteString;
use serde::Serialize;
use serde_json::Value;
use uuid::Uuid;

pub use event::{Event, Json, Payload};
pub(crate) use parts::{Parts, Rare};
pub(crate) use sendable::stand_in;

/// AMQP's limit on names, keys and textual properties.
pub(crate) const SHORT_TEXT_BYTES: usize = 255;
/// Half of the usual frame, which leaves room for what retries and brokers add.
pub(crate) const HEADERS_BYTES: usize = 64 * 1024;
/// Ordering keys are hashed to this many slots, and a partition is a set of slots.
pub(crate) const SLOTS: u16 = 64;

/// Bytes with a route and properties. Clones share everything.
///
/// A message is persistent and mandatory, and gets a UUID when it is published without an ID.
///
/// ```
/// # use ackord::Message;
/// let message = Message::new("orders", "order.paid", r#"{"order":7}"#)
///     .with_id("paid-7")
///     .with_ordering_key("7")
///     .with_header("region", "eu");
/// assert_eq!(message.header("region"), Some("eu".into()));
/// ```
#[derive(Clone, PartialEq)]
pub struct Message(pub(crate) Arc<Parts>);

/// Leaves out the body, which may be large or private.
impl std::fmt::Debug for Message {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter
            .debug_struct("Message")
            .field("id", &self.id())
            .field("exchange", &self.exchange())
            .field("routing_key", &self.routing_key())
            .field("kind", &self.kind())
            .field("headers", &self.headers().collect::<std::collections::BTreeMap<_, _>>())
            .field("body_bytes", &self.body().len())
            .finish_non_exhaustive()
    }
}

impl From<Parts> for Message {
    fn from(parts: Parts) -> Self {
        Self(Arc::new(parts))
    }
}

macro_rules! text_properties {
    ($($get:ident $(in $part:ident)?, $set:ident: $what:literal;)*) => {$(
        #[doc = concat!("The ", $what, ".")]
        pub fn $get(&self) -> Option<&str> {
            self.0$(.$part)?.$get.as_deref()
        }

        #[doc = concat!("Sets the ", $what, ", of at most 255 bytes.")]
        #[must_use]
        pub fn $set(self, text: impl Into<String>) -> Self {
            self.edit(|parts| parts$(.$part)?.$get = Some(text.into().into()))
        }
    )*};
}

impl Message {
    /// A message for an exchange.
    pub fn new(exchange: impl Into<String>, routing_key: impl Into<String>, body: impl Into<Bytes>) -> Self {
        let (exchange, routing_key) = (exchange.into().into(), routing_key.into().into());
        Parts { exchange, routing_key, body: body.into(), ..Parts::default() }.into()
    }

    /// A message for one queue or subscription, through the default exchange.
    pub fn to_queue(queue: impl Into<String>, body: impl Into<Bytes>) -> Self {
        Self::new("", queue, body)
    }

    /// A message whose body is `value` as JSON.
    pub fn json(exchange: impl Into<String>, routing_key: impl Into<String>, value: &impl Serialize) -> Self {
        Parts { exchange: exchange.into().into(), routing_key: routing_key.into().into(), ..Parts::json(value) }.into()
    }

    text_properties! {
        id, with_id: "message ID, by which consumers know a repeat";
        kind, with_kind: "name of the body's type (the AMQP `type` property)";
        content_type, with_content_type: "MIME type of the body";
        content_encoding in rare, with_content_encoding: "encoding of the body";
        correlation_id in rare, with_correlation_id: "correlation ID";
        reply_to in rare, with_reply_to: "queue for a reply";
        app_id in rare, with_app_id: "name of the sending application";
        user_id in rare, with_user_id: "sending user, which the broker checks against the login";
    }

    /// The body.
    pub fn body(&self) -> &Bytes {
        &self.0.body
    }

    /// The exchange that the message was first published to, whatever retries it has been through.
    pub fn exchange(&self) -> &str {
        self.0.text_header(headers::EXCHANGE).unwrap_or(&self.0.exchange)
    }

    /// The routing key that the message was first published with.
    pub fn routing_key(&self) -> &str {
        self.0.text_header(headers::ROUTING_KEY).unwrap_or(&self.0.routing_key)
    }

    /// One header.
    pub fn header(&self, name: &str) -> Option<Value> {
        self.0.headers.inner().get(name).map(headers::to_json)
    }

    /// All headers, by name.
    pub fn headers(&self) -> impl Iterator<Item = (&str, Value)> {
        self.0.headers.inner().iter().map(|(name, value)| (name.as_str(), headers::to_json(value)))
    }

    /// Sets a header. All of a message's headers may take 64 KiB.
    #[must_use]
    pub fn with_header(self, name: &str, value: impl Into<Value>) -> Self {
        self.edit(|parts| {
            if let Err(defect) = headers::insert(&mut parts.headers, name, &value.into()) {
                parts.rare.defect = Some(defect.into());
            }
        })
    }

    /// The key that orders this message among others.
    pub fn ordering_key(&self) -> Option<&str> {
        self.0.text_header(headers::ORDERING_KEY)
    }

    /// Messages with one ordering key, such as an order ID, reach their queues in order, and an
    /// ordered subscription handles them one at a time.
    #[must_use]
    pub fn with_ordering_key(self, key: impl Into<String>) -> Self {
        let key = key.into();
        let slot = crc32fast::hash(key.as_bytes()) % u32::from(SLOTS);
        self.with_header(headers::SLOT, slot).with_header(headers::ORDERING_KEY, key)
    }

    /// The priority.
    pub fn priority(&self) -> Option<u8> {
        self.0.rare.priority
    }

    /// Sets the priority, for queues that have priorities.
    #[must_use]
    pub fn with_priority(self, priority: u8) -> Self {
        self.edit(|parts| parts.rare.priority = Some(priority))
    }

    /// The AMQP `timestamp` property, in seconds since 1970.
    pub fn timestamp(&self) -> Option<u64> {
        self.0.rare.timestamp
    }

    /// Sets the AMQP `timestamp` property, in seconds since 1970.
    #[must_use]
    pub fn with_timestamp(self, seconds: u64) -> Self {
        self.edit(|parts| parts.rare.timestamp = Some(seconds))
    }

    /// Lets the broker drop the message once it has waited this long in a queue.
    #[must_use]
    pub fn with_expiry(self, expiry: Duration) -> Self {
        self.edit(|parts| match u32::try_from(expiry.as_millis()) {
            Ok(millis) => parts.rare.expiration = Some(millis.to_string().into()),
            Err(_) => parts.rare.defect = Some("the expiry is longer than the limit of 49 days".into()),
        })
    }

    /// Keeps the message in the outbox for this long after it is published.
    /// Until then [`Bus::cancel`](crate::Bus::cancel) can withdraw it.
    #[must_use]
    pub fn with_delay(self, delay: Duration) -> Self {
        const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);
        self.edit(|parts| parts.rare.delay = Some(delay.min(CENTURY)))
    }

    /// Like [`with_delay`](Self::with_delay), for the time from this call until `time`.
    #[must_use]
    pub fn with_send_time(self, time: SystemTime) -> Self {
        self.with_delay(time.duration_since(SystemTime::now()).unwrap_or_default())
    }

    /// For an event that may have no subscriber: the broker drops it if no queue matches.
    #[must_use]
    pub fn allow_unroutable(self) -> Self {
        self.edit(|parts| parts.may_be_unroutable = true)
    }

    /// Sends the message as transient: a classic queue forgets it when the broker restarts.
    #[must_use]
    pub fn allow_loss_on_restart(self) -> Self {
        self.edit(|parts| parts.transient = true)
    }

    pub(crate) fn edit(mut self, change: impl FnOnce(&mut Parts)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }

    /// Gives the message the ID that it keeps through every resend, and the time that latency is measured from.
    /// A version 7 UUID holds both, so that the usual message needs no header.
    pub(crate) fn stamped(self) -> Self {
        self.edit(|parts| {
            if parts.id.is_some() || parts.rare.delay.is_some() {
                let due = unix_millis(SystemTime::now() + parts.rare.delay.unwrap_or_default());
                parts.set_number_header(headers::SENT_AT, due);
            }
            parts.id.get_or_insert_with(|| {
                ByteString::from(&*Uuid::now_v7().hyphenated().encode_lower(&mut Uuid::encode_buffer()))
            });
        })
    }

    /// The ID that the sender gave, wherever its library puts it.
    pub(crate) fn senders_id(&self) -> Option<&str> {
        self.id()
            .filter(|id| !id.is_empty())
            .or_else(|| self.0.text_header(headers::SPRING_ID).filter(|id| !id.is_empty()))
    }

    /// When Ackord's publisher was handed the message, in milliseconds since 1970.
    pub(crate) fn sent_at(&self) -> Option<u64> {
        self.0.number_header(headers::SENT_AT).or_else(|| {
            let id = Uuid::try_parse(self.id()?).ok().filter(|id| id.get_version_num() == 7)?;
            Some((id.as_u128() >> 80) as u64)
        })
    }

    /// Says why no broker or outbox could take the message.
    pub(crate) fn validate(&self, max_body_bytes: usize) -> Result<(), String> {
        let parts = &*self.0;
        if let Some(defect) = &parts.rare.defect {
            return Err(defect.to_string());
        }
        let texts = [
            ("exchange", Some(&*parts.exchange)),
            ("routing key", Some(&*parts.routing_key)),
            ("ID", self.id()),
            ("ordering key", self.ordering_key()),
            ("type", self.kind()),
            ("content type", self.content_type()),
            ("content encoding", self.content_encoding()),
            ("correlation ID", self.correlation_id()),
            ("reply queue", self.reply_to()),
            ("application ID", self.app_id()),
            ("user ID", self.user_id()),
        ];
        for (what, text) in texts {
            text.map_or(Ok(()), |text| check_short_text(what, text))?;
        }
        if self.id() == Some("") {
            return Err("the ID is empty".into());
        }
        for (what, bytes, limit) in [
            ("body", parts.body.len(), max_body_bytes),
            ("headers", headers::encode(&parts.headers)?.len(), HEADERS_BYTES),
        ] {
            if bytes > limit {
                return Err(format!("{bytes} bytes of {what} are more than the limit of {limit}"));
            }
        }
        Ok(())
    }
}

impl Parts {
    fn json(value: &impl Serialize) -> Self {
        let (body, defect) = match serde_json::to_vec(value) {
            Ok(body) => (body.into(), None),
            Err(error) => (Bytes::new(), Some(format!("the value cannot be written as JSON: {error}").into())),
        };
        let (content_type, rare) =
            (Some(ByteString::from_static("application/json")), Rare { defect, ..Rare::default() });
        Self { body, content_type, rare: rare.into(), ..Self::default() }
    }
}

pub(crate) fn check_short_text(what: &str, text: &str) -> Result<(), String> {
    if text.len() > SHORT_TEXT_BYTES {
        Err(format!("the {what} has {} bytes, more than the limit of {SHORT_TEXT_BYTES}", text.len()))
    } else if text.contains('\0') {
        Err(format!("the {what} contains a NUL character"))
    } else {
        Ok(())
    }
}

pub(crate) fn unix_millis(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}

pub(crate) fn from_unix_millis(millis: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_millis(millis)
}
