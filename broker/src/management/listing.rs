//! Answers, shaped by the query: `columns`, `sort`, `sort_reverse`, `name`, `use_regex`, `page` and `page_size`.

use std::cmp::Ordering;

use axum::Json;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::Reply;
use super::call::Call;
use super::failure::Failure;
use crate::access::Pattern;

const DEFAULT_PAGE_SIZE: usize = 100;
const LARGEST_PAGE_SIZE: usize = 500;

/// One item of a list.
pub trait Row: Serialize {
    /// What `name` filters by.
    fn name(&self) -> &str;

    /// Its virtual host, if a list is ordered by that and then by name. Otherwise the list comes in order.
    fn host(&self) -> Option<&str> {
        None
    }

    /// A column that can be had without writing the whole row, which matters in a long list.
    fn quick_column(&self, _path: &str) -> Option<Value> {
        None
    }
}

impl Row for Value {
    fn name(&self) -> &str {
        self["name"].as_str().unwrap_or_default()
    }
}

pub fn to_json(value: &impl Serialize) -> Value {
    serde_json::to_value(value).expect("every key is a string")
}

/// `path` names a field, with dots between the levels.
fn column(row: &impl Row, path: &str) -> Value {
    match path {
        "name" => row.name().into(),
        _ => row
            .quick_column(path)
            .unwrap_or_else(|| path.split('.').fold(&to_json(row), |value, key| &value[key]).clone()),
    }
}

fn compare(left: &Value, right: &Value) -> Ordering {
    let key = |value| (Value::as_str(value), value.as_f64(), value.as_bool());
    key(left).partial_cmp(&key(right)).expect("JSON has no NaN")
}

/// Keeps only what `paths` name.
fn pick(value: Value, paths: &[&str]) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(|item| pick(item, paths)).collect(),
        Value::Object(object) => Value::Object(Map::from_iter(object.into_iter().filter_map(|(key, value)| {
            if paths.contains(&&*key) {
                return Some((key, value));
            }
            let deeper: Vec<_> = paths.iter().filter_map(|path| path.strip_prefix(&key)?.strip_prefix('.')).collect();
            (!deeper.is_empty()).then(|| (key, pick(value, &deeper)))
        }))),
        other => other,
    }
}

impl Call {
    fn columns(&self) -> Option<Vec<&str>> {
        self.option("columns").map(|columns| columns.split(',').collect())
    }

    pub fn json(&self, value: &impl Serialize) -> Reply {
        Ok(match self.columns() {
            Some(columns) => Json(pick(to_json(value), &columns)).into_response(),
            None => Json(value).into_response(),
        })
    }

    pub fn list<R: Row>(&self, rows: &[R]) -> Reply {
        let mut shown = self.filter(rows)?;
        if shown.first().is_some_and(|row| row.host().is_some()) {
            shown.sort_unstable_by_key(|&row| (row.host(), row.name()));
        }
        if let Some(path) = self.option("sort") {
            let mut keyed: Vec<_> = shown.into_iter().map(|row| (column(row, path), row)).collect();
            keyed.sort_by(|(left, _), (right, _)| compare(left, right));
            shown = keyed.into_iter().map(|(_, row)| row).collect();
        }
        if self.switch("sort_reverse") {
            shown.reverse();
        }
        let narrow = |row: &&R| self.columns().map_or_else(|| to_json(row), |columns| pick(to_json(row), &columns));
        let Some((page, size)) = self.page()? else {
            return Ok(match self.columns() {
                Some(_) => Json(shown.iter().map(narrow).collect::<Value>()).into_response(),
                None => Json(shown).into_response(),
            });
        };
        let Some(items) = shown.chunks(size).nth(page - 1).or((page == 1).then_some(&[][..])) else {
            let reason = format!("Page out of range, page: {page} page size: {size}, len: {}", shown.len());
            return Err(Failure::new(StatusCode::BAD_REQUEST, "page_out_of_range", reason));
        };
        let answer = json!({
            "items": items.iter().map(narrow).collect::<Value>(),
            "item_count": items.len(),
            "filtered_count": shown.len(),
            "total_count": rows.len(),
            "page": page,
            "page_size": size,
            "page_count": shown.len().div_ceil(size),
        });
        Ok(Json(answer).into_response())
    }

    /// Letter case does not count.
    fn filter<'a, R: Row>(&self, rows: &'a [R]) -> Result<Vec<&'a R>, Failure> {
        let Some(name) = self.option("name") else { return Ok(rows.iter().collect()) };
        let text = if self.switch("use_regex") { name.into() } else { fancy_regex::escape(name) };
        let pattern = Pattern::try_from(format!("(?i){text}")).map_err(Failure::bad_request)?;
        Ok(rows.iter().filter(|row| pattern.matches(row.name())).collect())
    }

    /// The page's number, from 1, and its size.
    fn page(&self) -> Result<Option<(usize, usize)>, Failure> {
        let Some(page) = self.option("page") else { return Ok(None) };
        match (page.parse(), self.option("page_size").map_or(Ok(DEFAULT_PAGE_SIZE), str::parse)) {
            (Ok(page @ 1..), Ok(size @ 1..=LARGEST_PAGE_SIZE)) => Ok(Some((page, size))),
            _ => {
                let reason = format!("page must be 1 or more, and page_size 1 to {LARGEST_PAGE_SIZE}");
                Err(Failure::new(StatusCode::BAD_REQUEST, "invalid_pagination_parameters", reason))
            }
        }
    }
}
