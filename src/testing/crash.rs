//! Crashes around a handler. The job is abandoned with its claim in place, which is all that a dead worker leaves.

use std::collections::HashSet;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::Poll;

use super::Fault;
use crate::consumer::delivery::Remedy;
use crate::consumer::handler::{self, Middleware};
use crate::{Delivery, Failure, Message, Next};

pub(super) fn middleware(fault: Fault) -> Option<Middleware> {
    let allowed_waits = match fault {
        Fault::CrashBeforeHandler => 0,
        Fault::CrashInHandler(wait) => wait,
        Fault::CrashAfterHandler => u32::MAX,
        Fault::Duplicate | Fault::Reorder(_) | Fault::CrashBeforeAck => return None,
    };
    let struck = Arc::new(Mutex::new(HashSet::new()));
    Some(handler::middleware(async move |delivery: Delivery<Message>, next: Next| {
        let strikes = || struck.lock().unwrap().insert(delivery.attempt.key.clone());
        let crash = || Err(Failure::new(Remedy::Abandon, "a simulated crash"));
        if allowed_waits == 0 && strikes() {
            return crash();
        }
        let (mut running, mut waits) = (pin!(next.run()), 0);
        poll_fn(|context| {
            let poll = running.as_mut().poll(context);
            waits += u32::from(poll.is_pending());
            let is_time = match &poll {
                Poll::Pending => waits == allowed_waits,
                Poll::Ready(result) => result.is_ok() && fault == Fault::CrashAfterHandler,
            };
            if is_time && strikes() { Poll::Ready(crash()) } else { poll }
        })
        .await
    }))
}
