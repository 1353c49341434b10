//! AMQP 0-9-1 on the wire. Content stays as bytes; the rare methods go through `amq-protocol`.

pub mod frame;
pub mod method;
pub mod properties;
pub mod table;

/// Bytes that are not what AMQP says they must be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(pub(crate) &'static str);

/// Reads big-endian fields off the front of a slice.
#[derive(Clone, Copy)]
struct Cursor<'a>(&'a [u8]);

impl<'a> Cursor<'a> {
    const SHORT: Malformed = Malformed("a field is cut short");

    #[inline]
    fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (array, rest) = self.0.split_first_chunk().ok_or(Self::SHORT)?;
        self.0 = rest;
        Ok(*array)
    }

    #[inline]
    fn byte(&mut self) -> Result<u8, Malformed> {
        self.array().map(|[byte]| byte)
    }

    #[inline]
    fn short_string(&mut self) -> Result<&'a [u8], Malformed> {
        let length = self.byte()?;
        self.0.split_off(..usize::from(length)).ok_or(Self::SHORT)
    }

    #[inline]
    fn long_string(&mut self) -> Result<&'a [u8], Malformed> {
        let length = u32::from_be_bytes(self.array()?);
        self.0.split_off(..length as usize).ok_or(Self::SHORT)
    }
}

/// Panics past 255 bytes, rather than write a frame that means something else.
#[inline]
fn put_short_string(text: &[u8], out: &mut Vec<u8>) {
    out.push(u8::try_from(text.len()).expect("a short string has at most 255 bytes"));
    out.extend_from_slice(text);
}

fn put_long_string(bytes: &[u8], out: &mut Vec<u8>) {
    out.extend_from_slice(&(bytes.len() as u32).to_be_bytes());
    out.extend_from_slice(bytes);
}
