//! The Compose files, as Compose reads them, and the settings that they mount.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use ackord_test_servers::{Daemon, free_port, output_of, program};
use serde_json::Value;

use crate::examples::example;
use crate::site::{Answer, ackord, in_repository, read_repository};

const VARIANTS: [&[&str]; 2] = [&["compose.yaml"], &["compose.yaml", "compose.rabbitmq.yaml"]];

fn compose_config(files: &[&str], passwords: &Path) -> Command {
    let mut command = program("docker-compose");
    command.current_dir(in_repository("deploy")).arg("--env-file").arg(passwords);
    command.args(files.iter().flat_map(|file| ["--file", file])).args(["config", "--format", "json"]);
    command
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

#[test]
fn both_stacks_are_valid_checked_and_on_loopback() {
    let folder = tempfile::tempdir().unwrap();
    let (script, passwords) = (folder.path().join("make-env"), folder.path().join(".env"));
    fs::copy(in_repository("deploy/make-env"), &script).unwrap();
    output_of(Command::new("bash").arg(&script));
    let written = fs::read_to_string(&passwords).unwrap();
    assert_eq!(fs::metadata(&passwords).unwrap().permissions().mode() & 0o077, 0);
    assert!(!Command::new("bash").arg(&script).output().unwrap().status.success());
    assert_eq!(fs::read_to_string(&passwords).unwrap(), written);

    let commands = ["broker --help", "doctor --help"].map(|arguments| output_of(&mut ackord(arguments)));
    let help = commands.concat() + &output_of(example("orders").arg("--help"));
    for files in VARIANTS {
        let stack: Value = serde_json::from_str(&output_of(&mut compose_config(files, &passwords))).unwrap();
        let services = stack["services"].as_object().unwrap();
        assert!(services.keys().eq(["broker", "grafana", "orders", "postgres", "prometheus", "redis"]));
        assert_eq!(services["broker"]["build"].is_null(), files.len() == 2);
        for (name, service) in services {
            assert!(service["healthcheck"]["test"].is_array(), "{name}");
            assert!(list(&service["ports"]).all(|port| port["host_ip"] == "127.0.0.1"), "{name}");
            assert!(name == "orders" || list(&service["volumes"]).any(|volume| volume["type"] == "volume"), "{name}");
            for mount in list(&service["volumes"]).filter(|volume| volume["type"] == "bind") {
                assert!(Path::new(mount["source"].as_str().unwrap()).exists(), "{mount}");
            }
            if let Some(target) = service["build"]["target"].as_str() {
                assert!(read_repository("deploy/Dockerfile").contains(&format!(" AS {target}\n")), "{target}");
            }
            let variables = service["environment"].as_object().into_iter().flat_map(|variables| variables.keys());
            for variable in variables.filter(|variable| variable.starts_with("ACKORD_")) {
                assert!(help.contains(variable), "nothing reads {variable}");
            }
        }
    }
}

#[test]
fn no_stack_starts_without_passwords() {
    for files in VARIANTS {
        let output = compose_config(files, Path::new("/dev/null")).output().unwrap();
        assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains("run ./make-env"));
    }
}

#[test]
fn doctor_finds_nothing_wrong_with_the_redis_settings() {
    let port = free_port().to_string();
    let mut command = program("redis-server");
    command.arg(in_repository("deploy/redis/redis.conf")).args(["--bind", "127.0.0.1", "--port", &port]);
    let mut redis = Daemon::start(&command);
    redis.await_output("Ready to accept connections");
    let Answer { code, lines, .. } =
        Answer::of(&mut ackord(&format!("doctor --dedup redis://127.0.0.1:{port} --per-second 55")));
    let passed: Vec<_> = lines.iter().filter(|line| line["severity"] == "ok").map(|line| &line["check"]).collect();
    assert!(code == 0 && passed == ["dedup", "eviction", "persistence", "memory"], "{lines:#?}");
}
