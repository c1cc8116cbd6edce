//! Caches that something other than this build has filled, or that cannot be written.

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::{Map, json};

use crate::harness::{Server, assert_contains, example, printed};
use crate::mock_hub::{COMMIT, MockHub, git_hash};
use crate::{assert_says, flip_a_bit, sha256};

const MODEL: &str = "acme/tiny";
const XET_HASH: &str = "ab00112233445566778899aabbccddeeff00112233445566778899aabbccddee";

/// Fills the cache as huggingface_hub 2.8 does, where a large blob is a link into a store that repositories share.
fn fill_as_python_does(hub: &MockHub, left_out: &str) {
    for folder in ["blobs", "refs", "trees", &format!("snapshots/{COMMIT}"), "../blobs/ab"] {
        fs::create_dir_all(hub.cached(folder)).unwrap();
    }
    let mut tree = Map::new();
    for (name, bytes) in &hub.state().files {
        let mut hash = git_hash(bytes);
        let mut listed = json!({"size": bytes.len(), "blob_id": hash});
        if name.ends_with(".safetensors") {
            hash = sha256(bytes);
            listed["lfs_sha256"] = hash.clone().into();
            listed["lfs_size"] = bytes.len().into();
            listed["xet_hash"] = XET_HASH.into();
            symlink(format!("../../blobs/ab/{XET_HASH}"), hub.cached(&format!("blobs/{hash}"))).unwrap();
        }
        tree.insert(name.clone(), listed);
        if name != left_out {
            fs::write(hub.cached(&format!("blobs/{hash}")), bytes).unwrap();
            symlink(format!("../../blobs/{hash}"), hub.cached(&format!("snapshots/{COMMIT}/{name}")))
                .unwrap();
        }
    }
    fs::write(hub.cached("refs/main"), COMMIT).unwrap();
    let tree = json!({"format_version": 1, "files": tree});
    fs::write(hub.cached(&format!("trees/{COMMIT}.json")), tree.to_string()).unwrap();
}

/// Permissions would not stop root, so a file stands where the folder of locks must go.
fn make_unwritable(hub: &MockHub) {
    let locks = hub.cached("../.locks");
    let _ = fs::remove_dir_all(&locks);
    fs::write(locks, "").unwrap();
}

#[test]
fn python_s_cache_starts_by_name_by_commit_and_as_a_folder() {
    let hub = MockHub::serving("decider");
    fill_as_python_does(&hub, "");
    let expected = Server::real("decider").start().ask(&example()).ok();
    let folder = hub.cached(&format!("snapshots/{COMMIT}"));
    for model in [&format!("{MODEL}@{COMMIT}"), folder.to_str().unwrap()] {
        assert_eq!(hub.launch(model).start().ask(&example()).ok()["answers"], expected["answers"]);
    }
    assert_eq!(hub.state().requests, []);
    assert!(!hub.launch(MODEL).start().log().contains("WARN"));
    assert!(hub.state().requests.iter().all(|(path, _)| path.starts_with("/api/")));
}

#[test]
fn a_damaged_shared_blob_is_mended_by_deleting_only_this_repository_s_link() {
    let hub = MockHub::serving("decider");
    fill_as_python_does(&hub, "");
    let weights = hub.cached(&format!("snapshots/{COMMIT}/model.safetensors"));
    let link = hub.cached(&format!("blobs/{}", sha256(&fs::read(&weights).unwrap())));
    flip_a_bit(&weights);
    assert_says(&hub.launch(MODEL).fail(), "does not match", &format!("delete {} ", link.display()));
    fs::remove_file(link).unwrap();
    hub.launch(MODEL).start().ask(&example()).ok();
}

#[test]
fn a_copy_that_lacks_its_family_s_mark_is_not_served_as_another_family() {
    let hub = MockHub::serving("decider");
    fill_as_python_does(&hub, "decider_config.json");
    hub.state().down = true;
    assert_says(&hub.launch(MODEL).fail(), "cannot be reached", "decider_config.json is missing");
    let offline = hub.launch(MODEL).env("HF_HUB_OFFLINE", "1");
    assert_says(&offline.fail(), "decider_config.json is missing", "gavel pull");
    hub.state().down = false;
    assert_eq!(hub.launch(MODEL).start().get("/health").ok()["layout"], "decider");
}

