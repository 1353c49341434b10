//! The little of RabbitMQ's management API that a diagnosis reads. The bundled broker serves the same.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use ureq::Agent;
use ureq::tls::{Certificate, PemItem, TlsConfig};
use url::Url;

use super::{Checked, Gap};
use crate::Error;
use crate::link::Address;

const TIMEOUT: Duration = Duration::from_secs(15);
/// Room for a hundred thousand queues.
const ANSWER_BYTES: u64 = 256 << 20;

#[derive(Clone)]
pub(super) struct Management {
    agent: Agent,
    /// Without login or query, so that errors can quote it.
    base: Url,
    authorization: String,
    vhost: String,
}

/// RabbitMQ leaves the figures out until it has first sampled a queue.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(super) struct ListedQueue {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub durable: bool,
    pub auto_delete: bool,
    pub exclusive: bool,
    pub arguments: Value,
    pub effective_policy_definition: Value,
    pub messages_ready: Option<u64>,
    pub messages_unacknowledged: Option<u64>,
    pub consumers: Option<u64>,
    pub message_stats: Value,
}

impl Management {
    pub fn new(url: &str, broker: Option<&str>) -> Result<Self, Error> {
        let invalid = || Error::Config("a management URL looks like http://user:password@host:15672".into());
        let mut base = Url::parse(url.trim()).map_err(|_| invalid())?;
        // An @ anywhere else is the end of a password that was not percent-encoded.
        if !matches!(base.scheme(), "http" | "https") || base[url::Position::BeforePath..].contains('@') {
            return Err(invalid());
        }
        let broker = broker.map(Address::parse_list).transpose()?.map(|mut all| all.remove(0).uri).unwrap_or_default();
        let login: Vec<u8> = match base.username() {
            "" => format!("{}:{}", broker.authority.userinfo.username, broker.authority.userinfo.password).into(),
            user => percent_decode_str(&format!("{user}:{}", base.password().unwrap_or_default())).collect(),
        };
        if base.scheme() == "https" {
            crate::tls::choose_provider();
        }
        let agent = Agent::config_builder()
            .timeout_global(Some(TIMEOUT))
            .http_status_as_error(false)
            .tls_config(TlsConfig::builder().root_certs(authorities(&base)?.into()).build());
        base.set_username("").and(base.set_password(None)).map_err(|()| invalid())?;
        base.set_query(None);
        base.set_fragment(None);
        let prefix = base.path().trim_end_matches('/').trim_end_matches("/api").to_owned();
        base.set_path(&format!("{prefix}/api"));
        let authorization = format!("Basic {}", BASE64_STANDARD.encode(login));
        Ok(Self { agent: agent.build().into(), base, authorization, vhost: broker.vhost })
    }

    /// The queues of the broker URL's virtual host.
    pub async fn queues(&self) -> Checked<Vec<ListedQueue>> {
        self.get(&["queues", &self.vhost], &[200]).await
    }

    pub async fn is_rabbitmq(&self) -> Checked<bool> {
        Ok(self.get::<Value>(&["overview"], &[200]).await?["product_name"] != "Ackord")
    }

    /// The resources for want of which publishers are blocked.
    pub async fn alarms(&self) -> Checked<Vec<String>> {
        let answer: Value = self.get(&["health", "checks", "alarms"], &[200, 503]).await?;
        let alarms = answer["alarms"].as_array().into_iter().flatten();
        Ok(alarms.map(|alarm| alarm["resource"].as_str().unwrap_or("a resource").into()).collect())
    }

    async fn get<T: DeserializeOwned + Send + 'static>(&self, path: &[&str], expected: &'static [u16]) -> Checked<T> {
        let mut url = self.base.clone();
        url.path_segments_mut().expect("an HTTP URL has a path").extend(path);
        let request = self.agent.get(url.as_str()).header("Authorization", &self.authorization);
        let call = move || {
            let mut response = request.call().map_err(|error| format!("gave no answer ({error})"))?;
            match response.status().as_u16() {
                401 | 403 => Err("refused the login; the user needs the management tag".to_owned()),
                status if !expected.contains(&status) => Err(format!("answered {}", response.status())),
                _ => (response.body_mut().with_config().limit(ANSWER_BYTES).read_json())
                    .map_err(|error| format!("gave an answer that cannot be read ({error})")),
            }
        };
        let answer = tokio::task::spawn_blocking(call).await.unwrap_or_else(|error| Err(error.to_string()));
        answer.map_err(|trouble| Gap::Failed(format!("the management API at {url} {trouble}")))
    }
}

/// The system's authorities and those of `?cacertfile=`, as for a broker URL.
fn authorities(url: &Url) -> Result<Vec<Certificate<'static>>, Error> {
    let system = rustls_native_certs::load_native_certs().certs;
    let mut all: Vec<_> = system.iter().map(|der| Certificate::from_der(der).to_owned()).collect();
    for item in ureq::tls::parse_pem(crate::tls::read(url, "cacertfile")?.unwrap_or_default().as_bytes()) {
        let item = item.map_err(|error| Error::Config(format!("the cacertfile is not PEM: {error}")))?;
        if let PemItem::Certificate(certificate) = item {
            all.push(certificate);
        }
    }
    Ok(all)
}
