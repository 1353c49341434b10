//! Turns a socket's bytes and a link's commands into calls on channels.

use amq_protocol::protocol::{AMQPClass, channel};

use super::connection::{LINK_CHANNEL, Phase};
use super::refusal::{Code, Culprit, Refusal};
use super::{ChannelKey, ConnectionKey, Engine};
use crate::link::{Command, Content};
use crate::wire::frame::{self, Frame, FrameError};
use crate::wire::method::{Method, Publish};

const PUBLISH: Culprit = (60, 40);
const ACK: Culprit = (60, 80);
const QOS: Culprit = (60, 10);
const NO_METHOD: Culprit = (0, 0);
/// How many bodies of the largest size a connection may be sending at once.
const UNFINISHED_MESSAGES: usize = 16;

/// A publish whose frames are still arriving.
pub struct Incoming {
    exchange: Vec<u8>,
    routing_key: Vec<u8>,
    mandatory: bool,
    immediate: bool,
    /// The body's size and the properties.
    header: Option<(usize, Vec<u8>)>,
    body: Vec<u8>,
}

impl Incoming {
    /// The error for a frame other than the one that it needs next.
    fn interrupted(&self) -> Refusal {
        Code::UnexpectedFrame.because(match self.header {
            None => "expected content header for class 60, got non content header frame instead",
            Some(_) => "expected content body, got non content body frame instead",
        })
    }

    pub fn bytes(&self) -> usize {
        self.body.len() + self.header.as_ref().map_or(0, |(_, properties)| properties.len())
    }
}

/// The properties, body and size on the wire of content that has arrived whole, with at most one body frame.
#[inline]
fn whole_content(input: &[u8], channel: u16, max_payload: usize) -> Option<(&[u8], &[u8], usize)> {
    let next = |at: usize, kind| {
        Frame::parse(&input[at..], max_payload).ok()?.filter(|frame| frame.kind == kind && frame.channel == channel)
    };
    let header = next(0, frame::HEADER)?;
    let (size, properties) = frame::parse_content_header(header.payload).ok()?;
    if size == 0 {
        return Some((properties, &[], header.size()));
    }
    let body = next(header.size(), frame::BODY).filter(|body| body.payload.len() as u64 == size)?;
    Some((properties, body.payload, header.size() + body.size()))
}

impl Engine {
    /// Applies the whole frames in `input`, and returns how many bytes that was. The driver offers the rest again.
    pub fn receive(&mut self, key: ConnectionKey, input: &[u8]) -> usize {
        self.connections[key].last_received = self.now;
        let mut done = 0;
        if self.connections[key].phase == Phase::AwaitingHeader {
            let Some(header) = input.first_chunk() else { return 0 };
            self.on_protocol_header(key, header);
            done = header.len();
        }
        while self.takes_input(key) {
            // Clients differ on whether the limit covers the frame's own eight bytes.
            let max_payload = self.connections[key].outbox.frame_max.expect("a socket speaks frames");
            match Frame::parse(&input[done..], max_payload) {
                Ok(None) => break,
                Ok(Some(frame)) => done += self.on_frame(key, frame, &input[done + frame.size()..], max_payload),
                Err(error) => {
                    let reason = match error {
                        FrameError::TooLarge(size) => {
                            format!("frame_too_large: {size} bytes, and the limit is {max_payload}")
                        }
                        FrameError::BadEnd => "invalid_frame_end_marker".to_owned(),
                    };
                    self.fail_connection(key, Code::FrameError.because(reason), NO_METHOD);
                    self.end_connection(key);
                }
            }
        }
        self.serve_queues();
        done
    }

    /// Applies a link's command, or hands it back if the link must wait.
    pub fn command(&mut self, key: ConnectionKey, command: Command) -> Option<Command> {
        let &channel = self.connections[key].channels.get(&LINK_CHANNEL)?;
        if !self.takes_input(key) {
            return Some(command);
        }
        match command {
            Command::Method(method) => self.on_method(key, LINK_CHANNEL, method),
            Command::Publish { .. } if !self.admit_publish(key) => return Some(command),
            Command::Publish { content, mandatory } => {
                let (exchange, routing_key) = (&content.exchange[..], &content.routing_key[..]);
                let publish = Publish { exchange, routing_key, mandatory, immediate: false };
                let result = self
                    .check_envelope(&content)
                    .and_then(|()| self.publish(channel, publish, &content.properties, &content.body));
                self.conclude(channel, result, PUBLISH);
            }
        }
        None
    }

