//! A message's properties.

use super::{Cursor, Malformed, put_long_string, put_short_string};

/// A view of a message's properties that borrows from their wire form.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Properties<'a> {
    /// The body's MIME type.
    pub content_type: Option<&'a [u8]>,
    /// The body's encoding.
    pub content_encoding: Option<&'a [u8]>,
    /// The header table's bytes, without the length before them.
    pub headers: Option<&'a [u8]>,
    /// 2 for a persistent message.
    pub delivery_mode: Option<u8>,
    /// Higher goes first, in a queue that has priorities.
    pub priority: Option<u8>,
    /// What this message answers.
    pub correlation_id: Option<&'a [u8]>,
    /// Where to send the answer.
    pub reply_to: Option<&'a [u8]>,
    /// The time to live in milliseconds, as digits.
    pub expiration: Option<&'a [u8]>,
    /// The publisher's ID for the message.
    pub message_id: Option<&'a [u8]>,
    /// Seconds since 1970.
    pub timestamp: Option<u64>,
    /// The `type` property.
    pub kind: Option<&'a [u8]>,
    /// The publishing user, which the broker verifies.
    pub user_id: Option<&'a [u8]>,
    /// The publishing application.
    pub app_id: Option<&'a [u8]>,
    /// Reserved by AMQP.
    pub cluster_id: Option<&'a [u8]>,
}

impl<'a> Properties<'a> {
    /// Parses the wire form, from the flags word on. It does not look inside the header table.
    #[inline]
    pub fn parse(wire: &'a [u8]) -> Result<Self, Malformed> {
        let mut cursor = Cursor(wire);
        let flags = u16::from_be_bytes(cursor.array()?);
        macro_rules! field {
            ($bit:literal, $read:expr) => {
                if flags & (1 << $bit) == 0 { None } else { Some($read?) }
            };
        }
        let properties = Self {
            content_type: field!(15, cursor.short_string()),
            content_encoding: field!(14, cursor.short_string()),
            headers: field!(13, cursor.long_string()),
            delivery_mode: field!(12, cursor.byte()),
            priority: field!(11, cursor.byte()),
            correlation_id: field!(10, cursor.short_string()),
            reply_to: field!(9, cursor.short_string()),
            expiration: field!(8, cursor.short_string()),
            message_id: field!(7, cursor.short_string()),
            timestamp: field!(6, cursor.array().map(u64::from_be_bytes)),
            kind: field!(5, cursor.short_string()),
            user_id: field!(4, cursor.short_string()),
            app_id: field!(3, cursor.short_string()),
            cluster_id: field!(2, cursor.short_string()),
        };
        if cursor.0.is_empty() { Ok(properties) } else { Err(Malformed("bytes follow the last property")) }
    }

    /// Appends the wire form.
    ///
    /// # Panics
    /// If a property other than `headers` is longer than 255 bytes.
    pub fn encode(&self, out: &mut Vec<u8>) {
        let (start, mut flags) = (out.len(), 0_u16);
        out.extend_from_slice(&[0, 0]);
        macro_rules! fields {
            ($($bit:literal $name:ident $put:expr,)*) => {$(
                if let Some(value) = self.$name {
                    flags |= 1 << $bit;
                    $put(value, out);
                }
            )*};
        }
        let put_byte = |byte, out: &mut Vec<u8>| out.push(byte);
        let put_timestamp = |time: u64, out: &mut Vec<u8>| out.extend_from_slice(&time.to_be_bytes());
        fields! {
            15 content_type put_short_string,
            14 content_encoding put_short_string,
            13 headers put_long_string,
            12 delivery_mode put_byte,
            11 priority put_byte,
            10 correlation_id put_short_string,
            9 reply_to put_short_string,
            8 expiration put_short_string,
            7 message_id put_short_string,
            6 timestamp put_timestamp,
            5 kind put_short_string,
            4 user_id put_short_string,
            3 app_id put_short_string,
            2 cluster_id put_short_string,
        }
        out[start..start + 2].copy_from_slice(&flags.to_be_bytes());
    }
}
