//! The threads around the engine: one reactor that owns it, a log writer, a checkpoint writer, and HTTP.

mod http;
mod in_memory;
mod links;
mod mailbox;
mod passwords;
mod reactor;
mod sockets;
mod storage;
mod stream;

use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::sync::Arc;
use std::thread::JoinHandle;

use tokio::sync::watch;

pub use in_memory::spawn_in_memory;
pub use links::LinkRequest;
pub use mailbox::{Mailbox, Request};

use crate::link::Connector;
use crate::management::Ports;
use crate::store::{self, Folder, Report};
use crate::{Administrator, Config, Error, Tls};
use reactor::Reactor;

/// A running broker. It has its own threads, and needs no async runtime. Dropping it stops it.
pub struct Broker {
    amqp: Option<SocketAddr>,
    http: Option<http::Server>,
    mailbox: Arc<Mailbox>,
    reactor: Option<JoinHandle<Result<(), Error>>>,
    failure: watch::Receiver<Option<Error>>,
}

impl Broker {
    /// Locks and recovers the data folder, and opens the ports. It blocks until the broker serves.
    pub fn start(config: Config) -> Result<Self, Error> {
        config.validate()?;
        let administrator = config.administrator.as_ref().map(Administrator::account).transpose()?;
        let (tls, max_request_bytes) = (config.tls.as_ref().map(Tls::load).transpose()?, config.max_request_bytes);
        let folder = Arc::new(Folder::create(&config.data)?);
        let (amqp_listener, amqp) = config.amqp.map(listen).transpose()?.unzip();
        let http = config.http.map(listen).transpose()?;
        let amqp_listener = amqp_listener.map(|tcp| sockets::Listener::new(tcp, tls.clone()));
        let (reactor, mailbox) = Reactor::new(config, folder, amqp_listener)?;
        if let Some((name, password)) = administrator {
            // The reactor takes its requests before it reads from any socket.
            mailbox.post(Request::Manage(Box::new(move |engine| engine.appoint_administrator(&name, password))));
        }
        let serve = |(listener, http)| {
            let ports = Ports { amqp, http, tls: tls.is_some() };
            http::Server::start(listener, ports, tls, max_request_bytes, mailbox.clone())
        };
        let http = http.map(serve).transpose()?;
        let (report, failure) = watch::channel(None);
        let reactor = spawn("ackord-broker", move || {
            reactor.run().inspect_err(|error| {
                tracing::error!(error = error as &dyn std::error::Error, "the broker has stopped");
                report.send_replace(Some(error.clone()));
            })
        })?;
        Ok(Self { amqp, http, mailbox, reactor: Some(reactor), failure })
    }

    /// Where AMQP is served, if anywhere.
    pub fn amqp_address(&self) -> Option<SocketAddr> {
        self.amqp
    }

    /// Where HTTP is served, if anywhere.
    pub fn http_address(&self) -> Option<SocketAddr> {
        self.http.as_ref().map(|http| http.address)
    }

    /// A way to open links from this process.
    pub fn connector(&self) -> Connector {
        Connector { mailbox: self.mailbox.clone(), _owner: None }
    }

    /// Syncs, closes the clients, and frees the folder and the ports. It blocks until that is done.
    pub fn stop(mut self) -> Result<(), Error> {
        self.join()
    }

    /// Resolves if the broker stops by itself, as it does when a sync fails or it reads damaged data.
    pub async fn failed(&self) -> Error {
        let mut failure = self.failure.clone();
        let reported = failure.wait_for(Option::is_some).await;
        reported.ok().and_then(|failure| failure.clone()).unwrap_or(Error::Panicked)
    }

    fn join(&mut self) -> Result<(), Error> {
        self.http = None;
        self.mailbox.post(Request::Stop);
        self.reactor.take().map_or(Ok(()), |reactor| reactor.join().unwrap_or(Err(Error::Panicked)))
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        // The reactor has logged any error.
        let _ = self.join();
    }
}

/// Reads every message in a stopped broker's folder, and reports any damage. It changes nothing.
pub fn check(data: &Path) -> Result<Report, Error> {
    store::check(Arc::new(Folder::open(data)?))
}

/// Does as [`check`], and copies the topology and every sound message to `into`, which must be new or empty.
///
/// A message whose ack was in a damaged record comes back, and a damaged transaction may come back in part.
pub fn salvage(data: &Path, into: &Path) -> Result<Report, Error> {
    let (data, salt) = (Arc::new(Folder::open(data)?), getrandom::u32().map_err(Error::random)?);
    let is_new = !into.exists();
    let salvaged = store::salvage(data, Arc::new(Folder::create(into)?), Config::new(into).segment_bytes, salt);
    if salvaged.is_err() && is_new {
        // An empty folder would pass for a salvaged one. A broker refuses one with part of a copy, which stays.
        _ = std::fs::remove_dir(into);
    }
    salvaged
}

fn listen(address: SocketAddr) -> Result<(TcpListener, SocketAddr), Error> {
    let listen = || {
        let listener = TcpListener::bind(address)?;
        // After an outage every client comes back at once.
        rustix::net::listen(&listener, 4096)?;
        listener.set_nonblocking(true)?;
        listener.local_addr().map(|bound| (listener, bound))
    };
    listen().map_err(|source| Error::Listen { address, source: Arc::new(source) })
}

fn spawn<T: Send + 'static>(name: &str, work: impl FnOnce() -> T + Send + 'static) -> Result<JoinHandle<T>, Error> {
    std::thread::Builder::new().name(name.to_owned()).spawn(work).map_err(Error::system)
}
