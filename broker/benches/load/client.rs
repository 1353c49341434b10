//! A blocking AMQP client with one channel, light enough that on two cores it is the broker that gets measured.

use std::collections::BTreeSet;
use std::io::{Error, ErrorKind, Read, Result, Write};
use std::net::TcpStream;
use std::time::Duration;

use ackord_broker::wire::frame::{self, Frame};
use ackord_broker::wire::method::{self, Method};
use amq_protocol::protocol::{AMQPClass, basic, channel, confirm, connection, queue};
use amq_protocol::types::{AMQPValue, FieldTable};
use amq_protocol::uri::AMQPUri;

const CHANNEL: u16 = 1;
const FRAME_BYTES: usize = 128 << 10;
const WRITE_BYTES: usize = 64 << 10;
const READ_BYTES: usize = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(120);

/// What is sent gathers until the client has to wait for the broker.
pub struct Client {
    socket: TcpStream,
    input: Vec<u8>,
    unread: std::ops::Range<usize>,
    output: Vec<u8>,
    pub published: u64,
    /// Every publish up to this one is confirmed.
    pub confirmed: u64,
    confirmed_early: BTreeSet<u64>,
}

/// Filled in again and again, so that a delivery allocates nothing.
#[derive(Default)]
pub struct Delivery {
    pub tag: u64,
    pub redelivered: bool,
    pub properties: Vec<u8>,
    pub body: Vec<u8>,
}

fn unexpected(payload: &[u8]) -> Error {
    Error::other(format!("the broker sent {:?}", Method::parse(payload)))
}

impl Client {
    /// Opens a connection without heartbeats, and a channel in confirm mode.
    pub fn connect(url: &AMQPUri) -> Result<Self> {
        let socket = TcpStream::connect((&*url.authority.host, url.authority.port))?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        let (input, output) = (vec![0; 4096], frame::PROTOCOL_HEADER.to_vec());
        let confirmed_early = BTreeSet::new();
        let mut client = Self { socket, input, unread: 0..0, output, published: 0, confirmed: 0, confirmed_early };
        client.method()?;

        let mut capabilities = FieldTable::default();
        capabilities.insert("connection.blocked".into(), AMQPValue::Boolean(true));
        let mut client_properties = FieldTable::default();
        client_properties.insert("capabilities".into(), AMQPValue::FieldTable(capabilities));
        let login = &url.authority.userinfo;
        let response = format!("\0{}\0{}", login.username, login.password).into();
        let start =
            connection::StartOk { client_properties, mechanism: "PLAIN".into(), response, locale: "en_US".into() };
        client.send(AMQPClass::Connection(connection::AMQPMethod::StartOk(start)));
        client.method()?;
        let tune = connection::TuneOk { channel_max: CHANNEL, frame_max: FRAME_BYTES as u32, heartbeat: 0 };
        client.send(AMQPClass::Connection(connection::AMQPMethod::TuneOk(tune)));
        let open = connection::Open { virtual_host: url.vhost.as_str().into() };
        client.call(AMQPClass::Connection(connection::AMQPMethod::Open(open)))?;
        client.call(AMQPClass::Channel(channel::AMQPMethod::Open(channel::Open {})))?;
        client.call(AMQPClass::Confirm(confirm::AMQPMethod::Select(confirm::Select::default())))?;
        Ok(client)
    }

    /// Returns once the broker has taken in all that was sent. Deliveries on the way are passed over.
    pub fn close(mut self) -> Result<()> {
        let close = connection::Close { reply_code: 200, ..Default::default() };
        self.send(AMQPClass::Connection(connection::AMQPMethod::Close(close)));
        while !matches!(self.frame()?, Frame { kind: frame::METHOD, payload: [0, 10, 0, 51], .. }) {}
        Ok(())
    }

    pub fn send(&mut self, method: AMQPClass) {
        let channel = if matches!(method, AMQPClass::Connection(_)) { 0 } else { CHANNEL };
        method::put(channel, &method, &mut self.output);
    }

    /// The next frame, which must be a method without content.
    pub fn method(&mut self) -> Result<AMQPClass> {
        let payload = self.frame()?.payload;
        let Ok(Method::Other(method)) = Method::parse(payload) else { return Err(unexpected(payload)) };
        Ok(*method)
    }

    pub fn call(&mut self, method: AMQPClass) -> Result<AMQPClass> {
        let class = method.get_amqp_class_id();
        self.send(method);
        match self.method()? {
            AMQPClass::Connection(connection::AMQPMethod::Close(connection::Close { reply_text, .. }))
            | AMQPClass::Channel(channel::AMQPMethod::Close(channel::Close { reply_text, .. })) => {
                Err(Error::other(reply_text.to_string()))
            }
            answer if answer.get_amqp_class_id() == class => Ok(answer),
            answer => Err(Error::other(format!("the broker sent {answer:?}"))),
        }
    }

    /// Declares a durable queue, and returns its count of ready messages.
    pub fn declare(&mut self, name: &str, arguments: FieldTable) -> Result<u32> {
        let declare = queue::Declare { queue: name.into(), durable: true, arguments, ..Default::default() };
        match self.call(AMQPClass::Queue(queue::AMQPMethod::Declare(declare)))? {
            AMQPClass::Queue(queue::AMQPMethod::DeclareOk(ok)) => Ok(ok.message_count),
            answer => Err(Error::other(format!("the broker sent {answer:?}"))),
        }
    }

