use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{io, mem, thread};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use crate::free_port;

#[derive(Clone, Copy, Default)]
struct Faults {
    refuse: bool,
    hold_requests: bool,
    hold_replies: bool,
}

/// A loopback TCP proxy that breaks connections on request. It runs on a thread of its own.
pub struct Proxy {
    port: u16,
    faults: watch::Sender<Faults>,
    /// Each live connection holds a receiver.
    cutter: Arc<Mutex<watch::Sender<()>>>,
}

impl Proxy {
    /// Starts a proxy to a port on 127.0.0.1.
    pub fn to(target: u16) -> Self {
        let proxy = Self { port: free_port(), faults: watch::Sender::default(), cutter: Arc::default() };
        let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, proxy.port)).expect("binding a proxy");
        listener.set_nonblocking(true).expect("a non-blocking listener");
        let accepting = accept(listener, target, proxy.faults.subscribe(), proxy.cutter.clone());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().expect("a runtime");
        thread::spawn(move || runtime.block_on(accepting).expect("accepting on a proxy"));
        proxy
    }

    /// The port on 127.0.0.1 that clients connect to.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Resets both ends of every current connection. Traffic that a stall was holding is lost.
    pub fn cut(&self) {
        let cutter = mem::take(&mut *self.cutter.lock().unwrap());
        cutter.send_replace(());
        while !cutter.is_closed() {
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// While on, resets each new connection at once. Current ones go on.
    pub fn refuse(&self, on: bool) {
        self.faults.send_modify(|faults| faults.refuse = on);
    }

    /// While on, holds all traffic in both directions, on current and new connections, without closing them.
    pub fn stall(&self, on: bool) {
        self.hold(on, on);
    }

    /// Like [`stall`](Self::stall), for each direction on its own: from the clients, and back to them.
    pub fn hold(&self, requests: bool, replies: bool) {
        self.faults.send_modify(|faults| (faults.hold_requests, faults.hold_replies) = (requests, replies));
    }
}

async fn accept(
    listener: std::net::TcpListener,
    target: u16,
    mut faults: watch::Receiver<Faults>,
    cutter: Arc<Mutex<watch::Sender<()>>>,
) -> io::Result<()> {
    let listener = TcpListener::from_std(listener)?;
    loop {
        let client = tokio::select! {
            accepted = listener.accept() => accepted?.0,
            _proxy_dropped = faults.wait_for(|_| false) => return Ok(()),
        };
        // Subscribing first means that no connection slips between a `refuse` and the `cut` after it.
        let mut cut = cutter.lock().unwrap().subscribe();
        let faults = faults.clone();
        tokio::spawn(async move { relay(client, target, faults, &mut cut).await });
    }
}

async fn relay(
    mut client: TcpStream,
    target: u16,
    faults: watch::Receiver<Faults>,
    cut: &mut watch::Receiver<()>,
) -> io::Result<()> {
    if faults.borrow().refuse {
        return client.set_zero_linger();
    }
    let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, target)).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    let both_ways = async {
        tokio::try_join!(
            carry(from_client, to_server, faults.clone(), |faults| faults.hold_requests),
            carry(from_server, to_client, faults.clone(), |faults| faults.hold_replies)
        )
    };
    tokio::select! {
        biased;
        _ = cut.changed() => client.set_zero_linger().and(server.set_zero_linger()),
        carried = both_ways => carried.map(drop),
    }
}

async fn carry(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    mut faults: watch::Receiver<Faults>,
    is_held: fn(&Faults) -> bool,
) -> io::Result<()> {
    let mut buffer = vec![0; 64 * 1024];
    loop {
        let read = from.read(&mut buffer).await;
        faults.wait_for(|faults| !is_held(faults)).await.map_err(io::Error::other)?;
        match read? {
            0 => return to.shutdown().await,
            length => to.write_all(&buffer[..length]).await?,
        }
    }
}
