//! Frames, and the content that follows a method.

use super::{Cursor, Malformed};

/// What a client sends first.
pub const PROTOCOL_HEADER: &[u8; 8] = b"AMQP\0\0\x09\x01";
/// The type of a method frame.
pub const METHOD: u8 = 1;
/// The type of a content header frame.
pub const HEADER: u8 = 2;
/// The type of a content body frame.
pub const BODY: u8 = 3;
/// The type of a heartbeat frame.
pub const HEARTBEAT: u8 = 8;
/// A frame's size beyond its payload.
pub const OVERHEAD: usize = 8;
const END: u8 = 0xCE;

/// One frame, borrowed from the input.
#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    /// The frame type.
    pub kind: u8,
    /// The channel number.
    pub channel: u16,
    /// What lies between the size and the end marker.
    pub payload: &'a [u8],
}

/// Why the input is not a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameError {
    /// The payload would have this size, which is past the limit.
    TooLarge(usize),
    /// The end marker is wrong.
    BadEnd,
}

impl<'a> Frame<'a> {
    /// The frame that `input` starts with, or nothing if more must arrive first.
    #[inline]
    pub fn parse(input: &'a [u8], max_payload: usize) -> Result<Option<Self>, FrameError> {
        let Some((&[kind, c0, c1, size @ ..], rest)) = input.split_first_chunk::<7>() else { return Ok(None) };
        let size = u32::from_be_bytes(size) as usize;
        match rest.get(size) {
            _ if size > max_payload => Err(FrameError::TooLarge(size)),
            None => Ok(None),
            Some(&END) => Ok(Some(Self { kind, channel: u16::from_be_bytes([c0, c1]), payload: &rest[..size] })),
            Some(_) => Err(FrameError::BadEnd),
        }
    }

    /// The size on the wire.
    pub fn size(&self) -> usize {
        self.payload.len() + OVERHEAD
    }
}

/// A content header's body size and properties.
#[inline]
pub fn parse_content_header(payload: &[u8]) -> Result<(u64, &[u8]), Malformed> {
    let mut cursor = Cursor(payload);
    let [0, 60, _, _] = cursor.array()? else { return Err(Malformed("the content header is not of class basic")) };
    Ok((u64::from_be_bytes(cursor.array()?), cursor.0))
}

/// Appends a frame whose payload `fill` writes.
#[inline]
pub fn put(kind: u8, channel: u16, out: &mut Vec<u8>, fill: impl FnOnce(&mut Vec<u8>)) {
    let [c0, c1] = channel.to_be_bytes();
    out.extend_from_slice(&[kind, c0, c1, 0, 0, 0, 0]);
    let start = out.len();
    fill(out);
    let size = (out.len() - start) as u32;
    out[start - 4..start].copy_from_slice(&size.to_be_bytes());
    out.push(END);
}

/// Appends a content header and as many body frames as `frame_max` requires.
#[inline]
pub fn put_content(channel: u16, properties: &[u8], body: &[u8], frame_max: usize, out: &mut Vec<u8>) {
    put(HEADER, channel, out, |out| {
        out.extend_from_slice(&[0, 60, 0, 0]);
        out.extend_from_slice(&(body.len() as u64).to_be_bytes());
        out.extend_from_slice(properties);
    });
    for chunk in body.chunks(frame_max - OVERHEAD) {
        put(BODY, channel, out, |out| out.extend_from_slice(chunk));
    }
}
