//! A model's revision follows its files, and its fingerprint all that decides its answers.

use std::fs;
use std::path::Path;

use gavel_kernels::InstructionSet;
use serde_json::{Value, json};

use crate::harness::{Launch, Server, assert_contains, copy_to, fixture, repository};
use crate::{copy_of, flip_a_bit};

/// Gives the revision and the fingerprint.
fn identity(launch: Launch) -> (String, Value) {
    let mut health = launch.start().get("/health").ok();
    (health["model"].as_str().unwrap().rsplit_once('@').unwrap().1.into(), health["fingerprint"].take())
}

#[test]
fn a_folders_revision_follows_its_contents_and_not_its_place() {
    let (first, second) = (copy_of("decider"), copy_of("decider"));
    fs::write(second.path().join("notes.txt"), "unrelated").unwrap();
    let original = identity(Server::real(first.path()));
    assert_eq!(identity(Server::real(second.path())), original);
    flip_a_bit(&second.path().join("model.safetensors"));
    assert_ne!(identity(Server::real(second.path())).0, original.0);
}

#[test]
fn knowline_s_scripts_are_part_of_the_revision() {
    let folder = copy_of("knowline");
    let mut before = identity(Server::real(folder.path()));
    for (script, text) in [
        ("serve_knowline.sh", "--header-when-long 9000"),
        ("serve_knowline.sh", "--header-when-long 8000"),
        ("knowline_server.py", ""),
    ] {
        fs::write(folder.path().join(script), text).unwrap();
        let after = identity(Server::real(folder.path()));
        assert!(after.0 != before.0 && after.1 != before.1, "{script}: {after:?}");
        before = after;
    }
}

#[test]
fn flags_that_change_the_arithmetic_change_the_fingerprint_and_limits_do_not() {
    let with = |flags| identity(Server::real("decider").flags(flags));
    let (revision, fingerprint) = with("");
    for flags in ["--bf16", "--plain-ops"] {
        let other = with(flags);
        assert!(other.0 == revision && other.1 != fingerprint, "{flags}: {other:?}");
    }
    let portable = identity(Server::real("decider").env("GAVEL_INSTRUCTION_SET", "portable"));
    assert_eq!(portable.1 == fingerprint, InstructionSet::fastest() == InstructionSet::PORTABLE);
    assert_eq!(with("--max-tokens 512 --max-rows 9 --memory-cap 1GiB --prefix-cache 0").1, fingerprint);
}

#[test]
fn a_folder_s_name_that_changes_the_prompts_changes_the_fingerprint() {
    let parent = tempfile::tempdir().unwrap();
    let identities = ["older", "part-g"].map(|name| {
        let folder = parent.path().join(name);
        copy_to("knowline", &folder);
        fs::rename(folder.join("knowline_layout.py"), folder.join("knowline_server.py")).unwrap();
        identity(Server::real(folder))
    });
    let [older, reax_part] = identities;
    assert!(older.0 == reax_part.0 && older.1 != reax_part.1, "{older:?} {reax_part:?}");
}

#[test]
fn a_version_1_head_is_served_with_a_folder_whose_scripts_its_digest_left_out() {
    let questions: Value =
        serde_json::from_slice(&fs::read(repository().join("examples/team.json")).unwrap()).unwrap();
    let request = json!({"state": "Where is my parcel?", "questions": {"team": questions["team"]}});
    let with_head =
        |folder: &Path| Server::real(folder).arg("--fitted").arg(fixture("stored/knowline-1.fitted"));
    let answers = |launch: Launch| launch.start().ask(&request).ok()["answers"].take();
    let fitted = answers(with_head(&fixture("knowline")));
    assert_ne!(fitted, answers(Server::real("knowline")));

    let folder = copy_of("knowline");
    fs::write(folder.path().join("serve_knowline.sh"), "python knowline_server.py").unwrap();
    fs::write(folder.path().join("knowline_server.py"), "").unwrap();
    assert_eq!(answers(with_head(folder.path())), fitted);
    fs::write(folder.path().join("temperatures.json"), "{}").unwrap();
    assert_contains(&with_head(folder.path()).fail(), "made for other weights");
}
