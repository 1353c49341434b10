//! `POST /api/definitions`. A file is first tried on a copy of the topology, so one with a mistake changes nothing.

use std::collections::BTreeMap;
use std::sync::Arc;

use amq_protocol::protocol::AMQPClass;

use super::bindings::Ends;
use super::call::{Call, done};
use super::definitions::{WITHOUT_PASSWORDS, gather, is_reserved};
use super::failure::Failure;
use super::form::Form;
use super::hosts::Description;
use super::{Reply, exchanges, hosts, policies, queues, users};
use crate::Config;
use crate::access::{Permissions, User};
use crate::engine::{Engine, Policy};
use crate::store::{MemoryDisk, Store};

/// Messages flow between one slice of steps and the next.
const STEPS_PER_SLICE: usize = 256;
/// These only name the cluster that a file came from.
const IDENTITY_PARAMETERS: [&str; 4] =
    ["cluster_name", "cluster_tags", "internal_cluster_id", "imported_definition_hash_value"];
/// In the order in which they are applied.
const SECTIONS: [&str; 10] = [
    "users",
    "vhosts",
    "permissions",
    "topic_permissions",
    "global_parameters",
    "policies",
    "exchanges",
    "queues",
    "bindings",
    "parameters",
];

#[derive(Clone)]
enum Action {
    /// The flag says that the file has left the password out, so that a user that exists keeps its own.
    User(String, User, bool),
    Host(Description),
    Grant(String, Permissions),
    Policies(Vec<Policy>),
    Method(AMQPClass),
    Limits(Form),
}

#[derive(Clone)]
struct Step {
    /// Where it is in the file.
    place: String,
    host: String,
    action: Action,
}

fn located(place: &str, failure: &Failure) -> Failure {
    Failure::bad_request(format!("{place}: {}", failure.reason()))
}

/// Nothing, for an item that a broker makes by itself.
fn parse_item(section: &str, item: &Form, without_passwords: &[String]) -> Result<Option<Action>, Failure> {
    let name = || item.text("name");
    Ok(Some(match section {
        "users" => {
            let (name, user) = (name()?.to_owned(), users::parse_user(name()?, item)?);
            let is_left_out = user.password.hash().is_empty() && without_passwords.contains(&name);
            Action::User(name, user, is_left_out)
        }
        "vhosts" => Action::Host(Description::parse(name()?, item)?),
        "permissions" => Action::Grant(item.text("user")?.into(), users::parse_permissions(item)?),
        "topic_permissions" => return Err(Failure::unsupported("topic permissions")),
        "global_parameters" if IDENTITY_PARAMETERS.contains(&name()?) => return Ok(None),
        "global_parameters" => return Err(Failure::unsupported("global parameters")),
        "policies" => Action::Policies(vec![policies::parse(name()?, item)?]),
        "exchanges" | "queues" if is_reserved(name()?) => return Ok(None),
        "exchanges" => Action::Method(exchanges::declaration(name()?, item)?),
        "queues" => Action::Method(queues::declaration(name()?, item)?),
        "bindings" => {
            let (source, destination) = (item.text("source")?, item.text("destination")?);
            let to_queue = match item.text("destination_type")? {
                "queue" if source.is_empty() || is_reserved(destination) => return Ok(None),
                "queue" => true,
                "exchange" => false,
                _ => return Err(Failure::bad_request("'destination_type' must be queue or exchange")),
            };
            let ends = Ends::new(source, destination, to_queue)?;
            Action::Method(ends.bind(item.short_text("routing_key")?, item.table("arguments")?))
        }
        _ => Action::Limits(hosts::parse_parameter(item.text("component")?, name()?, item)?),
    }))
}

