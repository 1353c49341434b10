//! The one thread that owns the engine, and so needs no lock.

use std::io::ErrorKind;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant, SystemTime};

use mio::{Events, Poll, Token, Waker};

use super::links::Links;
use super::mailbox::Bell;
use super::sockets::{LISTENER, Listener, Sockets};
use super::storage::Storage;
use super::{Mailbox, Request, passwords};
use crate::engine::Engine;
use crate::store::{Disk, Folder, Store};
use crate::{Config, Error};

const WAKER: Token = Token(1);
/// Disk and memory are looked at this often while there is work or an alarm, and after this much is written.
const CHECK_MILLISECONDS: u64 = 200;
const CHECK_BYTES: u64 = 8 << 20;
/// The most requests between two looks at the sockets.
const REQUESTS_PER_TURN: usize = 64;

/// The time of day at the start, advanced by a clock that is never set.
struct Clock {
    started: Instant,
    since_1970: Duration,
}

impl Clock {
    fn now(&self) -> u64 {
        (self.since_1970 + self.started.elapsed()).as_millis() as u64
    }
}

/// The fields drop in this order, so the folder stays locked until nothing writes to it.
pub struct Reactor {
    requests: mpsc::Receiver<Request>,
    sockets: Sockets,
    links: Links,
    storage: Storage,
    engine: Engine,
    folder: Arc<Folder>,
    poll: Poll,
    mailbox: Arc<Mailbox>,
    clock: Clock,
    /// When the resources are next looked at: a time, and a count of bytes written.
    next_check: (u64, u64),
    min_free_disk_bytes: u64,
    alarmed: bool,
    stopping: bool,
}

impl Reactor {
    pub fn new(config: Config, folder: Arc<Folder>, listener: Option<Listener>) -> Result<(Self, Arc<Mailbox>), Error> {
        let random = || getrandom::u64().map_err(Error::random);
        let (store, writer) = Store::open(folder.clone(), config.segment_bytes, random()? as u32)?;
        let clock = Clock { started: Instant::now(), since_1970: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default() };
        let min_free_disk_bytes = config.min_free_disk_bytes;
        let engine = Engine::new(config, store, clock.now(), random()?)?;
        let poll = Poll::new().map_err(Error::system)?;
        let (mailbox, requests) =
            Mailbox::new(Bell::Reactor(Waker::new(poll.registry(), WAKER).map_err(Error::system)?));
        let reactor = Self {
            requests,
            sockets: poll
                .registry()
                .try_clone()
                .and_then(|registry| Sockets::new(registry, listener))
                .map_err(Error::system)?,
            links: Links::default(),
            storage: Storage::start(writer, folder.clone(), &mailbox)?,
            engine,
            folder,
            poll,
            mailbox: mailbox.clone(),
            clock,
            next_check: (0, 0),
            min_free_disk_bytes,
            alarmed: false,
            stopping: false,
        };
        Ok((reactor, mailbox))
    }

    pub fn run(mut self) -> Result<(), Error> {
        let mut events = Events::with_capacity(1024);
        while !self.stopping {
            let early = self.wait(&mut events)?;
            let now = self.clock.now();
            self.engine.set_time(now);
            self.check_resources(now)?;
            early.map_or(Ok(()), |request| self.on_request(request))?;
            for event in &events {
                match event.token() {
                    WAKER => {}
                    LISTENER => self.sockets.accept(&mut self.engine, now),
                    _ => self.sockets.on_event(&mut self.engine, event),
                }
            }
            if self.sockets.accept_deadline.is_some_and(|deadline| deadline <= now) {
                self.sockets.accept(&mut self.engine, now);
            }
            self.take_requests()?;
            self.flush();
            for _ in 0..self.sockets.waiting() {
                self.sockets.read_next(&mut self.engine);
            }
            passwords::check_next(&mut self.engine, &self.mailbox)?;
            self.engine.advance();
            self.hand_over()?;
        }
        self.shut_down()
    }

    /// Sleeps until there is something to do. A request that came just before the sleep is returned.
    fn wait(&mut self, events: &mut Events) -> Result<Option<Request>, Error> {
        let check = self.alarmed.then_some(self.next_check.0);
        let deadline = [self.engine.next_deadline(), self.sockets.accept_deadline, check].into_iter().flatten().min();
        let mut timeout = deadline.map(|deadline| Duration::from_millis(deadline.saturating_sub(self.clock.now())));
        self.mailbox.set_attended(false);
        let early = self.requests.try_recv().ok();
        if early.is_some() || self.sockets.waiting() > 0 || self.engine.has_dirty() {
            timeout = Some(Duration::ZERO);
        }
        let polled = self.poll.poll(events, timeout);
        self.mailbox.set_attended(true);
        match polled {
            Err(error) if error.kind() != ErrorKind::Interrupted => Err(Error::system(error)),
            _ => Ok(early),
        }
    }

    fn take_requests(&mut self) -> Result<(), Error> {
        for _ in 0..REQUESTS_PER_TURN {
            let Ok(request) = self.requests.try_recv() else { break };
            self.on_request(request)?;
        }
        Ok(())
    }

    fn on_request(&mut self, request: Request) -> Result<(), Error> {
        match request {
            Request::Synced(ticket, took) => {
                self.engine.count_sync(took);
                self.engine.mark_synced(ticket);
            }
            Request::ChoreDone => self.engine.store.finish_chore(),
            Request::Failed(error) => return Err(error),
            _ if self.stopping => {}
            Request::Link(request) => self.links.on_request(&mut self.engine, request),
            Request::Manage(work) => work(&mut self.engine),
            Request::Stop => self.stopping = true,
        }
        Ok(())
    }

    /// Gives the writers their work, and the clients their output.
    fn hand_over(&mut self) -> Result<(), Error> {
        if let Some(error) = self.engine.store.failure() {
            return Err(error.clone());
        }
        self.storage.take_work(&mut self.engine.store);
        self.flush();
        Ok(())
    }

    fn flush(&mut self) {
        while let Some(key) = self.engine.next_dirty() {
            self.sockets.flush(&mut self.engine, key);
            self.links.flush(&mut self.engine, key);
        }
    }

    fn check_resources(&mut self, now: u64) -> Result<(), Error> {
        let written = self.engine.store.appended_bytes();
        if now >= self.next_check.0 || written >= self.next_check.1 {
            self.next_check = (now + CHECK_MILLISECONDS, written + CHECK_BYTES);
            let disk: &dyn Disk = &*self.folder;
            let free = self.folder.free_bytes().map_err(|source| disk.failure("measure", "", source))?;
            self.folder.keep_reserve(free.saturating_sub(self.min_free_disk_bytes));
            self.alarmed = self.engine.check_resources(free).reason().is_some();
        }
        Ok(())
    }

    /// Clients get their last confirms, and the last checkpoint leaves nothing to replay.
    fn shut_down(mut self) -> Result<(), Error> {
        self.sockets.stop_listening();
        self.engine.shut_down();
        self.finish_disk_work()?;
        self.engine.store.start_checkpoint(self.clock.now(), true);
        self.finish_disk_work()
    }

    fn finish_disk_work(&mut self) -> Result<(), Error> {
        loop {
            self.hand_over()?;
            if !self.engine.store.is_writing() && !self.engine.store.is_checkpointing() {
                return Ok(());
            }
            let request = self.requests.recv().expect("the reactor holds a mailbox");
            self.on_request(request)?;
        }
    }
}
