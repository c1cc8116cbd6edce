//! The kernels' source, launched by the code that launches it on a GPU, against the plain ops.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::check::Case;
use super::shim::Shim;
use super::*;
use crate::ops::tests::ragged_pass;
use crate::ops::{DeltaShape, Fault, Origin};

#[track_caller]
fn check((seed, margin, narrow): (u64, usize, DType), run: impl FnOnce(Case) -> Result<()>) {
    if let Err(error) = run(Case { cuda: &shim::ops(narrow), seed, margin }) {
        panic!("{error}");
    }
}

/// A seed, a margin that leaves the inputs whole, aligned or neither, and their type.
fn inputs() -> impl Strategy<Value = (u64, usize, DType)> {
    (any::<u64>(), prop::sample::select(&[0, 8, 3]), prop::sample::select(&[DType::F16, DType::BF16]))
}

/// Jobs that are each a full binary tree of single tokens.
fn forest(jobs: usize, depth: usize) -> Pass {
    let mut pass = Pass::default();
    for job in 0..jobs {
        let mut pending = vec![(Origin::Root { job, position: 0 }, 0)];
        while let Some((origin, level)) = pending.pop() {
            let piece = pass.push(origin, [0], false);
            if level < depth {
                pending.extend([(Origin::After(piece), level + 1); 2]);
            }
        }
    }
    pass
}

#[test]
fn the_check_at_the_start_passes() {
    for narrow in [DType::F16, DType::BF16] {
        shim::ops(narrow).check_kernels().unwrap();
    }
}

#[test]
fn the_check_at_the_start_names_a_wrong_kernel() {
    for broken in ["gather", "dequantize", "add", "gate", "heads", "convolve", "delta_rule", "attention_64"] {
        let cuda = Cuda::new(Shim { broken: Some(broken), ..Shim::new(DType::F16) }, Progress::default());
        let error = cuda.check_kernels().unwrap_err();
        let Some(Fault::Disagrees { kernel, .. }) = Fault::of(&error) else { panic!("{error}") };
        assert_eq!(kernel, broken.trim_end_matches("_64"));
    }
}

#[test]
fn sizes_beyond_the_kernels_are_refused_as_unsupported() {
    let cuda = shim::ops(DType::F16);
    let pass = forest(1, 0);
    let case = Case { cuda: &cuda, seed: 0, margin: 0 };
    let attention = AttentionShape { heads: 1, kv_heads: 1, head_size: 513, scale: 1.0, window: None };
    let delta = DeltaShape { key_heads: 1, value_heads: 1, key_size: 129, value_size: 8 };
    for refusal in [case.attention(&pass, &attention), case.delta_rule(&pass, delta)] {
        assert!(matches!(Fault::of(&refusal.unwrap_err()), Some(Fault::Unsupported(_))));
    }
}

#[test]
fn a_value_beyond_f16_is_kept_for_the_residual_stream_and_elsewhere_is_not_finite() {
    let cuda = shim::ops(DType::F16);
    let x = Tensor::new(&[[300f32]], &Device::Cpu).unwrap().to_dtype(DType::F16).unwrap();
    let value = |y: Result<Tensor>| y.unwrap().to_dtype(DType::F32).unwrap().to_vec2::<f32>().unwrap()[0][0];
    let update = cuda.wide_linear(&x, &Matrix::Dense(x.clone())).unwrap();
    assert_eq!(value(cuda.add(&update, &update, 1.0)), 180_000.0);
    assert_eq!(value(cuda.gate(&x, &x, Activation::Silu)), f32::INFINITY);
}

#[test]
fn many_deep_trees_share_few_slots() {
    let cuda = shim::ops(DType::F16);
    let pass = forest(32, 3);
    let tables = Tables::upload(&cuda, &pass).unwrap();
    assert!(tables.walk_count >= 3 && tables.slot_count <= 3 * tables.walk_count);
    let shape = DeltaShape { key_heads: 1, value_heads: 2, key_size: 8, value_size: 8 };
    Case { cuda: &cuda, seed: 0, margin: 0 }.delta_rule(&pass, shape).unwrap();
}

proptest! {
    #![proptest_config(Config {
        cases: 32, max_shrink_iters: 64, rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..Config::default()
    })]

    #[test]
    fn rowwise_kernels_equal_the_plain_form(
        inputs in inputs(), height in 1..20usize, width in prop_oneof![1..600usize, Just(512)],
    ) {
        check(inputs, |case| case.products(height, width, 11));
        check(inputs, |case| case.dequantization(height, width));
        check(inputs, |case| case.sums_and_gates(height, width));
    }

    #[test]
    fn norms_and_rotations_equal_the_plain_form(
        inputs in inputs(), height in 1..20usize, heads in 1..4usize,
        pairs in prop_oneof![1..20usize, Just(32), Just(264)], unturned in prop_oneof![0..30usize, Just(0), Just(192)],
    ) {
        check(inputs, |case| case.heads(height, heads, 2 * pairs + unturned, pairs));
    }

    #[test]
    fn attention_equals_the_plain_form(
        inputs in inputs(), pass in ragged_pass(), kv_heads in 1..3usize, group in 1..4usize,
        head_size in prop_oneof![1..300usize, prop::sample::select(&[64, 128, 256, 512])],
        window in prop::option::of(1..100usize),
    ) {
        let scale = 2.0 / (head_size as f32).sqrt();
        let shape = AttentionShape { heads: kv_heads * group, kv_heads, head_size, scale, window };
        check(inputs, |case| case.attention(&pass, &shape));
    }

    #[test]
    fn convolution_equals_the_plain_form(
        inputs in inputs(), pass in ragged_pass(), kernel in 2..6usize, key_heads in 1..3usize,
        key_size in prop_oneof![1..128usize, Just(128)], value_size in prop_oneof![1..70usize, Just(64)],
    ) {
        let shape = DeltaShape { key_heads, value_heads: 2 * key_heads, key_size, value_size };
        check(inputs, |case| case.convolution(&pass, kernel, shape));
    }

    #[test]
    fn the_delta_rule_equals_the_plain_form(
        inputs in inputs(), pass in ragged_pass(), key_heads in 1..3usize, group in 1..3usize,
        key_size in prop_oneof![1..128usize, Just(128)], value_size in prop_oneof![1..70usize, Just(64)],
    ) {
        let shape = DeltaShape { key_heads, value_heads: key_heads * group, key_size, value_size };
        check(inputs, |case| case.delta_rule(&pass, shape));
    }
}
