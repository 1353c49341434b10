//! Limits how many different passwords one address may try.
//!
//! A repeated guess is not counted again. So a service that retries a stale password locks nobody out, and
//! neither do a thousand clients that start at once with the right one.

use std::net::{IpAddr, Ipv6Addr};

use foldhash::HashMap;

use super::Fingerprint;

/// An address may make this many times the guesses that it may make at one user.
const USERS_PER_ADDRESS: usize = 10;

/// One password, tried for one user.
#[derive(Clone, PartialEq)]
pub struct Guess {
    pub user: Box<str>,
    pub fingerprint: Fingerprint,
}

struct Recent {
    guess: Guess,
    until: u64,
    /// It has been checked, and is wrong.
    wrong: bool,
}

pub struct Throttle {
    most: usize,
    /// In milliseconds.
    window: u64,
    sources: HashMap<IpAddr, Vec<Recent>>,
    next_sweep: u64,
}

/// Whoever has one IPv6 address has its whole /64.
fn source(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address => address,
    }
}

impl Throttle {
    pub fn new(most: usize, window: u64) -> Self {
        Self { most, window, sources: HashMap::default(), next_sweep: 0 }
    }

    /// How many milliseconds must pass before a guess may be looked at, if any must.
    pub fn delay(&mut self, address: IpAddr, guess: &Guess, now: u64) -> Option<u64> {
        let recent = self.sources.get_mut(&source(address))?;
        recent.retain(|recent| recent.until > now);
        if recent.iter().any(|recent| recent.guess == *guess) {
            return None;
        }
        let at_user: Vec<_> = recent.iter().filter(|recent| recent.guess.user == guess.user).collect();
        let full = [
            at_user.first().copied().filter(|_| at_user.len() >= self.most),
            recent.first().filter(|_| recent.len() >= self.most * USERS_PER_ADDRESS),
        ];
        full.into_iter().flatten().map(|oldest| oldest.until - now).max()
    }

    /// Counts a guess before it is checked, so that guesses sent together cannot pass the limit.
    pub fn count(&mut self, address: IpAddr, guess: &Guess, now: u64) {
        if now >= self.next_sweep {
            self.next_sweep = now + self.window;
            self.sources.retain(|_, recent| recent.iter().any(|recent| recent.until > now));
        }
        let recent = self.sources.entry(source(address)).or_default();
        if !recent.iter().any(|recent| recent.guess == *guess) {
            recent.push(Recent { guess: guess.clone(), until: now + self.window, wrong: false });
        }
    }

    pub fn is_known_wrong(&self, address: IpAddr, guess: &Guess) -> bool {
        self.sources.get(&source(address)).into_iter().flatten().any(|recent| recent.wrong && recent.guess == *guess)
    }

    /// A guess has been checked. A right one no longer counts.
    pub fn settle(&mut self, address: IpAddr, guess: &Guess, right: bool, now: u64) {
        let recent = self.sources.entry(source(address)).or_default();
        recent.retain(|recent| recent.guess != *guess);
        recent.extend((!right).then(|| Recent { guess: guess.clone(), until: now + self.window, wrong: true }));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::access::Password;

    fn attempt(throttle: &mut Throttle, address: &str, user: &str, password: usize, now: u64) -> Option<u64> {
        let guess = Guess { user: user.into(), fingerprint: Password::guest().fingerprint(&password.to_le_bytes()) };
        let delay = throttle.delay(address.parse().unwrap(), &guess, now);
        if delay.is_none() {
            throttle.count(address.parse().unwrap(), &guess, now);
        }
        delay
    }

    #[test]
    fn different_guesses_are_limited_by_user_and_address_until_the_window_passes() {
        let throttle = &mut Throttle::new(3, 1000);
        (0..3).for_each(|guess| assert_eq!(attempt(throttle, "2001:db8::1", "shop", guess, 100), None));
        assert_eq!(attempt(throttle, "2001:db8::2", "shop", 3, 400), Some(700));
        assert_eq!(attempt(throttle, "2001:db8::1", "shop", 2, 400), None, "a repeat");
        assert_eq!(attempt(throttle, "2001:db8::1", "billing", 3, 400), None, "another user");
        assert_eq!(attempt(throttle, "2001:db8:1::1", "shop", 3, 400), None, "another network");
        assert_eq!(attempt(throttle, "2001:db8::1", "shop", 3, 1100), None);
    }

    #[test]
    fn one_password_cannot_be_tried_on_every_user() {
        let throttle = &mut Throttle::new(3, 1000);
        let heard = (0..100).filter(|user| attempt(throttle, "192.0.2.1", &user.to_string(), 0, 0).is_none());
        assert_eq!(heard.count(), 30);
    }
}
