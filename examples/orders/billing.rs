//! Charges each order. The effect is outside the database, so the marks are in Redis and the call has an
//! idempotency key.

use ackord::{Delivery, Error, Failure, Subscriber, Subscription, sqlx};

use crate::events::{OrderPaid, OrderPlaced, PaymentDue};
use crate::{Shop, provider};

pub fn subscription() -> Subscription {
    Subscription::new("billing").event::<OrderPlaced>()
}

pub async fn start(shop: Shop) -> Result<Subscriber, Error> {
    shop.bus.subscribe(subscription()).concurrency(8).handle(async move |order| charge(&shop, order).await).await
}

async fn charge(shop: &Shop, order: Delivery<OrderPlaced>) -> Result<(), Failure> {
    let rate = sqlx::query_scalar("SELECT euros FROM rates WHERE currency = $1").bind(&order.currency);
    let Some::<f64>(rate) = rate.fetch_optional(&shop.database).await? else {
        // No retry can help until someone has set it. Then `ackord dead replay` brings the order back.
        return Err(Failure::park(format!("no exchange rate for {}", order.currency)));
    };

    // From here on the timeout leaves the order alone. If it came first, there is nothing to charge.
    let begin = sqlx::query("UPDATE orders SET status = 'charging' WHERE id = $1 AND status IN ('placed', 'charging')");
    if begin.bind(&order.id).execute(&shop.database).await?.rows_affected() == 0 {
        return Ok(());
    }
    let euro_cents = (f64::from(order.cents) * rate).round() as i64;
    let is_paid = provider::charge(&shop.database, &order, euro_cents, &order.idempotency_key()).await?;

    let mut transaction = shop.database.begin().await?;
    let finish = sqlx::query("UPDATE orders SET status = $2 WHERE id = $1");
    finish.bind(&order.id).bind(if is_paid { "paid" } else { "declined" }).execute(&mut *transaction).await?;
    if is_paid {
        let paid = OrderPaid { order_id: order.id.clone(), email: order.email.clone() };
        shop.bus.publish_in(&mut transaction, &paid).await?;
    }
    transaction.commit().await?;

    if is_paid {
        // This only saves a message: a timeout that is sent all the same finds the order paid.
        shop.bus.cancel(&PaymentDue::id_for(&order.id)).await?;
    }
    Ok(())
}
