//! The engine on the CUDA kernels, through the shim. Its products do not depend on their heights, as cuBLAS's may.

use serde_json::json;

use super::fp8::{Tensors, changed, read};
use super::*;
use crate::ops::cuda::Cuda;
use crate::ops::cuda::shim::Shim;

#[test]
fn the_kernels_give_the_logits_of_the_cpu_to_within_their_rounding() {
    let fork = |(at, first): (usize, u32)| {
        read_at_end((7..47).take(at).chain(first..first + 5).collect(), vec![3, 250, 17])
    };
    let rows = [(40, 100), (40, 200), (12, 120), (2, 90)].map(fork).to_vec();
    let jobs =
        [in_blocks(rows[2..].to_vec(), 4), rows, line(40, 5), line(3, 150), in_blocks(line(9, 50), 45)];
    for name in CHECKPOINTS {
        let (on_shim, tolerance) = shim(name, 20);
        let in_pieces = run(on_shim, &jobs);
        assert_close(&in_pieces.concat(), &run(engine(name, 4096), &jobs).concat(), tolerance, name);
    }
}

/// Decider-2B's 24 layers, each a copy of the tiny checkpoint's first of that kind.
fn with_deciders_layers() -> tempfile::TempDir {
    let has_attention = |layer: usize| layer % 4 == 3;
    let folder = changed("decider", |tensors| {
        let (layers, others): (Tensors, Tensors) =
            tensors.drain().partition(|(name, _)| name.contains("layers."));
        *tensors = others;
        for layer in 0..24 {
            let model = if has_attention(layer) { "layers.3." } else { "layers.0." };
            for (name, tensor) in layers.iter().filter(|(name, _)| name.contains(model)) {
                tensors.insert(name.replace(model, &format!("layers.{layer}.")), tensor.clone());
            }
        }
    });
    let mut config: serde_json::Value = fixture("decider").json("config.json").unwrap();
    config["num_hidden_layers"] = json!(24);
    config["layer_types"] = json!(null);
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    folder
}

#[test]
fn a_pass_through_deciders_layers_takes_at_most_260_launches() {
    // The shim does not see candle's own kernels: three for the angles, two to pick the reads, four in the head.
    const CANDLES: usize = 9;
    let gpu = Shim::new(DType::F16);
    let launches = gpu.launches.clone();
    let engine = engine_with(Cuda::new(gpu, Default::default()), &read(&with_deciders_layers()), 4096);
    let state: Arc<[u32]> = (0..12).collect();
    run_one(engine, &[20, 30, 40].map(|token| Row::read_at_end(state.clone(), vec![token; 4], vec![1, 2])));
    assert_eq!(launches.get() + CANDLES, 258);
}

proptest! {
    #![proptest_config(Config { cases: 6, max_shrink_iters: 16, rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_tree_gives_the_bits_of_its_rows_run_alone(rows in job()) {
        let alone: Vec<_> = rows.iter().map(|row| vec![row.clone()]).collect();
        for name in VARIED {
            prop_assert_eq!(run_one(shim(name, 4096).0, &rows), run(shim(name, 4096).0, &alone).concat(), "{}", name);
        }
    }

    #[test]
    fn pieces_give_the_bits_of_the_whole(rows in job(), pass in 5..60usize) {
        for name in VARIED {
            prop_assert_eq!(run_one(shim(name, pass).0, &rows), run_one(shim(name, 4096).0, &rows), "{}", name);
        }
    }

    #[test]
    fn neighbours_in_a_pass_change_no_bit(jobs in prop::collection::vec(job(), 2..4), pass in 60..400usize) {
        for name in VARIED {
            let alone: Vec<_> = jobs.iter().map(|rows| run_one(shim(name, 4096).0, rows)).collect();
            let (mut together, _) = shim(name, pass);
            for (number, rows) in jobs.iter().enumerate() {
                together.submit(number, vec![tree(rows)]);
            }
            prop_assert_eq!(drain(&mut together).0, alone, "{}", name);
        }
    }
}
