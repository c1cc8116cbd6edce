//! A LoRA adapter in PEFT's format, which is added to its base's weights as they are read.
//!
//! The sums stay in f32. Rounding them to the base's type would lose much of what the adapter has learned.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype;
use serde_json::{Map, Value};

use super::Weights;
use super::raw::Raw;
use crate::folder::Folder;

pub const ADAPTER_CONFIG: &str = "adapter_config.json";
pub const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";

/// Settings under which an adapter is more than one scale times a product of two matrices.
const UNSUPPORTED: [&str; 11] = [
    "use_dora",
    "use_rslora",
    "rank_pattern",
    "alpha_pattern",
    "modules_to_save",
    "trainable_token_indices",
    "lora_bias",
    "fan_in_fan_out",
    "layer_replication",
    "target_parameters",
    "alora_invocation_tokens",
];

/// What the adapter adds to one matrix: `scale · up · down`.
#[derive(Debug)]
pub struct Update {
    down: Raw,
    up: Raw,
    scale: f32,
}

struct Settings {
    rank: usize,
    scale: f32,
}

/// Refuses the adapter in `folder` for any fault that its settings show.
pub fn check_adapter(folder: &Folder) -> Result<()> {
    Settings::read(folder).map(drop)
}

impl Settings {
    fn read(folder: &Folder) -> Result<Self> {
        Self::of(&folder.json(ADAPTER_CONFIG)?).context(ADAPTER_CONFIG)
    }

    fn of(settings: &Map<String, Value>) -> Result<Self> {
        const ADVICE: &str = "merge the adapter into its base with PEFT, and serve that";
        for name in UNSUPPORTED {
            ensure!(settings.get(name).is_none_or(is_off), "`{name}` is not supported; {ADVICE}");
        }
        for (name, only) in [("bias", "none"), ("peft_type", "LORA")] {
            ensure!(
                settings.get(name).is_none_or(|value| value == only),
                "`{name}` must be `{only}`; {ADVICE}"
            );
        }
        let rank = settings.get("r").and_then(Value::as_u64).filter(|&rank| rank > 0);
        let rank = rank.context("`r` must be a positive integer")?;
        let alpha =
            settings.get("lora_alpha").and_then(Value::as_f64).context("`lora_alpha` must be a number")?;
        Ok(Self { rank: rank as usize, scale: (alpha / rank as f64) as f32 })
    }
}

fn is_off(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.is_empty(),
        Value::Object(entries) => entries.is_empty(),
        _ => value.is_null() || value == false,
    }
}

impl Weights {
    /// Makes every later read of these weights include the adapter in `folder`.
    pub fn merge_adapter(&mut self, folder: &Folder) -> Result<()> {
        let settings = Settings::read(folder)?;
        let adapter = Self::open(folder, &[ADAPTER_WEIGHTS.into()], &self.progress)?;
        self.merge(&adapter, &settings).context(ADAPTER_WEIGHTS)
    }

    fn merge(&mut self, adapter: &Self, &Settings { rank, scale }: &Settings) -> Result<()> {
        ensure!(!adapter.tensors.is_empty(), "it holds no tensors");
        let mut targets: BTreeMap<_, _> =
            self.tensors.iter_mut().filter_map(|(name, entry)| Some((from_layers(name)?, entry))).collect();
        for name in adapter.names() {
            let Some(module) = name.strip_suffix(".lora_A.weight").or(name.strip_suffix(".lora_B.weight"))
            else {
                bail!("`{name}` is not one of a LoRA's two matrices");
            };
            let weight = format!("{module}.weight");
            let target = from_layers(&weight).and_then(|weight| targets.get_mut(weight));
            let Some(target) = target.filter(|target| target.shape.len() == 2) else {
                bail!("`{name}` adapts a matrix that the base does not have");
            };
            ensure!(target.dtype != Dtype::F8_E4M3, "the base is FP8; use its bf16 release");
            let half = |letter: char, shape: [usize; 2]| {
                let name = format!("{module}.lora_{letter}.weight");
                let entry = adapter.tensors.get(&name).with_context(|| format!("`{name}` is missing"))?;
                let found = &entry.shape;
                ensure!(
                    *found == shape,
                    "`{name}` has the shape {found:?}, but `r` and the base imply {shape:?}"
                );
                ensure!(entry.dtype != Dtype::F8_E4M3, "`{name}` is FP8; use a bf16, f16 or f32 adapter");
                adapter.raw(&name, entry)
            };
            let down = half('A', [rank, target.width()])?;
            let up = half('B', [target.height(), rank])?;
            target.update = Some(Arc::new(Update { down, up, scale }));
        }
        Ok(())
    }
}

/// Gives a tensor's name from `layers.` on. What comes before that depends on the class that saved it.
fn from_layers(name: &str) -> Option<&str> {
    name.find("layers.").map(|start| &name[start..])
}

impl Update {
    /// Adds the update to `values`, which are these rows of the base's matrix.
    pub fn add_to(&self, values: &mut [f32], rows: Range<usize>) -> candle_core::Result<()> {
        let (rank, width) = (self.down.height, self.down.width);
        let down = self.down.floats(0..rank)?;
        let up = self.up.floats(rows)?;
        let mut sums = vec![0.0; width];
        pulp::Arch::new().dispatch(
            #[inline(always)]
            || {
                for (row, factors) in values.chunks_mut(width).zip(up.chunks(rank)) {
                    sums.fill(0.0);
                    for (factor, terms) in factors.iter().zip(down.chunks(width)) {
                        for (sum, term) in sums.iter_mut().zip(terms) {
                            *sum += factor * term;
                        }
                    }
                    for (value, sum) in row.iter_mut().zip(&sums) {
                        *value += sum * self.scale;
                    }
                }
            },
        );
        Ok(())
    }
}
