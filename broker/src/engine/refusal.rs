//! Protocol errors, with RabbitMQ's codes and wording, since clients read both.

use std::fmt::Display;

use amq_protocol::types::ShortString;

use super::{Engine, HostKey};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    ConnectionForced = 320,
    AccessRefused = 403,
    NotFound = 404,
    ResourceLocked = 405,
    PreconditionFailed = 406,
    FrameError = 501,
    CommandInvalid = 503,
    ChannelError = 504,
    UnexpectedFrame = 505,
    NotAllowed = 530,
    NotImplemented = 540,
}

impl Code {
    pub fn because(self, reason: impl Display) -> Refusal {
        let name = match self {
            Self::ConnectionForced => "CONNECTION_FORCED",
            Self::AccessRefused => "ACCESS_REFUSED",
            Self::NotFound => "NOT_FOUND",
            Self::ResourceLocked => "RESOURCE_LOCKED",
            Self::PreconditionFailed => "PRECONDITION_FAILED",
            Self::FrameError => "FRAME_ERROR",
            Self::CommandInvalid => "COMMAND_INVALID",
            Self::ChannelError => "CHANNEL_ERROR",
            Self::UnexpectedFrame => "UNEXPECTED_FRAME",
            Self::NotAllowed => "NOT_ALLOWED",
            Self::NotImplemented => "NOT_IMPLEMENTED",
        };
        Refusal { code: self, text: ShortString::truncated(format!("{name} - {reason}")) }
    }
}

#[derive(Clone, Debug)]
pub struct Refusal {
    pub code: Code,
    pub text: ShortString,
}

impl Refusal {
    /// Whether it ends the connection, and not only the channel.
    pub fn is_hard(&self) -> bool {
        !(400..500).contains(&(self.code as u16))
    }
}

/// The class and method that were refused.
pub type Culprit = (u16, u16);

impl Engine {
    /// Such as `queue 'orders' in vhost '/'`.
    pub(super) fn describe(&self, kind: &str, name: impl AsRef<[u8]>, host: HostKey) -> String {
        format!("{kind} '{}' in vhost '{}'", String::from_utf8_lossy(name.as_ref()), self.hosts[host].name)
    }
}

/// Refuses a redeclaration that differs from what exists.
pub fn inequivalent(argument: &str, resource: &str, received: impl Display, current: impl Display) -> Refusal {
    Code::PreconditionFailed
        .because(format!("inequivalent arg '{argument}' for {resource}: received {received} but current is {current}"))
}

/// Refuses the first of `flags`, each a name with the received and the current value, that differs.
pub fn check_flags(resource: &str, flags: &[(&str, bool, bool)]) -> Result<(), Refusal> {
    match flags.iter().find(|(_, received, current)| received != current) {
        Some((name, received, current)) => {
            Err(inequivalent(name, resource, format!("'{received}'"), format!("'{current}'")))
        }
        None => Ok(()),
    }
}
