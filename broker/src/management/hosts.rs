//! `/api/vhosts`, and their limits, which RabbitMQ offers both as `/api/vhost-limits` and as a parameter.

use serde_json::{Map, Value, json};

use super::call::{Call, created, done, found};
use super::failure::Failure;
use super::form::Form;
use super::listing::to_json;
use super::{NODE, Reply};
use crate::access::{Permissions, Role, check_name};
use crate::engine::{Engine, HostDefinition, HostKey};

/// The one component that parameters may have, and the name of its one parameter.
const COMPONENT: &str = "vhost-limits";
const PARAMETER: &str = "limits";

pub struct Host {
    key: HostKey,
    pub name: String,
    definition: HostDefinition,
}

impl Host {
    /// As definitions have it.
    pub fn json(&self) -> Value {
        let HostDefinition { description, tags, quorum_by_default, .. } = &self.definition;
        let kind = if *quorum_by_default { "quorum" } else { "classic" };
        let metadata = json!({ "description": description, "tags": tags, "default_queue_type": kind });
        let mut written = metadata.clone();
        (written["name"], written["metadata"]) = (self.name.as_str().into(), metadata);
        written
    }

    fn limits(&self) -> Option<Map<String, Value>> {
        let limits = [("max-connections", self.definition.max_connections), ("max-queues", self.definition.max_queues)];
        let set: Map<_, _> = limits.into_iter().filter_map(|(name, most)| Some((name.into(), most?.into()))).collect();
        (!set.is_empty()).then_some(set)
    }

    pub fn parameter(&self) -> Option<Value> {
        Some(json!({ "vhost": self.name, "component": COMPONENT, "name": PARAMETER, "value": self.limits()? }))
    }
}

/// The virtual hosts that the path names and the caller may see. `role` sees all.
pub async fn select(call: &Call, role: Role) -> Result<Vec<Host>, Failure> {
    call.read(move |engine, call| {
        let copy =
            |key| Host { key, name: engine.host_name(key).into(), definition: engine.host_definition(key).clone() };
        Ok(call.hosts_or_all_for(role, engine)?.into_iter().map(copy).collect())
    })
    .await
}

async fn rows(call: &Call) -> Result<Vec<Value>, Failure> {
    let (hosts, figures) =
        (select(call, Role::Monitoring).await?, call.api.ask(|engine| engine.figures_by_host()).await?);
    let meters = call.api.meters();
    let row = |host: &Host| {
        let [depths, counts] = meters.hosts(&[host.key], figures.get(host.key).copied().unwrap_or_default(), call);
        let state = json!({ "tracing": false, "cluster_state": { NODE: "running" }, "message_stats": counts });
        let parts = [host.json(), to_json(&depths), state];
        Value::Object(parts.iter().filter_map(Value::as_object).flat_map(Map::clone).collect())
    };
    Ok(hosts.iter().map(row).collect())
}

pub async fn list(call: Call) -> Reply {
    call.list(&rows(&call).await?)
}

pub async fn show(call: Call) -> Reply {
    call.json(&rows(&call).await?[0])
}

/// All that a virtual host is made with, which leaves out its limits.
#[derive(Clone)]
pub struct Description {
    name: String,
    text: String,
    tags: Vec<String>,
    quorum_by_default: Option<bool>,
}

impl Description {
    pub fn parse(name: &str, form: &Form) -> Result<Self, Failure> {
        check_name("virtual host", name).map_err(Failure::bad_request)?;
        let mut form = form.clone();
        form.0.extend(form.object("metadata")?.0);
        if let Some(feature) =
            ["tracing", "protected_from_deletion"].into_iter().find(|key| form.flag(key).unwrap_or(true))
        {
            return Err(Failure::unsupported(format!("'{feature}' on a virtual host")));
        }
        let quorum_by_default = match form.optional_text("default_queue_type")? {
            None | Some("" | "undefined") => None,
            Some("classic") => Some(false),
            Some("quorum") => Some(true),
            Some(other) => return Err(Failure::unsupported(format!("the queue type {other}"))),
        };
        let text = form.optional_text("description")?.unwrap_or_default().to_owned();
        Ok(Self { name: name.into(), text, tags: form.words("tags")?.unwrap_or_default(), quorum_by_default })
    }

