//! Slow password hashes run beside the reactor, and at most one at a time.

use std::sync::Arc;

use super::{Mailbox, Request, spawn};
use crate::Error;
use crate::engine::Engine;

/// Starts the engine's next check, if it has one. A thread costs next to nothing beside the hash.
pub fn check_next(engine: &mut Engine, mailbox: &Arc<Mailbox>) -> Result<(), Error> {
    let Some(check) = engine.next_password_check() else { return Ok(()) };
    let mailbox = mailbox.clone();
    spawn("ackord-password", move || {
        let right = check.run();
        mailbox.post(Request::Manage(Box::new(move |engine| engine.finish_password_check(right))));
    })
    .map(drop)
}
