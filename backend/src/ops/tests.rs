//! Each tuned op against its plain form, on ragged trees and sizes that fill no vector evenly.

use std::collections::HashMap;

use candle_core::DType;
use gavel_kernels::InstructionSet;
use gavel_protocol::link::Precision;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::noise::Noise;
use super::*;
use crate::folder::Folder;
use crate::weights::Weights;

/// Pieces resume before this position.
const PAST: usize = 120;

impl Noise {
    /// Columns from the middle of a wider matrix, as the models pass them.
    fn columns(&mut self, height: usize, width: usize) -> Tensor {
        self.tensor(&[height, width + 5]).narrow(1, 2, width).unwrap()
    }

    fn for_resuming(&mut self, pass: &Pass, shape: &[usize]) -> Vec<Option<Tensor>> {
        pass.pieces().iter().map(|piece| piece.resumes().then(|| self.tensor(shape))).collect()
    }
}

#[track_caller]
fn assert_close(tuned: &Tensor, plain: &Tensor) {
    assert_eq!(tuned.dims(), plain.dims());
    let [tuned, plain] = [tuned, plain].map(|tensor| tensor.flatten_all().unwrap().to_vec1::<f32>().unwrap());
    let scale = plain.iter().fold(1.0f32, |largest, x| largest.max(x.abs()));
    for (at, (tuned, plain)) in tuned.iter().zip(&plain).enumerate() {
        assert!((tuned - plain).abs() <= 2e-5 * scale, "{tuned} is not {plain}, at {at}");
    }
}

#[track_caller]
fn check(op: impl Fn(&dyn Ops) -> Result<Tensor>) {
    let plain = op(&Plain::on_cpu()).unwrap();
    for set in InstructionSet::available() {
        assert_close(&op(&cpu::Cpu::with(set, Precision::Full)).unwrap(), &plain);
    }
}

/// Pieces in depth-first order: each hangs from the previous one's lineage, or starts afresh or from a past.
pub fn ragged_pass() -> impl Strategy<Value = Pass> {
    let piece =
        (prop_oneof![1..4usize, 1..70usize], 0..4usize, prop_oneof![Just(0), 1..PAST], any::<[bool; 3]>());
    prop::collection::vec(piece, 1..7).prop_map(|pieces| {
        let mut pass = Pass::default();
        for (length, climb, past, [new_job, bidirectional, resumed_later]) in pieces {
            let previous = pass.pieces().len().checked_sub(1);
            let parent = previous.and_then(|previous| pass.lineage(previous).nth(climb));
            let job = pass.pieces().last().map_or(0, |last| last.job + usize::from(new_job));
            let origin = parent.map_or(Origin::Root { job, position: past }, Origin::After);
            let piece = pass.push(origin, vec![0; length], bidirectional);
            if resumed_later {
                pass.keep(piece, Later::Resume);
            }
        }
        pass
    })
}

