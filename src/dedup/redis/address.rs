//! Redis URLs. An error never quotes one, since it may hold a password.
//!
//! ```text
//! redis[s]://[user:password@]host[:port][/database]
//! redis[s]+sentinel://[user:password@]host:port[,host:port…]/primary[/database]
//! redis[s]+cluster://[user:password@]host:port[,host:port…]
//! ```

use redis::{ClientTlsConfig, TlsCertificates};
use url::Url;

use crate::{Error, tls};

const OPTIONS: [&str; 7] = [
    "cacertfile",
    "certfile",
    "keyfile",
    "sentinel_username",
    "sentinel_password",
    "wait_for_replicas",
    "allow_eviction",
];

pub(super) enum Layout {
    Standalone,
    /// `sentinels` are asked where the primary is. Their login is their own.
    Sentinel {
        primary: String,
        sentinels: Vec<Url>,
    },
    Cluster,
}

pub(super) struct Address {
    pub layout: Layout,
    /// Plain `redis://` or `rediss://` URLs, with the login and database of the data nodes.
    pub nodes: Vec<Url>,
    pub certificates: Option<TlsCertificates>,
    pub wait_for_replicas: u32,
    pub allow_eviction: bool,
}

fn invalid(why: impl std::fmt::Display) -> Error {
    Error::Config(format!("a Redis URL looks like redis://user:password@host:6379/0, and this one {why}"))
}

impl Address {
    pub fn parse(text: &str) -> Result<Self, Error> {
        let (scheme, rest) = text.trim().split_once("://").ok_or_else(|| invalid("has no ://"))?;
        let scheme = scheme.to_ascii_lowercase();
        let (scheme, layout) = scheme.split_once('+').unwrap_or((&scheme, ""));
        let (authority, tail) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        if tail.contains(['@', '#']) {
            return Err(invalid("has a /, ?, # or @ that must be percent-encoded"));
        }
        let (login, hosts) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));
        let urls = hosts.split(',').map(|host| Url::parse(&format!("{scheme}://{login}{}{tail}", host.trim())));
        let mut nodes: Vec<_> =
            urls.collect::<Result<_, _>>().map_err(|error| invalid(format_args!("does not ({error})")))?;

        let first = nodes[0].clone();
        if let Some((unknown, _)) = first.query_pairs().find(|(name, _)| !OPTIONS.contains(&&**name)) {
            return Err(invalid(format_args!(
                "has the option {unknown:?}, which is not one of {}",
                OPTIONS.join(", ")
            )));
        }
        let option = |wanted: &str| first.query_pairs().find(|(name, _)| name == wanted).map(|(_, value)| value);
        nodes.iter_mut().for_each(|node| node.set_query(None));

        let layout = match layout {
            "" if nodes.len() == 1 => Layout::Standalone,
            "" => return Err(invalid("names several hosts without +sentinel or +cluster after the scheme")),
            "cluster" => Layout::Cluster,
            "sentinel" => {
                let mut path = first.path().split('/').filter(|part| !part.is_empty());
                let primary = path.next().ok_or_else(|| invalid("does not name the primary after the hosts"))?.into();
                let database = path.next().unwrap_or("0");
                nodes.iter_mut().for_each(|node| node.set_path(database));
                let mut sentinels = nodes.clone();
                for sentinel in &mut sentinels {
                    sentinel.set_path("");
                    _ = sentinel.set_username(&option("sentinel_username").unwrap_or_default());
                    _ = sentinel
                        .set_password(option("sentinel_password").map(|text| text.replace('%', "%25")).as_deref());
                }
                Layout::Sentinel { primary, sentinels }
            }
            _ => return Err(invalid("has something other than +sentinel or +cluster after the scheme")),
        };

        let root_cert = tls::read(&first, "cacertfile")?.map(Into::into);
        let client_tls = tls::identity(&first)?
            .map(|(pem, key)| ClientTlsConfig { client_cert: pem.into(), client_key: key.into() });
        let certificates =
            (root_cert.is_some() || client_tls.is_some()).then_some(TlsCertificates { client_tls, root_cert });
        if scheme == "rediss" {
            tls::choose_provider();
        } else if certificates.is_some() {
            return Err(invalid("names certificates without rediss://"));
        }
        Ok(Self {
            layout,
            nodes,
            certificates,
            wait_for_replicas: option("wait_for_replicas")
                .map_or(Ok(0), |count| count.parse())
                .map_err(|_| invalid("has a wait_for_replicas that is not a number"))?,
            allow_eviction: option("allow_eviction")
                .map_or(Ok(false), |flag| flag.to_ascii_lowercase().parse())
                .map_err(|_| invalid("has an allow_eviction that is neither true nor false"))?,
        })
    }
}
