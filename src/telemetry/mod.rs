//! Metrics, health and trace context.
//!
//! Metrics go to whichever [`metrics`] recorder is installed when a bus or a subscription starts, so install it first.
//! The crate is re-exported because a recorder serves only its own version, which is 0.25.

#[cfg(feature = "prometheus")]
mod exporter;
mod instruments;
#[cfg(feature = "opentelemetry")]
mod trace;

#[cfg(feature = "prometheus")]
pub(crate) use exporter::watch;
#[cfg(feature = "prometheus")]
pub use exporter::{Exporter, serve};
pub(crate) use instruments::{ConsumerMetrics, OutboxMetrics, PublisherMetrics, StoreMetrics};
pub use metrics;
#[cfg(feature = "opentelemetry")]
pub(crate) use trace::{carry_trace, continue_trace};

#[cfg(not(feature = "prometheus"))]
pub(crate) fn watch(_: &std::sync::Arc<crate::bus::Runtime>) {}

#[cfg(not(feature = "opentelemetry"))]
pub(crate) fn carry_trace(message: crate::Message) -> crate::Message {
    message
}

#[cfg(not(feature = "opentelemetry"))]
pub(crate) fn continue_trace(_: &tracing::Span, _: &crate::Message) {}
