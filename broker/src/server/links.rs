//! The driver of in-process links.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use foldhash::HashMap;
use slotmap::SecondaryMap;
use tokio::sync::mpsc::UnboundedSender;

use crate::engine::{ConnectionKey, Engine};
use crate::link::{Command, Parcel, Shared};

pub enum LinkRequest {
    Open(Arc<Shared>, UnboundedSender<Parcel>),
    Commands(u64, Vec<Command>),
    /// A link that was full has been read.
    Read(u64),
    Close(u64),
}

struct Link {
    shared: Arc<Shared>,
    parcels: UnboundedSender<Parcel>,
    /// Commands that the engine cannot take yet.
    waiting: VecDeque<Command>,
    /// The sender is gone.
    lost: bool,
}

#[derive(Default)]
pub struct Links {
    links: SecondaryMap<ConnectionKey, Link>,
    keys: HashMap<u64, ConnectionKey>,
}

impl Links {
    pub fn on_request(&mut self, engine: &mut Engine, request: LinkRequest) {
        let (id, commands, lost) = match request {
            LinkRequest::Open(shared, parcels) => {
                let key = engine.open_link();
                self.keys.insert(shared.id, key);
                self.links.insert(key, Link { shared, parcels, waiting: VecDeque::new(), lost: false });
                return;
            }
            LinkRequest::Commands(id, commands) => (id, commands, false),
            LinkRequest::Read(id) => (id, Vec::new(), false),
            LinkRequest::Close(id) => (id, Vec::new(), true),
        };
        let Some(&key) = self.keys.get(&id) else { return };
        let link = &mut self.links[key];
        link.lost |= lost;
        if link.waiting.is_empty() {
            link.waiting = commands.into();
        } else {
            link.waiting.extend(commands);
        }
        self.flush(engine, key);
    }

    /// Sends a link its events, and applies the commands that waited. Other connections are ignored.
    pub fn flush(&mut self, engine: &mut Engine, key: ConnectionKey) {
        let Some(link) = self.links.get(key) else { return };
        let (events, bytes) = engine.take_events(key);
        let unread = link.shared.unread_bytes.fetch_add(bytes, Ordering::AcqRel) + bytes;
        if !events.is_empty() {
            // With no receiver the events are dropped, and still count as unread, so deliveries stop.
            let _ = link.parcels.send((events, bytes));
        }
        engine.set_unread(key, unread);
        self.apply(engine, key);
    }

    fn apply(&mut self, engine: &mut Engine, key: ConnectionKey) {
        let link = &mut self.links[key];
        if let Some(refused) =
            std::iter::from_fn(|| link.waiting.pop_front()).find_map(|command| engine.command(key, command))
        {
            link.waiting.push_front(refused);
        }
        // A lost link does not wait out an alarm: its publishes were never confirmed, and its deliveries are needed.
        let is_done = link.waiting.is_empty() || !engine.waits_for_writer(key);
        if engine.has_ended(key) || (link.lost && is_done) {
            self.keys.remove(&link.shared.id);
            self.links.remove(key);
            engine.disconnect(key);
        }
    }
}
