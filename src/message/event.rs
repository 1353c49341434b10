//! Typed messages: JSON bodies that are routed by their type.

use bytes::Bytes;
use bytestring::ByteString;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Message, Parts};

/// A type that travels as JSON and is routed by its name.
///
/// ```
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct OrderPlaced { order_id: u64, cents: u64 }
///
/// impl ackord::Event for OrderPlaced {
///     const NAME: &str = "order.placed";
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an event",
    note = "derive `Serialize` and `Deserialize`, then add `impl ackord::Event for {Self} {{ const NAME: &str = \"…\"; }}`"
)]
pub trait Event: Serialize + DeserializeOwned + Send + Sync + 'static {
    /// The routing key, and the AMQP `type` property. Queued messages carry it, so it must not change.
    const NAME: &'static str;

    /// The exchange. The default exists on every broker.
    const EXCHANGE: &'static str = "amq.topic";

    /// The message ID, if the event has a natural one. Two events with one ID take effect once.
    fn id(&self) -> Option<String> {
        None
    }

    /// See [`Message::with_ordering_key`].
    fn ordering_key(&self) -> Option<String> {
        None
    }
}

impl<E: Event> From<&E> for Message {
    fn from(event: &E) -> Self {
        let message = Self::from(Parts {
            exchange: ByteString::from_static(E::EXCHANGE),
            routing_key: ByteString::from_static(E::NAME),
            kind: Some(ByteString::from_static(E::NAME)),
            id: event.id().map(Into::into),
            ..Parts::json(event)
        });
        match event.ordering_key() {
            Some(key) => message.with_ordering_key(key),
            None => message,
        }
    }
}

/// What a handler can receive: an [`Event`], [`Json`] of any serde type, raw [`Bytes`] or the whole [`Message`].
#[diagnostic::on_unimplemented(
    message = "a handler cannot receive `{Self}`",
    note = "implement `ackord::Event` for it, or take `Delivery<Json<{Self}>>` or `Delivery<Bytes>`"
)]
pub trait Payload: Sized + Send + Sync + 'static {
    /// The exchange and the type name that a subscription binds for it. `None` binds nothing and takes any type.
    const ROUTE: Option<(&'static str, &'static str)> = None;

    /// Reads the body. An error parks the message, with the error as its reason.
    fn decode(message: &Message) -> Result<Self, Box<dyn std::error::Error + Send + Sync>>;
}

impl<E: Event> Payload for E {
    const ROUTE: Option<(&'static str, &'static str)> = Some((E::EXCHANGE, E::NAME));

    fn decode(message: &Message) -> Result<Self, Box<dyn std::error::Error + Send + Sync>> {
        Json::decode(message).map(|Json(event)| event)
    }
}

impl Payload for Bytes {
    fn decode(message: &Message) -> Result<Self, Box<dyn std::error::Error + Send + Sync>> {
        Ok(message.body().clone())
    }
}

impl Payload for Message {
    fn decode(message: &Message) -> Result<Self, Box<dyn std::error::Error + Send + Sync>> {
        Ok(message.clone())
    }
}

/// A JSON body of a type that is not an [`Event`], whatever name the message gives it.
#[derive(Clone, Debug, PartialEq)]
pub struct Json<T>(pub T);

impl<T> std::ops::Deref for Json<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: DeserializeOwned + Send + Sync + 'static> Payload for Json<T> {
    fn decode(message: &Message) -> Result<Self, Box<dyn std::error::Error + Send + Sync>> {
        // .NET writes a byte order mark unless told otherwise.
        let body = message.body().trim_prefix("\u{feff}".as_bytes());
        Ok(Self(serde_json::from_slice(body)?))
    }
}
