use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::harness::{Server, changed_fixture, example};
use crate::{assert_says, copy_of, flip_a_bit, sha256};

const WEIGHTS: &str = "model.safetensors";

#[track_caller]
fn check(checkpoint: &str, spoil: impl FnOnce(&Path), cause: &str, advice: &str) {
    let folder = copy_of(checkpoint);
    spoil(folder.path());
    assert_says(&Server::real(folder.path()).fail(), cause, advice);
}

fn edit(file: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(file).unwrap();
    change(&mut bytes);
    fs::write(file, bytes).unwrap();
}

#[test]
fn a_model_that_is_neither_folder_nor_repository_is_explained() {
    assert_says(&Server::real("/no/such/model").fail(), "no such folder", "owner/name");
    assert_says(&Server::real("decider/config.json").fail(), "it is a file", "give the folder");
}

#[test]
fn a_missing_file_is_named() {
    for (checkpoint, file) in [
        ("decider", "config.json"),
        ("decider", "tokenizer.json"),
        ("decider", WEIGHTS),
        ("llama", "model-00002-of-00003.safetensors"),
        ("d3", "readout.safetensors"),
    ] {
        let remove = |folder: &Path| fs::remove_file(folder.join(file)).unwrap();
        check(checkpoint, remove, &format!("{file} is missing"), "checkpoint");
    }
}

#[test]
fn weights_cut_anywhere_are_called_truncated() {
    for keep in [0, 5, 100, 100_000] {
        let cut = |folder: &Path| edit(&folder.join(WEIGHTS), |bytes| bytes.truncate(keep));
        check("decider", cut, "model.safetensors is truncated", "download it again");
    }
}

#[test]
fn what_is_not_safetensors_is_told_apart() {
    for (contents, cause) in [
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("<!doctype html><title>Sign in</title>", "not a safetensors file"),
    ] {
        check(
            "decider",
            |folder| fs::write(folder.join(WEIGHTS), contents).unwrap(),
            cause,
            "download it again",
        );
    }
}

#[test]
fn weights_that_give_nan_never_become_ready() {
    let spoil = |folder: &Path| {
        edit(&folder.join(WEIGHTS), |bytes| {
            let header = 8 + u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize;
            bytes[header..].fill(0xff);
        });
    };
    check("decider", spoil, "not finite", "weights are damaged");
}

#[test]
fn a_setting_that_is_not_implemented_is_refused_by_name() {
    let compressed = |changes: Value| {
        let mut scheme = json!({"type": "float", "num_bits": 8, "strategy": "channel"});
        scheme.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        json!({"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": scheme}}})
    };
    for (checkpoint, key, value, cause) in [
        ("llama", "model_type", json!("mixtral"), "`mixtral` is not supported"),
        ("decider", "model_type", json!("qwen3_5_moe_text"), "`qwen3_5_moe_text` is not supported"),
        ("llama", "quantization_config", json!({"bits": 4}), "`quantization_config`"),
        ("llama", "quantization_config", json!({"quant_method": "awq"}), "`awq`"),
        (
            "llama",
            "quantization_config",
            json!({"quant_method": "fp8", "weight_block_size": [1, 32]}),
            "1 by 32",
        ),
        ("llama", "quantization_config", compressed(json!({"type": "int"})), "`int`"),
        ("llama", "quantization_config", compressed(json!({"strategy": "group"})), "`group`"),
        ("smollm3", "no_rope_layers", json!([1]), "`no_rope_layers`"),
        ("qwen2", "use_sliding_window", json!(true), "`use_sliding_window`"),
        ("llama", "attention_bias", json!(true), "`attention_bias`"),
        ("llama", "hidden_act", json!("mish"), "`hidden_act`"),
        ("llama", "num_attention_heads", json!(0), "`num_attention_heads`"),
        ("llama", "hidden_size", json!("wide"), "`hidden_size`"),
        ("llama", "intermediate_size", json!(7), "config.json implies"),
        ("qwen3", "rope_scaling", json!({"rope_type": "yarn", "factor": 4.0}), "`yarn`"),
        ("qwen3", "use_sliding_window", json!(true), "`use_sliding_window`"),
        ("gemma4-shared", "enable_moe_block", json!(true), "experts"),
        ("gemma4-shared", "hidden_size_per_layer_input", json!(256), "per-layer embeddings"),
    ] {
        let folder = changed_fixture(checkpoint, "config.json", json!({key: value}));
        assert_says(&Server::real(folder.path()).fail(), cause, "config.json");
    }
}

