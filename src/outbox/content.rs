//! A message as the bytes of one outbox row:
//! a byte for the form (0 mandatory, 1 not), the exchange and the routing key as AMQP short strings,
//! the headers as an AMQP table, the other properties as in an AMQP content header, and the body.
//!
//! The headers stand apart since parsed properties give theirs up only as a copy.

use std::time::Duration;

use amq_protocol::protocol::basic::{gen_properties, parse_properties};
use amq_protocol::types::generation::gen_field_table;
use amq_protocol::types::parsing::{parse_field_table, parse_short_string};

use super::{NewRow, RowState};
use crate::Message;
use crate::message::Parts;

impl NewRow {
    /// The row of a valid message that has not been tried yet.
    pub(crate) fn of(message: &Message) -> Self {
        let parts = &*message.0;
        let mut content = Vec::with_capacity(parts.body.len() + 192);
        content.push(parts.may_be_unroutable.into());
        for text in [&parts.exchange, &parts.routing_key] {
            content.push(text.len() as u8);
            content.extend_from_slice(text.as_bytes());
        }
        let written = gen_field_table(&parts.headers)(content.into());
        let written = written.and_then(gen_properties(&parts.properties_but_headers()));
        let mut content = written.expect("the message is valid").write;
        content.extend_from_slice(&parts.body);
        Self {
            id: message.id().unwrap_or_default().into(),
            ordering_key: message.ordering_key().map(Into::into),
            content,
            state: if parts.rare.delay.is_some() { RowState::Scheduled } else { RowState::Ready },
            wait: parts.rare.delay.unwrap_or(Duration::ZERO),
            attempts: 0,
            error: None,
        }
    }
}

pub(super) fn decode(content: Vec<u8>) -> Option<Message> {
    let (&form @ (0 | 1), rest) = content.split_first()? else { return None };
    let (rest, exchange) = parse_short_string(rest).ok()?;
    let (rest, routing_key) = parse_short_string(rest).ok()?;
    let (rest, headers) = parse_field_table(rest).ok()?;
    let (body, properties) = parse_properties(rest).ok()?;
    let body_start = content.len() - body.len();
    let mut parts = Parts::received(exchange.into(), routing_key.into(), &properties, content);
    bytes::Buf::advance(&mut parts.body, body_start);
    (parts.headers, parts.may_be_unroutable) = (headers, form == 1);
    Some(parts.into())
}
