//! Who may log in.

use std::net::IpAddr;

use crate::wire::table::{Table, Value};

/// The user that in-process links act as.
pub const DEFAULT_USER: &str = "guest";
const DEFAULT_PASSWORD: &str = "guest";
pub const MECHANISMS: &str = "PLAIN AMQPLAIN";

/// A login attempt. It has no `Debug`, so that the password reaches no log.
pub struct Credentials<'a> {
    user: &'a [u8],
    password: &'a [u8],
}

impl<'a> Credentials<'a> {
    /// Nothing, if the mechanism is unknown or the response is not of its form.
    pub fn parse(mechanism: &str, response: &'a [u8]) -> Option<Self> {
        match mechanism {
            "PLAIN" => {
                let mut parts = response.splitn(3, |&byte| byte == 0).skip(1);
                Some(Self { user: parts.next()?, password: parts.next()? })
            }
            "AMQPLAIN" => {
                let field = |name| Table(response).get(name).and_then(Value::text);
                Some(Self { user: field("LOGIN")?, password: field("PASSWORD")? })
            }
            _ => None,
        }
    }

    /// The user's name, if the login is good. The default user is known to all, so it works from loopback only.
    pub fn verify(&self, peer: IpAddr) -> Option<&'static str> {
        let matches = self.user == DEFAULT_USER.as_bytes() && self.password == DEFAULT_PASSWORD.as_bytes();
        (matches && peer.to_canonical().is_loopback()).then_some(DEFAULT_USER)
    }
}
