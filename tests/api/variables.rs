//! Variables that begin `GAVEL_` and that nothing reads.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use serde_json::Value;

use crate::harness::{Server, assert_contains, printed, wait_until};

#[test]
fn a_misspelt_variable_stops_the_start_with_the_nearest_name_and_not_its_value() {
    for (name, meant) in [
        ("GAVEL_API_KEYS", "GAVEL_API_KEY"),
        ("GAVEL_APIKEY", "GAVEL_API_KEY"),
        ("gavel_api_key", "GAVEL_API_KEY"),
        ("GAVEL_TOKEN", "GAVEL_API_KEY"),
        ("GAVL_API_KEY", "GAVEL_API_KEY"),
        ("GAVEL_API_KEY_FLIE", "GAVEL_API_KEY_FILE"),
        ("GAVEL_FITED", "GAVEL_FITTED"),
        ("GAVEL_TEMP", "GAVEL_TEMPERATURE"),
    ] {
        let log = Server::scripted().env(name, "sesame").fail();
        assert_contains(
            &log,
            &format!("{name} is not one that Gavel reads; the nearest known name is {meant}."),
        );
        assert!(!log.contains("sesame") && !log.contains("listening"), "{log}");
    }
}

#[test]
fn a_variable_that_is_close_to_none_gets_a_warning_and_those_of_kubernetes_get_nothing() {
    let links = [
        ("GAVEL_SERVICE_HOST", "127.0.0.9"),
        ("GAVEL_SERVICE_PORT", "80"),
        ("GAVEL_SERVICE_PORT_HTTP", "80"),
        ("GAVEL_PORT", "tcp://127.0.0.9:80"),
        ("GAVEL_PORT_80_TCP", "tcp://127.0.0.9:80"),
        ("GAVEL_PORT_80_TCP_PROTO", "tcp"),
        ("GAVEL_PORT_80_TCP_PORT", "80"),
        ("GAVEL_PORT_80_TCP_ADDR", "127.0.0.9"),
        ("GAVEL_API_PORT", "tcp://127.0.0.9:80"),
    ];
    let launch = links.iter().fold(Server::scripted(), |launch, (name, value)| launch.env(name, value));
    let launch = launch.file("gavel.toml", "port = 0").flags("--config gavel.toml --log-format json");
    let server = launch.env("GAVEL_VERSION", "1").start();
    wait_until("the warning", || server.log().contains("GAVEL_VERSION"));
    let lines = server.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect::<Vec<Value>>();
    assert_eq!(lines.iter().filter(|line| line["level"] == "WARN").count(), 1, "{lines:?}");
}

#[test]
fn other_commands_warn_too_whatever_the_case_or_the_bytes() {
    let odd = OsStr::from_bytes(b"GAVEL_\xff\x1b[2J");
    let output =
        Server::scripted().start().command("status").env("gavel_max_que", "1").env(odd, odd).output();
    let text = printed(&output.unwrap());
    assert_contains(&text, "nearest known name is GAVEL_MAX_QUEUE");
    assert!(text.matches("warning").count() == 2 && !text.contains('\x1b'), "{text}");
}

#[test]
fn the_variables_of_other_commands_and_of_the_scripts_get_no_warning() {
    let server = Server::scripted().start();
    let known = ["GAVEL_URL", "GAVEL_MODEL", "GAVEL_API_KEY", "GAVEL_INSTRUCTION_SET", "GAVEL_VENV"];
    let output = server.command("status").envs(known.map(|name| (name, "x"))).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{}", printed(&output));
}
