//! The arguments and policies under which a broker drops a queue's messages.

use super::Finding;
use crate::diagnosis::management::ListedQueue;

const CHECK: &str = "queue limits";
/// What a quorum queue has when it is given none.
const DEFAULT_DELIVERY_LIMIT: i64 = 20;

pub(super) fn check(queues: &[ListedQueue], is_rabbitmq: bool) -> Vec<Finding> {
    let findings: Vec<_> = queues.iter().flat_map(|queue| check_queue(queue, is_rabbitmq)).collect();
    match findings.is_empty() {
        true => vec![Finding::ok(CHECK, format!("none of {} queue(s) can drop a message", queues.len()))],
        false => findings,
    }
}

fn check_queue(queue: &ListedQueue, is_rabbitmq: bool) -> Vec<Finding> {
    let (name, is_quorum) = (&queue.name, queue.kind == "quorum");
    let both = |key: &str| [&queue.arguments[format!("x-{key}")], &queue.effective_policy_definition[key]];
    // Of two limits the lower holds, and a negative one is none.
    let limit = |key| both(key).into_iter().filter_map(|value| value.as_i64()).filter(|limit| *limit >= 0).min();
    let text = |key| both(key).into_iter().find_map(|value| value.as_str());
    // Of two texts the argument holds, but for a quorum queue's overflow.
    let overflow = both("overflow")[1].as_str().filter(|_| is_quorum).or(text("overflow"));
    let refuses = overflow.is_some_and(|overflow| overflow.starts_with("reject-publish"));
    let delivery_limit = match both("delivery-limit").iter().all(|value| value.is_null()) {
        true => Some(DEFAULT_DELIVERY_LIMIT),
        false => limit("delivery-limit").filter(|limit| *limit < i32::MAX.into()),
    };

    let mut drops = Vec::new();
    if let Some(millis) = limit("message-ttl") {
        drops.push((format!("after {millis} ms"), "remove message-ttl from its arguments or policy"));
    }
    for key in ["max-length", "max-length-bytes"] {
        if let Some(most) = limit(key).filter(|_| !refuses) {
            drops.push((format!("past its {key} of {most}"), "set its overflow to reject-publish"));
        }
    }
    if let Some(most) = delivery_limit.filter(|_| is_quorum) {
        drops.push((
            format!("after {most} redeliveries"),
            "set its delivery-limit to 2147483647, in argument and policy",
        ));
    }

    let mut findings = Vec::new();
    let is_at_least_once = is_quorum && refuses && text("dead-letter-strategy") == Some("at-least-once");
    if text("dead-letter-exchange").is_none() {
        let dropped = |(when, fix)| Finding::problem(CHECK, format!("{name} drops messages {when}"), fix);
        findings.extend(drops.into_iter().map(dropped));
    } else if !drops.is_empty() && !is_at_least_once {
        findings.push(Finding::warning(
            CHECK,
            format!("{name} dead-letters at most once, so a message is lost if no queue takes it"),
            "use a quorum queue with dead-letter-strategy at-least-once and overflow reject-publish",
        ));
    }
    if let Some(millis) = limit("expires") {
        let text = format!("{name} is deleted with its messages after {millis} ms without a consumer");
        findings.push(Finding::problem(CHECK, text, "remove expires from its arguments or policy"));
    }
    let redeclare = "drain it, and declare it again as a durable quorum queue";
    if !queue.durable || queue.auto_delete {
        let when = if queue.durable { "when its last consumer leaves" } else { "when the broker restarts" };
        findings.push(Finding::problem(CHECK, format!("{name} is deleted with its messages {when}"), redeclare));
    } else if is_rabbitmq && queue.kind == "classic" {
        let text = format!("{name} is a classic queue, for which RabbitMQ confirms before it syncs");
        findings.push(Finding::warning(CHECK, text, redeclare));
    }
    findings
}
