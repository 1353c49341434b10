//! Numbered, persistent messages: publishing them under a window of confirms, and consuming them in order.

use std::io::{Error, Result};

use ackord_broker::link::Properties;

use crate::client::{Client, Delivery};

/// A message like an order: a content type, an ID, and a body that does not compress and starts with its number.
pub struct Template {
    properties: Vec<u8>,
    body: Vec<u8>,
}

impl Template {
    pub fn new(size: usize) -> Self {
        let (content_type, message_id) = (Some(&b"application/json"[..]), Some(&[b'7'; 36][..]));
        let (mut properties, mut body) = (Vec::new(), vec![0; size]);
        Properties { content_type, message_id, delivery_mode: Some(2), ..Properties::default() }
            .encode(&mut properties);
        rand::fill(&mut body[..]);
        Self { properties, body }
    }

    pub fn publish(&mut self, client: &mut Client, exchange: &str, key: &str, number: u64) -> Result<()> {
        self.body[..8].copy_from_slice(&number.to_be_bytes());
        client.publish(exchange, key, &self.properties, &self.body)
    }
}

/// Calls `publish` with each number below `count`, with at most `window` unconfirmed.
pub fn publish_all(
    client: &mut Client,
    count: u64,
    window: u64,
    mut publish: impl FnMut(&mut Client, u64) -> Result<()>,
) -> Result<()> {
    for number in 0..count {
        client.await_confirms(window - 1)?;
        publish(client, number)?;
    }
    client.await_confirms(0)
}

/// Receives and acks one message for each of `numbers`, and fails if one is missing, repeated or out of order.
pub fn consume_all(client: &mut Client, numbers: impl Iterator<Item = u64>, ack_every: u64) -> Result<()> {
    let mut delivery = Delivery::default();
    for expected in numbers {
        client.receive(&mut delivery)?;
        let number = delivery.body.first_chunk().map(|number| u64::from_be_bytes(*number));
        if number != Some(expected) {
            let again = if delivery.redelivered { ", redelivered" } else { "" };
            return Err(Error::other(format!("expected message {expected}, and got {number:?}{again}")));
        }
        if delivery.tag % ack_every == 0 {
            client.ack(delivery.tag, ack_every > 1);
        }
    }
    if delivery.tag % ack_every != 0 {
        client.ack(delivery.tag, true);
    }
    Ok(())
}
