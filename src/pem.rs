//! Certificate files named in a URL's query, the same way for brokers and for Redis.

use url::Url;

use crate::Error;

pub(crate) fn read(url: &Url, option: &str) -> Result<Option<String>, Error> {
    let Some((_, path)) = url.query_pairs().find(|(name, _)| name == option) else { return Ok(None) };
    let text = std::fs::read_to_string(&*path);
    text.map(Some).map_err(|error| Error::Config(format!("cannot read the {option} {path}: {error}")))
}

/// The client's certificate chain and its key.
pub(crate) fn identity(url: &Url) -> Result<Option<(String, String)>, Error> {
    match (read(url, "certfile")?, read(url, "keyfile")?) {
        (Some(certificate), Some(key)) => Ok(Some((certificate, key))),
        (None, None) => Ok(None),
        _ => Err(Error::Config("a client certificate needs both certfile and keyfile".into())),
    }
}
