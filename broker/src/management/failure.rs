//! Errors, as RabbitMQ sends them: a status, and JSON with `error` and `reason`.

use std::fmt::Display;

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::json;
use tokio::sync::oneshot;

use crate::engine::{Code, Denial, Refusal};

pub struct Failure {
    status: StatusCode,
    error: &'static str,
    reason: String,
    retry_seconds: Option<u64>,
}

impl Failure {
    pub fn new(status: StatusCode, error: &'static str, reason: impl Display) -> Self {
        Self { status, error, reason: reason.to_string(), retry_seconds: None }
    }

    pub fn bad_request(reason: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "bad_request", reason)
    }

    pub fn unsupported(what: impl Display) -> Self {
        Self::bad_request(format!("Ackord does not support {what}"))
    }

    pub fn not_found() -> Self {
        Self::new(StatusCode::NOT_FOUND, "Object Not Found", "Not Found")
    }

    /// The caller is known, and may not do this. RabbitMQ tells the two apart by their spelling.
    pub fn not_permitted(reason: impl Display) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, "not_authorised", reason)
    }

    pub fn not_logged_in() -> Self {
        Self::new(StatusCode::UNAUTHORIZED, "not_authorized", "Not_Authorized")
    }

    pub fn unavailable(reason: impl Display) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "service_unavailable", reason)
    }

    pub fn reason(&self) -> &str {
        &self.reason
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        let text = refusal.text.as_str();
        let reason = text.split_once(" - ").map_or(text, |(_, reason)| reason);
        match refusal.code {
            Code::NotFound => Self::new(StatusCode::NOT_FOUND, "not_found", reason),
            Code::AccessRefused | Code::NotAllowed => Self::not_permitted(reason),
            _ => Self::bad_request(reason),
        }
    }
}

impl From<Denial> for Failure {
    fn from(denial: Denial) -> Self {
        match denial {
            Denial::WrongPassword => Self::not_logged_in(),
            Denial::LoopbackOnly => Self::not_permitted(denial),
            Denial::Throttled { seconds } => Self {
                retry_seconds: Some(seconds),
                ..Self::new(StatusCode::TOO_MANY_REQUESTS, "too_many_requests", denial)
            },
        }
    }
}

impl From<oneshot::error::RecvError> for Failure {
    fn from(_: oneshot::error::RecvError) -> Self {
        Self::unavailable("the broker is stopping")
    }
}

impl From<tokio::task::JoinError> for Failure {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::unavailable(error)
    }
}

impl From<crate::Error> for Failure {
    fn from(error: crate::Error) -> Self {
        Self::unavailable(error)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let retry = self.retry_seconds.map(|seconds| [(header::RETRY_AFTER, seconds)]);
        (self.status, retry, Json(json!({ "error": self.error, "reason": self.reason }))).into_response()
    }
}
