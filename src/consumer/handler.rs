//! Handlers and key functions with their types erased, and choosing one for a message.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::delivery::Attempt;
use super::{Delivery, Failure, Handled};
use crate::error::describe_panic;
use crate::{Message, Payload};

/// Nothing of the user's runs until the future is polled, in a task of its own.
pub(crate) type Handler = Arc<dyn Fn(Arc<Attempt>) -> BoxFuture<'static, Result<Handled, Failure>> + Send + Sync>;
pub(crate) type Middleware = Arc<dyn Fn(Handler) -> Handler + Send + Sync>;
pub(super) type KeyFunction = Box<dyn Fn(&Message) -> Result<Option<String>, String> + Send + Sync>;

pub(super) fn handler<T, F, Done>(run: F) -> Handler
where
    T: Payload,
    F: FnOnce(Delivery<T>) -> Done + Clone + Send + Sync + 'static,
    Done: Future<Output = Result<Handled, Failure>> + Send,
{
    Arc::new(move |attempt| {
        let run = run.clone();
        Box::pin(async move { run(attempt.decode()?).await })
    })
}

/// The rest of the chain, for a middleware to call.
pub struct Next {
    handler: Handler,
    attempt: Arc<Attempt>,
}

impl Next {
    /// Runs the inner middleware and the handler.
    pub async fn run(self) -> Result<Handled, Failure> {
        (self.handler)(self.attempt).await
    }
}

pub(crate) fn middleware<F, Done>(wrap: F) -> Middleware
where
    F: FnOnce(Delivery<Message>, Next) -> Done + Clone + Send + Sync + 'static,
    Done: Future<Output = Result<Handled, Failure>> + Send,
{
    Arc::new(move |inner| {
        let wrap = wrap.clone();
        handler(move |delivery: Delivery<Message>| {
            let next = Next { handler: inner, attempt: delivery.attempt.clone() };
            wrap(delivery, next)
        })
    })
}

pub(super) fn key_function<T: Payload, K: Into<Option<String>>, E: std::fmt::Display>(
    key: impl Fn(&T) -> Result<K, E> + Send + Sync + 'static,
) -> KeyFunction {
    Box::new(move |message| {
        let call = || {
            let payload = T::decode(message).map_err(|error| format!("the body cannot be decoded: {error}"))?;
            key(&payload).map(Into::into).map_err(|error| format!("it has no key: {error}"))
        };
        catch_unwind(AssertUnwindSafe(call))
            .unwrap_or_else(|panic| Err(format!("the key function panicked: {}", describe_panic(&*panic))))
    })
}

/// One item for each type name, and at most one for any other message.
pub(super) struct ByKind<T>(Vec<(Option<&'static str>, T)>);

impl<T> Default for ByKind<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> ByKind<T> {
    /// False if there already is one for this payload.
    pub fn insert<P: Payload>(&mut self, item: T) -> bool {
        let kind = P::ROUTE.map(|(_, kind)| kind);
        let is_new = self.0.iter().all(|(known, _)| *known != kind);
        self.0.push((kind, item));
        is_new
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn map(self, change: impl Fn(T) -> T) -> Self {
        Self(self.0.into_iter().map(|(kind, item)| (kind, change(item))).collect())
    }

    /// A message that names no type goes by its routing key, or to the only item if the subscription has one type.
    pub fn get(&self, message: &Message, one_type: bool) -> Option<&T> {
        let named = message.kind().filter(|kind| !kind.is_empty());
        let find = |wanted| self.0.iter().find(|(kind, _)| *kind == wanted);
        let found = find(Some(named.unwrap_or_else(|| message.routing_key()))).or_else(|| find(None));
        found.or(self.0.first().filter(|_| one_type && named.is_none())).map(|(_, item)| item)
    }
}
