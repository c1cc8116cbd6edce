//! Rotary position angles, in f32 as transformers computes them.

use std::f32::consts::TAU;

use anyhow::bail;
use candle_core::{Device, Result, Tensor};

use super::config::Config;
use crate::ops::Angles;

pub struct Rotary(Tensor);

impl Rotary {
    pub fn new(rates: &[f32], device: &Device) -> Result<Self> {
        Ok(Self(Tensor::new(rates, device)?.unsqueeze(0)?))
    }

    pub fn angles(&self, positions: &Tensor) -> Result<Angles> {
        let angles = positions.unsqueeze(1)?.broadcast_mul(&self.0)?;
        Ok(Angles { cos: angles.cos()?, sin: angles.sin()? })
    }
}

/// A model's rotary settings, in the current spelling or the older one.
pub fn settings(config: &Config) -> anyhow::Result<Config> {
    let section = config.section("rope_scaling")?.or(config.section("rope_parameters")?);
    Ok(config.overlaid(&section.unwrap_or_default()))
}

/// Radians a position for each pair of a head's columns.
///
/// Multimodal sections are ignored: for text their three positions are equal.
pub fn rates(settings: &Config, head_size: usize, default_share: f64) -> anyhow::Result<Vec<f32>> {
    let base: f32 = settings.or("rope_theta", 10_000.0)?;
    let turning = (head_size as f64 * settings.or("partial_rotary_factor", default_share)?) as usize;
    let spread_over = |columns: usize| {
        (0..columns / 2).map(move |pair| base.powf((2 * pair) as f32 / columns as f32).recip())
    };
    let kind: String = settings.or("rope_type", settings.or("type", "default".into())?)?;
    let factor: f32 = settings.or("factor", 1.0)?;
    Ok(match kind.as_str() {
        "default" => spread_over(turning).collect(),
        "linear" => spread_over(turning).map(|rate| rate / factor).collect(),
        "proportional" => {
            let rates = spread_over(head_size).enumerate();
            rates.map(|(pair, rate)| if pair < turning / 2 { rate / factor } else { 0.0 }).collect()
        }
        "llama3" => {
            let (low, high): (f32, f32) =
                (settings.get("low_freq_factor")?, settings.get("high_freq_factor")?);
            let trained: f32 = settings.get("original_max_position_embeddings")?;
            let blend = |rate: f32| {
                let kept = ((trained / (TAU / rate) - low) / (high - low)).clamp(0.0, 1.0);
                (1.0 - kept) * rate / factor + kept * rate
            };
            spread_over(turning).map(blend).collect()
        }
        other => {
            bail!("the rotary scaling `{other}` is not supported; remove it to serve the native context")
        }
    })
}
