//! The certificate that both ports serve.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde::Deserialize;

use super::file::read_text;
use crate::Error;

/// A certificate and its key, as PEM files. They are read at the start.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    /// The broker's certificate, followed by those that lead to the root.
    pub certificate: PathBuf,
    /// The private key, not encrypted.
    pub key: PathBuf,
}

impl Tls {
    /// TLS 1.2 and 1.3. No error repeats what a file holds.
    #[allow(deprecated, reason = "ring has no post-quantum key exchange")]
    pub(crate) fn load(&self) -> Result<Arc<ServerConfig>, Error> {
        let lacks = |path: &Path, what| Error::Config(format!("tls: {} holds no {what} in PEM form", path.display()));
        let chain: Option<Vec<_>> =
            CertificateDer::pem_slice_iter(read_text(&self.certificate)?.as_bytes()).map(Result::ok).collect();
        let chain = chain.filter(|chain| !chain.is_empty()).ok_or_else(|| lacks(&self.certificate, "certificate"))?;
        let key = PrivateKeyDer::from_pem_slice(read_text(&self.key)?.as_bytes())
            .map_err(|_| lacks(&self.key, "unencrypted private key"))?;
        let config = ServerConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()))
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key));
        let (certificate, key) = (self.certificate.display(), self.key.display());
        config
            .map(Arc::new)
            .map_err(|error| Error::Config(format!("tls: cannot use {certificate} with {key}: {error}")))
    }
}
