//! Choosing among dead letters or outbox rows.

use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;

/// Which dead letters or outbox rows a command is about.
#[derive(clap::Args)]
pub struct Filter {
    /// Only those with this message ID; may be repeated
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    pub id: Vec<String>,
    /// Only those whose error contains this text, in any letter case
    #[arg(long, value_name = "TEXT", value_parser = parse_text)]
    error: Option<String>,
    /// Only those older than this
    #[arg(long, value_name = "D", value_parser = humantime::parse_duration)]
    older_than: Option<Duration>,
    /// Only those newer than this
    #[arg(long, value_name = "D", value_parser = humantime::parse_duration)]
    newer_than: Option<Duration>,
    /// At most this many
    #[arg(long, value_name = "N")]
    pub limit: Option<u64>,
}

/// A blank text, as from a shell variable that is not set, would match nearly everything.
fn parse_text(text: &str) -> Result<String, &'static str> {
    if text.trim().is_empty() { Err("write a part of the error, or leave the flag out") } else { Ok(text.into()) }
}

impl Filter {
    pub fn takes(&self, id: Option<&str>, error: Option<&str>, age: Option<Duration>) -> bool {
        (self.id.is_empty() || self.id.iter().any(|wanted| Some(&**wanted) == id))
            && self
                .error
                .as_ref()
                .is_none_or(|text| error.is_some_and(|error| error.to_lowercase().contains(&text.to_lowercase())))
            && self.older_than.is_none_or(|limit| age.is_some_and(|age| age > limit))
            && self.newer_than.is_none_or(|limit| age.is_some_and(|age| age < limit))
    }
}
