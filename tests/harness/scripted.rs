//! Finds the scripted backend, and has cargo build it first if it may be out of date.
//!
//! `cargo test` builds it, but `cargo test --test NAME` and `cargo bench` do not. Asking cargo every time would
//! make each test program wait for any other build, so a stamp records when cargo last vouched for it.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::SystemTime;

use super::{printed, repository};

const NAME: &str = "scripted-backend";
/// The files that choose its dependencies and how they are built.
const MANIFESTS: [&str; 5] =
    ["Cargo.lock", "Cargo.toml", "cgroup/Cargo.toml", "protocol/Cargo.toml", "supervisor/Cargo.toml"];

pub fn program() -> &'static Path {
    static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
        let profile = Path::new(env!("CARGO_BIN_EXE_gavel")).parent().unwrap();
        let program = profile.join("examples").join(NAME);
        if !is_fresh(&program) {
            // An edit made during the build is later than this, and so is noticed by the next run.
            let began = SystemTime::now();
            build(profile);
            File::create(stamp_of(&program)).unwrap().set_modified(began).unwrap();
        }
        program
    });
    &PROGRAM
}

fn is_fresh(program: &Path) -> bool {
    let Some(vouched) = modified(&stamp_of(program)) else { return false };
    let Some(mut inputs) = sources_of(program) else { return false };
    inputs.extend(MANIFESTS.map(PathBuf::from));
    let is_unchanged =
        |input: &PathBuf| modified(&repository().join(input)).is_some_and(|time| time < vouched);
    program.exists() && inputs.iter().all(is_unchanged)
}

/// Cargo lists every source file of the program and of the workspace's crates beneath it as a rule for make.
fn sources_of(program: &Path) -> Option<Vec<PathBuf>> {
    let rule = fs::read_to_string(program.with_extension("d")).ok()?;
    let (_, sources) = rule.lines().next()?.split_once(": ")?;
    // A space inside a path is escaped, and must not split it.
    let sources = sources.replace(r"\ ", "\0");
    Some(sources.split(' ').map(|source| source.replace('\0', " ").into()).collect())
}

/// `profile` is a folder such as `target/debug`.
fn build(profile: &Path) {
    let mut cargo = Command::new(env!("CARGO"));
    // With `--package`, cargo would choose other features than the tests have, and rebuild the dependencies.
    cargo.args(["build", "--example", NAME]).current_dir(repository());
    cargo.arg("--target-dir").arg(profile.parent().unwrap());
    if !profile.ends_with("debug") {
        cargo.arg("--profile").arg(profile.file_name().unwrap());
    }
    // Cargo sets these for the running test. A build script that watches one of them would be run again.
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") || text == "OUT_DIR" {
            cargo.env_remove(&name);
        }
    }
    let output = cargo.output().expect("cargo runs");
    assert!(output.status.success(), "cannot build the scripted backend:\n{}", printed(&output));
}

fn stamp_of(program: &Path) -> PathBuf {
    program.with_extension("stamp")
}

fn modified(path: &Path) -> Option<SystemTime> {
    fs::metadata(path).and_then(|file| file.modified()).ok()
}
