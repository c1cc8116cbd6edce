//! Variables that begin `GAVEL_` and that nothing reads.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use serde_json::Value;

use crate::harness::{Server, assert_contains, printed, wait_until};

#[test]
fn a_misspelt_variable_gets_a_warning_in_the_log_with_the_nearest_name_and_not_its_value() {
    let server = Server::scripted().env("GAVEL_API_KEYS", "sesame").flags("--log-format json").start();
    wait_until("the warning", || server.log().contains("GAVEL_API_KEYS"));
    let lines = server.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect::<Vec<Value>>();
    let warnings: Vec<_> = lines.iter().filter(|line| line["level"] == "WARN").collect();
    assert_eq!(warnings.len(), 1, "{warnings:?}");
    assert!(warnings[0]["message"].as_str().unwrap().ends_with("nearest known name is GAVEL_API_KEY"));
    assert!(!server.log().contains("sesame"));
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