#[test]
fn an_index_cannot_name_a_file_outside_its_checkpoint() {
    let index = json!({"weight_map": {"model.embed_tokens.weight": "../other.safetensors"}}).to_string();
    let write = |folder: &Path| fs::write(folder.join("model.safetensors.index.json"), index).unwrap();
    check("llama", write, "outside the checkpoint", "../other.safetensors");
}

#[test]
fn sha256sums_is_enforced_however_it_was_written() {
    let hash = sha256(&fs::read(copy_of("decider").path().join(WEIGHTS)).unwrap());
    for sums in [
        format!("{hash}  {WEIGHTS}\n"),
        format!("# release\n\n{hash} *./{WEIGHTS}"),
        format!("\u{feff}{}  .\\{WEIGHTS}\r\n", hash.to_uppercase()),
        format!("SHA256 ({WEIGHTS}) = {hash}\n"),
    ] {
        let folder = copy_of("decider");
        fs::write(folder.path().join("SHA256SUMS"), sums).unwrap();
        Server::real(folder.path()).start().ask(&example()).ok();
        flip_a_bit(&folder.path().join(WEIGHTS));
        assert_says(&Server::real(folder.path()).fail(), "does not match its SHA-256", WEIGHTS);
    }
    let garble = |folder: &Path| fs::write(folder.join("SHA256SUMS"), "\nabc  model.safetensors").unwrap();
    check("decider", garble, "line 2 of SHA256SUMS", "sha256sum");
}

#[test]
fn a_file_that_sha256sums_lists_and_the_folder_lacks_stops_the_start() {
    let lose = |folder: &Path| {
        let file = folder.join("temperatures.json");
        let sums = format!("{}  temperatures.json\n", sha256(&fs::read(&file).unwrap()));
        fs::write(folder.join("SHA256SUMS"), sums).unwrap();
        fs::remove_file(file).unwrap();
    };
    check("knowline", lose, "temperatures.json is missing", "may change the answers");
}

#[test]
fn a_decision_model_that_has_lost_its_mark_is_not_read_as_a_chat_model() {
    for (checkpoint, mark, sign) in [
        ("knowline", "knowline_layout.py", "temperatures.json"),
        ("d3", "decision_config.json", "readout.safetensors"),
        ("clef", "joint_head_config.json", "joint_head.safetensors"),
    ] {
        let lose = |folder: &Path| fs::remove_file(folder.join(mark)).unwrap();
        check(checkpoint, lose, &format!("it has {sign}"), "--layout");
    }
}

#[test]
fn a_model_that_is_read_as_instruct_gets_a_warning_unless_that_was_asked_for() {
    const WARNING: &str = "has no mark of a decision model";
    assert_says(&Server::real("llama").flags("--log-level warn").start().log(), WARNING, "--layout");
    assert!(!Server::real("llama").flags("--layout instruct").start().log().contains(WARNING));
    assert!(!Server::real("knowline").start().log().contains(WARNING));
}

#[test]
fn a_bias_that_the_architecture_has_no_place_for_is_refused() {
    let folder = changed_fixture("qwen2", "config.json", json!({"model_type": "llama"}));
    assert_says(&Server::real(folder.path()).fail(), "_proj.bias`", "not supported in a llama");
}

#[test]
fn max_tokens_beyond_the_models_context_is_refused() {
    assert_says(&Server::real("decider").flags("--max-tokens 262145").fail(), "262144", "--max-tokens");
}
