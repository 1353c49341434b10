//! For an ordered subscription: one message at a time for each key.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};

/// A key is here while one of its messages is under way, with those that wait for it.
pub(super) struct Lanes<T>(HashMap<String, VecDeque<T>>);

impl<T> Lanes<T> {
    pub fn new() -> Self {
        Self(HashMap::new())
    }

    /// Gives the item back if it may start now.
    pub fn enter(&mut self, key: String, item: T) -> Option<T> {
        match self.0.entry(key) {
            Entry::Occupied(mut lane) => {
                lane.get_mut().push_back(item);
                None
            }
            Entry::Vacant(lane) => {
                lane.insert(VecDeque::new());
                Some(item)
            }
        }
    }

    /// The key's message is settled. Gives the next, which may start now.
    pub fn leave(&mut self, key: &str) -> Option<T> {
        let next = self.0.get_mut(key)?.pop_front();
        if next.is_none() {
            self.0.remove(key);
        }
        next
    }
}
