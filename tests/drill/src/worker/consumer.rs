//! The handlers. Their effect is a line in the journal, or with the inbox, a row in the ledger.

use std::time::Duration;

use ackord::sqlx::{self, Postgres, Transaction};
use ackord::{Bus, Delivery, Failure, Json};
use anyhow::Result;
use tokio::time::sleep;

use super::{Shift, die, postgres};
use crate::journal::{Deed, Journal};
use crate::order::{Desk, Order};
use crate::plan::LEASE;

pub const RETRY: [Duration; 3] = [Duration::from_secs(1); 3];
/// How the IDs of poison messages start. The first has a body that is no order.
pub const POISONS: [&str; 4] = ["garbled", "failing", "panicking", "deadly"];

pub async fn subscribe(bus: &Bus, shift: &Shift, journal: &Journal) -> Result<()> {
    for desk in Desk::ALL {
        let journal = journal.clone();
        let subscription = bus.subscribe(desk.subscription()).lease(LEASE).retention(shift.retention).retry(RETRY);
        if shift.inbox {
            let handler = async move |order: Delivery<Json<Order>>,
                                      transaction: &mut Transaction<'static, Postgres>| {
                let deed = prepare(&order, desk).await?;
                let insert = sqlx::query("INSERT INTO ledger (entry) VALUES ($1)");
                insert.bind(journal.entry(deed, **order).line()).execute(&mut **transaction).await?;
                linger(**order).await;
                Ok(())
            };
            subscription.handle_in(&postgres(&shift.outbox, 10)?, handler).await?;
        } else {
            let handler = async move |order: Delivery<Json<Order>>| {
                journal.write(prepare(&order, desk).await?, &[**order]);
                linger(**order).await;
                Ok(())
            };
            subscription.handle(handler).await?;
        }
    }
    Ok(())
}

/// All that a handler does before its effect.
async fn prepare(order: &Delivery<Json<Order>>, desk: Desk) -> Result<Deed, Failure> {
    match order.id().split('-').next() {
        Some("failing") => return Err(Failure::retry("this order always fails")),
        Some("panicking") => panic!("this order always panics"),
        Some("deadly") => die(),
        _ if order.attempt() == 1 && order.is_one_in(1000) => return Err(Failure::retry("this order fails once")),
        _ => linger(***order).await,
    }
    Ok(Deed::Effect { desk, told: order.is_possible_repeat() })
}

/// Some orders are slow on both sides of their effect, so that a fault finds handlers on each side.
pub async fn linger(order: Order) {
    if order.is_one_in(8) {
        sleep(Duration::from_millis(50)).await;
    }
}
