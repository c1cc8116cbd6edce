//! What the server says about a request: its times, and its count by key name and by model.

use serde_json::{Value, json};

use crate::harness::{Call, Launch, Reply, Server, about, assert_contains, example, printed, wait_for};

const MODEL: &str = "model@0123456789ab";
const KEYS: &str = "k-one # support\nk-two # support\nk-three\nk-four # \"} gavel_requests \\ <b>\n";

fn with_keys(launch: Launch) -> Server {
    let mut server = launch.file("keys", KEYS).flags("--api-key-file keys --log-format json").start();
    server.key = Some("k-three".into());
    server
}

fn log_line(server: &Server, id: &str) -> Value {
    let is_it = |line: &Value| line["id"] == id;
    wait_for("the request's log line", || {
        server.log().lines().filter_map(|line| serde_json::from_str(line).ok()).find(is_it)
    })
}

fn server_timing(reply: &Reply) -> Vec<(&str, f64)> {
    let steps = reply.header("server-timing").expect("a decision has its times").split(", ");
    steps
        .map(|step| step.split_once(";dur=").unwrap())
        .map(|(name, ms)| (name, ms.parse().unwrap()))
        .collect()
}

fn metric(server: &Server, series: &str) -> f64 {
    let text = server.get("/metrics").text;
    let value = text.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
    value.unwrap_or_else(|| panic!("no {series} in {text}")).parse().unwrap()
}

#[test]
fn an_answer_and_its_log_line_give_the_same_times_which_fit_in_its_latency() {
    let server = with_keys(Server::real("decider"));
    let reply = server.call(&Call::ask(&example()).key("k-one").header("x-request-id", "mine"));
    let answer = reply.ok();
    let line = log_line(&server, "mine");
    let logged =
        ["queue", "plan", "compute"].map(|step| (step, line[format!("{step}_ms")].as_f64().unwrap()));
    assert_eq!(server_timing(&reply), logged);
    let [(_, queue), (_, plan), (_, compute)] = logged;
    assert!(plan > 0.0 && compute > 0.0 && queue + plan + compute <= line["ms"].as_f64().unwrap(), "{line}");
    assert_eq!(line["tokens"], answer["usage"]["input_tokens"]);
    assert_eq!(line["model"], answer["model"]);
    assert_eq!(line["key"], "support");
}

#[test]
fn a_wait_inside_the_backend_is_counted_as_a_wait() {
    let server = Server::scripted().file("model/gate", "").start();
    let mut held = server.begin(&Call::ask(&example()));
    server.wait_for_queue(0, 1);
    let uptime = |status: &Value| status["uptime_seconds"].as_f64().unwrap();
    let since = uptime(&server.status());
    server.wait_for_status("some time to pass", |status| uptime(status) > since + 0.3);
    server.remove("model/gate");

    let reply = held.reply();
    let waited = server_timing(&reply)[0].1 / 1e3;
    assert!(waited > 0.25, "{reply:?}");
    assert!((metric(&server, "gavel_request_wait_seconds_sum") - waited).abs() < 1e-5);
    assert!((server.status()["queue"]["waited_seconds"].as_f64().unwrap() - waited).abs() < 1e-5);
}

#[test]
fn requests_and_tokens_are_counted_by_key_name_and_by_model() {
    let server = with_keys(Server::scripted());
    server.call(&Call::ask(&about("good 7")).key("k-one")).ok();
    server.call(&Call::ask(&about("good 5")).key("k-two")).ok();
    server.call(&Call::post("/decide", "{").key("k-two")).error(422, "invalid_request");
    server.call(&Call::ask(&example()).key("k-none")).error(401, "unauthorized");
    server.write("model/gate", "");
    let hanging_up = server.begin(&Call::ask(&example()).key("k-three"));
    server.wait_for_queue(0, 1);
    drop(hanging_up);

    let status = server.wait_for_status("the hang-up", |status| status["requests"]["abandoned"] == 1);
    let by_key = status["by_key"].as_object().unwrap();
    assert_eq!(by_key.keys().collect::<Vec<_>>(), ["support", "unnamed"]);
    assert_eq!(by_key["support"]["tokens"], json!({"input": 12, "computed": 200, "cached": 0}));
    assert_eq!(status["by_model"][MODEL]["tokens"], by_key["support"]["tokens"]);
    for (series, count) in [
        (r#"gavel_key_requests_total{key="support",outcome="answered"}"#, 2.0),
        (r#"gavel_key_requests_total{key="support",outcome="refused"}"#, 1.0),
        (r#"gavel_key_requests_total{key="unnamed",outcome="abandoned"}"#, 1.0),
        (r#"gavel_key_tokens_total{key="support",kind="input"}"#, 12.0),
        (&format!(r#"gavel_model_requests_total{{model="{MODEL}",outcome="answered"}}"#), 2.0),
        (&format!(r#"gavel_model_tokens_total{{model="{MODEL}",kind="computed"}}"#), 200.0),
    ] {
        assert_eq!(metric(&server, series), count, "{series}");
    }
    assert_contains(&printed(&server.run("status")), "support: 2 answered of 3, 12 tokens");
    for text in [server.log(), server.get("/metrics").text, status.to_string()] {
        assert!(!text.contains("k-"), "{text}");
    }
}

#[test]
fn a_keys_name_stays_text_in_the_metrics_and_the_log() {
    let server = with_keys(Server::scripted());
    server.call(&Call::ask(&example()).key("k-four").header("x-request-id", "mine")).ok();
    assert_eq!(log_line(&server, "mine")["key"], r#""} gavel_requests \ <b>"#);
    let series = r#"gavel_key_requests_total{key="\"} gavel_requests \\ <b>",outcome="answered"}"#;
    assert_eq!(metric(&server, series), 1.0);
}

#[test]
fn a_request_that_is_shed_is_counted_and_logged_with_its_reason() {
    let server = with_keys(Server::scripted().file("model/gate", "").flags("--max-queue 1"));
    let _held = server.begin(&Call::ask(&example()).key("k-one"));
    server.wait_for_queue(0, 1);
    server.call(&Call::ask(&example()).key("k-one").header("x-request-id", "mine")).error(503, "overloaded");

    assert_eq!(log_line(&server, "mine")["shed"], "queue_full");
    let queue = &server.status()["queue"];
    assert_eq!(queue["shed"], json!({"deadline": 0, "hang_ups": 0, "queue_full": 1}));
    assert_eq!(metric(&server, r#"gavel_shed_total{reason="queue_full"}"#), 1.0);
    assert!(queue["backlog_tokens"].as_u64() > Some(0), "{queue}");
    assert_eq!(Some(metric(&server, "gavel_backlog_tokens")), queue["backlog_tokens"].as_f64());
}

#[test]
fn a_prefix_is_cached_for_the_key_that_sent_it_and_not_for_another_of_the_same_name() {
    let server = with_keys(Server::real("llama"));
    let request = Call::ask(&about("A parcel arrived late. ".repeat(12)));
    let cached_after = |key| {
        server.call(&request.clone().key(key)).ok();
        server.status()["tokens"]["cached"].as_f64().unwrap()
    };
    assert_eq!(cached_after("k-one"), 0.0);
    assert_eq!(cached_after("k-two"), 0.0);
    let cached = cached_after("k-one");
    assert!(cached > 0.0);
    assert_eq!(metric(&server, "gavel_tokens_cached_total"), cached);
    assert_eq!(metric(&server, r#"gavel_key_tokens_total{key="support",kind="cached"}"#), cached);
}
