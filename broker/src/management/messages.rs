//! Publishing, reading and moving messages.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::{Map, Value as Json, json};

use super::Reply;
use super::call::{Call, found};
use super::failure::Failure;
use super::fields::{Fields, Shown, short_string};
use super::form::Form;
use super::listing::to_json;
use crate::engine::{Engine, Fate, Fetched, Outcome, Published, Refusal};
use crate::link::{Content, Properties};
use crate::wire::table::{Table, Value};

const MOST_FETCHED: usize = 10_000;

/// The properties that are text, by their names in JSON.
fn texts<'a, 'b>(properties: &'b mut Properties<'a>) -> [(&'static str, &'b mut Option<&'a [u8]>); 10] {
    [
        ("content_type", &mut properties.content_type),
        ("content_encoding", &mut properties.content_encoding),
        ("correlation_id", &mut properties.correlation_id),
        ("reply_to", &mut properties.reply_to),
        ("expiration", &mut properties.expiration),
        ("message_id", &mut properties.message_id),
        ("type", &mut properties.kind),
        ("user_id", &mut properties.user_id),
        ("app_id", &mut properties.app_id),
        ("cluster_id", &mut properties.cluster_id),
    ]
}

fn encode_properties(form: &Form) -> Result<Vec<u8>, Failure> {
    let Fields(headers) = Fields::encode(&form.table("headers")?)?;
    let mut properties = Properties {
        headers: form.0.contains_key("headers").then_some(&headers),
        delivery_mode: form.number("delivery_mode")?,
        priority: form.number("priority")?,
        timestamp: form.number("timestamp")?,
        ..Properties::default()
    };
    for (name, property) in texts(&mut properties) {
        form.short_text(name)?;
        *property = form.optional_text(name)?.map(str::as_bytes);
    }
    let mut wire = Vec::new();
    properties.encode(&mut wire);
    Ok(wire)
}

fn show_properties(wire: &[u8]) -> Map<String, Json> {
    let mut properties = Properties::parse(wire).expect("stored properties were checked");
    let others = [
        ("headers", properties.headers.map(|headers| Value::Table(Table(headers)))),
        ("delivery_mode", properties.delivery_mode.map(|mode| Value::Integer(mode.into()))),
        ("priority", properties.priority.map(|priority| Value::Integer(priority.into()))),
        ("timestamp", properties.timestamp.map(Value::Timestamp)),
    ];
    let all = texts(&mut properties).map(|(name, text)| (name, text.map(Value::Text))).into_iter().chain(others);
    all.filter_map(|(name, value)| Some((name.to_owned(), to_json(&Shown(value?))))).collect()
}

/// What writes to the disk waits for room, as publishers do.
fn check_alarms(engine: &Engine) -> Result<(), Failure> {
    engine.view().alarms.reason().map_or(Ok(()), |reason| Err(Failure::unavailable(format!("the broker is {reason}"))))
}

/// It answers once the message is as safe as a confirm would say.
pub async fn publish(call: Call) -> Reply {
    let form = call.form()?;
    let body = match (form.text("payload_encoding")?, form.text("payload")?) {
        ("string", payload) => payload.into(),
        ("base64", payload) => BASE64_STANDARD
            .decode(payload.split_ascii_whitespace().collect::<String>())
            .map_err(|error| Failure::bad_request(format!("'payload' is not base64: {error}")))?,
        _ => return Err(Failure::bad_request("'payload_encoding' must be string or base64")),
    };
    let content = Content {
        exchange: call.name("exchange").to_owned().into(),
        routing_key: form.text("routing_key")?.to_owned().into(),
        properties: encode_properties(&form.object("properties")?)?.into(),
        body: body.into(),
    };
    let published = call.change(move |engine, call| {
        found(call.exchange("exchange", engine)?)?;
        check_alarms(engine)?;
        // RabbitMQ passes the channel's error on whole, and with this status whatever its code.
        let refused = |Refusal { code, text }| Failure::bad_request(format!("{} {text}", code as u16));
        call.operate(engine)?.publish(&content).map_err(refused)
    });
    match published.await? {
        Published::Refused => Err(Failure::bad_request("Unable to publish message. Check queue limits.")),
        published => call.json(&json!({ "routed": published == Published::Routed })),
    }
}

fn show_message(Fetched { content, redelivered, behind }: &Fetched, most_bytes: usize, as_text: bool) -> Json {
    let shown = &content.body[..most_bytes.min(content.body.len())];
    // Text stays text when the cut falls inside a character.
    let (payload, encoding) = match str::from_utf8(&content.body).ok().filter(|_| as_text) {
        Some(text) => (text[..text.floor_char_boundary(shown.len())].to_owned(), "string"),
        None => (BASE64_STANDARD.encode(shown), "base64"),
    };
    json!({
        "payload_bytes": content.body.len(),
        "redelivered": redelivered,
        "exchange": String::from_utf8_lossy(&content.exchange),
        "routing_key": Shown(Value::Text(&content.routing_key)),
        "message_count": behind,
        "properties": show_properties(&content.properties),
        "payload": payload,
        "payload_encoding": encoding,
    })
}

pub async fn get(call: Call) -> Reply {
    let form = call.form()?;
    let fate = match form.text("ackmode")? {
        "peek" => Fate::Untouched,
        "ack_requeue_true" | "reject_requeue_true" => Fate::Settled(Outcome::Requeue),
        "ack_requeue_false" => Fate::Settled(Outcome::Ack),
        "reject_requeue_false" => Fate::Settled(Outcome::Reject),
        _ => {
            let modes = "peek, ack_requeue_true, ack_requeue_false, reject_requeue_true or reject_requeue_false";
            return Err(Failure::bad_request(format!("'ackmode' must be {modes}")));
        }
    };
    let as_text = match form.text("encoding")? {
        "auto" => true,
        "base64" => false,
        _ => return Err(Failure::bad_request("'encoding' must be auto or base64")),
    };
    let (count, most_bytes) = (Form::required("count", form.number("count")?)?, form.number("truncate")?);
    if count > MOST_FETCHED {
        return Err(Failure::bad_request(format!("'count' may be at most {MOST_FETCHED}")));
    }
    let fetched = call.change(move |engine, call| {
        found(call.queue(engine)?)?;
        Ok(call.operate(engine)?.fetch(call.name("queue"), count, fate)?)
    });
    let show = |message| show_message(message, most_bytes.unwrap_or(usize::MAX), as_text);
    call.json(&fetched.await?.iter().map(show).collect::<Json>())
}

/// Moves messages to another queue, a slice at a time. With no count, it moves those that are ready at the start.
pub async fn transfer(call: Call) -> Reply {
    let form = call.form()?;
    // Without its count, a request moves everything.
    if let Some(key) = form.0.keys().find(|key| !matches!(key.as_str(), "destination" | "count")) {
        return Err(Failure::bad_request(format!("'{key}' is unknown; a move takes 'destination' and 'count'")));
    }
    let destination = short_string("destination", form.text("destination")?)?;
    let ready = call.read(|engine, call| Ok(engine.view().queue_figures(found(call.queue(engine)?)?).ready)).await?;
    let (wanted, mut moved) = (form.number("count")?.unwrap_or(ready).min(ready), 0);
    loop {
        let destination = destination.clone();
        let slice = call.change(move |engine, call| {
            check_alarms(engine)?;
            Ok(call.operate(engine)?.move_some(call.name("queue"), destination.as_str(), wanted - moved)?)
        });
        let slice = slice.await.map_err(|failure| match moved {
            0 => failure,
            _ => Failure::unavailable(format!("{moved} messages were moved, and then: {}", failure.reason())),
        })?;
        moved += slice.moved;
        let mut answer = json!({ "moved": moved, "remaining": slice.remaining });
        if slice.destination_is_full {
            answer["reason"] = "the destination is full".into();
        }
        if slice.destination_is_full || slice.moved == 0 || moved == wanted {
            return call.json(&answer);
        }
    }
}