/// The steps of a file. With `only_host`, all goes into that one, and what belongs to no virtual host is passed by.
fn plan(mut file: Form, only_host: Option<&str>) -> Result<Vec<Step>, Failure> {
    let (without_passwords, mut steps) = (file.words(WITHOUT_PASSWORDS)?.unwrap_or_default(), Vec::new());
    for section in SECTIONS.into_iter().skip_while(|&section| only_host.is_some() && section != "policies") {
        let mut policies = BTreeMap::<_, Vec<_>>::new();
        for (index, item) in file.take_objects(section)?.into_iter().enumerate() {
            let name = item.optional_text("name").ok().flatten().map(|name| format!(" '{name}'"));
            let place = format!("{section}[{index}]{}", name.unwrap_or_default());
            let locate = |failure| located(&place, &failure);
            let Some(action) = parse_item(section, &item, &without_passwords).map_err(locate)? else { continue };
            let host = match only_host {
                _ if matches!(action, Action::User(..) | Action::Host(_)) => "",
                Some(host) => host,
                None => item.text("vhost").map_err(locate)?,
            };
            match action {
                // Each change of policies goes through all queues, so they change together.
                Action::Policies(one) => policies.entry(host.to_owned()).or_default().extend(one),
                action => steps.push(Step { place, host: host.into(), action }),
            }
        }
        let step = |(host, policies)| Step { place: section.into(), host, action: Action::Policies(policies) };
        steps.extend(policies.into_iter().map(step));
    }
    Ok(steps)
}

impl Action {
    fn apply(self, engine: &mut Engine, host: &str, importer: &str) -> Result<(), Failure> {
        let found = engine.host(host).ok_or_else(|| Failure::bad_request(format!("there is no vhost '{host}'")));
        match self {
            Self::User(name, mut user, is_left_out) => {
                if let Some(existing) = engine.user(&name).filter(|_| is_left_out) {
                    user.password = existing.password.clone();
                }
                engine.set_user(&name, user);
            }
            Self::Host(description) => _ = description.apply(engine, importer),
            Self::Grant(user, permissions) => {
                engine.set_permissions(users::host_to_grant_in(engine, host, &user)?, &user, Some(permissions));
            }
            Self::Policies(policies) => engine.set_policies(found?, policies),
            Self::Method(method) => engine.operate(found?, None).perform(method)?,
            Self::Limits(limits) => _ = hosts::set_limits(engine, found?, &limits, true)?,
        }
        Ok(())
    }
}

fn apply(engine: &mut Engine, steps: impl IntoIterator<Item = Step>, importer: &str) -> Result<(), Failure> {
    steps.into_iter().try_for_each(|Step { place, host, action }| {
        action.apply(engine, &host, importer).map_err(|failure| located(&place, &failure))
    })
}

/// The steps of the file in a call, once they have passed on an engine that has the `present` definitions.
fn rehearse(call: &Call, present: Form, config: Config) -> Result<Vec<Step>, Failure> {
    let (only_host, importer) = (call.part("vhost"), &*call.caller.name);
    let steps = plan(call.form()?, only_host)?;
    let (store, _) = Store::open(Arc::new(MemoryDisk::default()), 1 << 20, 0)?;
    let engine = &mut Engine::new(config, store, 0, 0)?;
    engine.hosts().collect::<Vec<_>>().into_iter().for_each(|host| engine.remove_host(host));
    engine.remove_user(crate::access::DEFAULT_USER);
    if let Some(host) = only_host {
        Description::parse(host, &present)?.apply(engine, importer);
    }
    // What JSON cannot hold, such as a binary argument, is no fault of the file.
    plan(present, only_host)?.into_iter().for_each(|step| drop(apply(engine, [step], importer)));
    apply(engine, steps.iter().cloned(), importer)?;
    Ok(steps)
}

pub async fn import(call: Call) -> Reply {
    let present = Form(serde_json::from_value(gather(&call).await?).expect("definitions are an object"));
    let (config, copy) = (call.api.ask(|engine| engine.view().config.clone()).await?, call.clone());
    let mut steps = tokio::task::spawn_blocking(move || rehearse(&copy, present, config)).await??.into_iter();
    while steps.len() > 0 {
        let slice: Vec<_> = steps.by_ref().take(STEPS_PER_SLICE).collect();
        call.change(|engine, call| apply(engine, slice, &call.caller.name)).await?;
    }
    done()
}
