//! Cancels an order that is unpaid when its time is up. The status, the event and the mark share one commit.

use ackord::sqlx::{self, PgTransaction};
use ackord::{Delivery, Error, Failure, Subscriber, Subscription};

use crate::Shop;
use crate::events::{OrderCancelled, PaymentDue};

pub fn subscription() -> Subscription {
    Subscription::new("payment-timeout").event::<PaymentDue>()
}

pub async fn start(shop: &Shop) -> Result<Subscriber, Error> {
    let bus = shop.bus.clone();
    shop.bus
        .subscribe(subscription())
        .concurrency(2)
        .handle_in(&shop.database, async move |due: Delivery<PaymentDue>, transaction: &mut PgTransaction<'static>| {
            let lock = sqlx::query_as("SELECT status, placed::TEXT FROM orders WHERE id = $1 FOR UPDATE");
            let (status, placed): (String, String) = lock.bind(&due.order_id).fetch_one(&mut **transaction).await?;
            match &*status {
                "paid" | "cancelled" => return Ok(()),
                "charging" => return Err(Failure::retry("the payment provider has not answered yet")),
                _ => {}
            }
            let cancel = sqlx::query("UPDATE orders SET status = 'cancelled' WHERE id = $1");
            cancel.bind(&due.order_id).execute(&mut **transaction).await?;
            bus.publish_in(transaction, &OrderCancelled { order: serde_json::from_str(&placed)? }).await?;
            Ok(())
        })
        .await
}
