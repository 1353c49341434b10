//! Requests and their expected answers, as text: `METHOD PATH [BODY] -> STATUS [JSON]`, over as many lines as needed.
//!
//! With `~>` a request is repeated until it fits, since RabbitMQ's figures lag. An expected object names only the
//! fields that matter, unless it is empty. `null` fits a missing field, and `"*words"` a string that has those words.

use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::Value;

use super::api::{Answer, Api};
use crate::client::PATIENCE;

fn fits(actual: &Value, expected: &Value) -> bool {
    match (actual, expected) {
        (Value::Object(_), Value::Object(fields)) if !fields.is_empty() => {
            fields.iter().all(|(name, expected)| fits(&actual[name], expected))
        }
        (Value::Array(actual), Value::Array(expected)) => {
            actual.len() == expected.len() && actual.iter().zip(expected).all(|(left, right)| fits(left, right))
        }
        (Value::String(text), Value::String(words)) if words.starts_with('*') => text.contains(&words[1..]),
        _ => actual == expected,
    }
}

fn steps(script: &str) -> Vec<String> {
    let mut steps: Vec<String> = Vec::new();
    for line in script.lines().map(str::trim).filter(|line| !line.is_empty()) {
        match steps.last_mut().filter(|_| !line.starts_with(char::is_uppercase)) {
            Some(step) => *step = format!("{step} {line}"),
            None => steps.push(line.into()),
        }
    }
    steps
}

fn first_word(text: &str) -> (&str, &str) {
    text.split_once(' ').unwrap_or((text, ""))
}

impl Api {
    /// The answer, if it is not the expected one.
    fn misfit(&self, step: &str) -> Option<Answer> {
        let (request, expected) = step.split_once(" -> ").or(step.split_once(" ~> ")).expect("a step has an arrow");
        let ((method, rest), (status, expected)) = (first_word(request), first_word(expected));
        let (path, body) = first_word(rest);
        let expected = (!expected.is_empty()).then(|| serde_json::from_str(expected).expect(step));
        let deadline = Instant::now() + PATIENCE;
        loop {
            let answer = self.send(method, path, body);
            if answer.status.to_string() == status && expected.iter().all(|expected| fits(&answer.body, expected)) {
                return None;
            }
            if !step.contains(" ~> ") || Instant::now() > deadline {
                return Some(answer);
            }
            sleep(Duration::from_millis(50));
        }
    }

    /// Plays every step, and then fails with those that went otherwise.
    #[track_caller]
    pub fn play(&self, script: &str) {
        let describe = |step: &String| {
            let Answer { status, body, .. } = self.misfit(step)?;
            Some(format!("{step}\n    got {status} {:.1500}", body.to_string()))
        };
        let misfits: Vec<_> = steps(script).iter().filter_map(describe).collect();
        assert!(misfits.is_empty(), "\n{}", misfits.join("\n"));
    }
}
