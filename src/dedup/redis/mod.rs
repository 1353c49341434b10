//! Dedup marks in Redis or Valkey.

mod address;
mod connection;

use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use redis::{Cmd, FromRedisValue, InfoDict, Value};
use tokio::sync::Mutex;
use url::Url;

use super::{Action, DedupStore, Entry, Step, StoreReport};
use crate::Error;
use crate::error::Cause;
use address::{Address, Layout};
use connection::{Connection, locate};

/// An old primary goes on taking writes for a while after a planned failover, and they are then lost.
const SENTINEL_INTERVAL: Duration = Duration::from_secs(1);
const REPLICA_TIMEOUT_MS: u32 = 1000;

/// Off the hot path, so it is sent whole each time and no node can be without it.
const SWAP: &str = "\
local value, left = redis.call('GET', KEYS[1]), redis.call('PTTL', KEYS[1])
if not value then return false end
if value == ARGV[1] and left >= 0 and left <= tonumber(ARGV[2]) then
  if ARGV[4] == '0' then redis.call('DEL', KEYS[1]) else redis.call('SET', KEYS[1], ARGV[3], 'PX', ARGV[4]) end
end
return {value, left}";

pub(crate) struct RedisDedup {
    address: Address,
    /// Dropped at any error: a timeout or READONLY may mean that the primary is now elsewhere.
    current: Mutex<Option<(Url, Connection)>>,
    for_marks: bool,
}

impl RedisDedup {
    /// Unless it is only for looking into, a Redis that could lose marks while running is refused.
    pub async fn open(url: &str, for_marks: bool) -> Result<Arc<Self>, Error> {
        let store = Arc::new(Self { address: Address::parse(url)?, current: Mutex::new(None), for_marks });
        store.connection().await?;
        if matches!(store.address.layout, Layout::Sentinel { .. }) {
            tokio::spawn(Self::follow_sentinels(Arc::downgrade(&store)));
        }
        Ok(store)
    }

    async fn connection(&self) -> Result<Connection, Error> {
        let mut current = self.current.lock().await;
        if let Some((_, connection)) = &*current {
            return Ok(connection.clone());
        }
        let node = locate(&self.address).await.map_err(failed)?;
        let mut connection = Connection::open(&self.address, &node).await.map_err(failed)?;
        if self.for_marks {
            self.check(&info(&mut connection).await?)?;
        }
        *current = Some((node, connection.clone()));
        Ok(connection)
    }

    fn check(&self, nodes: &[InfoDict]) -> Result<(), Error> {
        let is = |field, wanted: &str| {
            nodes.iter().any(|node| node.get::<String>(field).is_some_and(|value| value == wanted))
        };
        let major = |node: &InfoDict| node.get::<String>("redis_version")?.split('.').next()?.parse::<u32>().ok();
        let problem = if nodes.iter().filter_map(major).any(|major| major < 7) {
            "Ackord needs Redis 7.0 or later, or Valkey".into()
        } else if is("cluster_enabled", "1") && !matches!(self.address.layout, Layout::Cluster) {
            "this Redis is a cluster node; start the URL with redis+cluster://".into()
        } else if is("redis_mode", "sentinel") || is("server_mode", "sentinel") {
            "this Redis is a sentinel; use redis+sentinel://host:port/primary".into()
        } else if let Some(policy) = summarise(nodes).eviction.filter(|_| !self.address.allow_eviction) {
            format!(
                "this Redis would evict dedup keys when full, and messages would be handled twice: set its \
                 maxmemory-policy from {policy} to noeviction, or accept that with ?allow_eviction=true in the URL"
            )
        } else {
            return Ok(());
        };
        Err(Error::Config(problem))
    }

    async fn follow_sentinels(store: Weak<Self>) {
        loop {
            tokio::time::sleep(SENTINEL_INTERVAL).await;
            let Some(store) = store.upgrade() else { return };
            if let Ok(primary) = locate(&store.address).await {
                store.current.lock().await.take_if(|(node, _)| *node != primary);
            }
        }
    }

