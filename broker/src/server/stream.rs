//! A socket that does not block, with or without TLS.

use std::io::{self, ErrorKind, Read, Write};
use std::sync::Arc;

use mio::net::TcpStream;
use rustls::{ServerConfig, ServerConnection};

pub struct Stream {
    pub tcp: TcpStream,
    tls: Option<Box<ServerConnection>>,
}

/// Sends the records that are ready, as far as the socket takes them.
fn send_records(tls: &mut ServerConnection, tcp: &mut TcpStream) -> io::Result<()> {
    while tls.wants_write() {
        match tls.write_tls(tcp) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => break,
            Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error),
            _ => {}
        }
    }
    Ok(())
}

fn read_plaintext(tls: &mut ServerConnection, tcp: &mut TcpStream, buffer: &mut [u8]) -> io::Result<usize> {
    loop {
        match tls.reader().read(buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            outcome => return outcome,
        }
        tls.read_tls(tcp)?;
        if let Err(error) = tls.process_new_packets() {
            tracing::warn!(peer = ?tcp.peer_addr().ok(), %error, "dropping a connection on which TLS failed");
            return Err(io::Error::other(error));
        }
        // A client that has gone may still have left records to read.
        let _ = send_records(tls, tcp);
    }
}

impl Stream {
    pub fn new(tcp: TcpStream, tls: Option<&Arc<ServerConfig>>) -> io::Result<Self> {
        tcp.set_nodelay(true)?;
        let tls = tls.cloned().map(ServerConnection::new).transpose().map_err(io::Error::other)?;
        Ok(Self { tcp, tls: tls.map(Box::new) })
    }

    /// Whether it has taken bytes that it has yet to send.
    pub fn holds_output(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.wants_write())
    }
}

impl Read for Stream {
    /// As on a bare socket, a read that does not fill the buffer has emptied the stream.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(tls) = &mut self.tls else { return self.tcp.read(buffer) };
        let mut filled = 0;
        while filled < buffer.len() {
            match read_plaintext(tls, &mut self.tcp, &mut buffer[filled..]) {
                Ok(0) => break,
                Ok(count) => filled += count,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if filled == 0 => return Err(error),
                // The next read meets it again.
                Err(_) => break,
            }
        }
        Ok(filled)
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Some(tls) = &mut self.tls else { return self.tcp.write(bytes) };
        send_records(tls, &mut self.tcp)?;
        if tls.wants_write() {
            return Err(ErrorKind::WouldBlock.into());
        }
        match tls.writer().write(bytes)? {
            0 => Err(ErrorKind::WouldBlock.into()),
            count => Ok(count),
        }
    }

    /// It sends what it can, and is to be called again when the socket has room.
    fn flush(&mut self) -> io::Result<()> {
        self.tls.as_mut().map_or(Ok(()), |tls| send_records(tls, &mut self.tcp))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if let Some(tls) = &mut self.tls {
            tls.send_close_notify();
            let _ = send_records(tls, &mut self.tcp);
        }
    }
}
