//! Reserves goods, and frees them again. The effect is a row, so the inbox commits it with the mark: exactly once.

use ackord::sqlx::{self, PgTransaction};
use ackord::{Delivery, Error, Failure, Subscriber, Subscription};

use crate::Shop;
use crate::events::{OrderCancelled, OrderPlaced};

pub fn subscription() -> Subscription {
    Subscription::new("stock").event::<OrderPlaced>().event::<OrderCancelled>()
}

pub async fn start(shop: &Shop) -> Result<Subscriber, Error> {
    shop.bus
        .subscribe(subscription())
        .concurrency(4)
        .handle_in(&shop.database, async |order: Delivery<OrderPlaced>, transaction: &mut PgTransaction<'static>| {
            reserve(transaction, &order.sku, order.quantity.into()).await
        })
        .handle_in(&shop.database, async |event: Delivery<OrderCancelled>, transaction: &mut PgTransaction<'static>| {
            reserve(transaction, &event.order.sku, -i64::from(event.order.quantity)).await
        })
        .await
}

/// Sums come out the same in any order, so the subscription need not be ordered.
async fn reserve(transaction: &mut PgTransaction<'_>, sku: &str, quantity: i64) -> Result<(), Failure> {
    let add = "INSERT INTO stock VALUES ($1, $2) ON CONFLICT (sku) DO UPDATE SET reserved = stock.reserved + $2";
    sqlx::query(add).bind(sku).bind(quantity).execute(&mut **transaction).await?;
    Ok(())
}