#[test]
fn a_read_only_cache_serves_its_commit_after_main_has_moved() {
    let hub = MockHub::serving("decider");
    let before = hub.launch(MODEL).start().ask(&example()).ok();
    make_unwritable(&hub);
    hub.state().commit = "fedcba9876543210fedcba9876543210fedcba98";
    let server = hub.launch(MODEL).start();
    assert_says(&server.log(), "cannot be written", "the cached copy");
    assert_eq!(server.ask(&example()).ok(), before);
}

#[test]
fn a_file_that_the_hub_has_and_a_read_only_cache_lacks_stops_the_start() {
    let hub = MockHub::serving("knowline");
    hub.state().files.push(("serve_knowline.sh".into(), "--header-when-long 9000".into()));
    fill_as_python_does(&hub, "serve_knowline.sh");
    make_unwritable(&hub);
    assert_says(&hub.launch(MODEL).fail(), "serve_knowline.sh could not be downloaded", "cannot be written");
}

#[test]
fn a_copy_that_may_not_be_whole_is_served_only_once_the_hub_has_listed_it() {
    let hub = MockHub::serving("decider");
    fill_as_python_does(&hub, "decider_config.json");
    let offline = || hub.launch(MODEL).env("HF_HUB_OFFLINE", "1");
    fs::write(hub.cached(&format!("trees/{COMMIT}.json")), "{").unwrap();
    assert_says(&offline().fail(), "no list of the commit's files", "gavel pull");
    fs::remove_dir_all(hub.cached("trees")).unwrap();
    assert_says(&offline().fail(), "no list of the commit's files", "gavel pull");
    assert!(hub.run("pull acme/tiny").status.success());
    assert_eq!(offline().start().get("/health").ok()["layout"], "decider");
}

#[test]
fn a_cached_setting_or_tokenizer_that_is_not_the_hub_s_is_refused_and_kept() {
    for name in ["config.json", "decider_config.json", "tokenizer.json"] {
        // Some editors write through a link, and others put a new file in its place.
        for replaces_link in [false, true] {
            let hub = MockHub::serving("decider");
            fill_as_python_does(&hub, "");
            let file = hub.cached(&format!("snapshots/{COMMIT}/{name}"));
            let edited = fs::read_to_string(&file).unwrap() + " ";
            if replaces_link {
                fs::remove_file(&file).unwrap();
            }
            fs::write(&file, &edited).unwrap();
            let stored = file.canonicalize().unwrap();
            let advice = format!("delete {} ", stored.display());
            for offline in ["0", "1"] {
                let log = hub.launch(MODEL).env("HF_HUB_OFFLINE", offline).fail();
                assert_says(&log, &format!("{name} does not match the hub's git hash"), &advice);
            }
            assert_eq!(fs::read_to_string(&file).unwrap(), edited);
            fs::remove_file(stored).unwrap();
            hub.launch(MODEL).start().ask(&example()).ok();
        }
    }
}

#[test]
fn a_file_that_was_added_to_a_cached_commit_is_refused() {
    let hub = MockHub::serving("llama");
    fill_as_python_does(&hub, "");
    fs::write(hub.cached(&format!("snapshots/{COMMIT}/decider_config.json")), "{}").unwrap();
    assert_says(
        &hub.launch(MODEL).fail(),
        "decider_config.json is in the cache, but not in the hub's",
        "delete",
    );
}

#[test]
fn a_snapshot_that_is_given_as_a_folder_is_refused_if_a_link_leads_nowhere() {
    let hub = MockHub::serving("decider");
    fill_as_python_does(&hub, "");
    let folder = hub.cached(&format!("snapshots/{COMMIT}"));
    fs::remove_file(folder.join("decider_config.json").canonicalize().unwrap()).unwrap();
    assert_says(&Server::real(folder).fail(), "decider_config.json is missing", "may change the answers");
}

#[test]
fn a_restart_does_not_take_other_files_under_the_same_commit() {
    let hub = MockHub::serving("decider");
    let server = hub.launch(MODEL).start();
    let before = server.ask(&example()).ok();
    let file = hub.cached(&format!("snapshots/{COMMIT}/decider_config.json"));
    fs::remove_file(&file).unwrap();
    fs::write(&file, "{}").unwrap();
    assert_contains(&printed(&server.run("restart")), "its files in the cache have changed");
    assert_eq!(server.ask(&example()).ok(), before);
}
