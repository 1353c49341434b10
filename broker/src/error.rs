//! Why a broker could not start, or had to stop.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::{fmt, io};

/// Why a broker could not start, or had to stop.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is wrong.
    #[error("invalid configuration: {0}")]
    Config(String),
    /// A file could not be read, written or synced. Nothing that depended on it was confirmed.
    #[error("cannot {action} {}", path.display())]
    File {
        /// What was being done.
        action: &'static str,
        /// The file or folder.
        path: PathBuf,
        /// What the system said.
        source: Arc<io::Error>,
    },
    /// A port could not be opened.
    #[error("cannot listen on {address}")]
    Listen {
        /// The address asked for.
        address: SocketAddr,
        /// What the system said.
        source: Arc<io::Error>,
    },
    /// The system refused a thread, a poller or random numbers.
    #[error("the system refused a resource that the broker needs")]
    System(#[source] Arc<io::Error>),
    /// Another broker holds the data folder.
    #[error("{} is in use by another broker; stop it, or choose another folder", .0.display())]
    Locked(PathBuf),
    /// A later release wrote the data folder.
    #[error("{} has format version {found}, newer than version {supported} of this release; upgrade Ackord", path.display())]
    NewerFormat {
        /// The file that says so.
        path: PathBuf,
        /// Its version.
        found: u32,
        /// The newest version that this release reads.
        supported: u32,
    },
    /// Synced data is not what was written.
    #[error("{0}; restore a backup, or salvage the rest with `ackord broker check --salvage NEW_FOLDER`")]
    Damaged(Damage),
    /// A check or a salvage met damage that it cannot work around.
    #[error("{0}; nothing can be salvaged, so restore a backup")]
    Unsalvageable(Damage),
    /// A thread of the broker panicked.
    #[error("the broker stopped on an internal error")]
    Panicked,
}

impl Error {
    pub(crate) fn system(source: impl Into<io::Error>) -> Self {
        Self::System(Arc::new(source.into()))
    }

    pub(crate) fn random(error: getrandom::Error) -> Self {
        Self::system(io::Error::other(error.to_string()))
    }
}

/// A place where synced data is not what was written.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Damage {
    /// The damaged file.
    pub path: PathBuf,
    /// Where the damaged record starts.
    pub offset: u64,
    /// What is wrong there.
    pub problem: &'static str,
}

impl fmt::Display for Damage {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} is damaged at offset {}: {}", self.path.display(), self.offset, self.problem)
    }
}
