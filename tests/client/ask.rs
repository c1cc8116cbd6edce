//! One question, and how requests travel.

use std::fs::File;
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use serde_json::json;

use crate::harness::{Server, assert_contains, example, wait_until};
use crate::stub::{HANG_UP, Stub, nouls, refusal};
use crate::{Desk, Ran, json_lines};

#[test]
fn a_pipe_gets_the_servers_json_and_a_terminal_gets_bars() {
    let server = Server::real("decider").start();
    let desk = Desk::new(server.url());
    let expected = server.ask(&example()).ok();
    assert_eq!(json_lines(&desk.run("ask --request ticket.json").ok()), std::slice::from_ref(&expected));

    let line = format!("'{}' ask --url {} --request ticket.json", env!("CARGO_BIN_EXE_gavel"), server.url());
    let screen =
        Ran::of(Command::new("script").args(["-qec", &line, "/dev/null"]).current_dir(&desk.folder)).ok();
    let route = &expected["answers"]["route"];
    assert_contains(&screen, &format!("route: {}", route["choice"].as_str().unwrap()));
    assert_contains(
        &screen,
        &format!("{:.1}%  billing", route["probabilities"]["billing"].as_f64().unwrap() * 100.0),
    );
    assert_contains(&screen, "█");
}

#[test]
fn flags_make_each_type_of_question() {
    let stub = Stub::agreeable();
    for (flags, question) in [
        ("", r#"{"type":"noul","instructions":"Q"}"#),
        (
            "--option b --option a=x=y",
            r#"{"type":"choice","instructions":"Q","criteria":{"b":null,"a":"x=y"}}"#,
        ),
        ("--level low --level high", r#"{"type":"score","instructions":"Q","criteria":["low","high"]}"#),
    ] {
        stub.desk.run(&format!("ask Q --state -5 {flags}")).ok();
        assert_eq!(stub.take_bodies(), [format!(r#"{{"state":"-5","questions":{{"answer":{question}}}}}"#)]);
    }
    stub.desk.run("ask Q --option a").fails_saying("at least two options");
    stub.desk.run("ask Q --option a --option a").fails_saying("given twice");
}

#[test]
fn the_state_may_come_from_standard_input() {
    let stub = Stub::agreeable();
    stub.desk.write("mail.txt", "\u{feff}Hello,\r\nhelp.\r\n");
    Ran::of(stub.desk.command("ask Q").stdin(File::open(stub.desk.folder.path().join("mail.txt")).unwrap()))
        .ok();
    assert_eq!(stub.take_states(), ["Hello,\nhelp."]);
}

#[test]
fn key_order_large_integers_and_floats_reach_the_server_and_the_output() {
    let stub = Stub::agreeable();
    let record = r#"{"z":1.0,"a":123456789012345678901234567890,"m":[1,2.5]}"#;
    stub.desk.write("records.jsonl", record);
    assert_contains(
        &stub.desk.run("ask Q -i records.jsonl").ok(),
        &format!(r#"{{"line":1,"input":{record},"#),
    );
    assert_contains(&stub.take_bodies()[0], &format!(r#"{{"state":{record},"#));
}

#[test]
fn the_key_comes_from_a_variable_or_a_file() {
    let server = Server::scripted().key("secret").start();
    let desk = Desk::new(server.url() + "/v1/systemone");
    desk.run("ask Q").fails_saying("set GAVEL_API_KEY");
    Ran::of(desk.command("ask Q").env("GAVEL_API_KEY", "secret")).ok();
    desk.write("keys", "\u{feff}# current\r\nsecret\r\nolder\r\n");
    desk.run("ask Q --api-key-file keys").ok();
    let ran = Ran::of(desk.command("ask Q").env("GAVEL_API_KEY", "secret\nmore"));
    assert!(!ran.stderr.contains("secret"), "{ran:?}");
}

#[test]
fn the_key_follows_no_redirect_and_goes_to_no_proxy() {
    let visits = Arc::new(AtomicUsize::new(0));
    let counter = visits.clone();
    let other = Stub::with_headers(move |_| {
        counter.fetch_add(1, SeqCst);
        (200, String::new(), json!({}))
    });
    for status in [302, 307] {
        let location = format!("location: {}/v1/systemone\r\n", other.desk.url);
        let desk = Stub::with_headers(move |_| (status, location.clone(), json!({}))).desk;
        for args in ["ask Q", "eval labelled.jsonl", "fit messages.csv -q team.json -o team.fitted"] {
            let proxies =
                ["http_proxy", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"].map(|name| (name, &other.desk.url));
            let mut command = desk.command(args);
            command
                .env("GAVEL_API_KEY", "secret")
                .envs(proxies)
                .env_remove("NO_PROXY")
                .env_remove("no_proxy");
            Ran::of(&mut command).fails_saying(&format!("answered {status}"));
        }
    }
    assert_eq!(visits.load(SeqCst), 0);
}

#[test]
fn a_server_that_is_not_there_is_named_at_once() {
    // The local port of an open connection refuses connections, and no other test's server can take it.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let held = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let url = format!("http://{}", held.local_addr().unwrap());
    Desk::new(url.clone()).run("ask Q").fails_saying(&format!("no answer from {url}"));
}

#[test]
fn a_busy_or_restarting_server_is_tried_again_and_a_refusal_is_not() {
    let calls = AtomicUsize::new(0);
    let stub = Stub::new(move |request| match calls.fetch_add(1, SeqCst) {
        0 => refusal(503, "busy"),
        1 => refusal(HANG_UP, ""),
        2 => nouls(request, 0.25),
        _ => refusal(422, "too \u{1b}[31mlong"),
    });
    assert_eq!(json_lines(&stub.desk.run("ask Q").ok())[0]["answers"]["answer"]["noul"], 0.25);
    assert_eq!(stub.take_bodies().len(), 3);
    stub.desk.run("ask Q").fails_saying(r"422: too \u{1b}[31mlong");
    assert_eq!(stub.take_bodies().len(), 1);
    Stub::new(|_| refusal(503, "busy"))
        .desk
        .run("ask Q --retry-for 100ms")
        .fails_saying("error: the server answered 503");
}

#[test]
fn records_overlap_up_to_the_bound_and_come_out_in_order() {
    let running = AtomicUsize::new(0);
    let done = AtomicUsize::new(0);
    let most = Arc::new(AtomicUsize::new(0));
    let seen = most.clone();
    let stub = Stub::new(move |request| {
        most.fetch_max(running.fetch_add(1, SeqCst) + 1, SeqCst);
        let number = request["state"]["n"].as_u64().unwrap();
        wait_until("three at once", || most.load(SeqCst) >= 3);
        // The first record is answered last, so the output is in order only if the client restores it.
        wait_until("the other records", || number > 0 || done.load(SeqCst) == 19);
        running.fetch_sub(1, SeqCst);
        done.fetch_add(1, SeqCst);
        nouls(request, number as f64 / 32.0)
    });
    stub.desk.write("records.jsonl", (0..20).map(|n| json!({"n": n}).to_string() + "\n").collect::<String>());
    let records = json_lines(&stub.desk.run("ask Q -i records.jsonl -j 3").ok());
    let answers: Vec<_> =
        records.iter().map(|record| record["answers"]["answer"]["noul"].as_f64().unwrap() * 32.0).collect();
    assert_eq!(answers, Vec::from_iter((0..20).map(f64::from)));
    assert_eq!(seen.load(SeqCst), 3);
}
