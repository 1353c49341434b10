//! Tells the customer. A log line stands in for the mail, which a crash at the wrong moment could send twice.

use ackord::{Delivery, Error, Subscriber, Subscription};

use crate::Shop;
use crate::events::{OrderCancelled, OrderPaid};

pub fn subscription() -> Subscription {
    Subscription::new("mail").event::<OrderPaid>().event::<OrderCancelled>()
}

pub async fn start(shop: &Shop) -> Result<Subscriber, Error> {
    shop.bus
        .subscribe(subscription())
        // The mail provider's quota, over all replicas.
        .shared_rate(50)
        .handle(async |paid: Delivery<OrderPaid>| {
            tracing::info!(to = paid.email, order = paid.order_id, "mail: thank you for your order");
            Ok(())
        })
        .handle(async |event: Delivery<OrderCancelled>| {
            tracing::info!(to = event.order.email, order = event.order.id, "mail: your order was not paid in time");
            Ok(())
        })
        .await
}
