//! The JSON object in a request. Tools send numbers and booleans as strings too, and `[]` for an empty object.

use amq_protocol::types::{FieldTable, ShortString};
use serde_json::{Map, Value};

use super::failure::Failure;
use super::fields::{field_table, short_string};
use crate::access::Pattern;

#[derive(Clone, Default)]
pub struct Form(pub Map<String, Value>);

impl Form {
    /// No body counts as an empty object.
    pub fn parse(body: &[u8]) -> Result<Self, Failure> {
        let body = body.trim_prefix("\u{feff}".as_bytes());
        if body.trim_ascii().is_empty() {
            return Ok(Self::default());
        }
        match serde_json::from_slice(body) {
            Ok(Value::Object(object)) => Ok(Self(object)),
            Ok(_) => Err(Failure::bad_request("the body is not a JSON object")),
            Err(error) => Err(Failure::bad_request(format!("the body is not JSON in UTF-8: {error}"))),
        }
    }

    /// The error does not repeat the value, which may be a password.
    fn read<'a, T>(
        &'a self,
        key: &str,
        expected: &str,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, Failure> {
        let mistyped = || Failure::bad_request(format!("'{key}' must be {expected}"));
        self.0.get(key).filter(|value| !value.is_null()).map(|value| convert(value).ok_or_else(mistyped)).transpose()
    }

    pub fn required<T>(key: &str, value: Option<T>) -> Result<T, Failure> {
        value.ok_or_else(|| Failure::bad_request(format!("'{key}' is missing")))
    }

    pub fn optional_text(&self, key: &str) -> Result<Option<&str>, Failure> {
        self.read(key, "a string", Value::as_str)
    }

    pub fn text(&self, key: &str) -> Result<&str, Failure> {
        Self::required(key, self.optional_text(key)?)
    }

    /// Empty if it is missing.
    pub fn short_text(&self, key: &str) -> Result<ShortString, Failure> {
        short_string(key, self.optional_text(key)?.unwrap_or_default())
    }

    pub fn pattern(&self, key: &str) -> Result<Pattern, Failure> {
        self.text(key)?.to_owned().try_into().map_err(|problem| Failure::bad_request(format!("'{key}': {problem}")))
    }

    /// False if it is missing.
    pub fn flag(&self, key: &str) -> Result<bool, Failure> {
        let convert = |value: &Value| value.as_bool().or_else(|| value.as_str()?.to_lowercase().parse().ok());
        Ok(self.read(key, "true or false", convert)?.unwrap_or_default())
    }

    pub fn number<T: TryFrom<i64>>(&self, key: &str) -> Result<Option<T>, Failure> {
        let convert = |value: &Value| value.as_i64().or_else(|| value.as_str()?.parse().ok())?.try_into().ok();
        self.read(key, "a whole number within its range", convert)
    }

    /// An array of strings, or one string with commas.
    pub fn words(&self, key: &str) -> Result<Option<Vec<String>>, Failure> {
        self.read(key, "an array of strings", |value| match value {
            Value::String(text) => {
                Some(text.split(',').map(str::trim).filter(|word| !word.is_empty()).map(String::from).collect())
            }
            _ => value.as_array()?.iter().map(|word| word.as_str().map(String::from)).collect(),
        })
    }

    /// Empty if it is missing.
    pub fn object(&self, key: &str) -> Result<Self, Failure> {
        let convert = |value: &Value| match value {
            Value::Array(items) if items.is_empty() => Some(Map::new()),
            _ => value.as_object().cloned(),
        };
        Ok(Self(self.read(key, "an object", convert)?.unwrap_or_default()))
    }

    /// Takes out an array of objects, which is empty if it is missing.
    pub fn take_objects(&mut self, key: &str) -> Result<Vec<Self>, Failure> {
        let objects: Option<Vec<_>> = serde_json::from_value(self.0.remove(key).unwrap_or_default())
            .map_err(|_| Failure::bad_request(format!("'{key}' must be an array of objects")))?;
        Ok(objects.into_iter().flatten().map(Self).collect())
    }

    pub fn table(&self, key: &str) -> Result<FieldTable, Failure> {
        field_table(&self.object(key)?.0)
    }
}