    async fn send(&self, connection: &mut Connection, steps: &[Step]) -> Result<Vec<Option<Entry>>, Cause> {
        let replies = connection.send(steps.iter().map(command).collect()).await?;
        let wanted = self.address.wait_for_replicas;
        if wanted > 0 {
            let wait = redis::cmd("WAIT").arg(wanted).arg(REPLICA_TIMEOUT_MS).take();
            let reached = u32::from_redis_value(connection.send(vec![wait]).await?.remove(0))?;
            if reached < wanted {
                return Err(format!("{reached} replicas took the write, and wait_for_replicas is {wanted}").into());
            }
        }
        replies.into_iter().map(entry).collect()
    }
}

#[async_trait]
impl DedupStore for RedisDedup {
    async fn apply(&self, _subscription: &str, steps: &[Step]) -> Result<Vec<Option<Entry>>, Error> {
        let sent = self.send(&mut self.connection().await?, steps).await;
        if sent.is_err() {
            self.current.lock().await.take();
        }
        sent.map_err(failed)
    }

    /// Small batches fall out of step, so that Redis works on one while the handlers of another run.
    /// Each wait for replicas stalls the connection, so then they are large.
    fn batch_size(&self) -> usize {
        if self.address.wait_for_replicas > 0 { 1024 } else { 256 }
    }

    async fn report(&self) -> Result<StoreReport, Error> {
        Ok(summarise(&info(&mut self.connection().await?).await?))
    }
}

fn failed(error: impl Into<Cause>) -> Error {
    Error::store("Redis dedup store", error)
}

fn command(Step { key, action }: &Step) -> Cmd {
    let mut command = Cmd::with_capacity(8, key.len() + 96);
    let millis = |time: &Duration| time.as_millis() as u64;
    match action {
        Action::Claim { value, keep } | Action::Put { value, keep } => {
            command.arg("SET").arg(&**key).arg(&value[..]);
            if matches!(action, Action::Claim { .. }) {
                command.arg("NX");
            }
            match keep.subsec_millis() {
                0 => command.arg("EX").arg(keep.as_secs()),
                _ => command.arg("PX").arg(millis(keep)),
            }
            .arg("GET")
        }
        Action::Swap { expected, at_most, value, keep } => command
            .arg("EVAL")
            .arg(SWAP)
            .arg(1)
            .arg(&**key)
            .arg(&expected[..])
            .arg(millis(at_most))
            .arg(&value[..])
            .arg(millis(keep)),
        // With nothing expected, a swap only reads.
        Action::Read => command.arg("EVAL").arg(SWAP).arg(1).arg(&**key),
    };
    command
}

fn entry(reply: Value) -> Result<Option<Entry>, Cause> {
    Ok(match reply {
        Value::Nil => None,
        Value::BulkString(value) => Some(Entry { value: value.into(), remaining: None }),
        pair => {
            let (value, left) = <(Vec<u8>, i64)>::from_redis_value(pair)?;
            Some(Entry { value: value.into(), remaining: u64::try_from(left).ok().map(Duration::from_millis) })
        }
    })
}

/// One for each primary. `INFO` is used because hosted servers switch `CONFIG` off.
async fn info(connection: &mut Connection) -> Result<Vec<InfoDict>, Error> {
    let texts = match connection.send(vec![redis::cmd("INFO")]).await.map_err(failed)?.remove(0) {
        Value::Map(nodes) => nodes.into_iter().map(|(_, text)| text).collect(),
        text => vec![text],
    };
    texts.into_iter().map(|text| InfoDict::from_redis_value(text).map_err(failed)).collect()
}

fn summarise(nodes: &[InfoDict]) -> StoreReport {
    let limit = |node: &InfoDict| node.get::<u64>("maxmemory").filter(|bytes| *bytes > 0);
    let policies =
        nodes.iter().filter(|node| limit(node).is_some()).filter_map(|node| node.get::<String>("maxmemory_policy"));
    StoreReport {
        eviction: policies.into_iter().find(|policy| policy != "noeviction"),
        forgets_on_restart: nodes.iter().any(|node| node.get::<u8>("aof_enabled") == Some(0)),
        used_bytes: nodes.iter().map(|node| node.get::<u64>("used_memory")).sum(),
        limit_bytes: nodes.iter().map(limit).sum(),
    }
}
