//! The control: the recipe that tutorials teach, with plain reconnection.
//!
//! `SET id 0 NX EX 10`; handle; `SET id 1`; ack; and on meeting a `0`, do nothing. It is spared the slips that lose
//! orders without any fault: messages are persistent, acks are manual, and each subscription has its own keys.

use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::{StreamExt, TryStreamExt};
use lapin::{BasicProperties, Channel};
use redis::aio::MultiplexedConnection;
use tokio::time::sleep;

use super::consumer::linger;
use super::publisher::Till;
use super::{Role, STARTED, Shift};
use crate::journal::{Deed, Journal};
use crate::operator::connect;
use crate::order::{Desk, EXCHANGE, Order};

pub async fn work(shift: &Shift) -> Result<()> {
    let (journal, mut till) = (Journal::open(&shift.journal, shift.worker), Till::new(shift));
    println!("{STARTED}");
    loop {
        let ended = match shift.role {
            Role::Publisher => publish(shift, &mut till, &journal).await,
            _ => tokio::try_join!(consume(shift, Desk::Billing, &journal), consume(shift, Desk::Shipping, &journal))
                .map(drop),
        };
        println!("reconnecting after {ended:?}");
        sleep(Duration::from_millis(500)).await;
    }
}

async fn publish(shift: &Shift, till: &mut Till, journal: &Journal) -> Result<()> {
    let (_connection, channel) = connect(&shift.brokers[0]).await?;
    loop {
        for order in till.batch().await {
            let properties = BasicProperties::default().with_delivery_mode(2).with_message_id(order.id().into());
            let body = serde_json::to_vec(&order)?;
            channel.basic_publish(EXCHANGE.into(), order.route().into(), Default::default(), &body, properties).await?;
            journal.write(Deed::Accepted, &[order]);
        }
    }
}

async fn consume(shift: &Shift, desk: Desk, journal: &Journal) -> Result<()> {
    let redis = redis::Client::open(shift.redis.as_deref().expect("the recipe has Redis"))?;
    let redis = redis.get_multiplexed_async_connection().await?;
    let (_connection, channel) = connect(&shift.brokers[0]).await?;
    channel.basic_qos(256, Default::default()).await?;
    let deliveries =
        channel.basic_consume(desk.name().into(), "".into(), Default::default(), Default::default()).await?;
    let at_once = if desk == Desk::Shipping { 1 } else { 32 };
    let handled = deliveries.map(async |delivery| handle(&channel, redis.clone(), delivery?, desk, journal).await);
    handled.buffer_unordered(at_once).try_collect::<()>().await?;
    bail!("the consumer was cancelled")
}

async fn handle(
    channel: &Channel,
    mut redis: MultiplexedConnection,
    delivery: lapin::message::Delivery,
    desk: Desk,
    journal: &Journal,
) -> Result<()> {
    let order: Order = serde_json::from_slice(&delivery.data)?;
    let key = format!("{}:{}", desk.name(), order.id());
    let claim = redis::cmd("SET").arg(&key).arg(&["0", "NX", "EX", "10", "GET"]).take();
    match claim.query_async::<Option<u8>>(&mut redis).await? {
        None => {
            linger(order).await;
            journal.write(Deed::Effect { desk, told: false }, &[order]);
            linger(order).await;
            redis::cmd("SET").arg(&key).arg(1).exec_async(&mut redis).await?;
        }
        Some(0) => return Ok(()),
        Some(_) => {}
    }
    Ok(channel.basic_ack(delivery.delivery_tag, Default::default()).await?)
}
