//! `--config`, and several models in one backend.

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::harness::process::signal;
use crate::harness::{
    Launch, Reply, Server, assert_contains, assert_same_answers, example, fixture, printed,
};

const FILE: &str = "gavel.toml";

fn configured(text: &str) -> Launch {
    Server::real("decider").file(FILE, text).flags("--config gavel.toml")
}

fn table(name: &str, model: &str, more: &str) -> String {
    format!("[models.{name}]\nmodel = {:?}\n{more}\n", fixture(model))
}

fn ask(server: &Server, model: &str) -> Reply {
    let mut request = example();
    request["model"] = model.into();
    server.ask(&request)
}

fn fingerprint(reply: &Reply) -> String {
    reply.header("x-gavel-fingerprint").unwrap().to_owned()
}

#[test]
fn each_model_answers_as_it_does_alone_by_its_name_or_revision_and_after_a_crash() {
    let tables = table("small", "llama", "precision = 'int8'") + &table("warm", "decider", "temperature = 3");
    let server = configured(&tables).start();
    let alone = |model, flags| Server::real(model).flags(flags).start().ask(&example());
    let main = alone("decider", "");
    let small = alone("llama", "--precision int8");
    let warm = alone("decider", "--temperature 3");
    let [main_revision, small_revision] =
        [&main, &small].map(|reply| reply.ok()["model"].as_str().unwrap().to_owned());
    let check = || {
        for (name, expected) in [
            ("small", &small),
            (&small_revision, &small),
            ("warm", &warm),
            (&main_revision, &main),
            ("llama", &small),
            ("acme/decider", &main),
            ("typesafe/jev-latest", &main),
            ("", &main),
        ] {
            let reply = ask(&server, name);
            assert_same_answers(&reply.ok(), &expected.ok());
            assert_eq!(fingerprint(&reply), fingerprint(expected), "{name}");
        }
    };
    check();
    assert_ne!(fingerprint(&main), fingerprint(&warm));
    assert_eq!(ask(&server, "llama@000000000000").status, 404);
    ask(&server, "smal").error_saying(404, "model_not_found", "the nearest is `small`");
    ask(&server, "other").error_saying(404, "model_not_found", "`small`, `warm`");

    server.write(FILE, "not toml");
    signal(server.backend_pid(), Signal::SIGKILL);
    server.wait_for_recovery(&["crash"]);
    check();
}

#[test]
fn every_report_shows_each_model() {
    let server = configured(&table("small", "llama", "")).start();
    let reply = ask(&server, "small");
    let names = |list: &Value, field| {
        Vec::from_iter(list.as_array().unwrap().iter().map(|entry| entry[field].clone()))
    };
    let health = server.get("/health").ok();
    assert_eq!(health["models"][1]["fingerprint"], fingerprint(&reply));
    assert_eq!(health["fingerprint"], fingerprint(&server.ask(&example())));
    assert_eq!(server.status()["models"][1]["name"], "small");
    let listed = server.get("/v1/models").ok();
    assert_eq!(
        names(&listed["models"], "name"),
        [health["model"].clone(), "small".into(), "jev-latest".into()]
    );
    assert_eq!(names(&listed["data"], "id"), names(&listed["models"], "name"));
    assert_contains(&server.get("/metrics").text, &fingerprint(&reply));
    assert_contains(&printed(&server.run("status")), "small");
}

#[test]
fn a_variable_outranks_the_file_and_a_flag_outranks_both() {
    let limit = |launch: Launch| launch.start().get("/health").ok()["limits"]["max_tokens"].clone();
    let file = || configured("\u{feff}max-tokens = 300\r\n");
    assert_eq!(limit(file()), 300);
    assert_eq!(limit(file().env("GAVEL_MAX_TOKENS", "400")), 400);
    assert_eq!(limit(file().env("GAVEL_MAX_TOKENS", "400").flags("--max-tokens 500")), 500);
}

#[test]
fn a_mistake_in_the_file_stops_the_start_and_is_named() {
    for (text, words) in [
        ("max_tokens = 300".to_owned(), "the nearest known key is `max-tokens`"),
        ("max-tokens = 'many'".into(), "`max-tokens` is not valid"),
        ("port = ".into(), "line 1"),
        ("[models.small]\nlayout = 'instruct'".into(), "[models.small]: it needs `model`"),
        (table("small", "llama", "port = 1"), "`port` is not a known key"),
        (table("small", "missing", ""), "small"),
    ] {
        assert_contains(&configured(&text).fail(), words);
    }
}

#[test]
fn a_restart_rereads_the_backends_part_names_the_rest_and_survives_a_bad_file() {
    let server = configured("").start();
    let main = server.ask(&example()).ok();
    server.write(FILE, &format!("max-queue = 7\n{}", table("small", "llama", "")));
    assert_contains(&printed(&server.run("restart")), "max-queue");
    let small = ask(&server, "small").ok();
    assert_ne!(small["model"], main["model"]);

    server.write(FILE, "typo = 1");
    let refused = server.run("restart");
    assert!(!refused.status.success());
    assert_contains(&printed(&refused), "`typo` is not a known key");
    assert_same_answers(&ask(&server, "small").ok(), &small);
}