    /// Returns whether the virtual host is new. If so, its creator gets all permissions in it.
    pub fn apply(self, engine: &mut Engine, creator: &str) -> bool {
        let earlier = engine.host(&self.name).map(|key| engine.host_definition(key).clone());
        let (is_new, earlier) = (earlier.is_none(), earlier.unwrap_or_default());
        let quorum_by_default = self.quorum_by_default.unwrap_or(earlier.quorum_by_default);
        let definition = HostDefinition { description: self.text, tags: self.tags, quorum_by_default, ..earlier };
        let key = engine.set_host(&self.name, definition);
        if is_new && engine.user(creator).is_some() {
            engine.set_permissions(key, creator, Some(Permissions::all()));
        }
        is_new
    }
}

pub async fn set(call: Call) -> Reply {
    let description = Description::parse(call.name("vhost"), &call.form()?)?;
    created(call.change(|engine, call| Ok(description.apply(engine, &call.caller.name))).await?)
}

pub async fn delete(call: Call) -> Reply {
    call.change(|engine, call| call.host(engine).map(|host| engine.remove_host(host))).await?;
    done()
}

/// Sets the limits that `limits` names, where a negative number is none, and with `only` clears the others.
/// Returns whether there were any before.
pub fn set_limits(engine: &mut Engine, host: HostKey, limits: &Form, only: bool) -> Result<bool, Failure> {
    let (name, mut definition) = (engine.host_name(host).to_owned(), engine.host_definition(host).clone());
    let had_any = definition.max_connections.or(definition.max_queues).is_some();
    if only {
        (definition.max_connections, definition.max_queues) = (None, None);
    }
    for key in limits.0.keys() {
        let limit = match key.as_str() {
            "max-connections" => &mut definition.max_connections,
            "max-queues" => &mut definition.max_queues,
            _ => return Err(Failure::bad_request(format!("'{key}' is neither max-connections nor max-queues"))),
        };
        *limit = Form::required(key, limits.number::<i64>(key)?)?.try_into().ok();
    }
    engine.set_host(&name, definition);
    Ok(had_any)
}

pub async fn list_limits(call: Call) -> Reply {
    let row = |host: &Host| Some(json!({ "vhost": host.name, "value": host.limits()? }));
    call.list(&select(&call, Role::Monitoring).await?.iter().filter_map(row).collect::<Vec<_>>())
}

async fn change_limit(call: &Call, value: i64) -> Reply {
    let limits = Form(Map::from_iter([(call.name("name").to_owned(), value.into())]));
    call.change(move |engine, call| set_limits(engine, call.host(engine)?, &limits, false)).await?;
    done()
}

pub async fn set_limit(call: Call) -> Reply {
    change_limit(&call, Form::required("value", call.form()?.number("value")?)?).await
}

pub async fn clear_limit(call: Call) -> Reply {
    change_limit(&call, -1).await
}

/// The limits in a parameter. Any other component is refused by name.
pub fn parse_parameter(component: &str, name: &str, form: &Form) -> Result<Form, Failure> {
    match (component, name) {
        (COMPONENT, PARAMETER) => Form::required("value", form.0.get("value")).and_then(|_| form.object("value")),
        (COMPONENT, _) => Err(Failure::bad_request(format!("the one parameter of {COMPONENT} is named {PARAMETER}"))),
        _ => Err(Failure::bad_request(format!("component {component} not found: Ackord has only {COMPONENT}"))),
    }
}

async fn parameters(call: &Call) -> Result<Vec<Value>, Failure> {
    let hosts = select(call, Role::Administrator).await?;
    let exists = call.part("component").is_none_or(|component| component == COMPONENT)
        && call.part("name").is_none_or(|name| name == PARAMETER);
    Ok(hosts.iter().filter(|_| exists).filter_map(Host::parameter).collect())
}

pub async fn list_parameters(call: Call) -> Reply {
    call.list(&parameters(&call).await?)
}

pub async fn show_parameter(call: Call) -> Reply {
    call.json(found(parameters(&call).await?.first())?)
}

pub async fn set_parameter(call: Call) -> Reply {
    let form = call.form()?;
    let replaced = call.change(move |engine, call| {
        let host = call.host(engine)?;
        set_limits(engine, host, &parse_parameter(call.name("component"), call.name("name"), &form)?, true)
    });
    created(!replaced.await?)
}

pub async fn clear_parameter(call: Call) -> Reply {
    found(parameters(&call).await?.first())?;
    call.change(|engine, call| set_limits(engine, call.host(engine)?, &Form::default(), true)).await?;
    done()
}
