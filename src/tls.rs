//! TLS as a URL asks for it, the same way for brokers, Redis and the management API.

use url::Url;

use crate::Error;

/// rustls panics if the program links two crypto providers and has chosen neither. The program's own choice stands.
#[allow(deprecated, reason = "ring has no post-quantum key exchange; a program that wants it installs aws-lc-rs first")]
pub(crate) fn choose_provider() {
    _ = rustls::crypto::ring::default_provider().install_default();
}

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
