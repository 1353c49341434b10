//! `/api/policies`

use serde_json::{Value, json};

use super::Reply;
use super::call::{Call, created, done, found};
use super::failure::Failure;
use super::fields::Fields;
use super::form::Form;
use crate::access::check_name;
use crate::engine::Policy;

pub fn parse(name: &str, form: &Form) -> Result<Policy, Failure> {
    check_name("policy", name).map_err(Failure::bad_request)?;
    let scope = serde_json::from_value(form.optional_text("apply-to")?.unwrap_or("all").into());
    let policy = Policy {
        name: name.into(),
        pattern: form.pattern("pattern")?,
        scope: scope.map_err(|error| Failure::bad_request(format!("'apply-to': {error}")))?,
        priority: form.number("priority")?.unwrap_or(0),
        definition: Fields::encode(&form.table("definition")?)?.0,
    };
    policy.validate().map_err(|problem| Failure::bad_request(format!("Validation failed: {problem}")))?;
    Ok(policy)
}

/// The policies that the path names, lowest priority first.
pub async fn select(call: &Call) -> Result<Vec<Value>, Failure> {
    let mut policies: Vec<_> = call
        .read(|engine, call| {
            let engine = &*engine;
            let in_host =
                |host| engine.policies(host).map(move |policy| (engine.host_name(host).to_owned(), policy.clone()));
            Ok(call.hosts(engine)?.into_iter().flat_map(in_host).collect())
        })
        .await?;
    policies.retain(|(_, policy)| call.part("name").is_none_or(|name| *policy.name == *name));
    policies.sort_by_key(|(_, policy)| policy.priority);
    let written = policies.into_iter().map(|(host, policy)| {
        json!({
            "vhost": host,
            "name": policy.name,
            "pattern": policy.pattern,
            "apply-to": policy.scope,
            "definition": Fields(policy.definition.clone()),
            "priority": policy.priority,
        })
    });
    Ok(written.collect())
}

pub async fn list(call: Call) -> Reply {
    call.list(&select(&call).await?)
}

pub async fn show(call: Call) -> Reply {
    call.json(found(select(&call).await?.first())?)
}

pub async fn set(call: Call) -> Reply {
    let policy = call.form().and_then(|form| parse(call.name("name"), &form));
    let is_new = call.change(|engine, call| {
        let (host, policy) = (call.host(engine)?, policy?);
        let is_new = !engine.policies(host).any(|other| other.name == policy.name);
        engine.set_policies(host, [policy]);
        Ok(is_new)
    });
    created(is_new.await?)
}

pub async fn clear(call: Call) -> Reply {
    call.change(|engine, call| found(engine.remove_policy(call.host(engine)?, call.name("name")).then_some(())))
        .await?;
    done()
}
