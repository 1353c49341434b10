//! The HTTP port. It has a thread of its own, and asks the reactor for what it shows.

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::thread::JoinHandle;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use tokio::sync::oneshot;

use super::{Mailbox, Request, spawn};
use crate::Error;

/// Dropping it closes the port and its connections.
pub struct Server {
    pub address: SocketAddr,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Server {
    pub fn start(listener: TcpListener, address: SocketAddr, mailbox: Arc<Mailbox>) -> Result<Self, Error> {
        let ((stop, stopped), (started, outcome)) = (oneshot::channel(), std::sync::mpsc::channel());
        // A runtime may not be dropped inside the caller's, so it is made on its own thread.
        let thread = spawn("ackord-http", move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().and_then(|runtime| {
                let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
                let routes =
                    Router::new().route("/metrics", get(metrics)).with_state(mailbox).merge(crate::console::routes());
                runtime.spawn(axum::serve(listener, routes).into_future());
                Ok(runtime)
            });
            match runtime {
                Ok(runtime) => drop(started.send(Ok(())).map(|()| runtime.block_on(stopped))),
                Err(error) => drop(started.send(Err(Error::system(error)))),
            }
        })?;
        outcome.recv().unwrap_or(Err(Error::Panicked))?;
        Ok(Self { address, running: Some((stop, thread)) })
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

async fn metrics(State(mailbox): State<Arc<Mailbox>>) -> Result<impl IntoResponse, StatusCode> {
    let (reply, text) = oneshot::channel();
    mailbox.post(Request::Manage(Box::new(|engine| drop(reply.send(engine.metrics())))));
    let text = text.await.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)?;
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text))
}
