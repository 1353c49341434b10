//! Broker URLs. An error never quotes one, since it may hold a password.

use lapin::tcp::{OwnedIdentity, OwnedTLSConfig};
use lapin::uri::{AMQPScheme, AMQPUri};
use url::Url;

use crate::Error;

/// The broker's own default of a minute leaves a dead connection unnoticed for too long.
const HEARTBEAT_SECONDS: u16 = 10;

pub(crate) struct Address {
    pub uri: AMQPUri,
    pub tls: OwnedTLSConfig,
    /// Host and port, for errors and logs.
    pub label: String,
}

impl Address {
    /// Reads one URL, or several separated by commas.
    pub fn parse_list(urls: &str) -> Result<Vec<Self>, Error> {
        let mut rest = urls;
        let mut all = Vec::new();
        let starts_url =
            |text: &str| text.trim_start().get(..4).is_some_and(|start| start.eq_ignore_ascii_case("amqp"));
        while let Some((comma, _)) = rest.match_indices(',').find(|(comma, _)| starts_url(&rest[comma + 1..])) {
            all.push(Self::parse(&rest[..comma])?);
            rest = &rest[comma + 1..];
        }
        all.push(Self::parse(rest)?);
        Ok(all)
    }

    fn parse(text: &str) -> Result<Self, Error> {
        let invalid = |why: &str| {
            Error::Config(format!("a broker URL looks like amqp://user:password@host:5672/vhost, and this one {why}"))
        };
        let mut url = Url::parse(text.trim()).map_err(|error| invalid(&format!("does not ({error})")))?;
        if !matches!(url.scheme(), "amqp" | "amqps") {
            return Err(invalid("starts with neither amqp:// nor amqps://"));
        }
        if url.path().contains('@') || url.fragment().is_some() || url.query().is_some_and(|query| query.contains('@'))
        {
            return Err(invalid("has a /, ?, # or @ that must be percent-encoded"));
        }
        // A bare trailing slash would name the virtual host "", which nobody means.
        if url.path() == "/" {
            url.set_path("");
        }
        let mut uri: AMQPUri = url.as_str().parse().map_err(|_| invalid("has a part that cannot be read"))?;
        uri.query.heartbeat.get_or_insert(HEARTBEAT_SECONDS);

        let file = |option| crate::tls::read(&url, option);
        let (authority, identity) = (file("cacertfile")?, crate::tls::identity(&url)?);
        if uri.scheme == AMQPScheme::AMQP && (authority.is_some() || identity.is_some()) {
            return Err(invalid("names certificates without amqps://"));
        }
        if uri.scheme == AMQPScheme::AMQPS {
            crate::tls::choose_provider();
        }
        let identity = identity.map(|(pem, key)| OwnedIdentity::PKCS8 { pem: pem.into(), key: key.into() });
        let label = format!("{}:{}", uri.authority.host, uri.authority.port);
        Ok(Self { uri, tls: OwnedTLSConfig { identity, cert_chain: authority }, label })
    }
}
