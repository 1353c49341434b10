//! The keys and values in a dedup store. They outlive releases.
//!
//! ```text
//! key       ackord:<subscription, with % and : escaped>:<id>
//! started   0:<owner, or nothing once released>:<attempts>:<crashes>:<retention in ms>[:<reason to park>]
//! done      1                or      1:<digest of the body, or nothing>:<reply, or nothing>
//! ```

use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use sha2::{Digest, Sha256};

use crate::message::stand_in;

pub(super) fn prefix(subscription: &str) -> String {
    format!("ackord:{}:", subscription.replace('%', "%25").replace(':', "%3A"))
}

/// An ID that some store could not index stands as its digest.
pub(super) fn key(prefix: &str, id: &str) -> Arc<str> {
    [prefix, stand_in(id).as_deref().unwrap_or(id)].concat().into()
}

/// The first half of the SHA-256, in hex.
pub(crate) fn digest(bytes: &[u8]) -> String {
    format!("{:032x}", u128::from_be_bytes(*Sha256::digest(bytes).first_chunk().expect("it has 32 bytes")))
}

pub(super) enum Record {
    Started(Start),
    Done(Mark),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct History {
    /// Attempts that failed or crashed.
    pub attempts: u32,
    /// Those of them that ended with a lapsed lease.
    pub crashes: u32,
}

pub(super) struct Start {
    pub owned: bool,
    pub history: History,
    /// The key is free to take over once it has only this long to live. It is in the value so that
    /// replicas with different settings agree.
    pub retention: Duration,
    /// Why the next copy is to be parked and not run.
    pub verdict: Option<String>,
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Mark {
    pub body_digest: Option<String>,
    pub reply: Option<Bytes>,
}

impl Record {
    /// Anything unreadable counts as started and held until it expires, which never justifies an ack.
    pub fn read(value: &Bytes) -> Self {
        if &value[..] == b"1" {
            return Self::Done(Mark::default());
        }
        if let Some(data) = value.strip_prefix(b"1:") {
            let mut fields =
                data.splitn(2, |byte| *byte == b':').map(|field| Some(field).filter(|field| !field.is_empty()));
            let body_digest = fields.next().flatten().map(|digest| String::from_utf8_lossy(digest).into());
            return Self::Done(Mark {
                body_digest,
                reply: fields.next().flatten().map(|reply| value.slice_ref(reply)),
            });
        }
        let mut fields = str::from_utf8(value).unwrap_or_default().splitn(6, ':').skip(1);
        let owned = fields.next() != Some("");
        let [attempts, crashes, retention] =
            [(); 3].map(|()| fields.next().and_then(|field| field.parse().ok()).unwrap_or(0u64));
        let history = History { attempts: attempts as u32, crashes: crashes as u32 };
        let verdict = fields.next().map(Into::into);
        Self::Started(Start { owned, history, retention: Duration::from_millis(retention), verdict })
    }
}

/// `owner` names a process and one of its claims; without one the value is released.
/// Values that are cut from one `buffer` share its allocation.
pub(super) fn started(
    buffer: &mut BytesMut,
    owner: Option<(&str, u64)>,
    history: History,
    retention: Duration,
) -> Bytes {
    let mut digits = core::fmt::NumBuffer::new();
    let mut write = |texts: [&str; 2]| texts.iter().for_each(|text| buffer.extend_from_slice(text.as_bytes()));
    write(["0", ":"]);
    if let Some((process, claim)) = owner {
        write([process, claim.format_into(&mut digits)]);
    }
    for number in [history.attempts.into(), history.crashes.into(), retention.as_millis() as u64] {
        write([":", number.format_into(&mut digits)]);
    }
    buffer.split().freeze()
}

pub(super) fn released(history: History, retention: Duration, verdict: Option<&str>) -> Bytes {
    let value = started(&mut BytesMut::new(), None, history, retention);
    verdict.map_or(value.clone(), |reason| [&value[..], b":", reason.as_bytes()].concat().into())
}

impl Mark {
    pub fn value(&self) -> Bytes {
        if *self == Self::default() {
            return Bytes::from_static(b"1");
        }
        let (digest, reply) =
            (self.body_digest.as_deref().unwrap_or_default(), self.reply.as_deref().unwrap_or_default());
        [b"1:", digest.as_bytes(), b":", reply].concat().into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_pairs_share_a_key() {
        let pairs = [("a:b", "c"), ("a", "b:c"), ("a%3Ab", "c"), ("a", ":b:c"), ("a:", "b:c")];
        let keys: std::collections::HashSet<_> = pairs.iter().map(|(name, id)| key(&prefix(name), id)).collect();
        assert_eq!(keys.len(), pairs.len());
        assert_eq!(&*key(&prefix("billing"), "7"), "ackord:billing:7");
    }

    #[test]
    fn values_keep_their_stored_form() {
        let history = History { attempts: 3, crashes: 1 };
        assert_eq!(started(&mut BytesMut::new(), Some(("ab-", 9)), history, Duration::from_secs(2)), "0:ab-9:3:1:2000");
        let Record::Started(start) = Record::read(&"0::3:1:2000".into()) else { panic!("not started") };
        assert_eq!((start.owned, start.history, start.retention), (false, history, Duration::from_secs(2)));

        let condemned = released(history, Duration::from_secs(2), Some("a: b"));
        assert_eq!(condemned, "0::3:1:2000:a: b");
        assert!(matches!(Record::read(&condemned), Record::Started(start) if start.verdict.as_deref() == Some("a: b")));

        let mark = Mark { body_digest: None, reply: Some(r#"{"a":1}"#.into()) };
        assert_eq!(mark.value(), r#"1::{"a":1}"#);
        assert!(matches!(Record::read(&mark.value()), Record::Done(read) if read == mark));
    }

    #[test]
    fn a_foreign_value_is_never_done() {
        for value in ["0", "", "10", "true"] {
            assert!(matches!(Record::read(&value.into()), Record::Started(Start { owned: true, .. })), "{value}");
        }
    }
}
