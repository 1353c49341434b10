//! A loopback proxy that adds a round trip. It uses threads, since tokio's timers count whole milliseconds.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant};

/// The port on which `target` is `round_trip` further away.
pub fn behind(target: u16, round_trip: Duration) -> io::Result<u16> {
    if round_trip.is_zero() {
        return Ok(target);
    }
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let port = listener.local_addr()?.port();
    spawn(move || -> io::Result<()> {
        loop {
            let (client, server) = (listener.accept()?.0, TcpStream::connect(("127.0.0.1", target))?);
            carry(client.try_clone()?, server.try_clone()?, round_trip / 2)?;
            carry(server, client, round_trip / 2)?;
        }
    });
    Ok(port)
}

fn carry(mut from: TcpStream, mut to: TcpStream, delay: Duration) -> io::Result<()> {
    to.set_nodelay(true)?;
    let (departures, arrivals) = mpsc::sync_channel(1024);
    spawn(move || {
        let mut buffer = vec![0; 256 << 10];
        while let Ok(length @ 1..) = from.read(&mut buffer)
            && departures.send((Instant::now() + delay, buffer[..length].to_vec())).is_ok()
        {}
    });
    spawn(move || {
        for (due, bytes) in arrivals {
            sleep(due.saturating_duration_since(Instant::now()));
            to.write_all(&bytes)?;
        }
        to.shutdown(Shutdown::Write)
    });
    Ok(())
}
