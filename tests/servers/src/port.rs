use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::ops::Range;
use std::sync::Mutex;

/// Below the ephemeral range, so that no outgoing connection takes a port while its server is down.
const PORTS: Range<u16> = 27_100..32_700;

/// A loopback TCP port that nothing listens on, and that no other test is given while this process lives.
pub fn free_port() -> u16 {
    // Holding the UDP port of the same number is a lock that other test binaries see, and that dies with this one.
    static LOCKS: Mutex<Vec<UdpSocket>> = Mutex::new(Vec::new());
    let start = std::process::id() as usize * 61 % PORTS.len();
    for port in PORTS.cycle().skip(start).take(PORTS.len()) {
        let address = (Ipv4Addr::LOCALHOST, port);
        if let Ok(lock) = UdpSocket::bind(address)
            && TcpListener::bind(address).is_ok()
        {
            LOCKS.lock().unwrap().push(lock);
            return port;
        }
    }
    panic!("no free loopback port in {PORTS:?}");
}
