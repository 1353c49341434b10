//! The HTTP endpoint. It has no login, so keep it on loopback or behind one.

use ackord::{Message, sqlx};
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::{get, post, put};
use axum::{Json, Router};
use serde_json::{Value, json};

use crate::Shop;
use crate::events::{OrderPlaced, PaymentDue};

type Refusal = (StatusCode, &'static str);

pub fn routes(shop: Shop) -> Router {
    Router::new()
        .route("/orders", post(place))
        .route("/orders/{id}", get(show))
        .route("/rates/{currency}", put(set_rate))
        .with_state(shop)
}

fn unavailable(error: impl std::fmt::Display) -> Refusal {
    tracing::error!(%error, "a request failed");
    (StatusCode::SERVICE_UNAVAILABLE, "try again\n")
}

/// The order and its events commit together, whether or not the broker is up. A client may repeat its request.
async fn place(State(shop): State<Shop>, Json(order): Json<OrderPlaced>) -> Result<StatusCode, Refusal> {
    let is_name = |text: &String| {
        (1..=100).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'/')
    };
    if ![&order.id, &order.email, &order.sku, &order.currency, &order.card].into_iter().all(is_name) {
        return Err((
            StatusCode::UNPROCESSABLE_ENTITY,
            "each text takes 1 to 100 ASCII characters, and no space or /\n",
        ));
    }
    let placed = json!(order).to_string();
    let mut transaction = shop.database.begin().await.map_err(unavailable)?;
    let insert = sqlx::query("INSERT INTO orders (id, placed) VALUES ($1, $2::jsonb) ON CONFLICT DO NOTHING");
    if insert.bind(&order.id).bind(&placed).execute(&mut *transaction).await.map_err(unavailable)?.rows_affected() == 0
    {
        let is_same = sqlx::query_scalar("SELECT placed = $2::jsonb FROM orders WHERE id = $1");
        return match is_same.bind(&order.id).bind(&placed).fetch_one(&mut *transaction).await.map_err(unavailable)? {
            true => Ok(StatusCode::OK),
            false => Err((StatusCode::CONFLICT, "another order has this ID\n")),
        };
    }
    let due = Message::from(&PaymentDue { order_id: order.id.clone() }).with_delay(shop.payment_timeout);
    shop.bus.publish_in(&mut transaction, &order).await.map_err(unavailable)?;
    shop.bus.publish_in(&mut transaction, due).await.map_err(unavailable)?;
    transaction.commit().await.map_err(unavailable)?;
    Ok(StatusCode::CREATED)
}

async fn show(State(shop): State<Shop>, Path(id): Path<String>) -> Result<Json<Value>, Refusal> {
    let query = sqlx::query_as(
        "SELECT status, COUNT(euro_cents), COALESCE(SUM(euro_cents), 0)::BIGINT \
         FROM orders LEFT JOIN provider_charges ON order_id = id WHERE id = $1 GROUP BY status",
    );
    let row = query.bind(&id).fetch_optional(&shop.database).await.map_err(unavailable)?;
    let (status, charges, euro_cents): (String, i64, i64) = row.ok_or((StatusCode::NOT_FOUND, "no such order\n"))?;
    Ok(Json(json!({"id": id, "status": status, "charges": charges, "euro_cents": euro_cents})))
}

async fn set_rate(
    State(shop): State<Shop>,
    Path(currency): Path<String>,
    Json(euros): Json<f64>,
) -> Result<StatusCode, Refusal> {
    if euros <= 0.0 {
        return Err((StatusCode::UNPROCESSABLE_ENTITY, "a rate is above 0\n"));
    }
    let upsert = sqlx::query("INSERT INTO rates VALUES ($1, $2) ON CONFLICT (currency) DO UPDATE SET euros = $2");
    upsert.bind(currency).bind(euros).execute(&shop.database).await.map_err(unavailable)?;
    Ok(StatusCode::NO_CONTENT)
}
