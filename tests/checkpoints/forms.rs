//! The files of Laya, Kev and Clef, and Kev's base.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::{Server, assert_contains, changed_fixture, example, fixture, printed, process};
use crate::mock_hub::MockHub;
use crate::{assert_says, copy_of, files_of, flip_a_bit};

const BASE: &str = "acme/base";

fn answers(server: &Server) -> Value {
    server.ask(&example()).ok()["answers"].clone()
}

fn hub_with_kev() -> MockHub {
    let hub = MockHub::serving("kev");
    hub.state().base_files = files_of(&format!("kev/{BASE}"));
    hub
}

#[test]
fn each_is_fetched_from_the_hub_without_the_files_that_it_does_not_need() {
    for name in ["laya", "kev-full", "clef"] {
        let hub = MockHub::serving(name);
        hub.state().files.push(("multilingual/model.safetensors".into(), vec![0; 10]));
        assert_eq!(answers(&hub.launch("acme/tiny").start()), answers(&Server::real(name).start()), "{name}");
        assert!(!hub.state().requests.iter().any(|(path, _)| path.contains("multilingual")), "{name}");
    }
}

#[test]
fn kevs_base_is_pulled_with_it_and_a_respawn_and_an_offline_start_ask_the_hub_nothing() {
    let expected = answers(&Server::real("kev").start());
    let hub = hub_with_kev();
    let pulled = hub.run("pull acme/tiny");
    assert!(pulled.status.success(), "{}", printed(&pulled));
    hub.state().requests.clear();
    assert_eq!(answers(&hub.launch("acme/tiny").env("HF_HUB_OFFLINE", "1").start()), expected);
    assert_eq!(hub.state().requests, []);

    let server = hub.launch("acme/tiny").start();
    hub.state().requests.clear();
    process::signal(server.backend_pid(), Signal::SIGKILL);
    server.wait_for_recovery(&["crash"]);
    assert_eq!(answers(&server), expected);
    assert_eq!(hub.state().requests, []);
}

#[test]
fn a_kev_in_a_folder_finds_its_base_on_the_hub() {
    let kev = copy_of("kev");
    fs::remove_dir_all(kev.path().join("acme")).unwrap();
    let server = hub_with_kev().launch(kev.path().to_str().unwrap()).start();
    assert_eq!(answers(&server), answers(&Server::real("kev").start()));
}

#[test]
fn a_kev_from_the_hub_never_takes_a_folder_for_its_base() {
    let hub = MockHub::serving("kev");
    let output = hub.command("check --model acme/tiny").current_dir(fixture("kev")).output().unwrap();
    assert!(!output.status.success());
    assert_contains(&printed(&output), "its base `acme/base`, named in head.pt");
}

#[test]
fn the_fingerprint_follows_every_file_that_decides_an_answer() {
    for (name, file) in [
        ("kev", "adapter_model.safetensors"),
        ("kev", "acme/base/model.safetensors"),
        ("clef", "joint_head.safetensors"),
        ("laya", "model.safetensors"),
    ] {
        let copy = copy_of(name);
        let fingerprint = || {
            let reply = Server::real(copy.path()).start().ask(&example());
            reply.header("x-gavel-fingerprint").unwrap().to_owned()
        };
        let before = fingerprint();
        flip_a_bit(&copy.path().join(file));
        assert_ne!(fingerprint(), before, "{file}");
    }
}

#[test]
fn a_setting_that_would_change_the_answers_stops_the_start_with_its_name() {
    for (name, file, settings, cause) in [
        ("laya", "rl_agent_config.json", json!({"option_layout": "parallel"}), "`option_layout`"),
        ("laya", "rl_agent_config.json", json!({"head_layers": 1}), "more `head.layers` than the 1"),
        ("laya", "encoder/config.json", json!({"norm_bias": true}), "`norm_bias` is not supported"),
        ("kev", "adapter_config.json", json!({"use_dora": true}), "`use_dora` is not supported"),
        (
            "kev",
            "adapter_config.json",
            json!({"rank_pattern": {"q_proj": 2}}),
            "`rank_pattern` is not supported",
        ),
        ("kev", "adapter_config.json", json!({"bias": "all"}), "`bias` must be `none`"),
        ("kev", "adapter_config.json", json!({"r": 8}), "but `r` and the base imply"),
        ("clef", "joint_head_config.json", json!({"layers": 4}), "no tensor `layers.3."),
        ("clef", "joint_head_config.json", json!({"heads": 5}), "among 5 heads"),
        (
            "clef",
            "config.json",
            json!({"text_config": {"model_type": "qwen3_5_moe_text"}}),
            "is not supported",
        ),
    ] {
        assert_says(&Server::real(changed_fixture(name, file, settings).path()).fail(), cause, "cannot load");
    }
}

#[test]
fn a_missing_or_truncated_file_is_named() {
    for (name, file) in [
        ("kev", "head.pt"),
        ("kev", "adapter_config.json"),
        ("kev", "adapter_model.safetensors"),
        ("kev-full", "head.pt"),
        ("clef", "joint_head.safetensors"),
        ("laya", "encoder/config.json"),
    ] {
        let copy = copy_of(name);
        let path = copy.path().join(file);
        fs::write(&path, &fs::read(&path).unwrap()[..100]).unwrap();
        assert_contains(&Server::real(copy.path()).fail(), file);
        // Without that file a checkpoint is not known for a Kev.
        if file != "head.pt" {
            fs::remove_file(&path).unwrap();
            assert_contains(&Server::real(copy.path()).fail(), &format!("{file} is missing"));
        }
    }
}

#[test]
fn a_laya_that_has_lost_its_mark_is_not_taken_for_an_embedding_model() {
    let copy = copy_of("laya");
    fs::rename(copy.path().join("encoder/config.json"), copy.path().join("config.json")).unwrap();
    fs::remove_file(copy.path().join("rl_agent_config.json")).unwrap();
    assert_says(&Server::real(copy.path()).fail(), "Laya's head", "rl_agent_config.json is missing");
}
