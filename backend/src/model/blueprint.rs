//! A model's structure as plain data, known before any weight is downloaded.

use anyhow::{Context, Result, bail, ensure};

use super::config::Config;
use super::{gemma4, llama, qwen3_5};
use crate::folder::Folder;
use crate::ops::{Activation, AttentionShape, DeltaShape};

#[derive(Clone, Debug)]
pub struct Blueprint {
    pub architecture: &'static str,
    pub vocabulary: usize,
    pub hidden: usize,
    pub context: usize,
    pub tied: bool,
    pub embedding_scale: f32,
    pub softcap: Option<f32>,
    pub epsilon: f32,
    /// Added to the stored weight of each norm.
    pub norm_offset: f32,
    /// Each block's output is normalised too, and each layer has a `layer_scalar`.
    pub sandwich: bool,
    pub activation: Activation,
    /// Its activations cannot be trusted to fit in f16.
    pub needs_bf16_range: bool,
    /// Radians a position, for each pair of columns, for each distinct setting.
    pub rotaries: Vec<Vec<f32>>,
    pub layers: Vec<LayerPlan>,
}

#[derive(Clone, Copy, Debug)]
pub struct LayerPlan {
    pub mixer: MixerPlan,
    pub intermediate: usize,
}

#[derive(Clone, Copy, Debug)]
pub enum MixerPlan {
    Attention(AttentionPlan),
    DeltaNet { shape: DeltaShape, kernel: usize },
}

#[derive(Clone, Copy, Debug)]
pub struct AttentionPlan {
    pub shape: AttentionShape,
    pub rotary: usize,
    pub normalizes_queries_and_keys: bool,
    pub normalizes_values: bool,
    /// `q_proj` also gives a sigmoid gate for the output.
    pub gated: bool,
    pub source: Source,
}

/// Where a layer's keys and values come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Own,
    /// `k_proj` gives both.
    KeysAsValues,
    Layer(usize),
}

/// Upper bounds on the memory that running takes, beyond the weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Footprint {
    /// For each position that a job keeps between passes.
    pub past_token_bytes: u64,
    /// For each place that a job will resume from.
    pub state_bytes: u64,
    /// For each token of the pass that is running.
    pub pass_token_bytes: u64,
}

impl Blueprint {
    pub fn read(folder: &Folder) -> Result<Self> {
        Self::from_config(&Config::new(folder.json("config.json")?)?).context("config.json")
    }

    fn from_config(config: &Config) -> Result<Self> {
        config.refuse(&["quantization_config"], "use a bf16, f16 or f32 checkpoint")?;
        config.refuse(&["attention_bias", "mlp_bias"], "use a checkpoint without biases")?;
        let blueprint = match config.get::<String>("model_type")?.as_str() {
            "llama" => llama::blueprint(config, llama::Family::Llama),
            "qwen3" | "qwen3_vl" | "qwen3_vl_text" => llama::blueprint(config, llama::Family::Qwen3),
            "qwen3_5" | "qwen3_5_text" => qwen3_5::blueprint(config),
            "gemma4" | "gemma4_text" => gemma4::blueprint(config),
            other => bail!(
                "the architecture `{other}` is not supported; use a dense llama, qwen3, qwen3_5 or gemma4"
            ),
        }?;
        blueprint.check()?;
        Ok(blueprint)
    }

    fn check(&self) -> Result<()> {
        ensure!(self.softcap.is_none_or(|cap| cap > 0.0), "`final_logit_softcapping` must be positive");
        for layer in &self.layers {
            let (heads, shared_heads) = match layer.mixer {
                MixerPlan::Attention(AttentionPlan { shape, rotary, .. }) => {
                    let pairs = self.rotaries[rotary].len();
                    ensure!(
                        (1..=shape.head_size / 2).contains(&pairs),
                        "`partial_rotary_factor` does not fit a head"
                    );
                    (shape.heads, shape.kv_heads)
                }
                MixerPlan::DeltaNet { shape, kernel } => {
                    ensure!(kernel > 1, "`linear_conv_kernel_dim` must be at least 2");
                    (shape.value_heads, shape.key_heads)
                }
            };
            ensure!(heads % shared_heads == 0, "{heads} heads cannot share {shared_heads} key heads evenly");
        }
        Ok(())
    }

    pub fn footprint(&self) -> Footprint {
        let (mut past, mut state, mut widest) = (0, 0, 0);
        for layer in &self.layers {
            let mixer = match layer.mixer {
                MixerPlan::Attention(AttentionPlan { shape, source, .. }) => {
                    if !matches!(source, Source::Layer(_)) {
                        past += 2 * shape.kv_heads * shape.head_size;
                    }
                    (6 * shape.heads + 6 * shape.kv_heads) * shape.head_size
                }
                MixerPlan::DeltaNet { shape, kernel } => {
                    let (keys, values) =
                        (shape.key_heads * shape.key_size, shape.value_heads * shape.value_size);
                    state += values * shape.key_size + (kernel - 1) * (2 * keys + values);
                    6 * keys + 6 * values
                }
            };
            widest = widest.max(mixer).max(4 * layer.intermediate);
        }
        let bytes = |floats: usize| 4 * floats as u64;
        // Half as much again for the gaps that the allocator leaves between buffers.
        let pass_token_bytes = bytes(widest + 6 * self.hidden) * 3 / 2;
        Footprint { past_token_bytes: bytes(past), state_bytes: bytes(state), pass_token_bytes }
    }
}
