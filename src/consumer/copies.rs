//! The messages that the consumer sends: retries, dead letters and replies.

use std::time::{Duration, SystemTime};

use bytes::Bytes;

use crate::Message;
use crate::message::{Parts, headers, unix_millis};

/// The delays that any other is made up of, so that a subscription has few retry queues.
const HOPS: [Duration; 6] = [hop(3_600_000), hop(600_000), hop(60_000), hop(10_000), hop(1000), hop(100)];
/// What fits in the usual frame of 128 KiB beside our own headers and a broker's.
const FOREIGN_HEADERS_BYTES: usize = 120 * 1024;

const fn hop(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// The retry queue to start a delay in, and what is left of it afterwards.
pub(super) fn first_hop(delay: Duration, schedule: &[Duration]) -> (Duration, Duration) {
    let shortest = HOPS[HOPS.len() - 1];
    let hop =
        if schedule.contains(&delay) { delay } else { HOPS.into_iter().find(|hop| *hop <= delay).unwrap_or(shortest) };
    (hop, delay.saturating_sub(hop))
}

/// The same message for one queue alone, without what a broker would act on again or what would pile up.
pub(crate) fn copy(message: &Message, queue: &str, keep_dead_headers: bool) -> Message {
    let (exchange, routing_key) = (message.exchange(), message.routing_key());
    message.clone().edit(|parts| {
        parts.retain_headers(|name| {
            let from_broker = ["x-death", "x-first-death-", "x-last-death-", "x-delivery-count", "x-acquired-count"];
            let from_parking =
                name == headers::ERROR || name == headers::ALLOW_REPEAT || name.starts_with("ackord-dead-");
            !matches!(name, "CC" | "BCC" | headers::ATTEMPTS | headers::DELAY)
                && !from_broker.iter().any(|prefix| name.starts_with(prefix))
                && (keep_dead_headers || !from_parking)
        });
        parts.set_text_header(headers::EXCHANGE, exchange);
        parts.set_text_header(headers::ROUTING_KEY, routing_key);
        (parts.exchange, parts.routing_key) = (Default::default(), queue.into());
        (parts.rare.user_id, parts.rare.expiration, parts.transient) = (None, None, false);
        parts.make_sendable();
        if !headers::encode(&parts.headers).is_ok_and(|table| table.len() <= FOREIGN_HEADERS_BYTES) {
            tracing::error!(
                id = message.id(),
                "a message's headers leave no room for Ackord's, and are left out of its copy"
            );
            parts.shed_foreign_headers();
        }
    })
}

pub(super) fn retry(message: &Message, queue: &str, attempts: u32, delay_left: Duration) -> Message {
    copy(message, queue, false).edit(|parts| {
        parts.set_number_header(headers::ATTEMPTS, attempts.into());
        if !delay_left.is_zero() {
            parts.set_number_header(headers::DELAY, delay_left.as_millis() as u64);
        }
    })
}

pub(super) struct Epitaph<'a> {
    pub source_queue: &'a str,
    pub reason: &'a str,
    pub attempts: u32,
    pub retention: Duration,
}

pub(super) fn dead_letter(message: &Message, queue: &str, epitaph: &Epitaph<'_>) -> Message {
    let now = SystemTime::now();
    copy(message, queue, false).edit(|parts| {
        parts.set_text_header(headers::ERROR, epitaph.reason);
        parts.set_text_header(headers::DEAD_QUEUE, epitaph.source_queue);
        parts.set_number_header(headers::DEAD_ATTEMPTS, epitaph.attempts.into());
        parts.set_number_header(headers::DEAD_AT, unix_millis(now));
        parts.set_number_header(headers::DEAD_FORGOTTEN_AT, unix_millis(now + epitaph.retention));
    })
}

/// Whether this is a dead letter so old that the store may have forgotten a success of another copy.
pub(crate) fn is_forgotten(message: &Message) -> bool {
    message.0.number_header(headers::DEAD_FORGOTTEN_AT).is_some_and(|time| time <= unix_millis(SystemTime::now()))
}

/// A requester that has gone away takes its queue with it, so a reply may be unroutable.
pub(super) fn reply(request: &Message, body: Bytes) -> Option<Message> {
    let mut parts = Parts {
        routing_key: request.0.rare.reply_to.clone()?,
        content_type: Some("application/json".into()),
        body,
        transient: true,
        may_be_unroutable: true,
        ..Parts::default()
    };
    parts.rare.correlation_id = request.0.rare.correlation_id.clone().or(request.0.id.clone());
    parts.make_sendable();
    Some(Message::from(parts).stamped())
}
