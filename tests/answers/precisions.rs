//! `--precision` and the instruction sets, on the real binaries.

use std::fs;

use gavel_kernels::InstructionSet;
use gavel_protocol::link::Precision;
use serde_json::Value;

use crate::cases::{Checkpoint, FORM_LAYOUTS, LAYOUTS, probabilities};
use crate::harness::{Launch, Server, about, assert_contains, assert_same_answers, example};

const VARIABLE: &str = "GAVEL_INSTRUCTION_SET";

fn serve(checkpoint: &Checkpoint, precision: Precision) -> Launch {
    checkpoint.serve().flags(&format!("--precision {}", precision.name()))
}

fn largest_difference(left: &Value, right: &Value) -> f64 {
    let pairs = probabilities(left).concat().into_iter().zip(probabilities(right).concat());
    pairs.map(|(left, right)| (left - right).abs()).fold(0.0, f64::max)
}

/// Makes the first value of one row of a tensor NaN. All ones is a NaN in every float type.
fn spoil(checkpoint: &Checkpoint, tensor: &str, row: usize) {
    let paths = fs::read_dir(checkpoint.path()).unwrap().map(|entry| entry.unwrap().path());
    for path in paths.filter(|path| path.extension() == Some("safetensors".as_ref())) {
        let mut bytes = fs::read(&path).unwrap();
        let data = 8 + usize::from_le_bytes(bytes[..8].try_into().unwrap());
        let header: Value = serde_json::from_slice(&bytes[8..data]).unwrap();
        if let Some((_, entry)) = header.as_object().unwrap().iter().find(|(name, _)| name.ends_with(tensor))
        {
            let [start, end]: [usize; 2] = serde_json::from_value(entry["data_offsets"].clone()).unwrap();
            let row_bytes = (end - start) / entry["shape"][0].as_u64().unwrap() as usize;
            bytes[data + start + row * row_bytes..][..4].fill(0xff);
            return fs::write(path, bytes).unwrap();
        }
    }
    panic!("no tensor is named {tensor}");
}

/// The tiny checkpoints have large random weights, so rounding moves their answers far more than a trained model's.
#[test]
fn every_layout_s_answers_move_by_the_precision_s_rounding_alone() {
    for variant in LAYOUTS.into_iter().chain(FORM_LAYOUTS) {
        let checkpoint = Checkpoint::variant(variant);
        let [full, int16, int8, fp8] =
            Precision::ALL.map(|precision| serve(&checkpoint, precision).start().ask(&example()).ok());
        let fine = largest_difference(&int16, &full);
        let coarse = largest_difference(&int8, &full);
        assert!(0.0 < fine && fine < 2e-3, "{variant}: int16 moves by {fine}");
        assert!(fine < coarse && coarse < 0.25, "{variant}: int8 moves by {coarse}");
        let coarsest = largest_difference(&fp8, &full);
        assert!(fine < coarsest && coarsest < 0.4, "{variant}: fp8 moves by {coarsest}");
    }
}

#[test]
fn every_instruction_set_can_be_chosen_and_gives_nearly_the_same_answers() {
    let checkpoint = Checkpoint::variant("decider");
    // The ops beside the products round twice in the portable form, and int8 can magnify the last bit.
    for (precision, tolerance) in Precision::ALL.into_iter().zip([1e-5, 1e-3, 0.1, 1e-5]) {
        let usual = serve(&checkpoint, precision).start().ask(&example()).ok();
        for set in InstructionSet::available() {
            let server = serve(&checkpoint, precision).env(VARIABLE, set.name()).start();
            assert_contains(&server.status().to_string(), &format!("({}, ", set.title()));
            let allowed = if set == InstructionSet::PORTABLE { tolerance } else { 0.0 };
            assert!(
                largest_difference(&server.ask(&example()).ok(), &usual) <= allowed,
                "{set:?}, {precision:?}"
            );
        }
    }
}

#[test]
fn an_instruction_set_that_the_cpu_lacks_stops_the_start_with_those_that_it_has() {
    let log = Server::real("llama").env(VARIABLE, "mmx").fail();
    assert_contains(&log, VARIABLE);
    assert_contains(&log, &format!("this CPU has only {}", InstructionSet::fastest().name()));
}

#[test]
fn a_precision_that_the_ops_lack_stops_the_start() {
    assert_contains(&Server::real("llama").flags("--precision int8 --plain-ops").fail(), "no int8 form");
    assert_contains(&Server::real("llama").flags("--precision int16 --device cuda").fail(), "is for CPUs");
}

#[test]
fn a_restart_keeps_the_bits_at_every_precision() {
    let checkpoint = Checkpoint::variant("decider");
    for precision in Precision::ALL {
        let server = serve(&checkpoint, precision).start();
        let before = server.ask(&example()).ok();
        assert!(server.run("restart").status.success());
        assert_same_answers(&server.ask(&example()).ok(), &before);
    }
}

#[test]
fn a_weight_that_is_not_finite_stops_the_start_at_every_precision() {
    let checkpoint = Checkpoint::variant("instruct");
    spoil(&checkpoint, "layers.0.mlp.up_proj.weight", 3);
    for precision in Precision::ALL {
        assert_contains(&serve(&checkpoint, precision).fail(), "not finite");
    }
}

#[test]
fn an_input_that_is_not_finite_ends_in_500_at_every_precision() {
    let checkpoint = Checkpoint::variant("instruct");
    let rare = checkpoint.tokenizer().token_to_id("~").unwrap();
    spoil(&checkpoint, "embed_tokens.weight", rare as usize);
    for precision in Precision::ALL {
        let server = serve(&checkpoint, precision).start();
        server.ask(&about("a~b")).error(500, "internal");
        server.ask(&about("a b")).ok();
    }
}
