//! Users, and what they may do.

mod password;
mod pattern;
mod throttle;

use serde::{Deserialize, Serialize};

pub use password::{Algorithm, Fingerprint, Password};
pub use pattern::Pattern;
pub use throttle::{Guess, Throttle};

use crate::wire::table::{Table, Value};

/// The user that a new broker has, and that in-process links act as. It logs in from loopback only.
pub const DEFAULT_USER: &str = "guest";
pub const MECHANISMS: &str = "PLAIN AMQPLAIN";
pub const ADMINISTRATOR: &str = "administrator";

/// Checks the name of a new user, virtual host or policy.
pub fn check_name(kind: &str, name: &str) -> Result<(), String> {
    if !(1..=255).contains(&name.len()) || name.contains(char::is_control) {
        return Err(format!("the name of a {kind} has 1 to 255 bytes, and no control character"));
    }
    Ok(())
}

/// A login attempt. It has no `Debug`, so that the password reaches no log.
pub struct Credentials {
    pub user: Box<str>,
    pub password: Box<[u8]>,
}

impl Credentials {
    /// Nothing, if the name or the password is longer than any that can be set.
    pub fn new(user: &[u8], password: &[u8]) -> Option<Self> {
        let user = str::from_utf8(user).ok().filter(|user| user.len() <= 255)?;
        (password.len() <= Password::LONGEST).then(|| Self { user: user.into(), password: password.into() })
    }

    /// Nothing, if the mechanism is unknown or the response is not of its form.
    pub fn parse(mechanism: &str, response: &[u8]) -> Option<Self> {
        match mechanism {
            "PLAIN" => {
                let mut parts = response.splitn(3, |&byte| byte == 0).skip(1);
                Self::new(parts.next()?, parts.next()?)
            }
            "AMQPLAIN" => {
                let field = |name| Table(response).get(name).and_then(Value::text);
                Self::new(field("LOGIN")?, field("PASSWORD")?)
            }
            _ => None,
        }
    }
}

/// Part of the stored format.
#[derive(Clone, Serialize, Deserialize)]
pub struct User {
    pub password: Password,
    pub tags: Vec<String>,
}

/// What a user may do through HTTP. One user may have several.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Management,
    Policymaker,
    Monitoring,
    Administrator,
}

impl User {
    pub fn has(&self, role: Role) -> bool {
        self.tags.iter().any(|tag| match tag.as_str() {
            ADMINISTRATOR => true,
            "monitoring" => matches!(role, Role::Management | Role::Monitoring),
            "policymaker" => matches!(role, Role::Management | Role::Policymaker),
            "management" => role == Role::Management,
            _ => false,
        })
    }
}

#[derive(Clone, Copy)]
pub enum Right {
    Configure,
    Write,
    Read,
}

/// The names that a user has each right to, in one virtual host. Part of the stored format.
#[derive(Clone, Serialize, Deserialize)]
pub struct Permissions {
    pub configure: Pattern,
    pub write: Pattern,
    pub read: Pattern,
}

impl Permissions {
    pub fn all() -> Self {
        Self { configure: Pattern::any(), write: Pattern::any(), read: Pattern::any() }
    }

    /// An empty pattern grants nothing.
    pub fn allow(&self, right: Right, name: &str) -> bool {
        let pattern = match right {
            Right::Configure => &self.configure,
            Right::Write => &self.write,
            Right::Read => &self.read,
        };
        !pattern.as_str().is_empty() && pattern.matches(name)
    }
}
