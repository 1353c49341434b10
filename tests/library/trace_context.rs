//! W3C trace context, from the publisher's span to the handler's.

use std::sync::{Arc, Mutex};

use ackord::testing::Sandbox;
use ackord::{Bytes, Delivery, Message};
use opentelemetry::trace::{TraceContextExt, TracerProvider};
use tracing::{Instrument, Span};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::layer::SubscriberExt;

use crate::world::ms;

#[tokio::test(start_paused = true)]
async fn a_trace_follows_its_message_through_outbox_retry_and_replay() {
    // With only one dispatcher, tracing lets whichever thread reaches a span first decide that nobody wants it.
    let _second = tracing::Dispatch::new(tracing_subscriber::registry());
    let tracer = opentelemetry_sdk::trace::SdkTracerProvider::builder().build().tracer("test");
    let _scope = tracing::subscriber::set_default(
        tracing_subscriber::registry().with(tracing_opentelemetry::layer().with_tracer(tracer)),
    );
    let trace_of = |span: &Span| span.context().span().span_context().trace_id();

    let (sandbox, traces) = (Sandbox::new(), Arc::new(Mutex::new(Vec::new())));
    let (bus, seen) = (sandbox.bus().await.unwrap(), traces.clone());
    let handler = async move |_: Delivery<Bytes>| {
        seen.lock().unwrap().push(trace_of(&Span::current()));
        Err("always".into())
    };
    bus.subscribe("q").retry([ms(1000)]).handle(handler).await.unwrap();
    let checkout = tracing::info_span!("checkout");
    bus.publish(Message::to_queue("q", "").with_delay(ms(1000))).instrument(checkout.clone()).await.unwrap();
    sandbox.settle().await;

    let mut letters = bus.dead_letters("q").await.unwrap();
    let letter = letters.next().await.unwrap().unwrap();
    assert!(
        letter
            .message()
            .header("traceparent")
            .unwrap()
            .as_str()
            .unwrap()
            .starts_with(&format!("00-{}-", trace_of(&checkout)))
    );
    letters.replay(letter).await.unwrap();
    letters.close().await.unwrap();
    sandbox.settle().await;
    assert_eq!(*traces.lock().unwrap(), [trace_of(&checkout); 4]);
}
