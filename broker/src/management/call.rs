//! One request by a user who has the route's role, and its way to the engine.

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use amq_protocol::protocol::AMQPClass;
use axum::body::{Body, Bytes};
use axum::extract::{FromRequest, FromRequestParts, Query, RawPathParams, Request};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::IntoResponse;

use super::failure::Failure;
use super::form::Form;
use super::sessions::Caller;
use super::sites::header_text;
use super::{Api, Peer, Reply};
use crate::access::Role;
use crate::engine::{DEFAULT_EXCHANGE, Engine, ExchangeKey, HostKey, Operator, QueueKey};

const BODY_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Call(Arc<Particulars>);

pub struct Particulars {
    pub(super) api: Arc<Api>,
    pub caller: Caller,
    pub headers: HeaderMap,
    path: HashMap<String, String>,
    query: HashMap<String, String>,
    body: Bytes,
}

impl Deref for Call {
    type Target = Particulars;

    fn deref(&self) -> &Particulars {
        &self.0
    }
}

pub async fn read_body(headers: &HeaderMap, body: Body, most: usize) -> Result<Bytes, Failure> {
    let too_large = || {
        let reason = format!("the request's body is larger than {most} bytes, or was cut short");
        Failure::new(StatusCode::PAYLOAD_TOO_LARGE, "payload_too_large", reason)
    };
    if header_text(headers, header::CONTENT_LENGTH).and_then(|length| length.parse().ok()) > Some(most) {
        return Err(too_large());
    }
    let late = |_| Failure::new(StatusCode::REQUEST_TIMEOUT, "request_timeout", "the request's body took too long");
    tokio::time::timeout(BODY_TIMEOUT, axum::body::to_bytes(body, most)).await.map_err(late)?.map_err(|_| too_large())
}

impl FromRequest<Arc<Api>> for Call {
    type Rejection = Failure;

    /// The body is read only once the caller is let in.
    async fn from_request(request: Request, api: &Arc<Api>) -> Result<Self, Failure> {
        let (mut parts, body) = request.into_parts();
        let peer = *parts.extensions.get::<Peer>().expect("the server notes the peer");
        let caller = api.identify(peer, &parts.headers).await?;
        caller.require(*parts.extensions.get::<Role>().expect("the route has a role"))?;
        let path = RawPathParams::from_request_parts(&mut parts, api).await.map_err(Failure::bad_request)?;
        let path = path.iter().map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
        let Query(query) = Query::try_from_uri(&parts.uri).map_err(Failure::bad_request)?;
        let body = read_body(&parts.headers, body, api.max_request_bytes).await?;
        Ok(Self(Arc::new(Particulars { api: api.clone(), caller, headers: parts.headers, path, query, body })))
    }
}

/// The answer to a `PUT`.
pub fn created(is_new: bool) -> Reply {
    Ok(if is_new { StatusCode::CREATED } else { StatusCode::NO_CONTENT }.into_response())
}

pub fn done() -> Reply {
    created(false)
}

pub fn found<T>(thing: Option<T>) -> Result<T, Failure> {
    thing.ok_or_else(Failure::not_found)
}

impl Call {
    /// A part of the path, on the routes that have it.
    pub fn part(&self, name: &str) -> Option<&str> {
        let part = self.path.get(name)?;
        Some(if matches!(name, "exchange" | "source") && part == DEFAULT_EXCHANGE { "" } else { part })
    }

    /// A part of the path that every route of the handler has.
    pub fn name(&self, name: &str) -> &str {
        self.part(name).expect("the route names this part")
    }

    /// An empty option counts as none.
    pub fn option(&self, name: &str) -> Option<&str> {
        self.query.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub fn switch(&self, name: &str) -> bool {
        self.option(name).is_some_and(|value| value.eq_ignore_ascii_case("true"))
    }

    pub fn form(&self) -> Result<Form, Failure> {
        Form::parse(&self.body)
    }

    pub fn has(&self, role: Role) -> bool {
        self.caller.user.has(role)
    }

    pub async fn read<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Engine, &Self) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        let call = self.clone();
        self.api.ask(move |engine| job(engine, &call)).await?
    }

    /// Returns only once what the job did is durable.
    pub async fn change<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Engine, &Self) -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        let (outcome, durable) = self.read(|engine, call| Ok((job(engine, call)?, engine.when_durable()))).await?;
        durable.await?;
        Ok(outcome)
    }

    /// Performs a method with the caller's permissions. `look` sees the engine just before, and may refuse.
    pub async fn perform<T: Send + 'static>(
        &self,
        method: AMQPClass,
        look: fn(&Engine, &Self) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        self.change(move |engine, call| {
            let seen = look(engine, call)?;
            call.operate(engine)?.perform(method)?;
            Ok(seen)
        })
        .await
    }

    pub fn operate<'a>(&self, engine: &'a mut Engine) -> Result<Operator<'a>, Failure> {
        Ok(engine.operate(self.host(engine)?, Some(&self.caller.name)))
    }

    /// The virtual host in the path, if the caller has permissions there or is an administrator.
    pub fn host(&self, engine: &Engine) -> Result<HostKey, Failure> {
        found(self.hosts(engine)?.pop())
    }

    /// That one, or on a route that names none, all such.
    pub fn hosts(&self, engine: &Engine) -> Result<Vec<HostKey>, Failure> {
        self.hosts_or_all_for(Role::Administrator, engine)
    }

    /// The same, where `role` is enough to see every virtual host.
    pub fn hosts_or_all_for(&self, role: Role, engine: &Engine) -> Result<Vec<HostKey>, Failure> {
        let is_open = |&host: &HostKey| self.has(role) || engine.permissions(host).contains_key(&self.caller.name);
        let Some(name) = self.part("vhost") else { return Ok(engine.hosts().filter(is_open).collect()) };
        let refused = || Failure::not_permitted("User not authorised to access virtual host");
        Some(found(engine.host(name))?).filter(is_open).map(|host| vec![host]).ok_or_else(refused)
    }

    /// The queue in the path, if it exists.
    pub fn queue(&self, engine: &Engine) -> Result<Option<QueueKey>, Failure> {
        Ok(engine.view().hosts[self.host(engine)?].queues.get(self.name("queue").as_bytes()).copied())
    }

    /// The exchange that a part of the path names, if it exists.
    pub fn exchange(&self, part: &str, engine: &Engine) -> Result<Option<ExchangeKey>, Failure> {
        Ok(engine.view().hosts[self.host(engine)?].exchanges.get(self.name(part).as_bytes()).copied())
    }
}
