//! Publishes at a set rate, in each way that Ackord has: straight to the broker, by key, and in transactions.

use std::time::Duration;

use ackord::sqlx::Pool;
use ackord::{Bus, Sql};
use anyhow::Result;
use tokio::time::{Interval, MissedTickBehavior, interval, sleep};

use super::Shift;
use crate::journal::{Deed, Journal, now};
use crate::order::{KEYS, Order};

const BATCHES_A_SECOND: u32 = 10;
const AFTER_AN_ERROR: Duration = Duration::from_millis(200);

/// Makes a batch of orders ten times a second. Time that is lost is not made up.
pub struct Till {
    clock: Interval,
    closing_sign: std::path::PathBuf,
    publisher: u32,
    size: u32,
    made: u32,
}

impl Till {
    pub fn new(shift: &Shift) -> Self {
        let mut clock = interval(Duration::from_secs(1) / BATCHES_A_SECOND);
        clock.set_missed_tick_behavior(MissedTickBehavior::Skip);
        Self {
            clock,
            closing_sign: shift.closing_sign(),
            publisher: shift.worker,
            size: (shift.rate / BATCHES_A_SECOND).clamp(1, KEYS),
            made: 0,
        }
    }

    pub async fn batch(&mut self) -> Vec<Order> {
        self.clock.tick().await;
        if self.closing_sign.exists() {
            return std::future::pending().await;
        }
        (0..self.size).map(|_| self.order()).collect()
    }

    fn order(&mut self) -> Order {
        self.made += 1;
        Order { publisher: self.publisher, number: self.made, born: now() }
    }
}

pub async fn publish<D: Sql>(bus: &Bus, pool: &Pool<D>, shift: &Shift, journal: &Journal) {
    let mut till = Till::new(shift);
    for turn in 0..=u64::MAX {
        let mut orders = till.batch().await;
        if turn % 10 == 0 {
            let abandoned = [till.order()];
            journal.write(Deed::RolledBack, &abandoned);
            _ = transact(bus, pool, &abandoned, false).await;
        }
        // After an error the outcome is unknown, so the same order goes again under the same ID.
        while !orders.is_empty() {
            let results = match turn % 3 {
                0 => vec![transact(bus, pool, &orders, true).await.is_ok(); orders.len()],
                _ => bus
                    .publish_all(orders.iter().map(|order| order.message()))
                    .await
                    .iter()
                    .map(Result::is_ok)
                    .collect(),
            };
            let mut results = results.into_iter();
            let accepted;
            (accepted, orders) = orders.into_iter().partition(|_| results.next() == Some(true));
            journal.write(Deed::Accepted, &accepted);
            if !orders.is_empty() {
                sleep(AFTER_AN_ERROR).await;
            }
        }
    }
}

async fn transact<D: Sql>(bus: &Bus, pool: &Pool<D>, orders: &[Order], commit: bool) -> Result<()> {
    let mut transaction = pool.begin().await?;
    for order in orders {
        bus.publish_in(&mut transaction, order.message()).await?;
    }
    Ok(if commit { transaction.commit().await } else { transaction.rollback().await }?)
}
