//! Refuses every `quantization_config` but the two published forms of FP8.
//!
//! Which tensors are quantised, and with what scales, is read from the tensors themselves. Settings for activations
//! are passed over, since those are never rounded to 8 bits.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use gavel_kernels::fp8::BLOCK;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::config::Config;

#[derive(Deserialize)]
struct Section {
    quantization_config: Option<Value>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Settings {
    quant_method: String,
    weight_block_size: Option<[usize; 2]>,
    // The rest belong to `compressed-tensors`.
    config_groups: BTreeMap<String, Group>,
    transform_config: Map<String, Value>,
}

#[derive(Deserialize)]
struct Group {
    weights: Option<Scheme>,
}

#[derive(Deserialize)]
struct Scheme {
    r#type: String,
    num_bits: usize,
    strategy: String,
    symmetric: Option<bool>,
    block_structure: Option<[usize; 2]>,
}

pub fn check(config: &Config) -> Result<()> {
    let Section { quantization_config } = config.parse()?;
    let Some(section) = quantization_config.filter(|section| *section != false && *section != 0) else {
        return Ok(());
    };
    let checked =
        Config::deserialize(section).map_err(Into::into).and_then(|section| check_settings(section.parse()?));
    checked.context("this `quantization_config` is not supported; use a bf16, f16, f32 or FP8 checkpoint")
}

fn check_settings(settings: Settings) -> Result<()> {
    match settings.quant_method.as_str() {
        "fp8" => check_block("weight_block_size", settings.weight_block_size),
        "compressed-tensors" => {
            ensure!(settings.transform_config.is_empty(), "it has a `transform_config`");
            settings.config_groups.values().flat_map(|group| &group.weights).try_for_each(check_scheme)
        }
        other => bail!("its `quant_method` is `{other}`"),
    }
}

fn check_scheme(scheme: &Scheme) -> Result<()> {
    let Scheme { r#type, num_bits, strategy, symmetric, block_structure } = scheme;
    ensure!(r#type == "float" && *num_bits == 8, "its weights are {num_bits}-bit, of the `type` `{type}`");
    ensure!(["tensor", "channel", "block"].contains(&strategy.as_str()), "its `strategy` is `{strategy}`");
    ensure!(*symmetric != Some(false), "its weights are not `symmetric`");
    check_block("block_structure", *block_structure)
}

fn check_block(name: &str, block: Option<[usize; 2]>) -> Result<()> {
    match block {
        None | Some([BLOCK, BLOCK]) => Ok(()),
        Some([rows, columns]) => bail!("its `{name}` is {rows} by {columns}, not {BLOCK} by {BLOCK}"),
    }
}
