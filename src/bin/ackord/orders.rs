//! The demo's orders: made up, or read from a file.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Result, bail};
use serde_json::{Value, json};

use crate::json_lines::{Lines, Object};
use crate::terminal;

const ID_FIELDS: [&str; 3] = ["order_id", "orderId", "id"];

pub struct Order {
    pub id: String,
    pub body: String,
}

pub fn generate(count: u32) -> Vec<Order> {
    let order = |number| {
        let id = format!("order-{number}");
        Order { body: json!({"order_id": id, "cents": fastrand::u32(100..50_000)}).to_string(), id }
    };
    (1..=count).map(order).collect()
}

/// Every line, repeats included. If any is malformed, all such lines are reported and none is used.
pub async fn read(path: &Path, id_field: Option<&str>) -> Result<Vec<Order>> {
    let mut lines = Lines::open(Some(path)).await?;
    let (mut orders, mut seen, mut malformed) = (Vec::<Order>::new(), HashMap::new(), 0);
    while let Some(line) = lines.next().await? {
        let order = line.and_then(|body| {
            let id = order_id(&body, id_field)?;
            let (first_line, index) = *seen.entry(id.clone()).or_insert((lines.number, orders.len()));
            let parse = |body| serde_json::from_str::<Value>(body).ok();
            match orders.get(index).filter(|first| parse(&first.body) != parse(&body)) {
                Some(_) => Err(format!("order {id} is also on line {first_line}, with other contents")),
                None => Ok(Order { id, body }),
            }
        });
        match order {
            Ok(order) => orders.push(order),
            Err(problem) => {
                malformed += 1;
                eprintln!("line {}: {}", lines.number, terminal::plain(&problem));
            }
        }
    }
    if malformed > 0 {
        bail!("{} has {malformed} malformed line(s), so nothing was sent", path.display());
    }
    if orders.is_empty() {
        bail!("{} has no orders", path.display());
    }
    Ok(orders)
}

fn order_id(line: &str, id_field: Option<&str>) -> Result<String, String> {
    let object = Object::parse(line)?;
    let id = match id_field {
        Some(name) => object.required(name)?,
        None => (ID_FIELDS.iter().find_map(|name| object.field(name).transpose())).unwrap_or_else(|| {
            Err("it has no field \"order_id\" or \"id\"; name the ID's field with --id-field".into())
        })?,
    };
    if id.len() > 255 || id.contains('\0') {
        return Err("its ID is longer than 255 bytes, or contains a NUL".into());
    }
    Ok(id)
}
