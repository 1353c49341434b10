//! A connection to the primary, or to a whole cluster.

use std::time::Duration;

use futures_util::future::{select_ok, try_join_all};
use redis::aio::MultiplexedConnection;
use redis::cluster::ClusterClient;
use redis::cluster_async::ClusterConnection;
use redis::io::tcp::TcpSettings;
use redis::{AsyncConnectionConfig, Client, Cmd, IntoConnectionInfo, RedisResult, Value};
use url::Url;

use super::address::{Address, Layout};
use crate::error::Cause;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub(super) enum Connection {
    Node(MultiplexedConnection),
    Cluster(ClusterConnection),
}

impl Connection {
    /// `node` is ignored for a cluster.
    pub async fn open(address: &Address, node: &Url) -> RedisResult<Self> {
        if !matches!(address.layout, Layout::Cluster) {
            return open_node(address, node).await.map(Self::Node);
        }
        let mut builder = ClusterClient::builder(address.nodes.iter().map(Url::as_str))
            .connection_timeout(CONNECT_TIMEOUT)
            .response_timeout(RESPONSE_TIMEOUT)
            .retries(3)
            .min_retry_wait(10)
            .max_retry_wait(200)
            .tcp_settings(TcpSettings::default().set_nodelay(true));
        if let Some(certificates) = &address.certificates {
            builder = builder.certs(certificates.clone());
        }
        builder.build()?.get_async_connection().await.map(Self::Cluster)
    }

    pub async fn send(&mut self, commands: Vec<Cmd>) -> RedisResult<Vec<Value>> {
        match self {
            Self::Node(connection) => {
                let mut pipeline = redis::Pipeline::with_capacity(commands.len());
                commands.into_iter().for_each(|command| _ = pipeline.add_command(command));
                let replies = connection.send_packed_commands(&pipeline, 0, pipeline.len()).await?;
                replies.into_iter().map(Value::extract_error).collect()
            }
            // A cluster pipeline takes one slot. Commands sent together share each node's round trip all the same.
            Self::Cluster(connection) => {
                let send = |command: Cmd| {
                    let mut connection = connection.clone();
                    async move { command.query_async(&mut connection).await }
                };
                try_join_all(commands.into_iter().map(send)).await
            }
        }
    }
}

async fn open_node(address: &Address, node: &Url) -> RedisResult<MultiplexedConnection> {
    let info = node.as_str().into_connection_info()?.set_tcp_settings(TcpSettings::default().set_nodelay(true));
    let client = match &address.certificates {
        Some(certificates) => Client::build_with_tls(info, certificates.clone())?,
        None => Client::open(info)?,
    };
    let config = AsyncConnectionConfig::new()
        .set_connection_timeout(Some(CONNECT_TIMEOUT))
        .set_response_timeout(Some(RESPONSE_TIMEOUT));
    client.get_multiplexed_async_connection_with_config(&config).await
}

/// The node to write to. Every sentinel is asked, and the newest configuration wins, since one that was cut off
/// still names the old primary.
pub(super) async fn locate(address: &Address) -> Result<Url, Cause> {
    let mut node = address.nodes[0].clone();
    let Layout::Sentinel { primary, sentinels } = &address.layout else { return Ok(node) };
    let ask = async |sentinel| {
        let mut connection = open_node(address, sentinel).await?;
        let state: redis::RedisResult<std::collections::HashMap<String, String>> =
            redis::cmd("SENTINEL").arg("MASTER").arg(primary).query_async(&mut connection).await;
        let epoch: u64 = state?.get("config-epoch").and_then(|epoch| epoch.parse().ok()).unwrap_or(0);
        // Unlike the state, this names the new primary as soon as it is promoted.
        let (host, port): (String, u16) =
            redis::cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(primary).query_async(&mut connection).await?;
        RedisResult::Ok((epoch, host, port))
    };
    let (mut newest, others) = select_ok(sentinels.iter().map(|sentinel| Box::pin(ask(sentinel)))).await?;
    let stragglers_until = tokio::time::Instant::now() + Duration::from_millis(100);
    for other in others {
        if let Ok(Ok(answer)) = tokio::time::timeout_at(stragglers_until, other).await {
            newest = newest.max(answer);
        }
    }
    let (_, host, port) = newest;
    node.set_host(Some(&if host.contains(':') { format!("[{host}]") } else { host }))?;
    _ = node.set_port(Some(port));
    Ok(node)
}
