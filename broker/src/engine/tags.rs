//! A map from delivery tags. They are added in order and mostly leave in order, so a deque beats a tree.

use std::collections::VecDeque;

/// So many slots are never worth a sweep or a smaller buffer.
const FEW: usize = 1024;

/// The slots are in order of tag, and the first is never vacant.
pub struct Tags<T> {
    slots: VecDeque<(u64, Option<T>)>,
    len: usize,
}

impl<T> Default for Tags<T> {
    fn default() -> Self {
        Self { slots: VecDeque::new(), len: 0 }
    }
}

impl<T> Tags<T> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.slots.iter().filter_map(|(_, value)| value.as_ref())
    }

    pub fn contains(&self, tag: u64) -> bool {
        self.find(tag).is_some_and(|index| self.slots[index].1.is_some())
    }

    /// `tag` is higher than any before it.
    #[inline]
    pub fn push(&mut self, tag: u64, value: T) {
        self.slots.push_back((tag, Some(value)));
        self.len += 1;
    }

    /// Puts back tags that were removed, in any order.
    pub fn restore(&mut self, entries: impl Iterator<Item = (u64, T)>) {
        self.slots.retain(|(_, value)| value.is_some());
        entries.for_each(|(tag, value)| self.push(tag, value));
        self.slots.make_contiguous().sort_by_key(|&(tag, _)| tag);
    }

    #[inline]
    pub fn remove(&mut self, tag: u64) -> Option<T> {
        let index = self.find(tag)?;
        let value = self.slots[index].1.take()?;
        self.len -= 1;
        while self.slots.pop_front_if(|(_, value)| value.is_none()).is_some() {}
        if self.slots.len() > 2 * self.len + FEW {
            self.slots.retain(|(_, value)| value.is_some());
        }
        if self.slots.capacity() > 4 * (self.slots.len() + FEW) {
            self.slots.shrink_to(2 * self.slots.len());
        }
        Some(value)
    }

    /// Removes the lowest tag, unless it is above `last`.
    #[inline]
    pub fn pop_through(&mut self, last: u64) -> Option<(u64, T)> {
        let &(tag, _) = self.slots.front().filter(|(tag, _)| *tag <= last)?;
        Some((tag, self.remove(tag)?))
    }

    #[inline]
    fn find(&self, tag: u64) -> Option<usize> {
        // Unless something was swept, or needed no ack, the tags are consecutive.
        let guess = usize::try_from(tag.checked_sub(self.slots.front()?.0)?).ok()?;
        match self.slots.get(guess) {
            Some(&(found, _)) if found == tag => Some(guess),
            _ => self.slots.binary_search_by_key(&tag, |&(tag, _)| tag).ok(),
        }
    }
}

#[test]
fn tags_behave_as_an_ordered_map_and_stay_small_behind_one_that_is_never_acked() {
    use rand::{RngExt, SeedableRng};

    let mut random = rand::rngs::StdRng::seed_from_u64(1);
    let (mut tags, mut model, mut removed) = (Tags::default(), std::collections::BTreeMap::new(), Vec::new());
    for tag in (1..20_000_u64).filter(|tag| tag % 7 != 0) {
        tags.push(tag, tag);
        model.insert(tag, tag);
        for recent in [(); 8].map(|()| tag.saturating_sub(random.random_range(0..20)).max(2)) {
            assert_eq!(tags.contains(recent), model.contains_key(&recent));
            let value = tags.remove(recent);
            assert_eq!(value, model.remove(&recent));
            removed.extend(value.filter(|value| value % 100 == 0));
        }
        if tag % 5000 == 0 {
            model.extend(removed.iter().map(|&tag| (tag, tag)));
            tags.restore(removed.drain(..).rev().map(|tag| (tag, tag)));
        }
        assert!(tags.len() == model.len() && tags.slots.len() <= 2 * model.len() + FEW);
    }
    assert!(tags.values().eq(model.values()));
    assert!(std::iter::from_fn(|| tags.pop_through(15_000)).eq(model.into_iter().filter(|&(tag, _)| tag <= 15_000)));
}
