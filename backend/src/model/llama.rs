//! Llama, and dense Qwen3, which is Llama with a norm on each query and key.

use anyhow::Result;
use serde::Deserialize;

use super::blueprint::{AttentionSpec, Blueprint, KeySource, LayerSpec, MixerSpec};
use super::config::{Config, NamedActivation, Size, Switch};
use super::rotary::Rope;
use crate::ops::{Activation, AttentionShape};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Variant {
    Llama,
    Qwen3,
}

/// The settings that every architecture has.
#[derive(Deserialize)]
pub struct Decoder {
    vocab_size: Size,
    hidden_size: Size,
    pub intermediate_size: Size,
    pub num_hidden_layers: Size,
    max_position_embeddings: Size,
    pub tie_word_embeddings: Option<bool>,
    final_logit_softcapping: Option<f32>,
    rms_norm_eps: Option<f32>,
    hidden_act: Option<NamedActivation>,
}

/// The settings of one attention layer.
#[derive(Clone, Copy, Deserialize)]
pub struct Heads {
    num_attention_heads: Size,
    pub num_key_value_heads: Option<Size>,
    pub head_dim: Option<Size>,
}

#[derive(Deserialize)]
struct Settings {
    #[serde(default)]
    use_sliding_window: Switch,
}

pub fn blueprint(config: &Config, variant: Variant) -> Result<Blueprint> {
    let settings: Settings = config.parse()?;
    settings.use_sliding_window.refuse("use_sliding_window", "use a checkpoint with full attention")?;
    let decoder: Decoder = config.parse()?;
    let heads: Heads = config.parse()?;
    let (architecture, default_head_size) = match variant {
        Variant::Llama => ("llama", decoder.hidden_size.0 / heads.num_attention_heads.0),
        Variant::Qwen3 => ("qwen3", 128),
    };
    let attention = AttentionSpec {
        normalizes_queries_and_keys: variant == Variant::Qwen3,
        ..heads.attention(default_head_size)
    };
    let layer =
        LayerSpec { mixer: MixerSpec::Attention(attention), intermediate: decoder.intermediate_size.0 };
    Ok(Blueprint {
        rotaries: vec![Rope::of_model(config)?.rates(attention.shape.head_size, 1.0)?],
        layers: vec![layer; decoder.num_hidden_layers.0],
        ..decoder.without_layers(architecture)
    })
}

impl Decoder {
    /// Llama's blueprint. Other architectures say how they differ from it.
    pub fn without_layers(&self, architecture: &'static str) -> Blueprint {
        Blueprint {
            architecture,
            vocabulary: self.vocab_size.0,
            hidden: self.hidden_size.0,
            context: self.max_position_embeddings.0,
            tied: self.tie_word_embeddings.unwrap_or(false),
            embedding_scale: 1.0,
            softcap: self.final_logit_softcapping,
            epsilon: self.rms_norm_eps.unwrap_or(1e-6),
            norm_offset: 0.0,
            sandwich: false,
            needs_bf16_range: false,
            activation: self.hidden_act.map_or(Activation::Silu, |named| named.0),
            rotaries: Vec::new(),
            layers: Vec::new(),
        }
    }
}

impl Heads {
    pub fn attention(&self, default_head_size: usize) -> AttentionSpec {
        let heads = self.num_attention_heads.0;
        let head_size = Size::or(self.head_dim, default_head_size);
        AttentionSpec {
            shape: AttentionShape {
                heads,
                kv_heads: Size::or(self.num_key_value_heads, heads),
                head_size,
                scale: (head_size as f32).sqrt().recip(),
                window: None,
            },
            rotary: 0,
            normalizes_queries_and_keys: false,
            normalizes_values: false,
            gated: false,
            key_source: KeySource::Own,
        }
    }
}
