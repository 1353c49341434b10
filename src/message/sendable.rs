//! Making a received message fit to be sent: brokers pass on text that AMQP forbids, and that lapin will not write.

use amq_protocol::types::{AMQPValue, FieldTable};

use super::{Parts, check_short_text, headers};

/// More than any header of Ackord's own takes.
const OWN_HEADER_BYTES: usize = 8 * 1024;

/// What takes the place of a text that no short string can hold. It is also what a dedup key is made of for such an
/// ID, so a copy has the key of its original.
pub(crate) fn stand_in(text: &str) -> Option<String> {
    check_short_text("text", text).err().map(|_| format!("sha256:{}", crate::dedup::digest(text.as_bytes())))
}

fn sendable_table(table: &FieldTable) -> FieldTable {
    let mut sendable = FieldTable::default();
    for (name, value) in table.inner() {
        sendable.insert(stand_in(name.as_str()).map_or_else(|| name.clone(), Into::into), sendable_value(value));
    }
    sendable
}

fn sendable_value(value: &AMQPValue) -> AMQPValue {
    match value {
        AMQPValue::FieldTable(table) => AMQPValue::FieldTable(sendable_table(table)),
        AMQPValue::FieldArray(items) => {
            AMQPValue::FieldArray(items.as_slice().iter().map(sendable_value).collect::<Vec<_>>().into())
        }
        other => other.clone(),
    }
}

impl Parts {
    /// Puts a stand-in for each property and header name that cannot be sent.
    pub fn make_sendable(&mut self) {
        let rare = &mut *self.rare;
        let properties = [
            &mut self.id,
            &mut self.kind,
            &mut self.content_type,
            &mut rare.content_encoding,
            &mut rare.correlation_id,
            &mut rare.reply_to,
            &mut rare.expiration,
            &mut rare.app_id,
            &mut rare.user_id,
        ];
        for text in properties.into_iter().flatten().chain([&mut self.routing_key]) {
            if let Some(stand_in) = stand_in(text) {
                *text = stand_in.into();
            }
        }
        self.headers = sendable_table(&self.headers);
    }

    /// Keeps only the headers that Ackord reads, at a bounded size whatever a sender has put under their names.
    pub fn shed_foreign_headers(&mut self) {
        if let Some(id) = self.text_header(headers::SPRING_ID).and_then(stand_in) {
            self.set_text_header(headers::SPRING_ID, &id);
        }
        let mut kept = FieldTable::default();
        for name in headers::LASTING {
            let is_small = |value: &&AMQPValue| headers::to_json(value).to_string().len() <= OWN_HEADER_BYTES;
            if let Some(value) = self.headers.inner().get(name).filter(is_small) {
                kept.insert(name.into(), value.clone());
            }
        }
        self.headers = kept;
    }
}
