//! The GET routes, and what every response has.

use serde_json::json;

use crate::harness::{Call, Server, about, assert_contains, example, repository, wait_until};

#[test]
fn unknown_routes_and_methods_get_the_envelope() {
    let server = Server::scripted().start();
    server.get("/v1/system-one").error_saying(404, "not_found", "POST /v1/systemone");
    server.post("/restart", "").error(404, "not_found");
    let reply = server.get("/v1/systemone");
    reply.error_saying(405, "method_not_allowed", "takes POST");
    assert_eq!(reply.header("allow"), Some("POST"));
    server.post("/status", "{}").error_saying(405, "method_not_allowed", "takes GET");
}

#[test]
fn health_the_404_and_the_api_document_list_the_same_routes_and_agree_on_which_need_the_key() {
    let server = Server::scripted().key("sesame").start();
    let mut documented = Vec::new();
    for (path, operations) in server.get("/openapi.json").ok()["paths"].as_object().unwrap() {
        for (method, operation) in operations.as_object().unwrap() {
            let method = method.to_uppercase();
            let is_guarded = server.call(&Call::new(&method, path)).status == 401;
            assert_eq!(is_guarded, operation.get("security").is_some(), "{method} {path}");
            documented.push(format!("{method} {path}"));
        }
    }
    assert_eq!(server.get("/health").ok()["routes"], json!(documented));
    server.get("/nowhere").error_saying(404, "not_found", &documented.join(", "));
}

#[test]
fn a_sane_request_id_is_kept_and_any_other_replaced() {
    let server = Server::scripted().start();
    let id_for = |sent: &str| {
        let reply = server.call(&Call::get("/livez").header("x-request-id", sent));
        assert_eq!(reply.header("x-request-id"), reply.header("x-typesafe-request-id"));
        reply.header("x-request-id").unwrap().to_owned()
    };
    assert_eq!(id_for("trace-7f3a.1:B_2"), "trace-7f3a.1:B_2");
    for odd in ["", "two words", "<b>", "a\"b", "é", &"x".repeat(129)] {
        assert!(id_for(odd).starts_with("req_"), "{odd}");
    }
    assert_ne!(id_for(""), id_for(""));
}

#[test]
fn models_gives_three_strings() {
    let server = Server::real("decider").start();
    let model = &server.get("/v1/models").ok()["models"][0];
    assert_eq!(model.as_object().unwrap().len(), 3);
    assert_eq!(model["name"], server.ask(&example()).ok()["model"]);
    assert!(model["description"].is_string());
    let date = model["release_date"].as_str().unwrap();
    assert_eq!(date.replace(|c: char| c.is_ascii_digit(), "9"), "9999-99-99");
}

#[test]
fn health_gives_the_surface_and_no_path() {
    let server = Server::real("decider").flags("--max-tokens 400 --max-queue 5 --temperature 1.5").start();
    assert_eq!(server.get("/healthz").ok(), json!({"status": "ready"}));
    let reply = server.get("/health");
    let health = reply.ok();
    assert_eq!((&health["status"], &health["layout"]), (&json!("ready"), &json!("decider")));
    assert_eq!((&health["limits"]["max_tokens"], &health["limits"]["max_queue"]), (&json!(400), &json!(5)));
    assert_eq!(health["temperatures"]["noul"], 1.5);
    assert!(health["model"].is_string() && health["device_name"].is_string());
    for text in [&reply.text, &server.get("/v1/models").text] {
        assert!(!text.contains(repository().to_str().unwrap()) && !text.contains("fixtures"), "{text}");
    }
    for route in health["routes"].as_array().unwrap() {
        let (method, path) = route.as_str().unwrap().split_once(' ').unwrap();
        assert!([200, 422].contains(&server.call(&Call::new(method, path)).status), "{route}");
    }
}

#[test]
fn status_and_metrics_count_what_happened() {
    let server = Server::scripted().start();
    server.ask(&about("report-pass")).ok();
    server.post("/decide", "{").error(422, "invalid_request");
    server.get("/a-clients-text").error(404, "not_found");
    server.ask(&about("crash")).error(503, "engine_unavailable");
    server.wait_for_recovery(&["crash"]);

    let status = server.status();
    let counts = ["total", "answered", "refused", "failed"].map(|name| status["requests"][name].clone());
    assert_eq!(counts, [3, 1, 1, 1]);
    assert_eq!(status["tokens"], json!({"computed": 100, "saved": 25, "cached": 0}));
    assert_eq!(status["backend"]["memory"], json!({"used": 1 << 20, "peak": 2 << 20, "cap": null}));

    let metrics = server.get("/metrics");
    assert_contains(metrics.header("content-type").unwrap(), "application/openmetrics-text");
    for line in [
        "# TYPE gavel_requests counter",
        "# EOF",
        r#"gavel_requests_total{route="/v1/systemone",code="200"} 1"#,
        r#"gavel_requests_total{route="other",code="404"} 1"#,
        r#"gavel_errors_total{code="engine_unavailable"} 1"#,
        r#"gavel_request_duration_seconds_count{route="/v1/systemone"} 1"#,
        "gavel_pass_tokens_sum 100.0",
        "gavel_tokens_computed_total 100",
        "gavel_tokens_saved_total 25",
        r#"gavel_restarts_total{cause="crash"} 1"#,
        r#"gavel_restarts_total{cause="oom"} 0"#,
        r#"gavel_backend_state{state="ready"} 1"#,
        "gavel_backend_memory_bytes 1048576.0",
        "gavel_queue_waiting 0.0",
    ] {
        assert_contains(&metrics.text, &format!("{line}\n"));
    }
    assert_contains(
        &metrics.text,
        r#"gavel_served_info{name="",model="model@0123456789ab",layout="scripted",precision="full",fingerprint="0123456789abcdef",device="cpu""#,
    );
    assert!(metrics.text.lines().all(|line| line.starts_with("gavel_") || line.starts_with("# ")));
    assert!(!metrics.text.contains("clients-text"));
}

#[test]
fn the_printed_curl_line_holds_a_request_that_works() {
    let server = Server::scripted().start();
    wait_until("the announcement", || server.read("stdout").ends_with("'\n\n"));
    let stdout = server.read("stdout");
    assert_contains(&stdout, &format!("curl {}/v1/systemone -d '", server.url()));
    server.post("/v1/systemone", stdout.split('\'').nth(1).unwrap()).ok();
}
