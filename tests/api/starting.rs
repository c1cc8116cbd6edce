//! Flags, and the one message that a failed first start ends with.

use gavel_protocol::link::{DeviceId, ModelSettings, Settings};
use serde_json::json;

use crate::harness::{Launch, Server, assert_contains, gavel, printed};

#[track_caller]
fn fails_saying(launch: Launch, phrases: &[&str]) {
    let log = launch.flags("--log-level warn").fail();
    assert!(log.starts_with("error: ") && log.matches("error: ").count() == 1, "{log}");
    for phrase in phrases {
        assert_contains(&log, phrase);
    }
}

#[test]
fn flags_and_their_variables_reach_the_backend_alike() {
    let given = [
        ("device", "cpu"),
        ("threads", "3"),
        ("layout", "decider"),
        ("temperature", "noul=3.2,1.2"),
        ("max-tokens", "100"),
        ("max-rows", "7"),
        ("memory-cap", "2GiB"),
    ];
    let mut by_flag = Server::scripted().arg("--plain-ops");
    let mut by_variable = Server::scripted().env("GAVEL_PLAIN_OPS", "1");
    for (name, value) in given {
        by_flag = by_flag.arg(format!("--{name}={value}"));
        by_variable = by_variable.env(&format!("GAVEL_{}", name.to_uppercase().replace('-', "_")), value);
    }
    for server in [by_flag.start(), by_variable.start()] {
        let started: Settings = serde_json::from_str(&server.journal("start")[0]).unwrap();
        let expected = Settings {
            weight_store: started.weight_store.clone(),
            models: vec![ModelSettings {
                sources: vec![server.path("model").display().to_string()],
                layout: Some("decider".into()),
                temperatures: serde_json::from_value(json!({"choice": 1.2, "noul": 3.2, "score": 1.2}))
                    .unwrap(),
                max_tokens: Some(100),
                ..ModelSettings::default()
            }],
            build: env!("BUILD_ID").into(),
            device: Some(DeviceId::Cpu),
            threads: Some(3),
            max_rows: 7,
            memory_cap: Some(2 << 30),
            plain_ops: true,
            ..Settings::default()
        };
        assert_eq!(started, expected);
    }
}

#[test]
fn every_flag_of_serve_has_a_variable_and_is_in_the_manual() {
    let help = printed(&gavel().args(["serve", "--help"]).output().unwrap());
    let manual = include_str!("../../docs/serve.md");
    let flags: Vec<_> =
        help.lines().filter_map(|line| line.strip_prefix("      --")?.split(' ').next()).collect();
    assert!(flags.len() > 20, "{help}");
    for flag in flags {
        assert_contains(&help, &format!("GAVEL_{}=", flag.to_uppercase().replace('-', "_")));
        assert_contains(manual, &format!("`--{flag}`"));
    }
}

#[test]
fn a_bad_value_is_refused_with_an_example_of_a_good_one() {
    for (flags, advice) in [
        ("--stall-timeout 30", "500ms"),
        ("--request-timeout 0s", "above zero"),
        ("--max-body lots", "16MiB"),
        ("--max-queue 0", "from 1"),
        ("--temperature 0", "noul=3.2"),
        ("--temperature nan", "noul=3.2"),
        ("--temperature bool=2", "choice, noul or score"),
        ("--device gpu", "cuda:N"),
    ] {
        assert_contains(&Server::scripted().flags(flags).fail(), advice);
    }
}

#[test]
fn a_failed_first_start_ends_with_the_backends_own_message() {
    fails_saying(Server::scripted().file("model/broken", "the weights are cut short"), &["cut short"]);
    fails_saying(Server::real("absent"), &["absent"]);
}

#[test]
fn a_missing_or_mismatched_backend_says_what_to_run() {
    let speaking = r#"echo '{"hello":{"build":"other"}}' >&0; exec cat"#;
    fails_saying(Server::scripted().flags("--backend absent"), &["missing", "cargo build"]);
    fails_saying(Server::scripted().file("text", "").flags("--backend text"), &["cannot run", "cargo build"]);
    fails_saying(Server::scripted().backend_script("exit 0"), &["may not be gavel-backend", "cargo build"]);
    fails_saying(
        Server::scripted().backend_script(speaking),
        &["is build other", "the whole server", "cargo build"],
    );
}

#[test]
fn a_backend_that_dies_without_a_message_is_explained_from_its_exit_and_last_words() {
    let loader = "echo 'error while loading shared libraries: libcuda.so.1: cannot open' >&2; exit 127";
    fails_saying(Server::scripted().backend_script(loader), &["code 127", "NVIDIA driver", "libcuda.so.1"]);
    fails_saying(Server::scripted().backend_script("echo alas; kill -TERM $$"), &["SIGTERM", "alas"]);
}

#[test]
fn a_taken_port_is_named() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    fails_saying(Server::scripted().arg("--port").arg(&port), &[&port, "--port"]);
}

#[test]
fn the_front_links_no_cuda_library() {
    let server = Server::scripted().start();
    let mapped = std::fs::read_to_string(format!("/proc/{}/maps", server.pid())).unwrap();
    assert!(mapped.contains("gavel") && !mapped.contains("libcu"), "{mapped}");
}
