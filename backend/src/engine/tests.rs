//! The engine on the tiny checkpoints: against transformers, against the plain ops, and against itself.

use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde::Deserialize;

use super::*;
use crate::checkpoint::{Weights, weight_files};
use crate::folder::Folder;
use crate::model::{Blueprint, ReadoutHead};
use crate::ops::{Plain, cpu::Cpu};
use crate::row::{Read, Row};

const CHECKPOINTS: [&str; 9] =
    ["decider", "decider-chat", "d3", "gemma4-shared", "intern", "knowline", "llama", "llama3", "qwen3"];
/// Between them: every kind of layer, a sliding window, and shared keys and values.
const VARIED: [&str; 3] = ["decider", "gemma4-shared", "llama"];

type Logits = Vec<Vec<f32>>;

fn fixture(name: &str) -> Folder {
    Folder::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures").join(name))
}

fn engine_with(ops: impl Ops + 'static, name: &str, pass_tokens: usize) -> Engine {
    let folder = fixture(name);
    let blueprint = Blueprint::read(&folder).unwrap();
    let weights = Weights::open(&folder, &weight_files(&folder).unwrap()).unwrap();
    let readout = Weights::open(&folder, &["readout.safetensors".into()]).ok().map(|head| ReadoutHead {
        weight: head.get("weight", &[255, blueprint.hidden]).unwrap(),
        round_to_bf16: false,
    });
    let model = Model::load(&ops, &blueprint, &weights, readout).unwrap();
    Engine::new(
        Rc::new(ops),
        model,
        Budget { pass_tokens, footprint: blueprint.footprint(), cache_bytes: u64::MAX },
    )
}

fn engine(name: &str, pass_tokens: usize) -> Engine {
    engine_with(Cpu, name, pass_tokens)
}

fn plain(name: &str, pass_tokens: usize) -> Engine {
    engine_with(Plain(candle_core::Device::Cpu), name, pass_tokens)
}

fn tree(rows: &[Row]) -> Tree {
    let mut tree = TreeBuilder::default();
    rows.iter().for_each(|row| tree.insert(row.clone()));
    tree.finish()
}

/// Submits a job before each pass, so that jobs meet at different stages.
fn run(mut engine: Engine, jobs: &[Vec<Row>]) -> Vec<Logits> {
    let mut results = vec![Vec::new(); jobs.len()];
    let mut arrivals = jobs.iter().zip(0..);
    while arrivals.next().map(|(rows, id)| engine.submit(id, tree(rows))).is_some() || !engine.is_idle() {
        engine.step().unwrap().finished.into_iter().for_each(|(id, logits)| results[id as usize] = logits);
    }
    results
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
    vec![Row::read_at_end(Default::default(), (first..).take(length).map(|token| token % 500).collect(), vec![1, 2])]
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
        let (mut rows, mut expected) = (Vec::new(), Vec::new());
        for ExpectedRow { tokens, block_ends, reads } in
            fixture(name).json::<Expected>("logits.json").unwrap().rows
        {
            expected.extend(reads.iter().map(|read| read.logits.clone()));
            let reads = reads.into_iter().map(|read| Read { position: read.position, labels: read.labels });
            rows.push(Row { prefix: Default::default(), suffix: tokens, block_ends, reads: reads.collect() });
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
    prop::collection::vec((any::<[prop::sample::Index; 3]>(), tail), 1..7).prop_map(|branches| {
        let mut rows: Vec<Row> = Vec::new();
        for ([parent, cut, read], tail) in branches {
            let stem = if rows.is_empty() { &[7][..] } else { &parent.get(&rows).suffix };
            let mut row =
                Row::read_at_end(Default::default(), [&stem[..=cut.index(stem.len())], &tail].concat(), vec![3, 250, 17]);
            row.reads.push(Read { position: read.index(row.suffix.len()), labels: vec![5, 9] });
            rows.push(row);
        }
        rows
    })
}

/// The same rows as bidirectional blocks: a shared one where they are long enough, then the rest.
fn in_blocks(rows: Vec<Row>, boundary: usize) -> Vec<Row> {
    let blocks = |row: Row| Row { block_ends: vec![boundary.min(row.suffix.len()), row.suffix.len()], ..row };
    rows.into_iter().map(blocks).collect()
}

fn job() -> impl Strategy<Value = Vec<Row>> {
    prop_oneof![3 => causal_rows(), 1 => (causal_rows(), 0..30usize).prop_map(|(rows, at)| in_blocks(rows, at))]
}

proptest! {
    #![proptest_config(Config { cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_tree_gives_the_bits_of_its_rows_run_alone(name in prop::sample::select(&VARIED), rows in job()) {
        let alone: Vec<_> = rows.iter().map(|row| vec![row.clone()]).collect();
        prop_assert_eq!(run_one(engine(name, 4096), &rows), run(engine(name, 4096), &alone).concat());
    }

    #[test]
    fn pieces_give_the_bits_of_the_whole(name in prop::sample::select(&VARIED), rows in job(), pass in 1..60usize) {
        prop_assert_eq!(run_one(engine(name, pass), &rows), run_one(engine(name, 4096), &rows));
    }

    #[test]
    fn neighbours_in_a_pass_change_no_bit(
        name in prop::sample::select(&VARIED),
        jobs in prop::collection::vec(job(), 2..6),
        pass in 8..200usize,
    ) {
        let alone: Vec<_> = jobs.iter().map(|rows| run_one(engine(name, 4096), rows)).collect();
        prop_assert_eq!(run(engine(name, pass), &jobs), alone);
    }

    #[test]
    fn the_thread_count_changes_no_bit(name in prop::sample::select(&VARIED), rows in job()) {
        let with = |threads| {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            pool.install(|| run_one(engine(name, 100), &rows))
        };
        prop_assert_eq!(with(1), with(5));
    }

    #[test]
    fn a_tree_holds_each_distinct_prefix_once(rows in causal_rows()) {
        let prefixes = rows.iter().flat_map(|row| (1..=row.suffix.len()).map(|length| &row.suffix[..length]));
        prop_assert_eq!(tree(&rows).tokens(), prefixes.collect::<std::collections::HashSet<_>>().len());
    }

    #[test]
    fn no_more_states_wait_than_the_budget_allows_for(rows in causal_rows(), pass in 1..20usize) {
        let tree = tree(&rows);
        let mut walk = Walk::new(&tree);
        while walk.remaining > 0 {
            let waiting = walk.advance(&tree, 0, pass, &mut Pass::default()).resume_at.len();
            prop_assert!(waiting <= tree.leaves().ilog2() as usize + 1);
        }
    }
}

