//! The two threads that write: one for the log, and one for checkpoints, so that no confirm waits for those.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Instant;

use super::{Mailbox, Request, spawn};
use crate::Error;
use crate::store::{Batch, Chore, Disk, Store, Writer};

/// The most batches under one sync, which keeps a write within the system's limit on parts.
const GROUP_BATCHES: usize = 256;

/// Dropping it waits for the work that was handed over.
pub struct Storage {
    senders: Option<(mpsc::Sender<Arc<Batch>>, mpsc::Sender<Chore>)>,
    threads: Vec<JoinHandle<()>>,
}

impl Storage {
    pub fn start(writer: Writer, disk: Arc<dyn Disk>, mailbox: &Arc<Mailbox>) -> Result<Self, Error> {
        let ((batches, unwritten), (chores, undone)) = (mpsc::channel(), mpsc::channel::<Chore>());
        let log = worker("ackord-log", mailbox, move |mailbox| write_log(writer, &unwritten, mailbox))?;
        let checkpoints = worker("ackord-checkpoint", mailbox, move |mailbox| {
            for chore in undone {
                chore.run(&*disk)?;
                mailbox.post(Request::ChoreDone);
            }
            Ok(())
        })?;
        Ok(Self { senders: Some((batches, chores)), threads: vec![log, checkpoints] })
    }

    /// Hands over the store's work. A thread that has failed drops it, having posted why.
    pub fn take_work(&self, store: &mut Store) {
        let (batches, chores) = self.senders.as_ref().expect("the threads run until the drop");
        while let Some(batch) = store.next_batch() {
            let _ = batches.send(batch);
        }
        if let Some(chore) = store.next_chore() {
            let _ = chores.send(chore);
        }
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        self.senders = None;
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

fn worker(
    name: &str,
    mailbox: &Arc<Mailbox>,
    work: impl FnOnce(&Mailbox) -> Result<(), Error> + Send + 'static,
) -> Result<JoinHandle<()>, Error> {
    let mailbox = mailbox.clone();
    spawn(name, move || {
        if let Err(error) = catch_unwind(AssertUnwindSafe(|| work(&mailbox))).unwrap_or(Err(Error::Panicked)) {
            mailbox.post(Request::Failed(error));
        }
    })
}

fn write_log(mut writer: Writer, unwritten: &mpsc::Receiver<Arc<Batch>>, mailbox: &Mailbox) -> Result<(), Error> {
    let mut group = Vec::new();
    while let Ok(first) = unwritten.recv() {
        group.push(first);
        loop {
            group.extend(unwritten.try_iter().take(GROUP_BATCHES));
            let Some(ticket) = group.last().map(|batch| batch.ticket) else { break };
            let started = Instant::now();
            writer.write(&group)?;
            group.clear();
            mailbox.post(Request::Synced(ticket, started.elapsed()));
        }
        writer.mark()?;
    }
    Ok(())
}
