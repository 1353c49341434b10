//! AMQP's field tables as JSON, and back.

use amq_protocol::types::{AMQPValue, FieldTable, ShortString};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde::{Serialize, Serializer};
use serde_json::{Map, Value as Json};

use super::failure::Failure;
use crate::wire::table::{Table, Value};

pub fn short_string(what: &str, text: &str) -> Result<ShortString, Failure> {
    if text.len() > 255 {
        return Err(Failure::bad_request(format!("'{what}' may have 255 bytes, and has {}", text.len())));
    }
    Ok(text.into())
}

pub fn field_table(object: &Map<String, Json>) -> Result<FieldTable, Failure> {
    let mut table = FieldTable::default();
    for (name, value) in object {
        table.insert(short_string("the name of a field", name)?, field_value(value)?);
    }
    Ok(table)
}

fn field_value(value: &Json) -> Result<AMQPValue, Failure> {
    Ok(match value {
        Json::Null => AMQPValue::Void,
        Json::Bool(boolean) => AMQPValue::Boolean(*boolean),
        Json::Number(number) => match number.as_i64() {
            Some(integer) => AMQPValue::LongLongInt(integer),
            None => AMQPValue::Double(number.as_f64().expect("every JSON number has a nearest float")),
        },
        Json::String(text) => AMQPValue::LongString(text.as_str().into()),
        Json::Array(items) => {
            AMQPValue::FieldArray(items.iter().map(field_value).collect::<Result<Vec<_>, _>>()?.into())
        }
        Json::Object(object) => AMQPValue::FieldTable(field_table(object)?),
    })
}

/// A table's bytes, which serialize as an object.
#[derive(Clone, Default)]
pub struct Fields(pub Box<[u8]>);

impl Fields {
    pub fn encode(table: &FieldTable) -> Result<Self, Failure> {
        Table::encode(table).map(|bytes| Self(bytes.into())).map_err(Failure::bad_request)
    }
}

impl Serialize for Fields {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Shown(Value::Table(Table(&self.0))).serialize(serializer)
    }
}

pub struct Shown<'a>(pub Value<'a>);

impl Serialize for Shown<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Value::Void => serializer.serialize_none(),
            Value::Boolean(boolean) => serializer.serialize_bool(boolean),
            Value::Integer(integer) => serializer.serialize_i64(integer),
            Value::Float(float) => serializer.serialize_f64(float),
            Value::Decimal(scale, digits) => serializer.serialize_f64(f64::from(digits) / 10_f64.powi(scale.into())),
            Value::Timestamp(seconds) => serializer.serialize_u64(seconds),
            Value::Text(bytes) | Value::Bytes(bytes) => match str::from_utf8(bytes) {
                Ok(text) => serializer.serialize_str(text),
                Err(_) => serializer.serialize_str(&format!("Not UTF-8, base64 is: {}", BASE64_STANDARD.encode(bytes))),
            },
            Value::Array(array) => serializer.collect_seq(array.values().map(Shown)),
            Value::Table(table) => serializer
                .collect_map(table.fields().map(|field| (String::from_utf8_lossy(field.name), Shown(field.value)))),
        }
    }
}
