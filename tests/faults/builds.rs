//! A front and a backend that were not built together.

use std::io::{BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;

use gavel_protocol::link::FromBackend;
use nix::sys::signal::Signal;

use crate::harness::process::signal;
use crate::harness::{PATIENCE, Server, assert_contains, example};

const BUILD: &str = env!("BUILD_ID");
const OTHER_BUILD: &str = "9.9.9+0123456789ab";

#[track_caller]
fn assert_names_both_builds_and_the_cure(message: &str) {
    for phrase in [BUILD, OTHER_BUILD, "stop and start the whole server"] {
        assert_contains(message, phrase);
    }
}

#[test]
fn the_shipped_backend_greets_with_its_build() {
    let (ours, theirs) = UnixStream::pair().unwrap();
    ours.set_read_timeout(Some(PATIENCE)).unwrap();
    let program = Path::new(env!("CARGO_BIN_EXE_gavel")).with_file_name("gavel-backend");
    let mut backend = Command::new(program).stdin(OwnedFd::from(theirs)).spawn().unwrap();
    let mut line = String::new();
    BufReader::new(ours).read_line(&mut line).unwrap();
    backend.wait().unwrap();
    let expected = FromBackend::Hello { build: BUILD.into() };
    assert_eq!(serde_json::from_str::<FromBackend>(&line).unwrap(), expected);
}

#[test]
fn a_backend_of_another_build_stops_the_first_start() {
    assert_names_both_builds_and_the_cure(&Server::scripted().file("build", OTHER_BUILD).fail());
}

#[test]
fn a_build_installed_over_a_running_server_is_named_at_the_respawn_and_never_started() {
    let mut server = Server::scripted().file("build", BUILD).start();
    server.ask(&example()).ok();
    server.write("build", OTHER_BUILD);
    signal(server.backend_pid(), Signal::SIGKILL);

    let status =
        server.wait_for_status("a failed start", |status| status["history"][0]["cause"] == "failed_start");
    assert_names_both_builds_and_the_cure(status["history"][0]["message"].as_str().unwrap());
    assert_eq!(server.wait_for_exit().code(), Some(1));
    assert_names_both_builds_and_the_cure(server.log().lines().last().unwrap());
    assert_eq!(server.journal("start").len(), 1);
}
