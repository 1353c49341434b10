//! The dashboards against Grafana's schema, which it publishes as TypeScript types.

use std::fs;

use ackord_test_servers::program;
use serde_json::Value;

use crate::site::{in_repository, read_repository};

pub fn dashboard(name: &str) -> String {
    read_repository(&format!("deploy/grafana/dashboards/{name}.json"))
}

/// Each panel's title and queries, with the variables at "All".
pub fn queries(name: &str) -> Vec<(String, String)> {
    let mut text = dashboard(name).replace("$__range", "1h").replace("$__rate_interval", "1h");
    for variable in ["$service", "$queue", "$broker"] {
        text = text.replace(variable, ".*");
    }
    let (dashboard, mut queries) = (serde_json::from_str::<Value>(&text).unwrap(), Vec::new());
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    for panel in dashboard["panels"].as_array().unwrap().iter().filter(|panel| panel["type"] != "row") {
        queries.extend(
            panel["targets"].as_array().unwrap().iter().map(|query| (text(&panel["title"]), text(&query["expr"]))),
        );
    }
    for variable in dashboard["templating"]["list"].as_array().unwrap() {
        if let Some(arguments) = text(&variable["query"]).strip_prefix("label_values(") {
            let (series, label) = arguments.trim_end_matches(')').rsplit_once(", ").unwrap();
            queries.push((
                text(&variable["name"]),
                format!("count({series}) by ({label}) and on ({label}) {{{label}!=\"\"}}"),
            ));
        }
    }
    queries
}

#[test]
fn the_dashboards_fit_grafanas_schema_and_mistakes_do_not() {
    let delivery = dashboard("delivery");
    let mistakes = [
        ("gridPos", "gridPosition"),
        ("\"absolute\"", "\"exact\""),
        ("legendFormat", "legend"),
        ("fillOpacity", "fill"),
        ("\"refresh\": 2", "\"refresh\": true"),
    ];
    let mut files = vec![("delivery".to_owned(), delivery.clone()), ("broker".to_owned(), dashboard("broker"))];
    files.extend(
        (0..)
            .zip(mistakes)
            .map(|(index, (right, wrong))| (format!("mistake{index}"), delivery.replacen(right, wrong, 1))),
    );

    let folder = tempfile::tempdir().unwrap();
    fs::copy(in_repository("tests/operating/grafana/schema.ts"), folder.path().join("schema.ts")).unwrap();
    for (name, json) in &files {
        let module =
            format!("import type {{ DashboardJson }} from './schema';\nexport const it: DashboardJson = {json};");
        fs::write(folder.path().join(format!("{name}.ts")), module).unwrap();
    }
    let check = r#"ln -s "$GRAFANA_MODULES" node_modules &&
        node_modules/.bin/tsc --noEmit --strict --skipLibCheck --module preserve --pretty false *.ts"#;
    let output = program("sh").args(["-c", check]).current_dir(&folder).output().unwrap();
    let errors = String::from_utf8_lossy(&output.stdout);
    let mut faulty: Vec<_> = errors.lines().filter_map(|line| Some(line.split_once(".ts(")?.0)).collect();
    faulty.dedup();
    assert_eq!(faulty, ["mistake0", "mistake1", "mistake2", "mistake3", "mistake4"], "{errors}{output:?}");
}
