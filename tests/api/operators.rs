//! Who sees whose usage, and what a reload or a restart does with the keys.

use serde_json::{Value, json};

use crate::harness::{Call, Server, about, assert_contains, printed};

const KEYS: &str = "k-fraud # fraud\nk-sales # sales\nk-ops # ops\nk-bare\n";

fn status_for(server: &Server, key: &str) -> Value {
    server.call(&Call::get("/status").key(key)).ok()
}

fn accepts(server: &Server, key: &str) -> bool {
    server.call(&Call::get("/status").key(key)).status == 200
}

fn configured(toml: &str) -> Server {
    let launch = Server::scripted().file("old", "k-old").file("new", "k-new # ops\nk-team # team");
    launch.file("gavel.toml", toml).flags("--config gavel.toml").start()
}

#[test]
fn a_team_sees_only_its_own_usage_and_an_operator_sees_all() {
    let server = Server::scripted().file("keys", KEYS).flags("--api-key-file keys --operator ops").start();
    server.call(&Call::ask(&about("good 7")).key("k-fraud")).ok();
    for _ in 0..2 {
        server.call(&Call::ask(&about("good 500")).key("k-sales")).ok();
    }

    let own = status_for(&server, "k-fraud");
    let account = &own["by_key"]["fraud"];
    assert_eq!(account["tokens"]["input"], 7);
    assert_eq!([&own["requests"], &own["models"][0]["requests"]], [&account["requests"]; 2]);
    assert_eq!(own["by_model"].as_object().unwrap().values().collect::<Vec<_>>(), [account]);
    assert_eq!(own["tokens"]["computed"], account["tokens"]["computed"]);
    let metrics = server.call(&Call::get("/metrics").key("k-fraud")).text;
    assert_contains(&metrics, r#"gavel_key_tokens_total{key="fraud",kind="input"} 7"#);
    for text in [own.to_string(), metrics] {
        assert!(!text.contains("sales") && !text.contains("gavel_requests_total"), "{text}");
    }

    let from_socket: Value = serde_json::from_slice(&server.run("status --json").stdout).unwrap();
    for all in [status_for(&server, "k-ops"), status_for(&server, "k-bare"), from_socket] {
        assert_eq!(all["by_key"]["sales"]["tokens"]["input"], 1000);
        assert_eq!(all["requests"]["answered"], 3);
    }
    assert_contains(&server.call(&Call::get("/metrics").key("k-ops")).text, r#"key="sales""#);
}

#[test]
fn only_an_operator_sees_what_a_dying_backend_said() {
    let mut server = Server::scripted().file("keys", KEYS).flags("--api-key-file keys").start();
    server.key = Some("k-bare".into());
    server.call(&Call::ask(&about("crash")).key("k-sales")).error(503, "engine_unavailable");
    let incident = server.wait_for_recovery(&["crash"]);
    assert_ne!(incident["last_words"], json!([]));
    let seen = &status_for(&server, "k-fraud")["history"][0];
    assert_eq!([&seen["cause"], &seen["last_words"]], [&json!("crash"), &json!([])]);
    assert_ne!(seen["message"], incident["message"]);
}

#[test]
fn a_restart_and_a_reload_both_follow_the_configuration_to_another_key_file() {
    for command in ["restart", "reload"] {
        let server = configured("api-key-file = 'old'");
        server.write("gavel.toml", "api-key-file = 'new'\noperator = 'ops'");
        let output = server.run(command);
        assert!(output.status.success() && output.stderr.is_empty(), "{}", printed(&output));
        assert_eq!(["k-old", "k-new"].map(|key| accepts(&server, key)), [false, true]);
        server.call(&Call::ask(&about("good 7")).key("k-team")).ok();
        assert_eq!(status_for(&server, "k-new")["requests"]["answered"], 1);
    }
}

#[test]
fn a_restart_can_give_a_server_keys_and_cannot_take_them_all_away() {
    let server = configured("");
    server.write("gavel.toml", "api-key-file = 'old'");
    assert!(server.run("restart").status.success());
    assert!(!accepts(&server, "none"));

    server.write("gavel.toml", "# api-key-file = 'old'");
    let output = server.run("restart");
    assert!(!output.status.success());
    assert_contains(&printed(&output), "no key is configured any more");
    assert_eq!(["k-old", "none"].map(|key| accepts(&server, key)), [true, false]);
}
