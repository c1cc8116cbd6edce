//! The engine on the tiny checkpoints: against transformers, against the plain ops, and against itself.

mod cuda;
mod embeddings;
mod forms;
mod fp8;
mod prefixes;

use std::path::Path;
use std::sync::{Arc, LazyLock};

use candle_core::DType;
use gavel_kernels::InstructionSet;
use gavel_protocol::link::Precision;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde::Deserialize;

use super::walk::Walk;
use super::*;
use crate::device::{Options, Profile};
use crate::folder::Folder;
use crate::ops::cpu::Cpu;
use crate::ops::{Pass, Plain};
use crate::row::{Read, Row};

const CHECKPOINTS: [&str; 15] = [
    "decider",
    "decider-chat",
    "d3",
    "fp8-block",
    "fp8-channel",
    "gemma4-shared",
    "gemma4-unified",
    "intern",
    "knowline",
    "llama",
    "llama3",
    "mistral",
    "qwen2",
    "qwen3",
    "smollm3",
];
/// Together these have every kind of layer, a sliding window, and shared keys and values.
const VARIED: [&str; 3] = ["decider", "gemma4-shared", "llama"];

static FAMILIES: LazyLock<[Family; CHECKPOINTS.len()]> = LazyLock::new(|| {
    CHECKPOINTS.map(|name| Family::read_folder(fixture(name), &Default::default()).unwrap())
});

/// The same, as `--precision fp8` reads them.
static QUANTIZED: LazyLock<[Family; CHECKPOINTS.len()]> = LazyLock::new(|| {
    CHECKPOINTS.map(|name| {
        Family::read_folder(fixture(name), &Default::default()).unwrap().at_precision(Precision::Fp8)
    })
});

/// A job's ticket is its number.
type Engine = super::Engine<usize>;

impl Engine {
    /// Adds a job that shares prefixes with the others of its owner.
    fn submit_as(&mut self, owner: Owner, ticket: usize, trees: Vec<Tree>) {
        self.submit_to(0, Some(without_deadline(owner)), ticket, trees);
    }
}

fn fixture(name: &str) -> Folder {
    Folder::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures").join(name))
}

fn family(name: &str) -> &'static Family {
    family_at(Precision::Full, name)
}

fn family_at(precision: Precision, name: &str) -> &'static Family {
    let families = if precision == Precision::Fp8 { &QUANTIZED } else { &FAMILIES };
    &families[CHECKPOINTS.iter().position(|known| *known == name).unwrap()]
}

fn engine_with(ops: impl Ops + 'static, family: &Family, pass_tokens: usize) -> Engine {
    let profile =
        Profile::of(&Options { id: Some(gavel_protocol::link::DeviceId::Cpu), ..Options::default() });
    let part = Part::load(Rc::new(ops), family, Footprint::of(family, &profile)).unwrap();
    Engine::new(vec![part], EngineLimits::unbounded(pass_tokens))
}

fn engine(name: &str, pass_tokens: usize) -> Engine {
    engine_at(Precision::Full, name, pass_tokens)
}

fn engine_at(precision: Precision, name: &str, pass_tokens: usize) -> Engine {
    engine_with(Cpu::with(InstructionSet::fastest(), precision), family_at(precision, name), pass_tokens)
}

fn plain(name: &str, pass_tokens: usize) -> Engine {
    engine_with(Plain::on_cpu(), family(name), pass_tokens)
}

/// Makes an engine that runs the CUDA kernels on the host, and gives how far their rounding may move a logit.
fn shim(name: &str, pass_tokens: usize) -> (Engine, f32) {
    let needs_bf16 = family(name).blueprint.needs_bf16_range;
    let (narrow, tolerance) = if needs_bf16 { (DType::BF16, 0.1) } else { (DType::F16, 0.03) };
    (engine_with(crate::ops::cuda::shim::ops(narrow), family(name), pass_tokens), tolerance)
}

fn tree(rows: &[Row]) -> Tree {
    rows.iter().cloned().collect()
}

fn read_at_end(tokens: Vec<u32>, labels: Vec<u32>) -> Row {
    Row::read_at_end(Arc::default(), tokens, labels)
}

/// Submits a job before each pass, so that jobs meet at different stages. No job may hold more than was planned.
fn run(mut engine: Engine, jobs: &[Vec<Row>]) -> Vec<Logits> {
    let mut results = vec![Vec::new(); jobs.len()];
    let mut arrivals = jobs.iter().enumerate();
    loop {
        match arrivals.next() {
            Some((number, rows)) => engine.submit(number, vec![tree(rows)]),
            None if engine.is_idle() => return results,
            None => {}
        }
        for (number, mut logits) in engine.step().unwrap().finished {
            results[number] = logits.remove(0);
        }
        assert!(engine.jobs.iter().all(|job| job.task.past.bytes() <= job.task.memory.bytes));
    }
}

