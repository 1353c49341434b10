//! Header bindings, filed under a condition that a matching message must meet.

use std::sync::Arc;

use super::{Binding, Bucket, Buckets, Destination};
use crate::wire::table::{Field, Table, Value};

/// A binding's `x-match`.
#[derive(Clone, Copy)]
pub struct Mode {
    any: bool,
    with_x: bool,
}

impl Mode {
    /// Nothing, if `x-match` is not one of its four forms.
    pub fn of(arguments: Table<'_>) -> Option<Self> {
        match arguments.get("x-match") {
            None | Some(Value::Text(b"all")) => Some(Self { any: false, with_x: false }),
            Some(Value::Text(b"any")) => Some(Self { any: true, with_x: false }),
            Some(Value::Text(b"all-with-x")) => Some(Self { any: false, with_x: true }),
            Some(Value::Text(b"any-with-x")) => Some(Self { any: true, with_x: true }),
            Some(_) => None,
        }
    }
}

/// Whether one condition is enough, and the conditions.
fn conditions(binding: &Binding) -> (bool, impl Iterator<Item = Field<'_>>) {
    let arguments = Table(&binding.arguments);
    let mode = Mode::of(arguments).expect("x-match was checked when the binding was made");
    let counts = move |field: &Field| field.name != b"x-match" && (mode.with_x || !field.name.starts_with(b"x-"));
    (mode.any, arguments.fields().filter(counts))
}

/// A void condition asks only that the header be there.
fn index_key(name: &[u8], value: Value<'_>, key: &mut Vec<u8>) {
    key.clear();
    value.put_field(name, key);
}

fn index_keys<'a>(conditions: impl Iterator<Item = Field<'a>>) -> impl Iterator<Item = Vec<u8>> {
    conditions.map(|field| {
        let mut key = Vec::new();
        index_key(field.name, field.value, &mut key);
        key
    })
}

#[derive(Default)]
pub struct Index {
    /// An `any` binding is under each of its conditions, and an `all` binding under its rarest.
    by_condition: Buckets,
    unconditional: Bucket,
    key: Vec<u8>,
}

impl Index {
    pub fn add(&mut self, binding: Arc<Binding>) {
        let (any, conditions) = conditions(&binding);
        let keys = index_keys(conditions);
        if any {
            return keys.for_each(|key| self.by_condition.add(&key, binding.clone()));
        }
        match keys.min_by_key(|key| self.by_condition.0.get(&key[..]).map_or(0, |bucket| bucket.0.len())) {
            Some(key) => self.by_condition.add(&key, binding),
            None => self.unconditional.0.push(binding),
        }
    }

    pub fn remove(&mut self, binding: &Arc<Binding>) {
        index_keys(conditions(binding).1).for_each(|key| self.by_condition.remove(&key, binding));
        self.unconditional.remove(binding);
    }

    pub fn route(&mut self, headers: Table<'_>, found: &mut Vec<Destination>) {
        self.unconditional.route(found);
        let holds = |condition: Field| {
            headers.get(condition.name).is_some_and(|value| condition.value == Value::Void || condition.value == value)
        };
        for (name, value) in headers.fields().flat_map(|field| [(field.name, field.value), (field.name, Value::Void)]) {
            index_key(name, value, &mut self.key);
            for binding in self.by_condition.0.get(&self.key[..]).into_iter().flat_map(|bucket| &bucket.0) {
                let (any, mut conditions) = conditions(binding);
                if any || conditions.all(holds) {
                    found.push(binding.destination);
                }
            }
        }
    }
}