    /// Refuses what no frame could have carried.
    #[inline]
    pub(super) fn check_envelope(&self, content: &Content) -> Result<(), Refusal> {
        let most = self.config.max_frame_bytes as usize - frame::OVERHEAD - 12;
        if content.exchange.len().max(content.routing_key.len()) > 255 {
            return Err(Code::PreconditionFailed.because("the exchange or routing key is longer than 255 bytes"));
        } else if content.properties.len() > most {
            return Err(Code::PreconditionFailed.because(format!("the properties are larger than {most} bytes")));
        }
        Ok(())
    }

    /// Returns the bytes used: none if the connection must wait, and more than the frame's if content came with it.
    #[inline]
    fn on_frame(&mut self, key: ConnectionKey, frame: Frame<'_>, rest: &[u8], max_payload: usize) -> usize {
        let channel = self.connections[key].channels.get(&frame.channel).copied();
        let ready = channel.filter(|&channel| self.channels[channel].takes_methods());
        match (frame.kind, ready) {
            (frame::METHOD, _) => match (Method::parse(frame.payload), ready) {
                (Ok(Method::Publish(_)), Some(_)) if !self.admit_publish(key) => return 0,
                (Ok(Method::Publish(publish)), Some(channel)) => {
                    return frame.size()
                        + self.on_publish(channel, publish, whole_content(rest, frame.channel, max_payload));
                }
                (Ok(Method::Ack(tag, multiple)), Some(channel)) => {
                    let result = self.acknowledge(channel, tag, multiple);
                    self.conclude(channel, result, ACK);
                }
                (Ok(Method::Publish(_)), None) => self.on_stray(key, channel, PUBLISH),
                (Ok(Method::Ack(..)), None) => self.on_stray(key, channel, ACK),
                (Ok(Method::PrefetchSize(size)), Some(_)) => {
                    self.fail_connection(key, Code::NotImplemented.because(format!("prefetch_size!=0 ({size})")), QOS);
                }
                (Ok(Method::PrefetchSize(_)), None) => self.on_stray(key, channel, QOS),
                (Ok(Method::Other(method)), _) => self.on_method(key, frame.channel, *method),
                (Err(malformed), _) => self.fail_connection(key, Code::FrameError.because(malformed), NO_METHOD),
            },
            (frame::HEARTBEAT, _) if frame.channel == 0 => {}
            (kind @ (frame::HEADER | frame::BODY | frame::HEARTBEAT), _)
                if frame.channel == 0 || kind == frame::HEARTBEAT =>
            {
                let reason = format!("type {kind} on channel {}", frame.channel);
                self.fail_connection(key, Code::UnexpectedFrame.because(reason), NO_METHOD);
            }
            (frame::HEADER | frame::BODY, _) => match channel.filter(|&channel| !self.channels[channel].closing) {
                Some(channel) => {
                    let result = self.on_content_frame(channel, frame);
                    self.conclude(channel, result, PUBLISH);
                }
                None => self.on_stray(key, channel, NO_METHOD),
            },
            (kind, _) => {
                let reason = format!("unknown_frame: type {kind} on channel {}", frame.channel);
                self.fail_connection(key, Code::FrameError.because(reason), NO_METHOD);
            }
        }
        frame.size()
    }

    /// Returns the size of the content, if it was all there.
    #[inline]
    fn on_publish(
        &mut self,
        channel: ChannelKey,
        publish: Publish<'_>,
        content: Option<(&[u8], &[u8], usize)>,
    ) -> usize {
        let Some((properties, body, size)) = content else {
            let Publish { exchange, routing_key, mandatory, immediate } = publish;
            let (exchange, routing_key) = (exchange.into(), routing_key.into());
            let incoming = Incoming { exchange, routing_key, mandatory, immediate, header: None, body: Vec::new() };
            self.channels[channel].incoming = Some(Box::new(incoming));
            return 0;
        };
        let result = self.publish(channel, publish, properties, body);
        self.conclude(channel, result, PUBLISH);
        size
    }