/// Runs every job to its end. It gives their logits in the order of their tickets, and the tokens computed.
fn drain(engine: &mut Engine) -> (Vec<Logits>, usize) {
    let mut finished = Vec::new();
    let mut tokens = 0;
    while !engine.is_idle() {
        let step = engine.step().unwrap();
        tokens += step.tokens;
        finished.extend(step.finished);
    }
    finished.sort_by_key(|(ticket, _)| *ticket);
    (finished.into_iter().map(|(_, mut logits)| logits.remove(0)).collect(), tokens)
}

fn run_one(engine: Engine, rows: &[Row]) -> Logits {
    run(engine, &[rows.to_vec()]).remove(0)
}

#[track_caller]
fn assert_close(actual: &Logits, expected: &Logits, tolerance: f32, name: &str) {
    assert_eq!(
        actual.iter().map(Vec::len).collect::<Vec<_>>(),
        expected.iter().map(Vec::len).collect::<Vec<_>>()
    );
    for (actual, expected) in actual.iter().flatten().zip(expected.iter().flatten()) {
        assert!((actual - expected).abs() <= tolerance, "{name}: {actual} is not {expected}");
    }
}

fn line(first: u32, length: usize) -> Vec<Row> {
    vec![read_at_end((first..).take(length).map(|token| token % 500).collect(), vec![1, 2])]
}

#[test]
fn label_logits_are_those_of_transformers() {
    #[derive(Deserialize)]
    struct Expected {
        rows: Vec<ExpectedRow>,
    }
    #[derive(Deserialize)]
    struct ExpectedRow {
        tokens: Vec<u32>,
        block_ends: Vec<usize>,
        reads: Vec<ExpectedRead>,
    }
    #[derive(Deserialize)]
    struct ExpectedRead {
        position: usize,
        labels: Vec<u32>,
        logits: Vec<f32>,
    }
    for name in CHECKPOINTS {
        let mut rows = Vec::new();
        let mut expected = Vec::new();
        for ExpectedRow { tokens, block_ends, reads } in
            fixture(name).json::<Expected>("logits.json").unwrap().rows
        {
            expected.extend(reads.iter().map(|read| read.logits.clone()));
            let reads = reads.into_iter().map(|read| Read::labels(read.position, read.labels));
            rows.push(Row { suffix: tokens, block_ends, reads: reads.collect(), ..Row::default() });
        }
        assert!(!expected.is_empty());
        assert_close(&run_one(engine(name, 64), &rows), &expected, 1e-3, name);
        assert_close(&run_one(plain(name, 64), &rows), &expected, 1e-3, name);
    }
}

/// Rows that each branch from an earlier one, at any depth, with a few ending inside or repeating another.
fn causal_rows() -> impl Strategy<Value = Vec<Row>> {
    let length = prop_oneof![0..4usize, 0..70usize];
    let tail = length.prop_flat_map(|length| prop::collection::vec(0..300u32, length));
    prop::collection::vec((any::<[prop::sample::Index; 3]>(), any::<bool>(), tail), 1..7).prop_map(
        |branches| {
            let mut rows: Vec<Row> = Vec::new();
            for ([parent, cut, read], shares_prefix, tail) in branches {
                let parent =
                    if rows.is_empty() { &read_at_end(vec![7], Vec::new()) } else { parent.get(&rows) };
                let prefix = if shares_prefix && !parent.prefix.is_empty() {
                    parent.prefix.clone()
                } else {
                    parent.tokens().take(1 + cut.index(parent.token_count())).collect()
                };
                let mut row = Row::read_at_end(prefix, tail, vec![3, 250, 17]);
                row.reads.push(Read::labels(read.index(row.token_count()), vec![5, 9]));
                rows.push(row);
            }
            rows
        },
    )
}

/// The same rows as bidirectional blocks: a shared one where they are long enough, then the rest.
fn in_blocks(rows: Vec<Row>, boundary: usize) -> Vec<Row> {
    let blocks =
        |row: Row| Row { block_ends: vec![boundary.min(row.token_count()), row.token_count()], ..row };
    rows.into_iter().map(blocks).collect()
}

fn job() -> impl Strategy<Value = Vec<Row>> {
    prop_oneof![3 => causal_rows(), 1 => (causal_rows(), 0..30usize).prop_map(|(rows, at)| in_blocks(rows, at))]
}

