//! A stand-in for a payment provider. Like a real one, it charges once for each idempotency key.

use ackord::sqlx::{self, PgPool};

use crate::events::OrderPlaced;

/// Whether the card paid. The token `declined` never does.
pub async fn charge(books: &PgPool, order: &OrderPlaced, euro_cents: i64, idempotency_key: &str) -> sqlx::Result<bool> {
    if order.card == "declined" {
        return Ok(false);
    }
    let charge = sqlx::query(
        "INSERT INTO provider_charges VALUES ($1, $2, $3) \
         ON CONFLICT (idempotency_key) DO UPDATE SET requests = provider_charges.requests + 1",
    );
    charge.bind(idempotency_key).bind(&order.id).bind(euro_cents).execute(books).await?;
    Ok(true)
}
