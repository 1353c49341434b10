//! Field tables, written and compared as JSON.

use std::collections::BTreeMap;

use amq_protocol::types::{AMQPValue, FieldTable};
use serde_json::Value;

pub fn table(object: Value) -> FieldTable {
    let Value::Object(fields) = object else { panic!("{object} is no object") };
    fields.into_iter().map(|(name, value)| (name.into(), field(value))).collect::<BTreeMap<_, _>>().into()
}

fn field(value: Value) -> AMQPValue {
    match value {
        Value::Null => AMQPValue::Void,
        Value::Bool(boolean) => boolean.into(),
        Value::Number(number) => number.as_i64().map_or_else(|| number.as_f64().unwrap().into(), AMQPValue::from),
        Value::String(text) => AMQPValue::LongString(text.into()),
        Value::Array(values) => AMQPValue::FieldArray(values.into_iter().map(field).collect::<Vec<_>>().into()),
        Value::Object(_) => table(value).into(),
    }
}

/// Types that JSON lacks, timestamps among them, become their names.
pub fn json(table: &FieldTable) -> Value {
    table.inner().iter().map(|(name, value)| (name.to_string(), json_value(value))).collect()
}

fn json_value(value: &AMQPValue) -> Value {
    match value {
        AMQPValue::Void => Value::Null,
        AMQPValue::Boolean(boolean) => (*boolean).into(),
        AMQPValue::LongLongInt(integer) => (*integer).into(),
        AMQPValue::LongString(text) => text.to_string().into(),
        AMQPValue::FieldArray(array) => array.as_slice().iter().map(json_value).collect(),
        AMQPValue::FieldTable(table) => json(table),
        other => format!("{:?}", other.get_type()).into(),
    }
}
