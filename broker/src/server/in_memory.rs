//! The engine as a task on the caller's runtime and clock, with no thread and no file.

use std::sync::{Arc, mpsc};
use std::time::{Duration, SystemTime};

use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::links::Links;
use super::mailbox::Bell;
use super::{Mailbox, Request};
use crate::engine::Engine;
use crate::store::{MemoryDisk, Store};
use crate::{Config, Error};

pub fn spawn_in_memory() -> Arc<Mailbox> {
    let bell = Arc::new(Notify::new());
    let (mailbox, requests) = Mailbox::new(Bell::Task(bell.clone()));
    tokio::spawn(async move { run(requests, &bell).await.expect("memory does not fail as a disk does") });
    mailbox
}

/// It ends at `Request::Stop`.
async fn run(requests: mpsc::Receiver<Request>, bell: &Notify) -> Result<(), Error> {
    let (disk, config) = (Arc::new(MemoryDisk::default()), Config::new(""));
    let (store, mut writer) = Store::open(disk.clone(), 1 << 20, 0)?;
    let (started, first_moment) =
        (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64);
    let (mut engine, mut links) = (Engine::new(config, store, first_moment, first_moment)?, Links::default());
    loop {
        engine.set_time(first_moment + started.elapsed().as_millis() as u64);
        while let Ok(request) = requests.try_recv() {
            match request {
                Request::Link(request) => links.on_request(&mut engine, request),
                _ => return Ok(()),
            }
        }
        engine.advance();
        loop {
            engine.store.write_batches(&mut writer)?;
            engine.mark_synced(engine.store.synced());
            if let Some(chore) = engine.store.next_chore() {
                chore.run(&*disk)?;
                engine.store.finish_chore();
            }
            let Some(key) = engine.next_dirty() else { break };
            links.flush(&mut engine, key);
        }
        match engine.next_deadline().map(|at| started + Duration::from_millis(at.saturating_sub(first_moment))) {
            Some(deadline) if deadline <= Instant::now() => tokio::task::yield_now().await,
            Some(deadline) => timeout_at(deadline, bell.notified()).await.unwrap_or_default(),
            None => bell.notified().await,
        }
    }
}
