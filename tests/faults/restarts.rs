//! An operator's restarts and reloads, and what one backend leaves for the next.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use gavel_protocol::link::Settings;
use nix::sys::signal::Signal;

use crate::harness::process::{self, signal};
use crate::harness::{
    Call, Server, assert_contains, assert_same_answers, example, fixture, printed, wait_until,
};
use crate::{assert_each_gets_its_own_answer, begin_numbered, gated, open_gate};

fn wait_for_download(server: &Server) {
    server.wait_for_status("the download", |status| status["backend"]["phase"] == "downloading");
}

fn starts(server: &Server) -> Vec<Settings> {
    server.journal("start").iter().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn restarts_of_the_real_backend_under_load_fail_no_request() {
    let server = Server::real("decider").start();
    let expected = server.ask(&example()).ok();
    let finished = AtomicBool::new(false);
    let outputs = thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                while !finished.load(Ordering::Relaxed) {
                    assert_same_answers(&server.ask(&example()).ok(), &expected);
                    server.get("/healthz").ok();
                }
            });
        }
        let outputs = [(); 3].map(|()| server.run("restart"));
        finished.store(true, Ordering::Relaxed);
        outputs
    });
    for output in outputs {
        assert!(output.status.success(), "{}", printed(&output));
    }
    server.wait_for_recovery(&["operator"; 3]);
}

#[test]
fn a_swap_that_fails_its_check_is_an_error_and_leaves_the_same_backend() {
    let server = Server::real("decider").flags("--layout decider").start();
    let backend = server.backend_pid();
    server.write("empty/README.md", "");
    for model in [fixture("decidr"), server.path("empty")] {
        let output = server.command("restart --model").arg(&model).output().unwrap();
        assert!(!output.status.success());
        assert_contains(&printed(&output), model.to_str().unwrap());
        assert_contains(&printed(&output), "is still serving");
    }
    server.wait_for_recovery(&[]);
    assert_eq!(process::children(server.pid()), [backend]);
}

#[test]
fn the_old_model_serves_while_a_swap_downloads_and_ctrl_c_calls_the_swap_off() {
    let server = Server::scripted().file("other/slow-check", "").start();
    let backend = server.backend_pid();
    let mut restart = server.command("restart --model").arg(server.path("other")).spawn().unwrap();
    wait_for_download(&server);
    server.get("/healthz").ok();
    assert_eq!(server.ask(&example()).ok()["model"], "model@0123456789ab");

    // A test run in the background inherits an ignored SIGINT. The server sees only the closed socket either way.
    signal(restart.id(), Signal::SIGTERM);
    restart.wait().unwrap();
    wait_until("the check to end", || process::children(server.pid()) == [backend]);
    server.wait_for_recovery(&[]);
    assert_eq!(server.ask(&example()).ok()["model"], "model@0123456789ab");
}

#[test]
fn a_script_that_closes_only_its_writing_side_does_not_call_its_restart_off() {
    let server = Server::scripted().file("model/slow-check", "").start();
    let mut socket = UnixStream::connect(server.path("control.sock")).unwrap();
    socket.write_all(b"{\"restart\": {\"models\": []}}\n").unwrap();
    socket.shutdown(Shutdown::Write).unwrap();
    wait_for_download(&server);
    server.remove("model/slow-check");
    let mut reply = String::new();
    socket.read_to_string(&mut reply).unwrap();
    assert_eq!(reply.trim(), r#"{"Ok":{"model":"model@0123456789ab","needs_stop":[]}}"#);
}

#[test]
fn a_backend_that_dies_during_a_check_is_respawned_and_then_swapped() {
    let server = Server::scripted().file("other/slow-check", "").start();
    let restart = server.command("restart --model").arg(server.path("other")).spawn().unwrap();
    wait_for_download(&server);
    signal(server.backend_pid(), Signal::SIGKILL);
    wait_until("the respawn", || starts(&server).len() == 2 && server.ask(&example()).status == 200);
    server.remove("other/slow-check");
    assert_contains(&printed(&restart.wait_with_output().unwrap()), "serving other@");
    server.wait_for_recovery(&["crash", "operator"]);
}

#[test]
fn jobs_that_outlast_the_grace_are_replayed_together_while_arrivals_wait_and_healthz_stays_200() {
    let server = gated("");
    let running = begin_numbered(&server, 0..3);
    server.wait_for_queue(0, 3);
    server.write("model/slow-load", "");
    let restart = server.command("restart").spawn().unwrap();
    server.wait_for_queue(3, 0);
    let arrivals = begin_numbered(&server, 3..8);
    server.wait_for_queue(8, 0);
    server.get("/healthz").ok();

    server.remove("model/slow-load");
    assert!(restart.wait_with_output().unwrap().status.success());
    server.wait_for_queue(0, 8);
    open_gate(&server);
    assert_each_gets_its_own_answer(running.into_iter().chain(arrivals).collect());
}

#[test]
fn a_reload_changes_the_keys_beside_running_work_and_a_bad_file_changes_nothing() {
    let server =
        Server::scripted().file("keys", "old").file("model/gate", "").flags("--api-key-file keys").start();
    let mut running = server.begin(&Call::ask(&example()).key("old"));
    wait_until("the job to begin", || server.journal("begin").len() == 1);
    server.write("keys", "new # support\nspare");
    assert_contains(&printed(&server.run("reload")), "2 keys accepted");
    server.write("keys", "");
    let output = server.run("reload");
    assert!(!output.status.success());
    assert_contains(&printed(&output), "holds no key");

    open_gate(&server);
    running.reply().ok();
    server.call(&Call::ask(&example()).key("old")).error(401, "unauthorized");
    server.call(&Call::ask(&example()).key("new")).ok();
    assert_eq!(starts(&server).len(), 1);
}

#[test]
fn the_weight_store_and_the_proven_peak_outlive_a_backend_but_not_its_weights() {
    let server = Server::scripted().file("other/journal", "").file("other/slow-check", "").start();
    let store = process::memory_files(server.pid());
    assert_eq!(store.len(), 1);
    signal(server.backend_pid(), Signal::SIGKILL);
    server.wait_for_recovery(&["crash"]);
    let backend = server.backend_pid();
    let [first, respawn] = &starts(&server)[..] else { panic!("expected two starts") };
    assert_eq!(first.proven_peak, None);
    assert_eq!(respawn.proven_peak, server.status()["backend"]["memory"]["peak"].as_u64());
    assert!(respawn.weight_store.as_ref().unwrap().starts_with("/proc/self/fd"));

    let restart = server.command("restart --model").arg(server.path("other")).spawn().unwrap();
    wait_for_download(&server);
    for child in process::children(server.pid()) {
        assert_eq!(process::memory_files(child) == store, child == backend);
    }
    server.remove("other/slow-check");
    assert!(restart.wait_with_output().unwrap().status.success());
    let new_store = process::memory_files(server.pid());
    assert!(new_store.len() == 1 && new_store != store);
    assert_eq!(process::memory_files(server.backend_pid()), new_store);
    assert!(!server.read("other/journal").replace(r#""proven_peak":null"#, "").contains("proven_peak"));
}
