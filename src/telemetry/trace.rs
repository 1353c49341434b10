//! W3C trace context in a message's headers. Being headers, it follows the message through outbox, retries and replay.

use std::collections::HashMap;

use opentelemetry::propagation::TextMapPropagator;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

use crate::Message;

const HEADERS: [&str; 2] = ["traceparent", "tracestate"];

/// Adds the current span's context, unless the message already has one.
pub(crate) fn carry_trace(message: Message) -> Message {
    let mut fields = HashMap::new();
    if message.0.text_header(HEADERS[0]).is_none() {
        TraceContextPropagator::new().inject_context(&Span::current().context(), &mut fields);
    }
    fields
        .into_iter()
        .filter(|(_, value)| !value.is_empty())
        .fold(message, |message, (name, value)| message.with_header(&name, value))
}

pub(crate) fn continue_trace(span: &Span, message: &Message) {
    let field = |name: &str| Some((name.to_owned(), message.0.text_header(name)?.to_owned()));
    let fields: HashMap<_, _> = HEADERS.into_iter().filter_map(field).collect();
    if !fields.is_empty() {
        // It fails only where there is no OpenTelemetry layer to tell.
        _ = span.set_parent(TraceContextPropagator::new().extract(&fields));
    }
}
