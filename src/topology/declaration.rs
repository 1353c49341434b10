//! One thing to declare, and declaring a list of them.

use amq_protocol::types::FieldTable;

use super::ExchangeKind;
use crate::Error;
use crate::link::{Channel, Link, NOT_FOUND, PRECONDITION_FAILED};
use crate::message::{check_short_text, headers};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Declaration {
    Exchange {
        name: String,
        kind: ExchangeKind,
        arguments: FieldTable,
    },
    Queue {
        name: String,
        arguments: FieldTable,
    },
    /// Only checks that the queue is there.
    ExistingQueue {
        name: String,
    },
    /// Lasts as long as the channel that declares it.
    PrivateQueue {
        name: String,
    },
    Binding {
        exchange: String,
        key: String,
        target: String,
        to_exchange: bool,
        arguments: FieldTable,
    },
}

impl Declaration {
    pub fn name(&self) -> &str {
        match self {
            Self::Exchange { name, .. }
            | Self::Queue { name, .. }
            | Self::ExistingQueue { name }
            | Self::PrivateQueue { name }
            | Self::Binding { target: name, .. } => name,
        }
    }

    pub fn validate(&self) -> Result<(), Error> {
        if self.name().is_empty() {
            return Err(Error::Config("a queue or exchange needs a name".into()));
        }
        check_short_text("queue or exchange name", self.name()).map_err(Error::Config)?;
        if let Self::Binding { exchange, key, .. } = self {
            check_short_text("exchange name", exchange)
                .and(check_short_text("binding key", key))
                .map_err(Error::Config)?;
        }
        Ok(())
    }

    fn explain(&self, error: Error) -> Error {
        match (self, error) {
            (Self::Queue { name, .. }, Error::Refused { code: PRECONDITION_FAILED, reason }) => {
                Error::Conflict(format!(
                    "queue {name} cannot be declared: {reason}; to use a queue as it is, set the `existing_queue` option"
                ))
            }
            (Self::Exchange { name, .. }, Error::Refused { code: PRECONDITION_FAILED, reason }) => {
                Error::Conflict(format!("exchange {name} cannot be declared: {reason}"))
            }
            (_, error) => error,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum OnConflict {
    Fail,
    /// After a reconnect nobody is there to take the error, and one queue must not stop every other message.
    LogAndGoOn,
}

/// Opens a channel and declares each item on it. A refusal closes a channel, so it may take several.
pub(crate) async fn declare_all(
    link: &dyn Link,
    purpose: &str,
    declarations: &[Declaration],
    on_conflict: OnConflict,
) -> Result<Box<dyn Channel>, Error> {
    let mut channel = link.open(purpose).await?;
    let mut left_out = Vec::new();
    for declaration in declarations {
        // Bindings from an exchange that differs from ours could send one message to two partitions.
        if let Declaration::Binding { exchange, arguments, .. } = declaration
            && arguments.contains_key(headers::SLOT)
            && left_out.contains(&exchange)
        {
            continue;
        }
        let mut declared = channel.declare(declaration).await;
        if let (Declaration::Binding { exchange, .. }, Err(Error::Refused { code: NOT_FOUND, reason })) =
            (declaration, &declared)
            && reason.contains(&format!("no exchange '{exchange}'"))
        {
            channel = link.open(purpose).await?;
            let missing = Declaration::Exchange {
                name: exchange.clone(),
                kind: ExchangeKind::Topic,
                arguments: FieldTable::default(),
            };
            declared = async { channel.declare(&missing).await.and(channel.declare(declaration).await) }.await;
        }
        match declared {
            Ok(_) => {}
            Err(error @ Error::Refused { .. }) if on_conflict == OnConflict::LogAndGoOn => {
                tracing::error!(error = %declaration.explain(error), "part of the topology could not be restored");
                if let Declaration::Exchange { name, .. } = declaration {
                    left_out.push(name);
                }
                channel = link.open(purpose).await?;
            }
            Err(error) => return Err(declaration.explain(error)),
        }
    }
    Ok(channel)
}
