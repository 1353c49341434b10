//! Real servers for tests, each on a free loopback port and in a temporary folder.
//!
//! Run `tests/run` once: it finds or installs the programs, and records where they are. Every call here blocks, and
//! panics when it cannot do its job. No server outlives the test binary, even if that is killed.

mod daemon;
mod port;
mod postgres;
mod programs;
mod proxy;
mod rabbitmq;
mod redis;
mod redis_groups;

pub use daemon::Daemon;
pub use port::free_port;
pub use postgres::Postgres;
pub use programs::{output_of, program, python};
pub use proxy::Proxy;
pub use rabbitmq::RabbitMq;
pub use redis::Redis;
pub use redis_groups::{RedisCluster, RedisSentinel, redis_cli};
