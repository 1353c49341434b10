//! A message's properties in the form that lapin carries and the outbox stores.

use amq_protocol::protocol::BasicProperties;
use amq_protocol::types::ShortString;
use bytestring::ByteString;

use super::{Parts, Rare};

impl Parts {
    pub fn delivery_mode(&self) -> u8 {
        if self.transient { 1 } else { 2 }
    }

    pub fn properties(&self) -> BasicProperties {
        let properties = self.properties_but_headers();
        if self.headers.inner().is_empty() { properties } else { properties.with_headers(self.headers.clone()) }
    }

    pub fn properties_but_headers(&self) -> BasicProperties {
        type Setter = fn(BasicProperties, ShortString) -> BasicProperties;
        let texts: [(_, Setter); 9] = [
            (&self.id, BasicProperties::with_message_id),
            (&self.kind, BasicProperties::with_type),
            (&self.content_type, BasicProperties::with_content_type),
            (&self.rare.content_encoding, BasicProperties::with_content_encoding),
            (&self.rare.correlation_id, BasicProperties::with_correlation_id),
            (&self.rare.reply_to, BasicProperties::with_reply_to),
            (&self.rare.expiration, BasicProperties::with_expiration),
            (&self.rare.app_id, BasicProperties::with_app_id),
            (&self.rare.user_id, BasicProperties::with_user_id),
        ];
        let mut properties = BasicProperties::default().with_delivery_mode(self.delivery_mode());
        for (text, set) in texts {
            if let Some(text) = text {
                properties = set(properties, (**text).into());
            }
        }
        if let Some(priority) = self.rare.priority {
            properties = properties.with_priority(priority);
        }
        if let Some(timestamp) = self.rare.timestamp {
            properties = properties.with_timestamp(timestamp);
        }
        properties
    }

    pub fn received(exchange: String, routing_key: String, properties: &BasicProperties, body: Vec<u8>) -> Self {
        let text = |text: &Option<ShortString>| text.as_ref().map(|text| ByteString::from(text.as_str()));
        Self {
            exchange: exchange.into(),
            routing_key: routing_key.into(),
            body: body.into(),
            headers: properties.headers().clone().unwrap_or_default(),
            id: text(properties.message_id()),
            kind: text(properties.kind()),
            content_type: text(properties.content_type()),
            rare: Rare {
                content_encoding: text(properties.content_encoding()),
                correlation_id: text(properties.correlation_id()),
                reply_to: text(properties.reply_to()),
                expiration: text(properties.expiration()),
                app_id: text(properties.app_id()),
                user_id: text(properties.user_id()),
                priority: *properties.priority(),
                timestamp: *properties.timestamp(),
                ..Rare::default()
            }
            .into(),
            transient: *properties.delivery_mode() != Some(2),
            ..Self::default()
        }
    }
}
