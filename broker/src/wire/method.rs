//! Method frames. Those that come with every message are read and written without allocation.

use amq_protocol::protocol::{AMQPClass, basic, channel, connection, gen_class, parse_class, queue};
use amq_protocol::types::ShortString;

use super::frame::{self, METHOD};
use super::{Cursor, Malformed, put_short_string};

/// The fields of `basic.publish`.
#[derive(Clone, Copy, Debug)]
pub struct Publish<'a> {
    /// The exchange's name.
    pub exchange: &'a [u8],
    /// The routing key.
    pub routing_key: &'a [u8],
    /// Return the message if no queue takes it.
    pub mandatory: bool,
    /// Return the message if no consumer takes it.
    pub immediate: bool,
}

/// A method that a client sent.
#[derive(Debug)]
pub enum Method<'a> {
    /// `basic.publish`.
    Publish(Publish<'a>),
    /// `basic.ack`, with its tag and whether it is cumulative.
    Ack(u64, bool),
    /// `basic.qos` with a limit in bytes, a field that `amq-protocol` skips.
    PrefetchSize(u32),
    /// Any other.
    Other(Box<AMQPClass>),
}

impl<'a> Method<'a> {
    /// Parses a method frame's payload.
    #[inline]
    pub fn parse(payload: &'a [u8]) -> Result<Self, Malformed> {
        let mut cursor = Cursor(payload);
        match cursor.array()? {
            [0, 60, 0, 40] => {
                cursor.array::<2>()?;
                let (exchange, routing_key, flags) = (cursor.short_string()?, cursor.short_string()?, cursor.byte()?);
                Ok(Self::Publish(Publish {
                    exchange,
                    routing_key,
                    mandatory: flags & 1 != 0,
                    immediate: flags & 2 != 0,
                }))
            }
            [0, 60, 0, 80] => Ok(Self::Ack(u64::from_be_bytes(cursor.array()?), cursor.byte()? & 1 != 0)),
            [0, 60, 0, 10] if { cursor }.array()? != [0; 4] => {
                Ok(Self::PrefetchSize(u32::from_be_bytes(cursor.array()?)))
            }
            _ => match parse_class(payload) {
                Ok((_, method)) => Ok(Self::Other(Box::new(method))),
                Err(_) => Err(Malformed("the method is unknown, or its fields cannot be read")),
            },
        }
    }
}

/// The method that introduces content sent to a client.
#[derive(Clone, Copy)]
pub enum Envelope<'a> {
    /// `basic.deliver`.
    Deliver {
        /// The consumer's tag.
        consumer: &'a str,
        /// The delivery tag.
        tag: u64,
        /// Whether it may have been delivered before.
        redelivered: bool,
    },
    /// `basic.get-ok`.
    GetOk {
        /// The delivery tag.
        tag: u64,
        /// Whether it may have been delivered before.
        redelivered: bool,
        /// The messages left in the queue.
        remaining: u32,
    },
    /// `basic.return`, for a message with no route.
    Return,
}

impl Envelope<'_> {
    /// Appends the method frame.
    #[inline]
    pub fn put(self, channel: u16, exchange: &[u8], routing_key: &[u8], out: &mut Vec<u8>) {
        frame::put(METHOD, channel, out, |out| {
            match self {
                Self::Deliver { consumer, .. } => {
                    out.extend_from_slice(&[0, 60, 0, 60]);
                    put_short_string(consumer.as_bytes(), out);
                }
                Self::GetOk { .. } => out.extend_from_slice(&[0, 60, 0, 71]),
                Self::Return => out.extend_from_slice(b"\0\x3C\0\x32\x01\x38\x08NO_ROUTE"),
            }
            if let Self::Deliver { tag, redelivered, .. } | Self::GetOk { tag, redelivered, .. } = self {
                out.extend_from_slice(&tag.to_be_bytes());
                out.push(redelivered.into());
            }
            put_short_string(exchange, out);
            put_short_string(routing_key, out);
            if let Self::GetOk { remaining, .. } = self {
                out.extend_from_slice(&remaining.to_be_bytes());
            }
        });
    }
}

/// Appends a method frame. Methods that repeat a client's text are written here, since that text may hold a NUL,
/// which RabbitMQ allows and `amq-protocol` refuses to write.
pub fn put(number: u16, method: &AMQPClass, out: &mut Vec<u8>) {
    let mut around = |before: &[u8], text: &ShortString, after: &[u8]| {
        frame::put(METHOD, number, out, |out| {
            out.extend([method.get_amqp_class_id(), method.get_amqp_method_id()].map(u16::to_be_bytes).as_flattened());
            out.extend_from_slice(before);
            put_short_string(text.as_str().as_bytes(), out);
            out.extend_from_slice(after);
        });
    };
    match method {
        AMQPClass::Connection(connection::AMQPMethod::Close(connection::Close {
            reply_code,
            reply_text,
            class_id,
            method_id,
        }))
        | AMQPClass::Channel(channel::AMQPMethod::Close(channel::Close {
            reply_code,
            reply_text,
            class_id,
            method_id,
        })) => {
            around(&reply_code.to_be_bytes(), reply_text, [*class_id, *method_id].map(u16::to_be_bytes).as_flattened());
        }
        AMQPClass::Queue(queue::AMQPMethod::DeclareOk(ok)) => {
            around(&[], &ok.queue, [ok.message_count, ok.consumer_count].map(u32::to_be_bytes).as_flattened());
        }
        AMQPClass::Basic(basic::AMQPMethod::ConsumeOk(ok)) => around(&[], &ok.consumer_tag, &[]),
        AMQPClass::Basic(basic::AMQPMethod::CancelOk(ok)) => around(&[], &ok.consumer_tag, &[]),
        AMQPClass::Basic(basic::AMQPMethod::Cancel(cancel)) => {
            around(&[], &cancel.consumer_tag, &[cancel.nowait.into()])
        }
        _ => {
            let written = gen_class(method)(Vec::new().into()).expect("the broker's own texts are valid");
            frame::put(METHOD, number, out, |out| out.extend_from_slice(&written.write));
        }
    }
}

/// Appends a publisher's `basic.ack` or `basic.nack`.
pub fn put_confirm(channel: u16, accepted: bool, tag: u64, multiple: bool, out: &mut Vec<u8>) {
    frame::put(METHOD, channel, out, |out| {
        out.extend_from_slice(&[0, 60, 0, if accepted { 80 } else { 120 }]);
        out.extend_from_slice(&tag.to_be_bytes());
        out.push(multiple.into());
    });
}