#[test]
fn the_largest_tree_reaches_both_limits() {
    for (length, rows, bidirectional) in [(1000, 100, false), (1000, 100, true), (8, 3, false), (8, 3, true)]
    {
        let tree = Tree::largest(length, rows, bidirectional);
        assert_eq!((tree.longest_row(), tree.leaves(), tree.read_count), (length, rows, rows));
        assert_eq!(tree.largest_block() > 0, bidirectional);
    }
}

#[test]
fn the_cuda_kernels_give_the_logits_of_the_cpu_to_within_their_rounding() {
    use candle_core::DType;
    let fork = |(at, first): (usize, u32)| {
        Row::read_at_end(Default::default(), (7..47).take(at).chain(first..first + 5).collect(), vec![3, 250, 17])
    };
    let rows = [(40, 100), (40, 200), (12, 120), (2, 90)].map(fork).to_vec();
    let jobs = [in_blocks(rows[2..].to_vec(), 4), rows, line(40, 5)];
    for name in CHECKPOINTS {
        let needs_bf16 = Blueprint::read(&fixture(name)).unwrap().needs_bf16_range;
        let (narrow, tolerance) = if needs_bf16 { (DType::BF16, 0.1) } else { (DType::F16, 0.03) };
        let in_pieces = run(engine_with(crate::ops::cuda::shim::ops(narrow), name, 20), &jobs);
        assert_close(&in_pieces.concat(), &run(engine(name, 4096), &jobs).concat(), tolerance, name);
    }
}

#[test]
fn usage_counts_the_common_prefix_once_and_the_rest_in_full() {
    let rows =
        [vec![1, 2, 3, 4], vec![1, 2, 3, 5], vec![1, 2, 6]].map(|tokens| Row::read_at_end(Default::default(), tokens, vec![0]));
    let tree = tree(&rows);
    assert_eq!((tree.row_tokens, tree.input_tokens, tree.tokens()), (11, 7, 6));
}

#[test]
fn a_state_block_is_computed_once() {
    let rows = [vec![1, 2, 3, 4, 5], vec![1, 2, 3, 4, 6]].map(|tokens| Row::read_at_end(Default::default(), tokens, vec![0]));
    assert_eq!(tree(&in_blocks(rows.to_vec(), 3)).tokens(), 3 + 2 + 2);
}

#[test]
fn a_short_job_behind_long_ones_finishes_in_the_next_pass() {
    let mut engine = engine("llama", 32);
    (0..5).for_each(|id| engine.submit(id, tree(&line(id as u32, 400))));
    engine.step().unwrap();
    engine.submit(9, tree(&line(9, 20)));
    let step = engine.step().unwrap();
    assert_eq!((step.finished[0].0, step.tokens), (9, 20 + 32 / 8));
}

#[test]
fn a_stream_of_short_jobs_does_not_starve_a_long_one() {
    let mut engine = engine("llama", 32);
    engine.submit(0, tree(&line(0, 100)));
    let finishes = (1..40).any(|id| {
        engine.submit(id, tree(&line(id as u32, 32)));
        engine.step().unwrap().finished.iter().any(|(id, _)| *id == 0)
    });
    assert!(finishes);
}

#[test]
fn only_as_many_jobs_begin_as_fit_in_memory() {
    let mut engine = engine("decider", 16);
    engine.budget.cache_bytes = engine.budget.job_bytes(200, 1, 0);
    for (id, length) in [(0, 200), (1, 150), (2, 100)] {
        engine.submit(id, tree(&line(0, length)));
    }
    let mut finished = 0;
    while !engine.is_idle() {
        finished += engine.step().unwrap().finished.len();
        assert!(engine.jobs.iter().filter(|job| job.begun).count() <= 1);
    }
    assert_eq!(finished, 3);
}

#[test]
fn a_cancelled_job_computes_no_more_and_disturbs_no_other() {
    let mut shared = engine("decider", 16);
    shared.submit(0, tree(&line(0, 300)));
    shared.submit(1, tree(&line(5, 40)));
    let mut tokens = shared.step().unwrap().tokens + shared.step().unwrap().tokens;
    shared.cancel(0);
    let mut finished = Vec::new();
    while !shared.is_idle() {
        let step = shared.step().unwrap();
        tokens += step.tokens;
        finished.extend(step.finished);
    }
    assert_eq!(tokens, 16 + 40);
    assert_eq!(finished, [(1, run_one(engine("decider", 16), &line(5, 40)))]);
}
