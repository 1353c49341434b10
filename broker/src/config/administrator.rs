//! The administrator that a broker is started with.

use std::fmt;
use std::path::PathBuf;

use serde::Deserialize;

use super::file::read_text;
use crate::Error;
use crate::access::{Password, check_name};

/// A user that has the administrator role and this password after every start.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with user, and password or password_file")]
pub struct Administrator {
    user: String,
    password: Option<String>,
    password_file: Option<PathBuf>,
}

impl Administrator {
    /// An administrator with this password.
    pub fn new(user: impl Into<String>, password: impl Into<String>) -> Self {
        Self { user: user.into(), password: Some(password.into()), password_file: None }
    }

    /// An administrator whose password is the one line of a file.
    pub fn with_password_file(user: impl Into<String>, file: impl Into<PathBuf>) -> Self {
        Self { user: user.into(), password: None, password_file: Some(file.into()) }
    }

    pub(super) fn check(&self) -> Result<(), String> {
        check_name("user", &self.user)?;
        match (&self.password, &self.password_file) {
            (Some(password), None) => Password::check(password),
            (None, Some(_)) => Ok(()),
            _ => Err("needs either password or password_file".into()),
        }
    }

    /// The name and the hashed password.
    pub(crate) fn account(&self) -> Result<(String, Password), Error> {
        let mut password = self.password.clone().unwrap_or_default();
        if let Some(path) = &self.password_file {
            let text = read_text(path)?;
            let invalid = |problem| Error::Config(format!("{}: {problem}", path.display()));
            let mut lines = text.lines().filter(|line| !line.trim().is_empty());
            password = lines.next().unwrap_or_default().to_owned();
            Password::check(&password).map_err(invalid)?;
            if lines.next().is_some() {
                return Err(invalid("a password file has one line, and this one has more".into()));
            }
        }
        Ok((self.user.clone(), Password::new(&password)?))
    }
}

impl fmt::Debug for Administrator {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Administrator").field("user", &self.user).finish_non_exhaustive()
    }
}
