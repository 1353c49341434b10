//! A socket, its handshake, and what has arrived on it.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::fmt::Debug;
use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::rc::Rc;

use amq_protocol::frame::{AMQPFrame, frame_len, gen_frame, parse_frame};
use amq_protocol::protocol::{AMQPClass, BasicProperties, basic, channel, connection};
use serde_json::{Value, json};

use super::{Channel, Method, PATIENCE, table};

/// A method, with its content if it has any.
#[derive(Clone, Debug, PartialEq)]
pub struct Received {
    pub channel: u16,
    pub method: AMQPClass,
    pub properties: BasicProperties,
    pub body: Vec<u8>,
}

impl Received {
    pub fn is<M: Method>(&self) -> bool {
        M::within(&self.method).is_some()
    }

    #[track_caller]
    pub fn fields<M: Method>(&self) -> &M {
        let Some(fields) = M::within(&self.method) else { panic!("unexpected {:?}", self.method) };
        fields
    }

    /// Whether the broker sent it by itself, and not as the answer to a call.
    pub fn is_event(&self) -> bool {
        use basic::AMQPMethod::{Ack, Cancel, Deliver, Nack, Return};
        matches!(self.method, AMQPClass::Basic(Deliver(_) | Return(_) | Ack(_) | Nack(_) | Cancel(_)))
    }
}

/// The broker's `channel.close` or `connection.close`.
#[derive(Clone, Debug, PartialEq)]
pub struct Refusal {
    pub code: u16,
    pub text: String,
    pub culprit: (u16, u16),
    pub ends_connection: bool,
}

pub trait Refused {
    fn refusal(self) -> Refusal;

    #[track_caller]
    fn closes_channel(self, code: u16, words: &str)
    where
        Self: Sized,
    {
        self.refusal().check(false, code, words);
    }

    #[track_caller]
    fn closes_connection(self, code: u16, words: &str)
    where
        Self: Sized,
    {
        self.refusal().check(true, code, words);
    }
}

impl<T: Debug> Refused for Result<T, Refusal> {
    #[track_caller]
    fn refusal(self) -> Refusal {
        self.unwrap_err()
    }
}

impl Refusal {
    #[track_caller]
    fn check(&self, ends_connection: bool, code: u16, words: &str) {
        let fits = (self.ends_connection, self.code) == (ends_connection, code) && self.text.contains(words);
        assert!(fits, "expected {code} with {words:?}, got {self:?}");
    }
}

pub struct Login {
    pub mechanism: &'static str,
    pub response: Vec<u8>,
    pub capabilities: Value,
    pub tune: connection::TuneOk,
    pub host: &'static str,
}

impl Default for Login {
    fn default() -> Self {
        Self {
            mechanism: "PLAIN",
            response: b"\0guest\0guest".into(),
            capabilities: json!({
                "authentication_failure_close": true, "connection.blocked": true, "consumer_cancel_notify": true
            }),
            tune: connection::TuneOk { channel_max: 2047, frame_max: 8192, heartbeat: 0 },
            host: "/",
        }
    }
}

struct Socket {
    reader: RefCell<BufReader<TcpStream>>,
    inbox: RefCell<VecDeque<Received>>,
    last_channel: Cell<u16>,
}

/// The socket closes, with no goodbye, when the last handle to it is dropped.
#[derive(Clone)]
pub struct Connection(Rc<Socket>);

impl Debug for Connection {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("an open connection")
    }
}

pub fn encode(frames: &[AMQPFrame]) -> Vec<u8> {
    frames.iter().fold(Vec::new(), |wire, frame| gen_frame(frame)(wire.into()).unwrap().write)
}

impl Connection {
    /// A socket on which nothing has been said.
    pub fn dial(port: u16) -> Self {
        let stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let (reader, inbox) = (BufReader::new(stream).into(), RefCell::default());
        Self(Rc::new(Socket { reader, inbox, last_channel: 0.into() }))
    }

    pub fn open(port: u16) -> Self {
        Self::log_in(port, Login::default()).unwrap()
    }

    pub fn log_in(port: u16, login: Login) -> Result<Self, Refusal> {
        let connection = Self::dial(port);
        connection.introduce(&login);
        connection.expect::<connection::Tune>(0)?;
        connection.send(0, login.tune);
        connection.send(0, connection::Open { virtual_host: login.host.into() });
        connection.expect::<connection::OpenOk>(0).map(|_| connection)
    }