proptest! {
    #![proptest_config(Config { cases: 32, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_tree_gives_the_bits_of_its_rows_run_alone(name in prop::sample::select(&VARIED), rows in job()) {
        let alone: Vec<_> = rows.iter().map(|row| vec![row.clone()]).collect();
        for precision in Precision::ALL {
            let engine = || engine_at(precision, name, 4096);
            prop_assert_eq!(run_one(engine(), &rows), run(engine(), &alone).concat(), "{:?}", precision);
        }
    }

    #[test]
    fn pieces_give_the_bits_of_the_whole(name in prop::sample::select(&VARIED), rows in job(), pass in 1..60usize) {
        for precision in Precision::ALL {
            let in_passes_of = |tokens| run_one(engine_at(precision, name, tokens), &rows);
            prop_assert_eq!(in_passes_of(pass), in_passes_of(4096), "{:?}", precision);
        }
    }

    #[test]
    fn neighbours_in_a_pass_change_no_bit(
        name in prop::sample::select(&VARIED),
        jobs in prop::collection::vec(job(), 2..6),
        pass in 8..200usize,
    ) {
        for precision in Precision::ALL {
            let alone: Vec<_> = jobs.iter().map(|rows| run_one(engine_at(precision, name, 4096), rows)).collect();
            prop_assert_eq!(run(engine_at(precision, name, pass), &jobs), alone, "{:?}", precision);
        }
    }

    #[test]
    fn the_thread_count_changes_no_bit(name in prop::sample::select(&VARIED), rows in job()) {
        for precision in Precision::ALL {
            let with = |threads| {
                let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
                pool.install(|| run_one(engine_at(precision, name, 100), &rows))
            };
            prop_assert_eq!(with(1), with(5), "{:?}", precision);
        }
    }

    #[test]
    fn a_tree_holds_each_distinct_prefix_once(rows in causal_rows()) {
        let prefixes = rows.iter().flat_map(|row| {
            (1..=row.token_count()).map(|length| row.tokens().take(length).collect::<Vec<_>>())
        });
        prop_assert_eq!(tree(&rows).token_count(), prefixes.collect::<std::collections::HashSet<_>>().len());
    }

    #[test]
    fn no_more_forks_wait_than_the_memory_plan_allows_for(rows in causal_rows(), pass in 1..20usize) {
        let tree = tree(&rows);
        let mut walk = Walk::new(&tree);
        while walk.tokens_left() > 0 {
            let waiting = walk.advance(&tree, 0, pass, &mut Pass::default()).forks.len();
            prop_assert!(waiting <= tree.extent().leaves.ilog2() as usize + 1);
        }
    }
}

#[test]
fn a_long_job_keeps_only_the_window_of_a_sliding_layer_and_gives_the_same_bits() {
    let state: Arc<[u32]> = (0..900).map(|token| token % 300).collect();
    let rows = [1, 2, 3].map(|last| Row::read_at_end(state.clone(), vec![last; 40], vec![1, 2]));
    let mut in_passes = engine("gemma4-shared", 64);
    in_passes.submit(0, vec![tree(&rows)]);
    in_passes.step().unwrap();
    let Task { memory, past, .. } = &in_passes.jobs[0].task;
    assert_eq!(memory.sliding, crate::model::Sliding::Windows);
    assert!((1..=memory.bytes).contains(&past.bytes()));
    assert_eq!(run_one(engine("gemma4-shared", 64), &rows), run_one(engine("gemma4-shared", 4096), &rows));
}

#[test]
fn a_short_job_is_answered_in_the_middle_of_a_long_block() {
    let mut engine = engine("d3", 32);
    engine.submit(0, vec![tree(&in_blocks(line(0, 600), 590))]);
    assert!(engine.step().unwrap().tokens < 64);
    engine.submit(1, vec![tree(&line(9, 20))]);
    let step = engine.step().unwrap();
    assert_eq!((step.finished[0].0, step.jobs), (1, 1));
    assert!(step.tokens < 64);
}

#[test]
fn a_cancelled_job_computes_no_more_and_disturbs_no_other() {
    let mut shared = engine("decider", 16);
    shared.submit(0, vec![tree(&line(0, 300))]);
    let mut tokens = shared.step().unwrap().tokens;
    shared.submit(1, vec![tree(&line(5, 40))]);
    tokens += shared.step().unwrap().tokens;
    assert_eq!(shared.cancel(|&number| number == 0).unwrap(), [0]);
    let mut finished = Vec::new();
    while !shared.is_idle() {
        let step = shared.step().unwrap();
        tokens += step.tokens;
        finished.extend(step.finished);
    }
    assert_eq!(tokens, 16 + 40);
    assert_eq!(finished, [(1, vec![run_one(engine("decider", 16), &line(5, 40))])]);
}
