//! The shop's events. Each has an ID made from its order's, so that one sent twice takes effect once,
//! and `ackord trace` finds it.

use ackord::Event;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct OrderPlaced {
    pub id: String,
    pub email: String,
    pub sku: String,
    pub quantity: u16,
    pub cents: u32,
    pub currency: String,
    /// The payment provider's token for the card.
    pub card: String,
}

impl Event for OrderPlaced {
    const NAME: &str = "order.placed";

    fn id(&self) -> Option<String> {
        Some(self.id.clone())
    }
}

#[derive(Serialize, Deserialize)]
pub struct OrderPaid {
    pub order_id: String,
    pub email: String,
}

impl Event for OrderPaid {
    const NAME: &str = "order.paid";

    fn id(&self) -> Option<String> {
        Some(format!("{}/paid", self.order_id))
    }
}

#[derive(Serialize, Deserialize)]
pub struct PaymentDue {
    pub order_id: String,
}

impl PaymentDue {
    pub fn id_for(order_id: &str) -> String {
        format!("{order_id}/due")
    }
}

impl Event for PaymentDue {
    const NAME: &str = "payment.due";

    fn id(&self) -> Option<String> {
        Some(Self::id_for(&self.order_id))
    }
}

#[derive(Serialize, Deserialize)]
pub struct OrderCancelled {
    pub order: OrderPlaced,
}

impl Event for OrderCancelled {
    const NAME: &str = "order.cancelled";

    fn id(&self) -> Option<String> {
        Some(format!("{}/cancelled", self.order.id))
    }
}
