//! What can go wrong when setting up, declaring or operating. A failed publish has its own
//! [`PublishError`](crate::PublishError), which hands the message back.

pub(crate) type Cause = Box<dyn std::error::Error + Send + Sync>;

/// Why an operation on a bus failed. No variant ever holds a password.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is wrong, or contradicts another. Retrying will not help.
    #[error("{0}")]
    Config(String),
    /// The broker could not be reached, or the connection to it ended.
    #[error("no connection to the broker at {address}")]
    Unreachable {
        /// Host and port.
        address: String,
        /// What ended the connection.
        source: Cause,
    },
    /// The broker turned down the user, the password or the virtual host.
    #[error("the broker at {address} refused the login; check the user, password and virtual host ({reason})")]
    Login {
        /// Host and port.
        address: String,
        /// The broker's words.
        reason: String,
    },
    /// The broker refused one operation.
    #[error("the broker refused ({code}): {reason}")]
    Refused {
        /// The AMQP reply code.
        code: u16,
        /// The broker's words.
        reason: String,
    },
    /// A queue or exchange exists with other settings. The text names it and the argument.
    #[error("{0}")]
    Conflict(String),
    /// A dedup store or an outbox failed.
    #[error("the {store} failed")]
    Store {
        /// Which store.
        store: &'static str,
        /// The store's own error.
        source: Cause,
    },
    /// A dead letter could not be sent back, and is still parked.
    #[error("a dead letter could not be replayed, and is still parked")]
    Replay(#[source] Box<crate::PublishError>),
    /// The embedded broker could not start, or stopped.
    #[error("the embedded broker failed")]
    Embedded(#[source] Cause),
    /// One of the bus's own tasks panicked, which is a bug in Ackord. Nothing accepted is lost; start a new bus.
    #[error("a task of the bus panicked: {0}")]
    Panicked(String),
    /// The bus has been closed.
    #[error("the bus is closed")]
    Closed,
}

impl Error {
    /// Wraps a store's own error.
    pub fn store(store: &'static str, source: impl Into<Cause>) -> Self {
        Self::Store { store, source: source.into() }
    }

    pub(crate) fn unreachable(address: &str, source: impl Into<Cause>) -> Self {
        Self::Unreachable { address: address.into(), source: source.into() }
    }

    pub(crate) fn refusal_code(&self) -> Option<u16> {
        if let Self::Refused { code, .. } = self { Some(*code) } else { None }
    }
}

/// An error and its causes on one line, leaving out a cause that its parent already quotes.
pub(crate) fn describe(error: &dyn std::error::Error) -> String {
    let causes = std::iter::successors(error.source(), |cause| cause.source()).map(ToString::to_string);
    causes.fold(error.to_string(), |text, cause| if text.contains(&cause) { text } else { format!("{text}: {cause}") })
}

/// Shortens an error text to a size that is safe in a header or a column.
pub(crate) fn abridge(text: &str) -> String {
    const LIMIT_BYTES: usize = 1024;
    let kept = text[..text.floor_char_boundary(LIMIT_BYTES)].replace('\0', " ");
    if text.len() > LIMIT_BYTES { kept + "…" } else { kept }
}

pub(crate) fn describe_panic(panic: &(dyn std::any::Any + Send)) -> &str {
    panic.downcast_ref::<&str>().copied().or(panic.downcast_ref::<String>().map(String::as_str)).unwrap_or("no message")
}