proptest! {
    #![proptest_config(Config { cases: 64, rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..Config::default() })]

    #[test]
    fn products_and_gathered_rows_equal_the_plain_form(
        seed: u64,
        stack in prop::collection::vec((1..70usize, prop::sample::select(&[DType::BF16, DType::F16, DType::F32])), 1..4),
        height in prop_oneof![1..30usize, 260..280usize],
        width in prop_oneof![1..40usize, 250..530usize],
    ) {
        let mut noise = Noise(seed);
        let folder = tempfile::tempdir().unwrap();
        let tensors = stack.iter().enumerate().map(|(index, &(rows, dtype))| {
            (index.to_string(), noise.tensor(&[rows, width]).to_dtype(dtype).unwrap())
        });
        candle_core::safetensors::save(&tensors.collect::<HashMap<_, _>>(), folder.path().join("w")).unwrap();
        let weights = Weights::open(&Folder::new(folder.path()), &["w".into()], &Default::default()).unwrap();
        let stored = stack.iter().enumerate().map(|(index, &(rows, _))| weights.get(&index.to_string(), &[rows, width]));
        let stored: Vec<_> = stored.map(anyhow::Result::unwrap).collect();
        let x = noise.columns(height, width);
        check(|ops| ops.linear(&x, &ops.matrix(&stored)?));
        let outputs = stored.iter().map(Stored::height).sum();
        let residual = noise.columns(height, outputs);
        check(|ops| ops.add_linear(residual.clone(), &x, &ops.matrix(&stored)?));
        let bias = noise.tensor(&[outputs]);
        for then in [Then::Keep, Then::Activate(Activation::ExactGelu), Then::AddTo(&residual)] {
            check(|ops| ops.affine(&x, &ops.matrix(&stored)?, &bias, then));
        }
        let halves = stored.iter().map(Stored::height).min().unwrap();
        let [gate, value] = [&stored[0], &stored[stored.len() - 1]].map(|half| half.rows(0..halves));
        let activation = Activation::ALL[seed as usize % Activation::ALL.len()];
        check(|ops| ops.gated_linear(&x, &ops.gated_matrix(&gate, &value)?, activation));
        let rows: Vec<_> = (0..outputs as u32).rev().collect();
        check(|ops| ops.rows(&ops.matrix(&stored)?, &rows));
    }

    #[test]
    fn sums_and_gates_equal_the_plain_form(seed: u64, height in 1..200usize, width in 1..200usize) {
        let mut noise = Noise(seed);
        let left = (noise.columns(height, width) * 60.0).unwrap();
        let right = noise.columns(height, width);
        check(|ops| ops.add(&left, &right, 0.7));
        for activation in Activation::ALL {
            check(|ops| ops.gate(&left, &right, activation));
            check(|ops| ops.gate(&right, &right, activation));
            check(|ops| ops.activate(&left, activation));
        }
        check(|ops| ops.sum_rows(&right, &[0..height, height / 2..height, 0..1]));
    }

    #[test]
    fn norms_and_rotations_equal_the_plain_form(
        seed: u64, height in 1..40usize, heads in 1..4usize, pairs in 1..20usize, unturned in 0..30usize,
    ) {
        let mut noise = Noise(seed);
        let size = 2 * pairs + unturned;
        let x = noise.columns(height, heads * size);
        let norm = Norm::rms(noise.tensor(&[size]), 0.1);
        let angles = Angles { cos: noise.tensor(&[height, pairs]), sin: noise.tensor(&[height, pairs]) };
        for (norm, angles) in [(Some(&norm), None), (None, Some(&angles)), (Some(&norm), Some(&angles))] {
            check(|ops| ops.heads(&x, size, norm, angles));
        }
        let layer_norm = Norm { bias: Some(noise.tensor(&[size])), centered: true, ..norm.clone() };
        check(|ops| ops.heads(&x, size, Some(&layer_norm), None));
        let gate = noise.columns(height, heads * size);
        check(|ops| ops.gated_norm(&x, &norm, &gate));
    }

    #[test]
    fn attention_equals_the_plain_form(
        seed: u64, pass in ragged_pass(), kv_heads in 1..3usize, group in 1..4usize, head_size in 1..40usize,
        window in prop::option::of(1..100usize),
    ) {
        let mut noise = Noise(seed);
        let height = pass.tokens().len();
        let shape = AttentionShape { heads: kv_heads * group, kv_heads, head_size, scale: 0.4, window };
        let queries = noise.columns(height, shape.heads * head_size);
        let mut keys_and_values = |height| KeysAndValues {
            keys: noise.columns(height, kv_heads * head_size),
            values: noise.columns(height, kv_heads * head_size),
        };
        let past = pass.pieces().iter().map(|piece| {
            piece.resumes().then(|| keys_and_values(piece.position.min(window.unwrap_or(PAST))))
        });
        let history = History { past: past.collect(), present: keys_and_values(height) };
        for span in [0..height, height / 3..height - height / 4] {
            check(|ops| ops.prepare(Rc::new(pass.clone()))?.attention(&shape, &queries, &history, span.clone()));
        }
    }

    #[test]
    fn convolution_equals_the_plain_form(
        seed: u64, pass in ragged_pass(), kernel in 2..6usize, key_heads in 1..3usize, key_size in 1..24usize,
        value_size in 1..40usize,
    ) {
        let mut noise = Noise(seed);
        let shape = DeltaShape { key_heads, value_heads: 2 * key_heads, key_size, value_size };
        let width = shape.widths().iter().sum();
        let x = noise.columns(pass.tokens().len(), width);
        let taps = noise.tensor(&[kernel, width]);
        let before = noise.for_resuming(&pass, &[kernel - 1, width]);
        check(|ops| ops.prepare(Rc::new(pass.clone()))?.convolve(&shape, &x, &taps, &before));
    }

    #[test]
    fn the_delta_rule_equals_the_plain_form(
        seed: u64, pass in ragged_pass(), key_heads in 1..3usize, group in 1..3usize, key_size in 1..24usize,
        value_size in 1..40usize,
    ) {
        let mut noise = Noise(seed);
        let height = pass.tokens().len();
        let value_heads = key_heads * group;
        let shape = DeltaShape { key_heads, value_heads, key_size, value_size };
        let rate = (noise.tensor(&[value_heads]) - 2.0).unwrap().exp().unwrap();
        let rule = DeltaRule { shape, rate, bias: noise.tensor(&[value_heads]) };
        let inputs = DeltaInputs {
            queries: noise.columns(height, key_heads * key_size),
            // No longer than a unit vector, or the state would grow without bound.
            keys: (noise.columns(height, key_heads * key_size) / (2.0 * (key_size as f64).sqrt())).unwrap(),
            values: noise.columns(height, value_heads * value_size),
            a: noise.columns(height, value_heads),
            b: noise.columns(height, value_heads),
        };
        let before = noise.for_resuming(&pass, &[value_heads, key_size, value_size]);
        let run = |ops: &dyn Ops| ops.prepare(Rc::new(pass.clone()))?.delta_rule(&rule, &inputs, &before);
        let (plain, plain_states) = run(&Plain::on_cpu()).unwrap();
        for set in InstructionSet::available() {
            let (tuned, tuned_states) = run(&cpu::Cpu::with(set, Precision::Full)).unwrap();
            assert_close(&tuned, &plain);
            for (tuned, plain) in tuned_states.iter().zip(&plain_states) {
                prop_assert_eq!(tuned.is_some(), plain.is_some());
                if let (Some(tuned), Some(plain)) = (tuned, plain) {
                    assert_close(tuned, plain);
                }
            }
        }
    }
}
