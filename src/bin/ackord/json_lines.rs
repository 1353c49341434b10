//! Reading JSON Lines as people save them, and taking a field out of a line.

use std::borrow::Cow;
use std::fmt;
use std::path::Path;

use anyhow::{Context, Result};
use serde::de::{Deserialize, Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};

/// The brokers' limit on a body.
const LINE_BYTES: usize = 16 << 20;

pub struct Lines {
    reader: BufReader<Box<dyn AsyncRead + Send + Unpin>>,
    buffer: Vec<u8>,
    /// The number of the line read last, blank ones counted.
    pub number: u64,
}

impl Lines {
    /// No path, or `-`, is stdin.
    pub async fn open(path: Option<&Path>) -> Result<Self> {
        let source: Box<dyn AsyncRead + Send + Unpin> = match path.filter(|path| *path != "-") {
            Some(path) => {
                Box::new(tokio::fs::File::open(path).await.with_context(|| format!("cannot read {}", path.display()))?)
            }
            None => Box::new(tokio::io::stdin()),
        };
        Ok(Self { reader: BufReader::with_capacity(1 << 18, source), buffer: Vec::new(), number: 0 })
    }

    /// The next line that is not blank, without BOM or surrounding space; or why it cannot be read.
    pub async fn next(&mut self) -> Result<Option<Result<String, String>>> {
        loop {
            if self.read_part().await? == 0 {
                return Ok(None);
            }
            self.number += 1;
            if self.buffer.len() > LINE_BYTES + 2 {
                while !self.buffer.ends_with(b"\n") && self.read_part().await? > 0 {}
                return Ok(Some(Err(format!("it is longer than the limit of {LINE_BYTES} bytes"))));
            }
            match str::from_utf8(&self.buffer).map(|line| line.trim_start_matches('\u{feff}').trim()) {
                Ok("") => {}
                Ok(line) if !line.contains('\0') => return Ok(Some(Ok(line.into()))),
                _ => return Ok(Some(Err("it is not UTF-8 text; save the file as UTF-8".into()))),
            }
        }
    }

    async fn read_part(&mut self) -> Result<usize> {
        self.buffer.clear();
        (&mut self.reader)
            .take(LINE_BYTES as u64 + 3)
            .read_until(b'\n', &mut self.buffer)
            .await
            .context("cannot read the input")
    }
}

fn not_json(line: &str, error: &serde_json::Error) -> String {
    if line.contains('\r') {
        return "it has a carriage return inside; save the file with LF or CRLF line ends".into();
    } else if line.starts_with('[') {
        return "it starts a JSON array; put one object on each line, as `jq -c '.[]'` does".into();
    } else if error.is_data() {
        return "it is not a JSON object".into();
    }
    let text = error.to_string();
    let cause = text.rsplit_once(" at line ").map_or(&*text, |(cause, _)| cause);
    format!("it is not one JSON value on one line ({cause}, column {})", error.column())
}

pub fn check(line: &str) -> Result<(), String> {
    serde_json::from_str(line).map(|IgnoredAny| ()).map_err(|error| not_json(line, &error))
}

/// An object's members in order, with any that repeat.
pub struct Object<'a>(Vec<(Cow<'a, str>, &'a RawValue)>);

impl<'a> Object<'a> {
    pub fn parse(text: &'a str) -> Result<Self, String> {
        serde_json::from_str(text).map_err(|error| not_json(text, &error))
    }

    /// A member's text or whole number, so that `7`, `7.0` and `"7"` are the same. The name may be in another
    /// letter case, and `a.b` looks inside `a`.
    pub fn field(&self, name: &str) -> Result<Option<String>, String> {
        let Some(value) = self.member(name)? else {
            let Some((outer, inner)) = name.split_once('.') else { return Ok(None) };
            return self
                .member(outer)?
                .and_then(|value| Self::parse(value).ok())
                .map_or(Ok(None), |outer| outer.field(inner));
        };
        let whole = value.split_once('.').filter(|(_, fraction)| fraction.bytes().all(|digit| digit == b'0'));
        let whole = whole.map_or(value, |(whole, _)| whole);
        match serde_json::from_str::<String>(value) {
            Ok(text) if text.trim().is_empty() => Err(format!("its field {name:?} is empty")),
            Ok(text) => Ok(Some(text)),
            Err(_) if whole.trim_start_matches('-').bytes().all(|digit| digit.is_ascii_digit()) => {
                Ok(Some(whole.into()))
            }
            Err(_) => Err(format!(
                "its field {name:?} is {}, and must be text or a whole number",
                crate::terminal::shorten(value, 40)
            )),
        }
    }

    pub fn required(&self, name: &str) -> Result<String, String> {
        self.field(name)?.ok_or_else(|| format!("it has no field {name:?}"))
    }

    fn member(&self, name: &str) -> Result<Option<&'a str>, String> {
        let is_exact = self.0.iter().any(|(key, _)| key == name);
        let mut found =
            self.0.iter().filter(|(key, _)| if is_exact { key == name } else { key.eq_ignore_ascii_case(name) });
        match (found.next(), found.next()) {
            (_, Some(_)) => Err(format!("it has the field {name:?} more than once")),
            (first, None) => Ok(first.map(|(_, value)| value.get())),
        }
    }
}

impl<'a> Deserialize<'a> for Object<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'a> Visitor<'a> for Object<'a> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<Members: MapAccess<'a>>(mut self, mut members: Members) -> Result<Self, Members::Error> {
        #[derive(serde::Deserialize)]
        struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

        while let Some((Key(key), value)) = members.next_entry()? {
            self.0.push((key, value));
        }
        Ok(self)
    }
}
