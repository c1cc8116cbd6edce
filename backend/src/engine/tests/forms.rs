//! The families whose heads score forms, on the rows that their layouts write.

use gavel_protocol::Call;
use serde_json::{Value, json};

use super::*;
use crate::layout::Allowance;

const NAMES: [&str; 3] = ["laya", "kev", "clef"];

static WITH_FORMS: LazyLock<[Family; NAMES.len()]> =
    LazyLock::new(|| NAMES.map(|name| Family::read_folder(fixture(name), &Default::default()).unwrap()));

/// The rows of one job, with several states as a batch has them.
fn rows_of(family: &Family, (states, questions): &(Vec<String>, Value)) -> Vec<Row> {
    let mut rows = Vec::new();
    for state in states {
        let body = json!({"state": state, "questions": questions, "orderings": 2}).to_string();
        let request = Call::unlimited(&body).unwrap().request;
        let allowance = Allowance::UNLIMITED;
        let mut add = |row| {
            rows.push(row);
            Ok(())
        };
        family.reader.prompter().unwrap().write(&request, &[], &allowance, &mut add).unwrap();
    }
    rows
}

/// Few words, so that states, questions and options often begin alike or are equal.
fn batch() -> impl Strategy<Value = (Vec<String>, Value)> {
    let text = |most| {
        prop::collection::vec(prop::sample::select(&["late", "parcel"]), 1..most)
            .prop_map(|words| words.join(" "))
    };
    let question = (0..3, text(3), prop::collection::vec(text(3), 2..4)).prop_map(|(kind, asked, texts)| match kind {
        0 => json!({"type": "noul", "instructions": asked}),
        1 => json!({"type": "score", "instructions": asked, "criteria": texts}),
        _ => json!({"type": "choice", "instructions": asked, "criteria": Value::from_iter(("a b c".split(' ')).zip(texts))}),
    });
    let questions =
        prop::collection::vec(question, 1..4).prop_map(|all| "p q r".split(' ').zip(all).collect());
    (prop::collection::vec(text(20), 1..3), questions)
}

fn on_shim(family: &Family, narrow: DType, pass_tokens: usize) -> Engine {
    engine_with(crate::ops::cuda::shim::ops(narrow), family, pass_tokens)
}

fn alone(engine: impl Fn() -> Engine, rows: &[Row]) -> Logits {
    run(engine(), &Vec::from_iter(rows.iter().map(|row| vec![row.clone()]))).concat()
}

proptest! {
    #![proptest_config(Config { cases: 12, max_shrink_iters: 16, rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_form_has_the_same_bits_alone_in_a_tree_in_pieces_and_beside_others(
        batches in prop::collection::vec(batch(), 1..4),
        pass in prop_oneof![3..60usize, 60..2000usize],
    ) {
        for (name, family) in NAMES.iter().zip(&*WITH_FORMS) {
            let jobs: Vec<_> = batches.iter().map(|batch| rows_of(family, batch)).collect();
            for precision in [Precision::Full, Precision::Int16, Precision::Int8] {
                let engine = |pass| engine_with(Cpu::with(InstructionSet::fastest(), precision), family, pass);
                let mut together = engine(pass);
                for (number, rows) in jobs.iter().enumerate() {
                    together.submit(number, vec![tree(rows)]);
                }
                let expected: Vec<_> = jobs.iter().map(|rows| alone(|| engine(4096), rows)).collect();
                prop_assert_eq!(drain(&mut together).0, expected, "{} at {:?}", name, precision);
            }
        }
    }
}

fn two_states() -> (Vec<String>, Value) {
    let questions = json!({
        "team": {"type": "choice", "instructions": "Which team?", "criteria": {"a": null, "b": "Parcels", "c": null}},
        "urgent": {"type": "noul", "instructions": "Is it urgent?"},
    });
    (vec!["It is late.".into(), "It is lost, and the writer is angry about it.".into()], questions)
}

#[test]
fn the_plain_ops_and_the_cuda_kernels_give_the_logits_of_the_cpu() {
    for (name, family) in NAMES.iter().zip(&*WITH_FORMS) {
        let rows = rows_of(family, &two_states());
        let expected = run_one(engine_with(Cpu::default(), family, 4096), &rows);
        assert_close(&run_one(engine_with(Plain::on_cpu(), family, 50), &rows), &expected, 1e-4, name);
        assert_close(&run_one(on_shim(family, DType::BF16, 4096), &rows), &expected, 0.1, name);
        let in_f16 = run_one(on_shim(family, DType::F16, 50), &rows);
        assert_close(&in_f16, &expected, 0.02, name);
        assert_eq!(in_f16, alone(|| on_shim(family, DType::F16, 4096), &rows), "{name}");
    }
}

#[test]
fn only_kev_leaves_a_prefix_that_a_later_request_could_begin_from() {
    let (states, questions) = two_states();
    let one_state = (states[1..].to_vec(), questions);
    let trunks = WITH_FORMS.each_ref().map(|family| tree(&rows_of(family, &one_state)).trunk.tokens().len());
    assert_eq!(trunks, [0, rows_of(&WITH_FORMS[1], &one_state)[0].prefix.len(), 0]);
}
