//! A private authority with one server and one client certificate.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;

pub struct Certificates(TempDir);

impl Certificates {
    pub fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let write = |name: &str, pem: String| std::fs::write(folder.path().join(name), pem).unwrap();
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, "test authority");
        let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        write("authority.pem", authority.pem());
        for side in ["server", "client"] {
            let key = KeyPair::generate().unwrap();
            let certificate =
                CertificateParams::new(["127.0.0.1".into()]).unwrap().signed_by(&key, &authority).unwrap();
            write(&format!("{side}.pem"), certificate.pem());
            write(&format!("{side}.key"), key.serialize_pem());
        }
        Self(folder)
    }

    fn files(&self, side: &str) -> [String; 3] {
        ["authority.pem".into(), format!("{side}.pem"), format!("{side}.key")]
            .map(|name| self.0.path().join(name).display().to_string())
    }

    /// The authority, the certificate and the key.
    pub fn server_files(&self) -> [String; 3] {
        self.files("server")
    }

    pub fn client_query(&self) -> String {
        let [authority, certificate, key] = self.files("client");
        format!("cacertfile={authority}&certfile={certificate}&keyfile={key}")
    }
}
