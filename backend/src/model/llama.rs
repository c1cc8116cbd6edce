//! Llama, and the architectures that differ from it in one thing. The defaults are those of transformers' classes.

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::blueprint::{AttentionSpec, Blueprint, KeySource, LayerSpec, MixerSpec, NormKind, NormPlace};
use super::config::{Config, NamedActivation, Size, Switch, full_attention_layers};
use super::rotary::Rope;
use crate::ops::{Activation, AttentionShape};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Variant {
    Llama,
    /// It may have a sliding window.
    Mistral,
    /// Some layers do not rotate their queries and keys.
    SmolLm3,
    /// Queries, keys and values have biases.
    Qwen2,
    /// Each query and key goes through a norm.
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
    pub hidden_act: Option<NamedActivation>,
}

/// The settings of one attention layer.
#[derive(Clone, Copy, Deserialize)]
pub struct Heads {
    pub num_attention_heads: Size,
    pub num_key_value_heads: Option<Size>,
    pub head_dim: Option<Size>,
}

#[derive(Deserialize)]
struct Settings {
    #[serde(default)]
    use_sliding_window: Switch,
}

#[derive(Deserialize)]
struct MistralSettings {
    sliding_window: Option<Size>,
    layer_types: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct SmolLm3Settings {
    /// Despite its name, it has 1 for a layer that rotates.
    no_rope_layers: Option<Vec<u8>>,
    no_rope_layer_interval: Option<Size>,
}

pub fn blueprint(config: &Config, variant: Variant) -> Result<Blueprint> {
    let settings: Settings = config.parse()?;
    settings.use_sliding_window.refuse("use_sliding_window", "use a checkpoint with full attention")?;
    let decoder: Decoder = config.parse()?;
    let heads: Heads = config.parse()?;
    let default_head_size =
        if variant == Variant::Qwen3 { 128 } else { decoder.hidden_size.0 / heads.num_attention_heads.0 };
    let attention = AttentionSpec {
        has_biases: variant == Variant::Qwen2,
        normalizes_queries_and_keys: variant == Variant::Qwen3,
        ..heads.attention(default_head_size)
    };
    let mut attentions = vec![attention; decoder.num_hidden_layers.0];
    let mut rope = Rope::of_model(config)?;
    let mut base = decoder.without_layers(variant.name());
    if variant == Variant::Mistral {
        add_windows(config, &mut attentions)?;
    }
    if variant == Variant::SmolLm3 {
        remove_rotations(config, &mut attentions)?;
        rope = rope.with_default_theta(2e6);
        base.tied = decoder.tie_word_embeddings.unwrap_or(true);
    }
    let layer = |attention| LayerSpec {
        mixer: MixerSpec::Attention(attention),
        intermediate: decoder.intermediate_size.0,
    };
    Ok(Blueprint {
        rotaries: vec![rope.rates(attention.shape.head_size, 1.0)?],
        layers: attentions.into_iter().map(layer).collect(),
        ..base
    })
}

/// Every layer slides, unless `layer_types` says which do, as it does for Ministral.
fn add_windows(config: &Config, attentions: &mut [AttentionSpec]) -> Result<()> {
    let MistralSettings { sliding_window, layer_types } = config.parse()?;
    if config.is_null("sliding_window") {
        return Ok(());
    }
    let are_full =
        full_attention_layers(layer_types.as_deref(), attentions.len(), "sliding_attention", usize::MAX)?;
    for (attention, _) in attentions.iter_mut().zip(are_full).filter(|(_, is_full)| !is_full) {
        attention.shape.window = Some(Size::or(sliding_window, 4096));
    }
    Ok(())
}

fn remove_rotations(config: &Config, attentions: &mut [AttentionSpec]) -> Result<()> {
    let SmolLm3Settings { no_rope_layers, no_rope_layer_interval } = config.parse()?;
    let count = attentions.len();
    let interval = Size::or(no_rope_layer_interval, 4);
    let rotates = no_rope_layers
        .unwrap_or_else(|| (1..=count).map(|number| u8::from(number % interval != 0)).collect());
    ensure!(rotates.len() >= count, "`no_rope_layers` has {} entries for {count} layers", rotates.len());
    for (attention, _) in attentions.iter_mut().zip(rotates).filter(|&(_, rotates)| rotates == 0) {
        attention.rotary = None;
    }
    Ok(())
}

impl Variant {
    fn name(self) -> &'static str {
        match self {
            Self::Llama => "llama",
            Self::Mistral => "mistral",
            Self::SmolLm3 => "smollm3",
            Self::Qwen2 => "qwen2",
            Self::Qwen3 => "qwen3",
        }
    }
}

impl Decoder {
    /// Llama's blueprint. Other architectures say how they differ from it.
    pub fn without_layers(&self, architecture: &'static str) -> Blueprint {
        Blueprint {
            architecture,
            is_causal: true,
            layers_name: "layers",
            aliases: &[],
            vocabulary: self.vocab_size.0,
            hidden: self.hidden_size.0,
            context: self.max_position_embeddings.0,
            tied: self.tie_word_embeddings.unwrap_or(false),
            embedding_scale: 1.0,
            softcap: self.final_logit_softcapping,
            epsilon: self.rms_norm_eps.unwrap_or(1e-6),
            norm_offset: 0.0,
            norm_kind: NormKind::Rms,
            norm_place: NormPlace::Before,
            normalizes_embedding: false,
            learned_positions: None,
            is_biased_throughout: false,
            is_gated: true,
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
            rotary: Some(0),
            has_biases: false,
            normalizes_queries_and_keys: false,
            normalizes_values: false,
            gated: false,
            key_source: KeySource::Own,
        }
    }
}
