//! Bounds the prefetch in bytes. Brokers count only messages, so when the bodies in hand pass the budget
//! the channel is opened again with a count that fits, and once they are small again, with the full one.

/// Reopening costs a few milliseconds, so it must not follow every change of size.
const SMALL_IN_A_ROW: u32 = 1000;

pub(super) struct Prefetch {
    full: u16,
    budget_bytes: usize,
    count: u16,
    small_in_a_row: u32,
}

impl Prefetch {
    pub fn new(full: u16, budget_bytes: usize) -> Self {
        Self { full, budget_bytes, count: full, small_in_a_row: 0 }
    }

    pub fn count(&self) -> u16 {
        self.count
    }

    /// Notes a delivery of `bytes`, with which `held` deliveries take `held_bytes`. True if the count has changed.
    pub fn must_change(&mut self, bytes: usize, held_bytes: usize, held: usize) -> bool {
        let before = self.count;
        let is_small = bytes * usize::from(self.full) <= self.budget_bytes;
        self.small_in_a_row = if is_small { self.small_in_a_row.saturating_add(1) } else { 0 };
        if held_bytes > self.budget_bytes {
            let fitting = held * self.budget_bytes / held_bytes;
            self.count = self.count.min(fitting.clamp(1, u16::MAX.into()) as u16);
            self.small_in_a_row = 0;
        } else if self.small_in_a_row == SMALL_IN_A_ROW {
            self.count = self.full;
        }
        self.count != before
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_bodies_shrink_the_count_and_small_ones_restore_it() {
        let mut prefetch = Prefetch::new(64, 1000);
        assert!(!prefetch.must_change(300, 900, 3));
        assert!(prefetch.must_change(300, 1200, 4));
        assert_eq!(prefetch.count(), 3);

        assert!(prefetch.must_change(5000, 5000, 1));
        assert!(!prefetch.must_change(5000, 5000, 1), "one message always fits");

        let changes = (0..SMALL_IN_A_ROW * 3).filter(|_| prefetch.must_change(10, 10, 1)).count();
        assert_eq!((changes, prefetch.count()), (1, 64));
    }
}
