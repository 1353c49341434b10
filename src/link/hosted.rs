//! The link of a bus that runs its own broker.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use ackord_broker::link::Connector;
use ackord_broker::{Broker, Config};
use async_trait::async_trait;
use tokio::sync::{Notify, RwLock};

use super::{Channel, Link, embedded};
use crate::Error;

pub(crate) struct HostedLink {
    config: Config,
    broker: RwLock<Option<Broker>>,
    connector: Mutex<Connector>,
    /// Asks those who watch the broker to let go of it.
    changing: Notify,
}

impl HostedLink {
    pub async fn start(mut config: Config) -> Result<Arc<Self>, Error> {
        let broker = start(config.clone()).await?;
        // A restart keeps the ports that the system picked.
        (config.amqp, config.http) = (broker.amqp_address(), broker.http_address());
        let connector = Mutex::new(broker.connector());
        Ok(Arc::new(Self { config, connector, broker: RwLock::new(Some(broker)), changing: Notify::new() }))
    }

    async fn replace(&self, restart: bool) -> Result<(), Error> {
        let (mut broker, ()) = tokio::join!(biased; self.broker.write(), async { self.changing.notify_waiters() });
        let Some(old) = broker.take() else { return if restart { Err(Error::Closed) } else { Ok(()) } };
        blocking(move || old.stop()).await?;
        if restart {
            *self.connector.lock().unwrap() = broker.insert(start(self.config.clone()).await?).connector();
        }
        Ok(())
    }
}

#[async_trait]
impl Link for HostedLink {
    async fn open(&self, _purpose: &str) -> Result<Box<dyn Channel>, Error> {
        Ok(embedded::open(&self.connector.lock().unwrap()))
    }

    async fn interrupt(&self) -> Result<(), Error> {
        self.replace(true).await
    }

    async fn stop(&self) -> Result<(), Error> {
        self.replace(false).await
    }

    async fn failed(&self) -> Error {
        loop {
            let changing = self.changing.notified();
            let broker = self.broker.read().await;
            let Some(broker) = broker.as_ref() else { return Error::Embedded("it did not start again".into()) };
            tokio::select! {
                error = broker.failed() => return Error::Embedded(error.into()),
                () = changing => {}
            }
        }
    }

    fn listens_on(&self) -> Option<SocketAddr> {
        self.config.amqp
    }
}

async fn start(config: Config) -> Result<Broker, Error> {
    blocking(move || Broker::start(config)).await
}

async fn blocking<T: Send + 'static>(
    call: impl FnOnce() -> Result<T, ackord_broker::Error> + Send + 'static,
) -> Result<T, Error> {
    let result = tokio::task::spawn_blocking(call).await.map_err(|error| Error::Embedded(error.into()))?;
    result.map_err(|error| Error::Embedded(error.into()))
}
