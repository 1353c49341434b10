//! The TCP driver. All sockets share one read buffer, so an idle connection holds none.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::sync::Arc;

use mio::net::TcpListener;
use mio::{Interest, Registry, Token};
use rustls::ServerConfig;
use slotmap::{Key, KeyData, SecondaryMap};

use super::stream::Stream;
use crate::engine::{ConnectionKey, Engine};

/// No connection has this token, since the versions in keys start at 1.
pub const LISTENER: Token = Token(0);
/// What one socket may bring in before the next has its turn.
const READ_BYTES: usize = 256 << 10;
/// The wait after a failed accept, which mostly means that the process is out of file descriptors.
const ACCEPT_PAUSE_MILLISECONDS: u64 = 100;

pub struct Listener {
    tcp: TcpListener,
    tls: Option<Arc<ServerConfig>>,
}

impl Listener {
    pub fn new(tcp: std::net::TcpListener, tls: Option<Arc<ServerConfig>>) -> Self {
        Self { tcp: TcpListener::from_std(tcp), tls }
    }
}

struct Socket {
    stream: Stream,
    /// What was read and not yet taken by the engine.
    leftover: Vec<u8>,
    /// The system or `leftover` may hold more for the engine.
    readable: bool,
    /// The peer has closed, so reading goes on to the end, which brings no further event.
    closed: bool,
    queued: bool,
}

pub struct Sockets {
    registry: Registry,
    listener: Option<Listener>,
    /// When to try accepting again.
    pub accept_deadline: Option<u64>,
    sockets: SecondaryMap<ConnectionKey, Socket>,
    /// The sockets to read from, in turn.
    queue: VecDeque<ConnectionKey>,
    buffer: Vec<u8>,
}

impl Sockets {
    pub fn new(registry: Registry, mut listener: Option<Listener>) -> io::Result<Self> {
        if let Some(listener) = &mut listener {
            registry.register(&mut listener.tcp, LISTENER, Interest::READABLE)?;
        }
        let (sockets, queue, buffer) = Default::default();
        Ok(Self { registry, listener, accept_deadline: None, sockets, queue, buffer })
    }

    pub fn stop_listening(&mut self) {
        self.listener = None;
    }

    pub fn accept(&mut self, engine: &mut Engine, now: u64) {
        self.accept_deadline = None;
        while let Some(listener) = &self.listener {
            let (tcp, peer) = match listener.tcp.accept() {
                Ok(accepted) => accepted,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    self.accept_deadline = Some(now + ACCEPT_PAUSE_MILLISECONDS);
                    return;
                }
            };
            let key = engine.accept(peer);
            let (token, interests) = (Token(key.data().as_ffi() as usize), Interest::READABLE | Interest::WRITABLE);
            let register =
                |mut stream: Stream| self.registry.register(&mut stream.tcp, token, interests).map(|()| stream);
            match Stream::new(tcp, listener.tls.as_ref()).and_then(register) {
                Ok(stream) => {
                    let socket = Socket { stream, leftover: Vec::new(), readable: false, closed: false, queued: false };
                    self.sockets.insert(key, socket);
                }
                Err(_) => engine.disconnect(key),
            }
        }
    }

    pub fn on_event(&mut self, engine: &mut Engine, event: &mio::event::Event) {
        let key = KeyData::from_ffi(event.token().0 as u64).into();
        let Some(socket) = self.sockets.get_mut(key) else { return };
        socket.closed |= event.is_read_closed() || event.is_error();
        socket.readable |= event.is_readable() || socket.closed;
        if event.is_writable() && (!engine.output(key).is_empty() || socket.stream.holds_output()) {
            self.flush(engine, key);
        } else {
            self.schedule(engine, key);
        }
    }

    /// How many sockets wait for their turn to be read.
    pub fn waiting(&self) -> usize {
        self.queue.len()
    }

    /// Gives the next socket its turn.
    pub fn read_next(&mut self, engine: &mut Engine) {
        let Some(key) = self.queue.pop_front() else { return };
        let Some(socket) = self.sockets.get_mut(key) else { return };
        socket.queued = false;
        match socket.read(engine, key, &mut self.buffer) {
            Ok(()) => self.schedule(engine, key),
            Err(_) => self.remove(engine, key),
        }
    }

    /// Writes a socket's output, and ends it or resumes reading as the engine says. Other connections are ignored.
    pub fn flush(&mut self, engine: &mut Engine, key: ConnectionKey) {
        let Some(socket) = self.sockets.get_mut(key) else { return };
        // A client that has gone may still have left acks and publishes to read, so reading is what ends it.
        if socket.write(engine, key).is_err() {
            (socket.closed, socket.readable) = (true, true);
            engine.mark_sent(key, engine.output(key).len());
        }
        if engine.has_ended(key) { self.remove(engine, key) } else { self.schedule(engine, key) }
    }

    fn schedule(&mut self, engine: &mut Engine, key: ConnectionKey) {
        let socket = &mut self.sockets[key];
        if engine.takes_input(key) {
            if socket.readable && !std::mem::replace(&mut socket.queued, true) {
                self.queue.push_back(key);
            }
        } else if socket.closed && !engine.waits_for_writer(key) && !engine.is_ending(key) {
            self.remove(engine, key);
        }
    }

    fn remove(&mut self, engine: &mut Engine, key: ConnectionKey) {
        let mut socket = self.sockets.remove(key).expect("the socket exists");
        // A child process between fork and exec would keep a closed socket in the poller.
        let _ = self.registry.deregister(&mut socket.stream.tcp);
        engine.disconnect(key);
    }
}

impl Socket {
    /// An error means that the connection is over.
    fn read(&mut self, engine: &mut Engine, key: ConnectionKey, buffer: &mut Vec<u8>) -> io::Result<()> {
        if !engine.takes_input(key) {
            return Ok(());
        }
        let held = self.leftover.len();
        let wanted = held + READ_BYTES.saturating_sub(held).max(READ_BYTES / 2);
        buffer.resize(buffer.len().max(wanted), 0);
        let read = self.stream.read(&mut buffer[held..wanted]);
        let count = *read.as_ref().unwrap_or(&0);
        buffer[..held].copy_from_slice(&self.leftover);
        let taken = if held + count > 0 { engine.receive(key, &buffer[..held + count]) } else { 0 };
        self.leftover.clear();
        self.leftover.extend_from_slice(&buffer[taken..held + count]);
        if self.leftover.is_empty() {
            self.leftover = Vec::new();
        }
        match read {
            _ if !engine.takes_input(key) => {}
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            // A short read has emptied the socket, and more data will bring a new event.
            Ok(_) => self.readable = held + count == wanted || self.closed,
            Err(error) if error.kind() == ErrorKind::WouldBlock => self.readable = false,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn write(&mut self, engine: &mut Engine, key: ConnectionKey) -> io::Result<()> {
        let (output, mut sent) = (engine.output(key), 0);
        while sent < output.len() {
            match self.stream.write(&output[sent..]) {
                Ok(count) => sent += count,
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        engine.mark_sent(key, sent);
        self.stream.flush()
    }
}
