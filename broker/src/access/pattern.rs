//! The regular expressions of permissions, policies and name filters. As in RabbitMQ, they may look ahead and
//! behind, and match anywhere in a name unless they are anchored.

use std::sync::{Arc, LazyLock};

use fancy_regex::{Regex, RegexBuilder};
use serde::{Deserialize, Serialize};

const LONGEST: usize = 16 << 10;
/// Ample for a name of 255 bytes, and short enough that no pattern holds up the engine.
const BACKTRACKS: usize = 20_000;

/// It is stored and sent as its text.
#[derive(Clone, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Pattern(Arc<Regex>);

impl Pattern {
    pub fn any() -> Self {
        static ANY: LazyLock<Pattern> = LazyLock::new(|| ".*".to_owned().try_into().expect("the pattern is valid"));
        ANY.clone()
    }

    pub fn as_str(&self) -> &str {
        self.0.as_str()
    }

    /// A name that takes too many steps to decide does not match.
    pub fn matches(&self, name: &str) -> bool {
        self.as_str() == ".*" || self.0.is_match(name).unwrap_or(false)
    }
}

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if text.len() > LONGEST {
            return Err(format!("a regular expression may have {LONGEST} bytes, and this one has {}", text.len()));
        }
        match RegexBuilder::new(&text).backtrack_limit(BACKTRACKS).build() {
            Ok(regex) => Ok(Self(Arc::new(regex))),
            Err(error) => Err(format!("invalid regular expression '{text}': {error}")),
        }
    }
}

impl From<Pattern> for String {
    fn from(pattern: Pattern) -> Self {
        pattern.as_str().to_owned()
    }
}
