//! `/metrics`, `/live` and `/ready` for a service that has no server of its own for them.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use axum::Router;
use axum::http::{StatusCode, header};
use axum::routing::get;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tokio::net::{TcpListener, ToSocketAddrs};

use crate::Error;
use crate::bus::Runtime;

const BUCKET_SECONDS: [f64; 14] =
    [0.0002, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 60.0, 300.0, 3600.0];
/// Samples pile up until they are folded into their buckets.
const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);

static BUSES: Mutex<Vec<Weak<Runtime>>> = Mutex::new(Vec::new());

pub(crate) fn watch(bus: &Arc<Runtime>) {
    let mut buses = BUSES.lock().unwrap();
    buses.retain(|bus| bus.strong_count() > 0);
    buses.push(Arc::downgrade(bus));
}

fn buses() -> Vec<Arc<Runtime>> {
    BUSES.lock().unwrap().iter().filter_map(Weak::upgrade).collect()
}

fn is_live() -> bool {
    buses().iter().all(|bus| bus.stopping.is_cancelled() || !bus.panic.initialized())
}

fn answer(holds: bool, what: &str) -> (StatusCode, String) {
    if holds {
        (StatusCode::OK, format!("{what}\n"))
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, format!("not {what}\n"))
    }
}

fn is_ready() -> bool {
    let buses = buses();
    let mut running = buses.iter().filter(|bus| !bus.stopping.is_cancelled()).peekable();
    running.peek().is_some() && running.all(|bus| bus.is_ready())
}

/// The process's Prometheus recorder.
#[derive(Clone)]
pub struct Exporter(PrometheusHandle);

impl Exporter {
    /// Installs the recorder, or finds the one that an earlier call installed. Call it before starting a bus.
    pub fn install() -> Result<Self, Error> {
        static INSTALLED: OnceLock<Option<PrometheusHandle>> = OnceLock::new();
        let handle = INSTALLED.get_or_init(|| {
            let handle = PrometheusBuilder::new().set_buckets(&BUCKET_SECONDS).ok()?.install_recorder().ok()?;
            let upkeep = handle.clone();
            std::thread::spawn(move || {
                loop {
                    std::thread::sleep(UPKEEP_INTERVAL);
                    upkeep.run_upkeep();
                }
            });
            Some(handle)
        });
        let taken =
            || Error::Config("the application has its own metrics recorder, and Ackord's metrics go there".into());
        handle.clone().map(Self).ok_or_else(taken)
    }

    /// The metrics, in Prometheus's text format.
    pub fn render(&self) -> String {
        self.0.render()
    }
}

/// Installs the [`Exporter`] and serves it in the background. Call it before starting a bus. Returns the address.
///
/// `/live` answers 200 unless a task of a running bus has panicked. `/ready` answers 200 while the process has a bus
/// and every bus [is ready](crate::Bus::is_ready). Otherwise they answer 503.
pub async fn serve(address: impl ToSocketAddrs) -> Result<SocketAddr, Error> {
    let exporter = Exporter::install()?;
    let cannot_listen = |error| Error::Config(format!("cannot listen for metrics: {error}"));
    let listener = TcpListener::bind(address).await.map_err(cannot_listen)?;
    let address = listener.local_addr().map_err(cannot_listen)?;
    let routes = Router::new()
        .route(
            "/metrics",
            get(async move || ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], exporter.render())),
        )
        .route("/live", get(async || answer(is_live(), "live")))
        .route("/ready", get(async || answer(is_ready(), "ready")));
    tokio::spawn(axum::serve(listener, routes).into_future());
    Ok(address)
}
