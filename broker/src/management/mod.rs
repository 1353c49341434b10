//! The HTTP API, with RabbitMQ's paths, JSON and status codes.
//!
//! It runs on the HTTP thread. A handler sends the engine's thread a short job that copies or changes what is
//! needed, and does all parsing, sorting and writing of JSON itself.

mod bindings;
mod call;
mod connections;
mod definitions;
mod exchanges;
mod failure;
mod fields;
mod form;
mod health;
mod hosts;
mod import;
mod listing;
mod messages;
mod overview;
mod policies;
mod prometheus;
mod queues;
mod rates;
mod routes;
mod sessions;
mod sites;
mod users;

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use axum::Router;
use tokio::sync::oneshot;

use crate::engine::Engine;
use crate::server::{Mailbox, Request};
use failure::Failure;

/// The release of RabbitMQ whose API this is. Tools choose what to send by it.
const RABBITMQ_VERSION: &str = "4.2.5";
const NODE: &str = "ackord@localhost";

type Reply = Result<axum::response::Response, Failure>;

/// Where the broker listens.
#[derive(Clone, Copy)]
pub struct Ports {
    pub amqp: Option<SocketAddr>,
    pub http: SocketAddr,
    pub tls: bool,
}

/// The address that a request came from, as an extension of the request.
#[derive(Clone, Copy)]
pub struct Peer(pub SocketAddr);

struct Api {
    mailbox: Arc<Mailbox>,
    ports: Ports,
    max_request_bytes: usize,
    started: Instant,
    sessions: Mutex<sessions::Sessions>,
    meters: Mutex<rates::Meters>,
}

impl Api {
    /// Runs a job on the engine's thread. No message moves meanwhile.
    async fn ask<T: Send + 'static>(&self, job: impl FnOnce(&mut Engine) -> T + Send + 'static) -> Result<T, Failure> {
        let (reply, answer) = oneshot::channel();
        self.mailbox.post(Request::Manage(Box::new(move |engine| drop(reply.send(job(engine))))));
        Ok(answer.await?)
    }
}

/// Serves `/api` and `/metrics`. It starts to take samples on the current runtime.
pub fn routes(mailbox: Arc<Mailbox>, ports: Ports, max_request_bytes: usize) -> Router {
    let (sessions, meters) = Default::default();
    let api = Arc::new(Api { mailbox, ports, max_request_bytes, started: Instant::now(), sessions, meters });
    tokio::spawn(rates::take_samples(api.clone()));
    routes::all(api)
}
