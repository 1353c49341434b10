//! An HTTP client that is logged in as one user.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::Value;
use ureq::http::{HeaderMap, Request};

use crate::client::PATIENCE;

#[derive(Clone)]
pub struct Api {
    agent: ureq::Agent,
    port: u16,
    headers: Vec<(&'static str, String)>,
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    /// A string, if it is not JSON.
    pub body: Value,
}

/// One segment of a path.
pub fn escape(name: &str) -> String {
    form_urlencoded::byte_serialize(name.as_bytes()).collect::<String>().replace('+', "%20")
}

impl Api {
    pub fn anonymous(port: u16) -> Self {
        let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
        // RabbitMQ closes a connection that is idle, or that has carried its share of requests.
        let agent = config.max_idle_connections(0).timeout_global(Some(PATIENCE)).build().into();
        Self { agent, port, headers: vec![("content-type", "application/json".into())] }
    }

    pub fn new(port: u16, user: &str, password: &str) -> Self {
        let credentials = BASE64_STANDARD.encode(format!("{user}:{password}"));
        Self::anonymous(port).with("authorization", &format!("Basic {credentials}"))
    }

    pub fn with(&self, header: &'static str, value: &str) -> Self {
        let mut api = self.clone();
        api.headers.push((header, value.into()));
        api
    }

    /// `path` is under `/api`, unless it starts with a slash.
    pub fn send(&self, method: &str, path: &str, body: &str) -> Answer {
        let prefix = if path.starts_with('/') { "" } else { "/api/" };
        let request = Request::builder().method(method).uri(format!("http://127.0.0.1:{}{prefix}{path}", self.port));
        let request = self.headers.iter().fold(request, |request, (name, value)| request.header(*name, value));
        let response = match method {
            "GET" | "DELETE" => self.agent.run(request.body(()).unwrap()),
            _ => self.agent.run(request.body(body).unwrap()),
        };
        let (head, mut body) = response.unwrap_or_else(|error| panic!("{method} {path}: {error}")).into_parts();
        let text = body.read_to_string().unwrap();
        let body = serde_json::from_str(&text).unwrap_or(Value::String(text));
        Answer { status: head.status.as_u16(), headers: head.headers, body }
    }

    #[track_caller]
    pub fn must(&self, method: &str, path: &str, body: Value) -> Value {
        let answer = self.send(method, path, &body.to_string());
        assert!(answer.status < 300, "{method} {path}: {answer:?}");
        answer.body
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.must("GET", path, Value::Null)
    }
}
