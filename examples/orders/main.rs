//! An order service: an HTTP endpoint, and subscribers for billing, stock, mail and the payment timeout.
//!
//! ```text
//! POST /orders ─┬─▶ OrderPlaced ─┬─▶ billing ─▶ OrderPaid ─▶ mail
//!               │                └─▶ stock
//!               └─▶ PaymentDue, later ─▶ payment-timeout ─▶ OrderCancelled ─▶ stock, mail
//! ```
//!
//! The subscribers share a process here, and could each have their own. `deploy/compose.yaml` runs it with its servers.

mod api;
mod billing;
mod events;
mod mail;
mod provider;
mod stock;
mod timeout;

use std::io::IsTerminal;
use std::time::Duration;

use ackord::sqlx::postgres::PgPoolOptions;
use ackord::sqlx::{self, PgPool};
use ackord::{Bus, Topology};
use clap::Parser;
use tokio::net::TcpListener;

#[derive(Parser)]
struct Settings {
    /// The broker
    #[arg(long, env = "ACKORD_BROKER", hide_env_values = true)]
    broker: String,
    /// Redis
    #[arg(long, env = "ACKORD_DEDUP", hide_env_values = true)]
    dedup: String,
    /// PostgreSQL, for the shop's tables and the outbox
    #[arg(long, env = "ACKORD_OUTBOX", hide_env_values = true)]
    database: String,
    /// Where to take orders
    #[arg(long, default_value = "127.0.0.1:8080")]
    listen: String,
    /// Where to serve /metrics, /live and /ready
    #[arg(long, default_value = "127.0.0.1:9464")]
    metrics: String,
    /// How long an order may stay unpaid
    #[arg(long, default_value = "30m", value_parser = humantime::parse_duration)]
    payment_timeout: Duration,
}

/// What the endpoint and the subscribers share. Clones are cheap.
#[derive(Clone)]
struct Shop {
    bus: Bus,
    database: PgPool,
    payment_timeout: Duration,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let settings = Settings::parse();
    tracing_subscriber::fmt()
        .with_env_filter("info,lapin=off,sqlx=warn")
        .with_ansi(std::io::stdout().is_terminal())
        .init();
    let signal = ackord::shutdown_signal();
    ackord::telemetry::serve(&settings.metrics).await?;

    let database = PgPoolOptions::new().max_connections(20).connect(&settings.database).await?;
    sqlx::raw_sql(include_str!("schema.sql")).execute(&database).await?;

    // Declared before anything is sent, so that a subscriber that starts late misses nothing.
    let subscriptions = [billing::subscription(), stock::subscription(), mail::subscription(), timeout::subscription()];
    let topology = subscriptions.into_iter().fold(Topology::new(), Topology::subscription);
    let bus = Bus::connect(&settings.broker).dedup(&settings.dedup).outbox(database.clone()).topology(topology).await?;

    let shop = Shop { bus: bus.clone(), database, payment_timeout: settings.payment_timeout };
    billing::start(shop.clone()).await?;
    stock::start(&shop).await?;
    mail::start(&shop).await?;
    timeout::start(&shop).await?;

    let listener = TcpListener::bind(&settings.listen).await?;
    tracing::info!("taking orders at http://{}", listener.local_addr()?);
    // The endpoint finishes its requests first, and then the bus its handlers.
    axum::serve(listener, api::routes(shop)).with_graceful_shutdown(signal).await?;
    Ok(bus.close().await?)
}
