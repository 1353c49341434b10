//! The messages that one channel has sent and the broker has not yet answered for.

use std::collections::VecDeque;

use tokio::time::Instant;

use crate::Message;

pub(super) struct InFlight<T> {
    pub item: T,
    pub sent_at: Instant,
    pub returned: bool,
}

pub(super) struct Window<T> {
    /// In the order sent. An answered message leaves a hole until those before it are answered.
    entries: VecDeque<Option<InFlight<T>>>,
    /// How many numbers came before the first entry.
    passed: u64,
    unanswered: usize,
}

impl<T: AsRef<Message>> Window<T> {
    pub fn new() -> Self {
        Self { entries: VecDeque::new(), passed: 0, unanswered: 0 }
    }

    pub fn len(&self) -> usize {
        self.unanswered
    }

    pub fn oldest(&self) -> Option<&InFlight<T>> {
        self.entries.front()?.as_ref()
    }

    /// That of the oldest, or if there is none, of the next to be sent.
    pub fn first_number(&self) -> u64 {
        self.passed + 1
    }

    pub fn push(&mut self, item: T, sent_at: Instant) {
        self.entries.push_back(Some(InFlight { item, sent_at, returned: false }));
        self.unanswered += 1;
    }

    /// A return carries no number, so it is matched by its contents. Where two messages in flight cannot be told
    /// apart, both count as returned: a needless resend is safe, and a false success is not.
    pub fn mark_returned(&mut self, returned: &Message) {
        let returned = &*returned.0;
        let mut candidates: Vec<_> = (self.entries.iter_mut().flatten())
            .filter(|entry| {
                let sent = &*entry.item.as_ref().0;
                (&sent.id, &sent.routing_key, &sent.exchange)
                    == (&returned.id, &returned.routing_key, &returned.exchange)
            })
            .collect();
        // A broker may edit headers, as it does by removing `BCC`; then they cannot narrow the choice.
        let same_headers = |entry: &&mut InFlight<T>| entry.item.as_ref().0.headers == returned.headers;
        if candidates.iter().all(|entry| !entry.item.as_ref().0.headers.contains_key("BCC"))
            && candidates.iter().any(same_headers)
        {
            candidates.retain(same_headers);
        }
        candidates.into_iter().for_each(|entry| entry.returned = true);
    }

    /// Removes the message with this number, and with `multiple` all before it.
    pub fn answer(&mut self, number: u64, multiple: bool, mut each: impl FnMut(InFlight<T>)) {
        let end = number.saturating_sub(self.passed) as usize;
        let start = if multiple { 0 } else { end.saturating_sub(1) };
        let held = self.entries.len();
        for entry in self.entries.range_mut(start.min(held)..end.min(held)).filter_map(Option::take) {
            self.unanswered -= 1;
            each(entry);
        }
        while let Some(None) = self.entries.front() {
            self.entries.pop_front();
            self.passed += 1;
        }
    }

    /// Gives up on every message. Late answers for them are ignored.
    pub fn abandon(&mut self) -> Vec<T> {
        let mut items = Vec::new();
        self.answer(u64::MAX, true, |entry| items.push(entry.item));
        items
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl AsRef<Message> for Message {
        fn as_ref(&self) -> &Message {
            self
        }
    }

    fn window_of(messages: &[Message]) -> Window<Message> {
        let mut window = Window::new();
        messages.iter().for_each(|message| window.push(message.clone(), Instant::now()));
        window
    }

    fn returned_flags(window: &mut Window<Message>, number: u64, multiple: bool) -> Vec<bool> {
        let mut flags = Vec::new();
        window.answer(number, multiple, |entry| flags.push(entry.returned));
        flags
    }

    #[test]
    fn a_return_finds_its_message_among_others_with_the_same_id() {
        let message = |key, region| Message::new("x", key, "").with_id("same").with_header("region", region);
        let sent = [message("a", "eu"), message("b", "eu"), message("b", "us")];
        let mut window = window_of(&sent);
        window.mark_returned(&sent[2]);
        assert_eq!(returned_flags(&mut window, 3, true), [false, false, true]);
    }

    #[test]
    fn each_message_is_answered_once_in_any_order() {
        let mut window = window_of(&vec![Message::to_queue("q", ""); 4]);
        assert_eq!(returned_flags(&mut window, 3, false).len(), 1);
        assert_eq!(returned_flags(&mut window, 3, true).len(), 2);
        assert_eq!(returned_flags(&mut window, 2, false).len(), 0);
        assert_eq!(window.abandon().len(), 1);

        window.push(Message::to_queue("q", ""), Instant::now());
        assert_eq!(returned_flags(&mut window, 4, true).len(), 0, "a late answer must not confirm a newer message");
        assert_eq!(returned_flags(&mut window, 5, false).len(), 1);
    }
}
