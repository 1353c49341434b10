//! The TOML file.

use ackord_broker::Config;

const MANUAL: &str = include_str!("../../../../docs/broker.md");

fn read(text: &str) -> Result<Config, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    Config::from_file(file.path()).map_err(|error| error.to_string())
}

#[test]
fn the_manuals_example_is_read() {
    let config = read(MANUAL.split("```").find_map(|block| block.strip_prefix("toml")).unwrap()).unwrap();
    assert_eq!((config.amqp.unwrap().port(), config.consumer_timeout.as_secs()), (5671, 3600));
    assert!(config.tls.is_some() && config.administrator.is_some());
}

#[test]
fn the_manual_has_every_key() {
    let error = read("unheard_of = 1").unwrap_err();
    let keys = error.split_once("expected one of").unwrap().1.split('`').skip(1).step_by(2);
    let missing: Vec<_> = keys.filter(|key| !MANUAL.contains(&format!("`{key}"))).collect();
    assert!(missing.is_empty(), "{missing:?}");
}

#[test]
fn a_mistake_is_named_by_its_line_and_key() {
    let mistakes = [
        ("hartbeat = \"5s\"", "line 3, hartbeat: unknown field"),
        ("heartbeat = \"soon\"", "line 3, heartbeat:"),
        ("amqp = \"localhost\"", "line 3, amqp: invalid socket address"),
        ("max_channels = \"many\"", "line 3, max_channels: invalid type"),
        ("max_frame_bytes = 10", "line 3, max_frame_bytes: 10 is not within 8192 to"),
        ("data = \"again\"", "line 3, data: duplicate key"),
        ("[tsl]", "line 3, tsl: unknown field"),
        ("[tls]\ncertificate = \"a\"", "line 3, tls: missing field `key`"),
        ("[tls]\ncertificate = \"a\"\nkye = \"b\"", "line 5, kye: unknown field"),
        ("[administrator]\nuser = \"admin\"", "line 3, administrator: needs either password or password_file"),
    ];
    for (text, words) in mistakes {
        let error = read(&format!("# The shop's broker\ndata = \"data\"\n{text}\n")).unwrap_err();
        assert!(error.contains(words), "{text}: {error}");
    }
}

#[test]
fn no_error_repeats_a_password() {
    for line in ["password = 8675309", "password = x8675309", "password = \"8675309", "pasword = \"8675309\""] {
        let error = read(&format!("[administrator]\nuser = \"admin\"\n{line}\n")).unwrap_err();
        assert!(error.contains("line 3, pas") && !error.contains("8675309"), "{error}");
    }
    for line in
        ["administrator = \"a:8675309\"", "administrator = 8675309", "tls = \"8675309\"", "heartbeat = \"x8675309\""]
    {
        let error = read(line).unwrap_err();
        assert!(error.contains("line 1") && error.contains("expected") && !error.contains("8675309"), "{error}");
    }
    let config = read("[administrator]\nuser = \"admin\"\npassword = \"8675309\"").unwrap();
    assert!(!format!("{config:?}").contains("8675309"));
}