    /// The handshake as far as `start-ok`.
    pub fn introduce(&self, login: &Login) -> connection::Start {
        self.write(b"AMQP\0\0\x09\x01");
        let start = self.expect::<connection::Start>(0).unwrap().fields::<connection::Start>().clone();
        let client_properties = table(json!({"capabilities": login.capabilities}));
        let (mechanism, response) = (login.mechanism.into(), login.response.clone().into());
        self.send(0, connection::StartOk { client_properties, mechanism, response, locale: "en_US".into() });
        start
    }

    pub fn channel(&self) -> Channel {
        self.0.last_channel.update(|last| last + 1);
        Channel::open(self, self.0.last_channel.get()).unwrap()
    }

    pub fn close(&self) {
        self.send(0, connection::Close { reply_code: 200, ..Default::default() });
        self.expect::<connection::CloseOk>(0).unwrap();
    }

    pub fn socket(&self) -> TcpStream {
        self.0.reader.borrow().get_ref().try_clone().unwrap()
    }

    /// A failure is ignored: the broker may have hung up, and what it said before that is still to be read.
    pub fn write(&self, bytes: &[u8]) {
        let _ = self.0.reader.borrow().get_ref().write_all(bytes);
    }

    pub fn send(&self, channel: u16, method: impl Method) {
        self.write(&encode(&[AMQPFrame::Method(channel, method.wrap())]));
    }

    /// Nothing once the broker has hung up.
    #[track_caller]
    pub fn frame(&self) -> Option<AMQPFrame> {
        let (mut reader, mut wire) = (self.0.reader.borrow_mut(), vec![0; 8]);
        match reader.fill_buf() {
            Ok([]) => return None,
            Err(error) if error.kind() == ErrorKind::ConnectionReset => return None,
            other => drop(other.expect("the broker says something in time")),
        }
        reader.read_exact(&mut wire).unwrap();
        wire.resize(frame_len(&wire[..]).unwrap() as usize, 0);
        reader.read_exact(&mut wire[8..]).unwrap();
        Some(parse_frame(&wire[..]).unwrap().1)
    }

    #[track_caller]
    fn receive(&self) -> Received {
        let (channel, method) = loop {
            match self.frame().expect("the broker stays connected") {
                AMQPFrame::Method(channel, method) => break (channel, method),
                other => assert_eq!(other, AMQPFrame::Heartbeat),
            }
        };
        let mut received = Received { channel, method, properties: BasicProperties::default(), body: Vec::new() };
        if received.is::<basic::Deliver>() || received.is::<basic::GetOk>() || received.is::<basic::Return>() {
            let Some(AMQPFrame::Header(_, header)) = self.frame() else { panic!("no content header") };
            received.properties = header.properties;
            while (received.body.len() as u64) < header.body_size {
                let Some(AMQPFrame::Body(_, part)) = self.frame() else { panic!("the body is cut short") };
                assert!(part.len() <= 8192 - 8, "a frame is larger than was agreed");
                received.body.extend(part);
            }
        }
        received
    }

    /// The first wanted method on a channel, unless a close comes before it. Others stay for later.
    #[track_caller]
    pub fn take(&self, number: u16, wanted: impl Fn(&Received) -> bool) -> Result<Received, Refusal> {
        let ends_wait = |received: &Received| {
            let is_own = received.channel == number && (wanted(received) || received.is::<channel::Close>());
            is_own || received.is::<connection::Close>()
        };
        let mut inbox = self.0.inbox.borrow_mut();
        let mut found = inbox.iter().position(ends_wait).and_then(|index| inbox.remove(index));
        while found.is_none() {
            inbox.push_back(self.receive());
            found = inbox.pop_back_if(|last| ends_wait(last));
        }
        let received = found.unwrap();
        let (code, text, culprit) = if let Some(close) = channel::Close::within(&received.method) {
            self.send(number, channel::CloseOk {});
            (close.reply_code, &close.reply_text, (close.class_id, close.method_id))
        } else if let Some(close) = connection::Close::within(&received.method) {
            self.send(0, connection::CloseOk {});
            (close.reply_code, &close.reply_text, (close.class_id, close.method_id))
        } else {
            return Ok(received);
        };
        Err(Refusal { code, text: text.to_string(), culprit, ends_connection: received.channel == 0 })
    }

    #[track_caller]
    pub fn expect<M: Method>(&self, channel: u16) -> Result<Received, Refusal> {
        self.take(channel, Received::is::<M>)
    }

    /// All that has been read and not taken.
    pub fn take_rest(&self) -> Vec<Received> {
        self.0.inbox.take().into()
    }

    /// Waits for the broker to close the connection.
    #[track_caller]
    pub fn failure(&self) -> Result<Received, Refusal> {
        self.take(0, |_| false)
    }
}
