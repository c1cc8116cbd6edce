//! Bearer keys.

use crate::harness::{Call, Server, about, assert_contains, example, printed, wait_until};

#[test]
fn a_key_guards_every_route_but_the_probes() {
    let server = Server::scripted().key("sesame").start();
    let posts =
        ["/v1/systemone", "/decide", "/decide/shared", "/v1/features"].map(|path| Call::post(path, "{}"));
    for call in posts.into_iter().chain(["/v1/models", "/status", "/metrics"].map(Call::get)) {
        let reply = server.call(&call);
        reply.error_saying(401, "unauthorized", "Authorization: Bearer");
        assert_eq!(reply.header("www-authenticate"), Some("Bearer"));
        assert!([200, 422].contains(&server.call(&call.key("sesame")).status));
    }
    for path in ["/livez", "/healthz", "/health"] {
        server.call(&Call::get(path)).ok();
    }
}

#[test]
fn only_the_whole_key_passes() {
    let server = Server::scripted().key("sesame").start();
    let status_with = |header| server.call(&Call::get("/status").header("authorization", header)).status;
    for wrong in ["", "Bearer", "Bearer sesam", "Bearer sesame1", "Bearer SESAME", "sesame", "Digest sesame"]
    {
        assert_eq!(status_with(wrong), 401, "{wrong}");
    }
    assert_eq!(status_with("bearer  sesame"), 200);
}

#[test]
fn the_key_is_checked_before_the_body_is_read() {
    let server = Server::scripted().key("sesame").start();
    let never_sent = Call::new("POST", "/v1/systemone").header("content-length", "100");
    server.call(&never_sent).error(401, "unauthorized");
    server.post("/v1/systemone", "{}").error(422, "invalid_request");
    server.call(&Call::post("/v1/systemone", vec![b' '; 8 << 20])).error(401, "unauthorized");
}

#[test]
fn with_no_key_set_the_header_is_ignored() {
    Server::scripted().env("GAVEL_API_KEY", "").start().call(&Call::ask(&example()).key("anything")).ok();
}

#[test]
fn a_restart_rereads_the_key_file_and_a_botched_file_changes_nothing() {
    let launch = Server::scripted().file("keys", "\u{feff}old\r\n\r\n# spare\r\nkept\r\n");
    let server = launch.flags("--api-key-file keys").start();
    let accepted = || {
        let passes = |key: &&str| server.call(&Call::get("/status").key(key)).status == 200;
        ["old", "kept", "new", "# spare", ""].into_iter().filter(passes).collect::<Vec<_>>()
    };
    assert_eq!(accepted(), ["old", "kept"]);

    server.write("keys", "kept\nnew");
    assert!(server.run("restart").status.success());
    assert_eq!(accepted(), ["kept", "new"]);

    server.write("keys", "\n");
    let output = server.run("restart");
    assert!(!output.status.success());
    assert_contains(&printed(&output), "holds no key");
    assert_eq!(accepted(), ["kept", "new"]);
}

#[test]
fn a_named_key_passes_only_without_its_name() {
    let server =
        Server::scripted().file("keys", "sesame # fraud team\n").flags("--api-key-file keys").start();
    let status_with = |key| server.call(&Call::get("/status").key(key)).status;
    let offered = ["sesame", "sesame # fraud team", "fraud team", "sesame #", "sesame # other"];
    assert_eq!(offered.map(status_with), [200, 401, 401, 401, 401]);
}

#[test]
fn ask_sends_the_first_key_of_the_servers_own_file_without_its_name() {
    let keys = "# keys\nsesame\t# équipe\nother\n";
    let mut server = Server::scripted().file("keys", keys).flags("--api-key-file keys").start();
    let mut ask = server.command("ask Urgent? --state Late.");
    ask.env("GAVEL_URL", server.url()).env("GAVEL_API_KEY_FILE", server.path("keys"));
    let output = ask.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    server.key = Some("other".into());
    assert_eq!(server.status()["by_key"]["équipe"]["requests"]["answered"], 1);
}

#[test]
fn a_host_beyond_loopback_needs_a_key_or_no_auth() {
    assert_contains(&Server::scripted().flags("--host 0.0.0.0").fail(), "--no-auth");
    assert_contains(&Server::scripted().flags("--api-key-file absent").fail(), "cannot read --api-key-file");
    Server::scripted().flags("--host 0.0.0.0 --no-auth").start().ask(&example()).ok();
    Server::scripted().flags("--host localhost").start().ask(&example()).ok();
}

#[test]
fn neither_the_backend_nor_the_log_sees_a_key_and_the_log_sees_no_body() {
    let server = Server::scripted().key("sesame").flags("--log-format json --log-level debug").start();
    let variables = std::fs::read(format!("/proc/{}/environ", server.backend_pid())).unwrap();
    assert!(!String::from_utf8_lossy(&variables).contains("sesame"));

    server.ask(&about("private")).ok();
    server.post("/v1/systemone", r#"{"private": 1}"#).error_saying(422, "invalid_request", "private");
    server.call(&Call::get("/private").key("private").header("x-request-id", "last")).error(404, "not_found");
    wait_until("the last request's log line", || server.log().contains(r#""id":"last""#));
    for line in server.log().lines() {
        assert!(serde_json::from_str::<serde_json::Value>(line).unwrap()["level"].is_string());
        assert!(!line.contains("sesame") && !line.contains("private"), "{line}");
    }
    assert!(!server.read("stdout").contains("sesame"));
}

#[test]
fn a_page_of_another_origin_cannot_post_to_a_server_that_has_no_key() {
    let form = || Call::ask(&example()).header("content-type", "application/x-www-form-urlencoded");
    let open = Server::scripted().start();
    for (name, value) in [
        ("origin", "https://example.com"),
        ("origin", "http://localhost:3000"),
        ("origin", "null"),
        ("sec-fetch-site", "cross-site"),
        ("sec-fetch-site", "same-site"),
    ] {
        open.call(&form().header(name, value)).error(403, "cross_origin");
    }
    assert_eq!(open.journal("begin"), [""; 0]);
    open.call(&form().header("origin", "http://localhost")).ok();
    let through_a_proxy =
        form().header("origin", "https://example.com").header("sec-fetch-site", "same-origin");
    open.call(&through_a_proxy).ok();

    let guarded = Server::scripted().key("sesame").start();
    guarded.call(&form().header("origin", "https://example.com").key("sesame")).ok();
}

#[test]
fn a_site_that_points_its_name_at_loopback_gets_nothing_from_a_server_that_has_no_key() {
    let open = Server::scripted().start();
    let port = open.address.port();
    for name in
        ["example.com", "EXAMPLE.com.", "localhost.example.com", "127.0.0.1.example.com", "a{b.example.com"]
    {
        for call in [Call::ask(&example()), Call::get("/status"), Call::get("/metrics")] {
            open.call(&call.host(&format!("{name}:{port}"))).error(403, "cross_origin");
        }
    }
    assert_eq!(open.journal("begin"), [""; 0]);
    for name in ["localhost", "127.0.0.1", "[::1]", "gavel", "gavel.LOCALHOST", "host.docker.internal"] {
        open.call(&Call::ask(&example()).host(&format!("{name}:{port}"))).ok();
    }
    let through_a_proxy = Call::ask(&example()).host("example.com");
    open.call(&through_a_proxy).ok();

    for guarded in [Server::scripted().key("sesame").start(), Server::scripted().flags("--no-auth").start()] {
        let host = format!("example.com:{}", guarded.address.port());
        guarded.call(&Call::ask(&example()).host(&host).key("sesame")).ok();
    }
}
