//! Who is calling: by a name and password, or by a token that stands for them. No cookie is involved.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::IntoResponse;
use axum::{Extension, Json};
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine as _};
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::sync::oneshot;

use super::call::read_body;
use super::failure::Failure;
use super::form::Form;
use super::sites::{header_text, is_local};
use super::{Api, Peer, Reply};
use crate::Error;
use crate::access::{Credentials, DEFAULT_USER, Password, Role, User};
use crate::engine::{Applicant, Denial, Login};

const LIFETIME: Duration = Duration::from_secs(8 * 3600);
/// A user's oldest token makes way for one more.
const TOKENS_PER_USER: usize = 64;
const LOGIN_BYTES: usize = 16 << 10;

/// A user, as it was when its request arrived.
pub struct Caller {
    pub name: Box<str>,
    pub user: User,
}

impl Caller {
    pub fn require(&self, role: Role) -> Result<(), Failure> {
        let reason = match role {
            _ if self.user.has(role) => return Ok(()),
            _ if !self.user.has(Role::Management) => "Not management user",
            Role::Administrator => "Not administrator user",
            Role::Monitoring => "Not monitor user",
            _ => "User not authorised to access object",
        };
        Err(Failure::not_permitted(reason))
    }
}

#[derive(Clone)]
struct Session {
    user: Box<str>,
    /// The token ends when this changes.
    password: Password,
    ends: Instant,
}

/// By the digest of the token, so that the time of a look-up tells nothing of any token.
#[derive(Default)]
pub struct Sessions(HashMap<[u8; 32], Session>);

fn digest(token: &str) -> [u8; 32] {
    Sha256::digest(token).into()
}

impl Sessions {
    fn open(&mut self, caller: Caller) -> Result<String, Error> {
        let (mut secret, now) = ([0; 32], Instant::now());
        getrandom::fill(&mut secret).map_err(Error::random)?;
        self.0.retain(|_, session| session.ends > now);
        let own: Vec<_> = self.0.iter().filter(|(_, session)| session.user == caller.name).collect();
        let oldest = own.iter().min_by_key(|(_, session)| session.ends).map(|&(&key, _)| key);
        if let Some(oldest) = oldest.filter(|_| own.len() >= TOKENS_PER_USER) {
            self.0.remove(&oldest);
        }
        let token = BASE64_URL_SAFE_NO_PAD.encode(secret);
        self.0.insert(
            digest(&token),
            Session { user: caller.name, password: caller.user.password, ends: now + LIFETIME },
        );
        Ok(token)
    }
}

/// What follows `scheme` in the `Authorization` header.
fn authorization<'a>(headers: &'a HeaderMap, scheme: &str) -> Option<&'a str> {
    let (given, value) = header_text(headers, header::AUTHORIZATION)?.split_once(' ')?;
    given.eq_ignore_ascii_case(scheme).then_some(value.trim())
}

fn basic_credentials(headers: &HeaderMap) -> Option<Credentials> {
    let decoded = BASE64_STANDARD.decode(authorization(headers, "Basic")?).ok()?;
    let mut parts = decoded.splitn(2, |&byte| byte == b':');
    Credentials::new(parts.next()?, parts.next()?)
}

impl Api {
    pub(super) async fn identify(&self, peer: Peer, headers: &HeaderMap) -> Result<Caller, Failure> {
        let Some(token) = authorization(headers, "Bearer") else {
            return self.check_password(basic_credentials(headers), peer, headers).await;
        };
        let session = self.sessions.lock().expect("no holder panics").0.get(&digest(token)).cloned();
        let Session { user: name, password, .. } =
            session.filter(|session| session.ends > Instant::now()).ok_or_else(Failure::not_logged_in)?;
        if *name == *DEFAULT_USER && !is_local(peer, headers) {
            return Err(Denial::LoopbackOnly.into());
        }
        let caller = self.ask(move |engine| {
            let user = engine.user(&name).filter(|user| user.password == password)?.clone();
            Some(Caller { name, user })
        });
        caller.await?.ok_or_else(Failure::not_logged_in)
    }

    async fn check_password(
        &self,
        credentials: Option<Credentials>,
        peer: Peer,
        headers: &HeaderMap,
    ) -> Result<Caller, Failure> {
        let (credentials, (reply, verdict)) = (credentials.ok_or_else(Failure::not_logged_in)?, oneshot::channel());
        let applicant = Applicant::Request(Box::new(|engine, verdict| {
            let user = |name: &str| engine.user(name).expect("the user has just logged in").clone();
            let _ = reply.send(verdict.map(|name| Caller { user: user(&name), name }));
        }));
        let login = Login { credentials, address: peer.0.ip(), is_local: is_local(peer, headers), applicant };
        self.ask(|engine| engine.start_login(login)).await?;
        Ok(verdict.await??)
    }
}

pub(super) async fn log_in(State(api): State<Arc<Api>>, Extension(peer): Extension<Peer>, request: Request) -> Reply {
    let (parts, body) = request.into_parts();
    let form = Form::parse(&read_body(&parts.headers, body, LOGIN_BYTES).await?)?;
    let credentials = Credentials::new(form.text("username")?.as_bytes(), form.text("password")?.as_bytes());
    let caller = api.check_password(credentials, peer, &parts.headers).await?;
    caller.require(Role::Management)?;
    let token = api.sessions.lock().expect("no holder panics").open(caller)?;
    Ok(Json(json!({ "token": token })).into_response())
}

pub(super) async fn log_out(State(api): State<Arc<Api>>, headers: HeaderMap) -> StatusCode {
    if let Some(token) = authorization(&headers, "Bearer") {
        api.sessions.lock().expect("no holder panics").0.remove(&digest(token));
    }
    StatusCode::NO_CONTENT
}