    fn on_content_frame(&mut self, channel: ChannelKey, frame: Frame<'_>) -> Result<(), Refusal> {
        let Some(mut incoming) = self.channels[channel].incoming.take() else {
            return Err(Code::UnexpectedFrame.because("expected method frame, got non method frame instead"));
        };
        let (size, properties) = match (&mut incoming.header, frame.kind) {
            (header @ None, frame::HEADER) => {
                let (size, properties) =
                    frame::parse_content_header(frame.payload).map_err(|error| Code::UnexpectedFrame.because(error))?;
                self.check_body_size(size)?;
                self.check_unfinished(channel, size as usize)?;
                incoming.body = std::mem::take(&mut self.scratch.body);
                header.insert((size as usize, properties.into()))
            }
            (Some(header), frame::BODY) => {
                incoming.body.extend_from_slice(frame.payload);
                header
            }
            _ => return Err(incoming.interrupted()),
        };
        if incoming.body.len() > *size {
            return Err(Code::FrameError.because("the body is longer than its header says"));
        } else if incoming.body.len() < *size {
            self.channels[channel].incoming = Some(incoming);
            return Ok(());
        }
        let (exchange, routing_key) = (&incoming.exchange[..], &incoming.routing_key[..]);
        let publish = Publish { exchange, routing_key, mandatory: incoming.mandatory, immediate: incoming.immediate };
        let result = self.publish(channel, publish, properties, &incoming.body);
        if incoming.body.capacity() <= 1 << 20 {
            incoming.body.clear();
            self.scratch.body = incoming.body;
        }
        result
    }

    /// A body that has begun is read to its end even during an alarm, so a connection may begin only so many.
    /// Small ones are bounded by the number of channels.
    fn check_unfinished(&self, channel: ChannelKey, size: usize) -> Result<(), Refusal> {
        let most = UNFINISHED_MESSAGES * self.config.max_message_bytes as usize;
        let channels = self.connections[self.channels[channel].connection].channels.values();
        let sizes = channels.filter_map(|&other| Some(self.channels[other].incoming.as_ref()?.header.as_ref()?.0));
        if size > self.config.max_frame_bytes as usize && size + sizes.sum::<usize>() > most {
            let reason = format!("the connection's unfinished messages are larger than {most} bytes in all");
            return Err(Code::PreconditionFailed.because(reason));
        }
        Ok(())
    }

    fn on_method(&mut self, key: ConnectionKey, number: u16, method: AMQPClass) {
        let culprit = (method.get_amqp_class_id(), method.get_amqp_method_id());
        let connection = &self.connections[key];
        let result = match (connection.channels.get(&number).copied(), method) {
            (_, AMQPClass::Connection(method)) if number == 0 || connection.peer.is_none() => {
                self.on_connection_method(key, method)
            }
            _ if number == 0 => Err(connection.phase.unexpected_method()),
            (None, AMQPClass::Channel(channel::AMQPMethod::Open(_))) if connection.phase == Phase::Open => {
                self.open_channel(key, number)
            }
            // Both sides closed the channel at once.
            (None, AMQPClass::Channel(channel::AMQPMethod::CloseOk(_))) => Ok(()),
            (Some(channel), method) if self.channels[channel].incoming.is_none() => {
                let result = self.on_channel_method(channel, method);
                return self.conclude(channel, result, culprit);
            }
            (channel, _) => return self.on_stray(key, channel, culprit),
        };
        if let Err(refusal) = result {
            self.fail_connection(key, refusal, culprit);
        }
    }

    /// A frame for a channel that cannot take it.
    fn on_stray(&mut self, key: ConnectionKey, channel: Option<ChannelKey>, culprit: Culprit) {
        let refusal = match channel.map(|channel| &self.channels[channel].incoming) {
            Some(Some(incoming)) => incoming.interrupted(),
            // The channel is closing.
            Some(None) => return,
            None => Code::ChannelError.because("expected 'channel.open'"),
        };
        self.fail_connection(key, refusal, culprit);
    }

    #[inline]
    fn conclude(&mut self, channel: ChannelKey, result: Result<(), Refusal>, culprit: Culprit) {
        if let Err(refusal) = result {
            self.fail_channel(channel, refusal, culprit);
        }
        self.store.boundary();
    }
}
