//! Prefill speed as a share of this CPU's measured FMA peak.
//!
//!     cargo bench --bench prefill -- CHECKPOINT_FOLDER [TOKENS] [RUNS] [PRECISION]
//!
//! Only the weight products that are really done count as work: not attention, not the delta rule, and
//! not the part of the last layer that the engine skips.

use std::time::Instant;

use anyhow::{Context, Result};
use gavel_backend::device::{Device, Options};
use gavel_backend::engine::{Engine, Part};
use gavel_backend::family::Family;
use gavel_backend::folder::Folder;
use gavel_backend::memory::{EngineLimits, Footprint};
use gavel_backend::ops::cpu::{chosen_instruction_set, fma_peak};
use gavel_backend::row::Row;
use gavel_backend::tree::TreeBuilder;
use gavel_backend::weights::Weights;
use gavel_protocol::link::{DeviceId, Precision};

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1).filter(|argument| argument != "--bench");
    let folder = Folder::new(arguments.next().context("give a checkpoint's folder")?);
    let tokens: usize = arguments.next().map_or(Ok(512), |text| text.parse())?;
    let runs: usize = arguments.next().map_or(Ok(5), |text| text.parse())?;

    let precision = arguments
        .next()
        .map_or(Some(Precision::Full), |name| Precision::ALL.into_iter().find(|known| known.name() == name));
    let precision = precision.context("the precision is full, int16, int8 or fp8")?;

    let options = Options { id: Some(DeviceId::Cpu), precisions: vec![precision], ..Options::default() };
    let device = Device::open(&options, &Default::default())?;
    let set = chosen_instruction_set()?;
    let family = Family::read_folder(folder, &Default::default())?.at_precision(precision);
    let Family { blueprint, weights, .. } = &family;
    let started = Instant::now();
    let part =
        Part::load(device.ops_for(blueprint, precision), &family, Footprint::of(&family, &device.profile))?;
    println!("{}; weights loaded in {:.2} s", device.name, started.elapsed().as_secs_f64());
    let mut engine = Engine::new(vec![part], EngineLimits::unbounded(device.profile.pass_tokens));

    let mut speeds = Vec::new();
    let mut peaks = Vec::new();
    for _ in 0..runs.max(1) {
        let mut tree = TreeBuilder::default();
        let prompt = (0..tokens).map(|index| (index * 7919 % blueprint.vocabulary) as u32);
        tree.insert(Row::read_at_end(Default::default(), prompt.collect(), vec![0, 1]));
        engine.submit((), vec![tree.finish()]);
        let mut seconds = 0.0;
        while !engine.is_idle() {
            // On a shared machine the peak itself moves, so it is sampled before every pass.
            peaks.push(fma_peak(set));
            let started = Instant::now();
            engine.step()?;
            seconds += started.elapsed().as_secs_f64();
        }
        speeds.push(tokens as f64 / seconds);
    }
    let speed = median(&mut speeds);
    let rate = speed * operations_per_token(weights, blueprint.layers.len());
    println!("{tokens} tokens: {speed:.1} tokens/s (median of {}), {:.1} GFLOP/s", speeds.len(), rate / 1e9);
    for (name, peak) in [("median", median(&mut peaks)), ("best", peaks[peaks.len() - 1])] {
        println!("{:.1}% of the {name} FMA peak, {:.1} GFLOP/s", 100.0 * rate / peak, peak / 1e9);
    }
    Ok(())
}

fn median(values: &mut [f64]) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn operations_per_token(weights: &Weights, layers: usize) -> f64 {
    let last_layer = format!("layers.{}.", layers - 1);
    let skipped = |name: &str| {
        name.contains(&last_layer) && ["mlp", "o_proj", "out_proj"].iter().any(|part| name.contains(part))
    };
    let used = weights.sizes().filter(|(name, size)| {
        size.width > 1 && name.contains("layers.") && !name.contains("conv1d") && !skipped(name)
    });
    used.map(|(_, size)| 2.0 * (size.height * size.width) as f64).sum()
}
