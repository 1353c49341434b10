//! The HTTP port. It has a thread of its own, and asks the reactor for what it shows.

use std::net::SocketAddr;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustls::ServerConfig;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, oneshot};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use super::{Mailbox, spawn};
use crate::management::{self, Peer, Ports};
use crate::{Error, console};

/// More wait to be accepted, so that HTTP cannot use up the files that AMQP and the log need.
const MOST_CONNECTIONS: usize = 512;
/// How long a client has for the TLS handshake, and for the head of each request.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Dropping it closes the port and its connections.
pub struct Server {
    pub address: SocketAddr,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Server {
    pub fn start(
        listener: std::net::TcpListener,
        ports: Ports,
        tls: Option<Arc<ServerConfig>>,
        max_request_bytes: usize,
        mailbox: Arc<Mailbox>,
    ) -> Result<Self, Error> {
        let ((stop, stopped), (started, outcome)) = (oneshot::channel(), std::sync::mpsc::channel());
        // A runtime may not be dropped inside the caller's, so it is made on its own thread.
        let thread = spawn("ackord-http", move || {
            // The one blocking thread hashes new passwords and rehearses imports.
            let runtime = tokio::runtime::Builder::new_current_thread().max_blocking_threads(1).enable_all().build();
            let runtime = runtime.and_then(|runtime| {
                let context = runtime.enter();
                let routes = management::routes(mailbox, ports, max_request_bytes).merge(console::routes());
                runtime.spawn(accept(TcpListener::from_std(listener)?, tls.map(TlsAcceptor::from), routes));
                drop(context);
                Ok(runtime)
            });
            match runtime {
                Ok(runtime) => drop(started.send(Ok(())).map(|()| runtime.block_on(stopped))),
                Err(error) => drop(started.send(Err(Error::system(error)))),
            }
        })?;
        outcome.recv().unwrap_or(Err(Error::Panicked))?;
        Ok(Self { address: ports.http, running: Some((stop, thread)) })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

async fn accept(listener: TcpListener, tls: Option<TlsAcceptor>, routes: Router) {
    let places = Arc::new(Semaphore::new(MOST_CONNECTIONS));
    while let Ok(place) = places.clone().acquire_owned().await {
        let Ok((stream, peer)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let (tls, routes, _) = (tls.clone(), routes.clone(), stream.set_nodelay(true));
        tokio::spawn(async move {
            let _place = place;
            let Some(tls) = tls else { return serve(stream, Peer(peer), routes).await };
            if let Ok(Ok(stream)) = timeout(IDLE_TIMEOUT, tls.accept(stream)).await {
                serve(stream, Peer(peer), routes).await;
            }
        });
    }
}

async fn serve(stream: impl AsyncRead + AsyncWrite + Unpin, peer: Peer, routes: Router) {
    let routes = TowerToHyperService::new(routes);
    let service = service_fn(|mut request: hyper::Request<hyper::body::Incoming>| {
        request.extensions_mut().insert(peer);
        routes.call(request)
    });
    let mut protocol = http1::Builder::new();
    protocol.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT);
    // A client that goes away must not stop an import or a move halfway.
    let _ = protocol.half_close(true).serve_connection(TokioIo::new(stream), service).await;
}
