//! TLS on both ports, against OpenSSL in Python.

use std::path::Path;

use ackord_broker::{Broker, Config, Tls};
use ackord_test_servers::{output_of, python};

use super::nodes::Node;

fn certify(folder: &Path, name: &str) -> Tls {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let [certificate, key] = ["pem", "key"].map(|extension| folder.join(name).with_extension(extension));
    std::fs::write(&certificate, made.cert.pem()).unwrap();
    std::fs::write(&key, made.signing_key.serialize_pem()).unwrap();
    Tls { certificate, key }
}

#[test]
fn both_ports_speak_tls_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let tls = certify(folder.path(), "broker");
    let (mut ackord, node) = Node::bundled(|config| config.tls = Some(tls.clone()));
    let program = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/clients/python/tls_scenarios.py");
    let ports = [node.http, node.amqp].map(|port| port.to_string());
    let passed = output_of(python().arg(program).args(ports).arg(&tls.certificate));
    assert_eq!(passed.split_whitespace().collect::<Vec<_>>(), ["plain", "TLSv1_2", "TLSv1_3"]);
    ackord.stop();
}

#[test]
fn a_wrong_file_stops_the_start_and_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let (own, other) = (certify(folder.path(), "own"), certify(folder.path(), "other"));
    let mistakes = [
        (&own.key, &own.key, "own.key holds no certificate"),
        (&own.certificate, &own.certificate, "own.pem holds no unencrypted private key"),
        (&own.certificate, &other.key, "other.key"),
        (&own.certificate, &folder.path().join("missing"), "cannot read"),
    ];
    for (certificate, key, words) in mistakes {
        let mut config = Config::new(folder.path().join("data"));
        config.tls = Some(Tls { certificate: certificate.clone(), key: key.clone() });
        let error = Broker::start(config).err().unwrap().to_string();
        assert!(error.contains(words), "{error}");
    }
}
