//! Caches that something other than this build has filled, or that cannot be written.

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::{Map, json};

use crate::harness::{Server, assert_contains, example};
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
    assert_contains(&hub.launch(MODEL).fail(), "cannot be reached");
    assert_contains(&hub.launch(MODEL).env("HF_HUB_OFFLINE", "1").start().log(), "lacks decider_config.json");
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
fn a_read_only_cache_from_before_a_file_was_read_still_starts() {
    let hub = MockHub::serving("knowline");
    hub.launch(MODEL).start();
    fs::remove_dir_all(hub.cached("trees")).unwrap();
    make_unwritable(&hub);
    hub.state().files.push(("serve_knowline.sh".into(), "--header-when-long 9000".into()));
    assert_contains(&hub.launch(MODEL).start().log(), "lacks serve_knowline.sh");
}

#[test]
fn a_cached_setting_that_is_not_the_hub_s_is_pointed_out() {
    let hub = MockHub::serving("decider");
    hub.launch(MODEL).start();
    fs::write(hub.cached(&format!("snapshots/{COMMIT}/decider_config.json")), "{}").unwrap();
    assert_says(
        &hub.launch(MODEL).start().log(),
        "decider_config.json does not match",
        "unless you edited it",
    );
}