    pub fn bind(&mut self, queue: &str, exchange: &str, key: &str) -> Result<()> {
        let (queue, exchange, routing_key) = (queue.into(), exchange.into(), key.into());
        let bind = queue::Bind { queue, exchange, routing_key, ..Default::default() };
        self.call(AMQPClass::Queue(queue::AMQPMethod::Bind(bind))).map(drop)
    }

    pub fn delete(&mut self, queue: &str) -> Result<()> {
        let delete = queue::Delete { queue: queue.into(), ..Default::default() };
        self.call(AMQPClass::Queue(queue::AMQPMethod::Delete(delete))).map(drop)
    }

    /// Sends a mandatory message. `properties` is their wire form.
    pub fn publish(&mut self, exchange: &str, key: &str, properties: &[u8], body: &[u8]) -> Result<()> {
        frame::put(frame::METHOD, CHANNEL, &mut self.output, |out| {
            out.extend_from_slice(&[0, 60, 0, 40, 0, 0]);
            for name in [exchange, key] {
                out.push(name.len() as u8);
                out.extend_from_slice(name.as_bytes());
            }
            out.push(1);
        });
        frame::put_content(CHANNEL, properties, body, FRAME_BYTES, &mut self.output);
        self.published += 1;
        if self.output.len() >= WRITE_BYTES { self.flush() } else { Ok(()) }
    }

    /// Waits until at most `outstanding` publishes lack a confirm. A nack or a return is an error.
    pub fn await_confirms(&mut self, outstanding: u64) -> Result<()> {
        while self.published - self.confirmed > outstanding {
            let payload = self.frame()?.payload;
            let Ok(Method::Ack(tag, multiple)) = Method::parse(payload) else { return Err(unexpected(payload)) };
            if multiple || tag == self.confirmed + 1 {
                self.confirmed = self.confirmed.max(tag);
            } else {
                self.confirmed_early.insert(tag);
            }
            while let Some(&tag) = self.confirmed_early.first().filter(|&&tag| tag <= self.confirmed + 1) {
                self.confirmed_early.remove(&tag);
                self.confirmed = self.confirmed.max(tag);
            }
        }
        Ok(())
    }

    pub fn consume(&mut self, queue: &str, prefetch_count: u16) -> Result<()> {
        self.call(AMQPClass::Basic(basic::AMQPMethod::Qos(basic::Qos { prefetch_count, global: false })))?;
        let consume = basic::Consume { queue: queue.into(), consumer_tag: "c".into(), ..Default::default() };
        self.call(AMQPClass::Basic(basic::AMQPMethod::Consume(consume))).map(drop)
    }

    /// Waits for the next delivery to this client's consumer.
    pub fn receive(&mut self, delivery: &mut Delivery) -> Result<()> {
        let payload = self.frame()?.payload;
        let [0, 60, 0, 60, 1, b'c', fields @ ..] = payload else { return Err(unexpected(payload)) };
        let Some((tag, [flags, ..])) = fields.split_first_chunk() else { return Err(unexpected(payload)) };
        (delivery.tag, delivery.redelivered) = (u64::from_be_bytes(*tag), flags & 1 != 0);
        let (size, properties) = frame::parse_content_header(self.frame()?.payload).map_err(Error::other)?;
        properties.clone_into(&mut delivery.properties);
        delivery.body.clear();
        while (delivery.body.len() as u64) < size {
            delivery.body.extend_from_slice(self.frame()?.payload);
        }
        Ok(())
    }

    pub fn ack(&mut self, tag: u64, multiple: bool) {
        method::put_confirm(CHANNEL, true, tag, multiple, &mut self.output);
    }

    fn flush(&mut self) -> Result<()> {
        self.socket.write_all(&self.output)?;
        self.output.clear();
        Ok(())
    }

    #[inline]
    fn frame(&mut self) -> Result<Frame<'_>> {
        loop {
            let parsed = Frame::parse(&self.input[self.unread.clone()], FRAME_BYTES);
            match parsed.map_err(|error| Error::other(format!("the broker sent a bad frame: {error:?}")))? {
                Some(Frame { kind, channel, payload }) => {
                    let size = payload.len();
                    self.unread.start += size + frame::OVERHEAD;
                    return Ok(Frame { kind, channel, payload: &self.input[self.unread.start - 1 - size..][..size] });
                }
                None => self.read_more()?,
            }
        }
    }

    fn read_more(&mut self) -> Result<()> {
        self.flush()?;
        if self.unread.end == self.input.len() && self.input.len() < READ_BYTES {
            self.input.resize(self.input.len() * 4, 0);
        }
        self.input.copy_within(self.unread.clone(), 0);
        let held = self.unread.len();
        let count = self.socket.read(&mut self.input[held..])?;
        self.unread = 0..held + count;
        if count == 0 { Err(ErrorKind::UnexpectedEof.into()) } else { Ok(()) }
    }
}
