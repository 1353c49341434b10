//! Reading settings from TOML. An error names the line and key, and never quotes the line, which may hold a password.

use std::path::Path;
use std::sync::Arc;

use toml::de::DeTable;

use super::Config;
use crate::Error;

/// The text, without a byte order mark.
pub fn read_text(path: &Path) -> Result<String, Error> {
    let unreadable = |source| Error::File { action: "read", path: path.into(), source: Arc::new(source) };
    let text = std::fs::read_to_string(path).map_err(unreadable)?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// Such as `line 3, heartbeat`.
fn place(text: &str, offset: usize) -> String {
    let number = text.as_bytes()[..offset.min(text.len())].iter().filter(|&&byte| byte == b'\n').count();
    let line = text.lines().nth(number).unwrap_or_default().trim();
    let header = || line.strip_prefix('[')?.split(']').next();
    let key = line.split_once('=').map(|(key, _)| key.trim()).or_else(header);
    let is_plain = |key: &&str| key.chars().all(|character| character.is_alphanumeric() || "_-.".contains(character));
    format!("line {}{}", number + 1, key.filter(is_plain).map(|key| format!(", {key}")).unwrap_or_default())
}

/// serde's words for a value that it cannot use repeat the value.
fn without_value(problem: &str) -> String {
    match (problem.split_once(": "), problem.rsplit_once(", expected ")) {
        (Some((kind @ ("invalid type" | "invalid value"), _)), Some((_, expected))) => {
            format!("{kind}, expected {expected}")
        }
        _ => problem.into(),
    }
}

impl Config {
    /// Reads a TOML file. An error names the line and key of the mistake.
    pub fn from_file(path: &Path) -> Result<Self, Error> {
        let text = read_text(path)?;
        let mistake = |offset, problem: &str| {
            Error::Config(format!("{}, {}: {}", path.display(), place(&text, offset), problem.trim()))
        };
        let unreadable =
            |error: toml::de::Error| mistake(error.span().unwrap_or_default().start, &without_value(error.message()));
        let config: Self = toml::from_str(&text).map_err(unreadable)?;
        let Some((key, problem)) = config.mistake() else { return Ok(config) };
        let table = DeTable::parse(&text).map_err(unreadable)?;
        let written = table.get_ref().keys().find(|written| written.get_ref() == key);
        Err(mistake(written.map_or(0, |written| written.span().start), &problem))
    }
}
