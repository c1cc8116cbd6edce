//! Rotary position angles, in f32 as transformers computes them.

use std::f32::consts::TAU;

use anyhow::{Context, bail};
use candle_core::{Device, Result, Tensor};
use serde::Deserialize;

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

/// One kind of layer's rotary settings.
#[derive(Debug, Default, Deserialize)]
pub struct Rope {
    rope_theta: Option<f32>,
    partial_rotary_factor: Option<f64>,
    rope_type: Option<String>,
    /// The older name of `rope_type`.
    r#type: Option<String>,
    factor: Option<f32>,
    low_freq_factor: Option<f32>,
    high_freq_factor: Option<f32>,
    original_max_position_embeddings: Option<f32>,
}

impl Rope {
    /// A model's settings, in the current spelling or the older one.
    pub fn of_model(config: &Config) -> anyhow::Result<Self> {
        #[derive(Deserialize)]
        struct Sections {
            rope_scaling: Option<Config>,
            rope_parameters: Option<Config>,
        }
        let Sections { rope_scaling, rope_parameters } = config.parse()?;
        config.overlaid(&rope_scaling.or(rope_parameters).unwrap_or_default()).parse()
    }

    pub fn with_default_theta(self, theta: f32) -> Self {
        Self { rope_theta: self.rope_theta.or(Some(theta)), ..self }
    }

    /// Only this share of a head turns, at the rates that it would have if all of it did.
    pub fn proportional(share: f64, theta: f32) -> Self {
        let rope_type = Some("proportional".into());
        Self { rope_type, partial_rotary_factor: Some(share), rope_theta: Some(theta), ..Self::default() }
    }

    /// Radians a position for each pair of a head's columns, as transformers' `ROPE_INIT_FUNCTIONS` give them.
    ///
    /// Multimodal sections are ignored: for text their three positions are equal.
    pub fn rates(&self, head_size: usize, default_share: f64) -> anyhow::Result<Vec<f32>> {
        let base = self.rope_theta.unwrap_or(10_000.0);
        let turning = (head_size as f64 * self.partial_rotary_factor.unwrap_or(default_share)) as usize;
        let spread_over = |columns: usize| {
            (0..columns / 2).map(move |pair| base.powf((2 * pair) as f32 / columns as f32).recip())
        };
        let factor = self.factor.unwrap_or(1.0);
        Ok(match self.rope_type.as_deref().or(self.r#type.as_deref()).unwrap_or("default") {
            "default" => spread_over(turning).collect(),
            "linear" => spread_over(turning).map(|rate| rate / factor).collect(),
            "proportional" => {
                let rates = spread_over(head_size).enumerate();
                rates.map(|(pair, rate)| if pair < turning / 2 { rate / factor } else { 0.0 }).collect()
            }
            // This follows `_compute_llama3_parameters`.
            "llama3" => {
                let low = self.low_freq_factor.context("`low_freq_factor` is missing")?;
                let high = self.high_freq_factor.context("`high_freq_factor` is missing")?;
                let trained = self
                    .original_max_position_embeddings
                    .context("`original_max_position_embeddings` is missing")?;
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
}
