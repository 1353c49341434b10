//! Whether anyone takes each queue's messages.

use super::Finding;
use crate::diagnosis::management::ListedQueue;
use crate::diagnosis::{Checked, backlog, describe_held, held_letters, subscriptions_among};
use crate::{Bus, QueueState};

/// Whether this is the subscription's queue, or one of its partitions, retry queues or dead letters.
pub(super) fn belongs_to(queue: &ListedQueue, subscription: &str) -> bool {
    let is_suffix =
        |rest: &str| matches!(rest, "" | ".dead") || rest.starts_with(".retry.") || rest.starts_with(".part.");
    queue.name.strip_prefix(subscription).is_some_and(is_suffix)
}

/// Messages a second into all subscriptions. An idle moment says nothing of the load, so it gives `None`.
pub(super) fn present_rate(queues: &[ListedQueue]) -> Option<f64> {
    let subscriptions = subscriptions_among(queues);
    let is_entrance = |queue: &&ListedQueue| {
        let name = queue.name.rsplit_once(".part.").map_or(&*queue.name, |(name, _)| name);
        subscriptions.binary_search_by(|subscription| subscription.as_str().cmp(name)).is_ok()
    };
    let rates =
        queues.iter().filter(is_entrance).filter_map(|queue| queue.message_stats["publish_details"]["rate"].as_f64());
    Some(rates.sum()).filter(|rate| *rate > 0.0)
}

/// Asks over AMQP, whose counts are not samples. Only the letters that a reader holds are taken from `listed`.
pub(super) async fn check_subscription(bus: &Bus, name: &str, listed: &[ListedQueue]) -> Vec<Finding> {
    let read = async { Checked::Ok((backlog(bus, name).await?, bus.queue(&format!("{name}.dead")).await?)) };
    let (QueueState { messages, consumers }, dead) = match read.await {
        Ok(states) => states,
        Err(gap) => return vec![Finding::problem("consumers", gap.to_string(), "check the name and the virtual host")],
    };
    let mut findings = vec![check_consumers(name, messages.into(), consumers.into())];
    let dead = dead.unwrap_or_default();
    let held = held_letters(listed, name).filter(|_| dead.consumers > 0);
    let unseen = (dead.consumers > 0).then(|| describe_held(name, held));
    match u64::from(dead.messages) + held.unwrap_or(0) {
        0 => findings.extend(unseen.map(|unseen| Finding::not_checked("dead letters", unseen))),
        letters => findings.push(Finding::warning(
            "dead letters",
            format!(
                "{name} has {letters} dead letter(s){}",
                unseen.map(|text| format!("; {text}")).unwrap_or_default()
            ),
            "see why with `ackord dead list --by-error`, mend the cause, and replay them",
        )),
    }
    findings
}

/// A queue that is not known as a subscription's, such as one that a publisher requires of a service not yet deployed.
pub(super) fn check_other(queue: &ListedQueue) -> Option<Finding> {
    let is_delay = !queue.arguments["x-message-ttl"].is_null() && !queue.arguments["x-dead-letter-exchange"].is_null();
    let counts = queue.messages_ready.zip(queue.consumers).filter(|(messages, _)| *messages > 0 && !is_delay);
    counts.map(|(messages, consumers)| check_consumers(&queue.name, messages, consumers))
}

fn check_consumers(name: &str, messages: u64, consumers: u64) -> Finding {
    let fix = "start or resume its service, and read its log if it runs; if it is retired, delete the queue";
    match (messages, consumers) {
        (0, 0) => Finding::warning("consumers", format!("{name} has no consumer"), fix),
        (_, 0) => {
            Finding::problem("consumers", format!("{name} has {messages} message(s) waiting and no consumer"), fix)
        }
        _ => Finding::ok("consumers", format!("{name} has {consumers} consumer(s) and {messages} message(s) waiting")),
    }
}
