use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

/// The `NAME=value` lines that `tests/run` leaves to say where the programs and client libraries are.
static ENVIRONMENT: LazyLock<String> = LazyLock::new(|| {
    let file = cache().join("environment");
    fs::read_to_string(&file).unwrap_or_else(|error| panic!("run tests/run once first: {}: {error}", file.display()))
});

fn cache() -> PathBuf {
    if let Some(cache) = env::var_os("ACKORD_TEST_CACHE") {
        return cache.into();
    }
    if is_root() {
        return "/var/cache/ackord-tests".into();
    }
    let home = || env::home_dir().expect("a home folder").join(".cache");
    env::var_os("XDG_CACHE_HOME").map_or_else(home, PathBuf::from).join("ackord-tests")
}

pub(crate) fn is_root() -> bool {
    static ROOT: LazyLock<bool> = LazyLock::new(|| output_of(Command::new("id").arg("-u")).trim() == "0");
    *ROOT
}

/// A command for a program that `tests/run` provides, such as `redis-cli`, `psql`, `node` or `java`.
pub fn program(name: &str) -> Command {
    let mut command = Command::new(name);
    command.envs(variables());
    command
}

fn variables() -> impl Iterator<Item = (&'static str, &'static str)> {
    ENVIRONMENT.lines().filter_map(|line| line.split_once('='))
}

/// A `PATH` on which RabbitMQ 3.10 and its Erlang come first.
pub(crate) fn rabbitmq3_path() -> &'static str {
    variables().find(|(name, _)| *name == "RABBITMQ3_PATH").expect("tests/run provides RabbitMQ 3.10").1
}

/// A Python interpreter that has pika and Celery.
pub fn python() -> Command {
    let mut command = program("python3");
    command.env("PYTHONDONTWRITEBYTECODE", "1");
    command
}

/// Runs a command and returns its standard output. If it fails, panics with all that it printed.
pub fn output_of(command: &mut Command) -> String {
    let name = command.get_program().to_owned();
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {name:?} (see tests/run): {error}"));
    let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success(), "{name:?} {:?}: {}\n{stdout}\n{stderr}", command.get_args(), output.status);
    stdout.into_owned()
}
