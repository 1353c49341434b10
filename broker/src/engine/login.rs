//! Logins, for both ports. A slow hash is handed to the driver, one at a time, so that messages keep flowing.

use std::collections::VecDeque;
use std::net::IpAddr;

use super::{ConnectionKey, Engine};
use crate::Config;
use crate::access::{Credentials, DEFAULT_USER, Guess, Password, Throttle};

/// Past this many waiting logins, more are told to try later.
const MOST_WAITING: usize = 16_384;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Denial {
    #[error("The name or password is wrong")]
    WrongPassword,
    #[error("User can only log in via localhost")]
    LoopbackOnly,
    #[error("Too many failed logins; try again in {seconds} s")]
    Throttled { seconds: u64 },
}

/// The user's name, or why the login failed.
pub type Verdict = Result<Box<str>, Denial>;

type Answer = Box<dyn FnOnce(&Engine, Verdict) + Send>;

/// Who waits for a verdict.
pub enum Applicant {
    Connection(ConnectionKey),
    Request(Answer),
}

pub struct Login {
    pub credentials: Credentials,
    pub address: IpAddr,
    /// It comes from this machine, and not through a proxy or another site's page.
    pub is_local: bool,
    pub applicant: Applicant,
}

/// Work for another thread. Its result goes to [`Engine::finish_password_check`].
pub struct PasswordCheck {
    stored: Password,
    guess: Box<[u8]>,
}

impl PasswordCheck {
    pub fn run(self) -> bool {
        self.stored.matches_slowly(&self.guess)
    }
}

pub struct Logins {
    throttle: Throttle,
    waiting: VecDeque<Login>,
    checking: Option<(Login, Guess)>,
}

impl Logins {
    pub fn new(config: &Config) -> Self {
        let throttle = Throttle::new(config.max_failed_logins.into(), config.failed_login_window.as_millis() as u64);
        Self { throttle, waiting: VecDeque::new(), checking: None }
    }
}

impl Engine {
    pub fn start_login(&mut self, login: Login) {
        let guess = self.guess(&login);
        let delay = self.logins.throttle.delay(login.address, &guess, self.now);
        let verdict = match delay.map(|delay| Err(Denial::Throttled { seconds: delay.div_ceil(1000) })) {
            None => self.quick_verdict(&login, &guess),
            throttled => throttled,
        };
        if let Some(verdict) = verdict {
            return self.pronounce(login, verdict);
        }
        self.logins.throttle.count(login.address, &guess, self.now);
        if self.logins.waiting.len() >= MOST_WAITING {
            return self.pronounce(login, Err(Denial::Throttled { seconds: 1 }));
        }
        self.logins.waiting.push_back(login);
    }

    /// The next hash to compute, unless one is under way. Logins that an earlier one has decided are answered.
    pub fn next_password_check(&mut self) -> Option<PasswordCheck> {
        while self.logins.checking.is_none() {
            let login = self.logins.waiting.pop_front()?;
            if matches!(login.applicant, Applicant::Connection(key) if !self.awaits_verdict(key)) {
                continue;
            }
            let guess = self.guess(&login);
            if let Some(verdict) = self.quick_verdict(&login, &guess) {
                self.pronounce(login, verdict);
                continue;
            }
            let check =
                PasswordCheck { stored: self.password_of(&guess.user), guess: login.credentials.password.clone() };
            self.logins.checking = Some((login, guess));
            return Some(check);
        }
        None
    }

    pub fn finish_password_check(&mut self, right: bool) {
        let (login, guess) = self.logins.checking.take().expect("a check is under way");
        // The password may have changed meanwhile. Then the fingerprint is stale, and the login is checked again.
        if let Some(account) = self.accounts.get_mut(&guess.user).filter(|_| right) {
            account.proven = Some(guess.fingerprint);
        }
        self.logins.throttle.settle(login.address, &guess, right, self.now);
        self.logins.waiting.push_front(login);
    }

    fn password_of(&self, user: &str) -> Password {
        self.accounts.get(user).map(|account| account.user.password.clone()).unwrap_or_default()
    }

    fn guess(&self, Login { credentials, .. }: &Login) -> Guess {
        let fingerprint = self.password_of(&credentials.user).fingerprint(&credentials.password);
        Guess { user: credentials.user.clone(), fingerprint }
    }

    /// The verdict, if it needs no slow hash.
    fn quick_verdict(&self, login: &Login, guess: &Guess) -> Option<Verdict> {
        if *guess.user == *DEFAULT_USER && !login.is_local {
            return Some(Err(Denial::LoopbackOnly));
        }
        let is_right = self.accounts.get(&guess.user).is_some_and(|account| match &account.user.password {
            password if password.is_slow() => account.proven == Some(guess.fingerprint),
            password => password.matches(&login.credentials.password),
        });
        if is_right {
            return Some(Ok(guess.user.clone()));
        }
        self.logins.throttle.is_known_wrong(login.address, guess).then_some(Err(Denial::WrongPassword))
    }

    fn pronounce(&mut self, login: Login, verdict: Verdict) {
        if let Err(denial) = verdict {
            self.counters.failed_logins += 1;
            // A name that is no user's may be a password, typed into the wrong field.
            let user = self.accounts.contains_key(&login.credentials.user).then_some(&login.credentials.user);
            tracing::warn!(peer = %login.address, ?user, reason = %denial, "a login was refused");
        }
        match login.applicant {
            Applicant::Connection(key) => self.conclude_login(key, verdict),
            Applicant::Request(answer) => answer(self, verdict),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use amq_protocol::frame::{AMQPFrame, gen_frame};
    use amq_protocol::protocol::{AMQPClass, connection};

    use super::*;
    use crate::engine::connection::Phase;
    use crate::store::{MemoryDisk, Store};

    /// The engine has no sockets, so a client can be said to come from anywhere.
    fn admits_guest_from(peer: &str) -> bool {
        let (store, _) = Store::open(Arc::new(MemoryDisk::default()), 1 << 20, 0).unwrap();
        let mut engine = Engine::new(Config::default(), store, 0, 0).unwrap();
        let (key, mechanism, response) =
            (engine.accept(peer.parse().unwrap()), "PLAIN".into(), "\0guest\0guest".into());
        let start = connection::AMQPMethod::StartOk(connection::StartOk { mechanism, response, ..Default::default() });
        let frame = gen_frame(&AMQPFrame::Method(0, AMQPClass::Connection(start)))(Vec::new().into()).unwrap().write;
        engine.receive(key, b"AMQP\0\0\x09\x01");
        engine.receive(key, &frame);
        engine.connections[key].phase == Phase::AwaitingTuneOk
    }

    #[test]
    fn guest_logs_in_from_loopback_only() {
        assert_eq!(["127.0.0.1:1", "[::1]:1", "[::ffff:127.0.0.1]:1"].map(admits_guest_from), [true; 3]);
        assert_eq!(["192.0.2.1:1", "[2001:db8::1]:1"].map(admits_guest_from), [false; 2]);
    }
}
