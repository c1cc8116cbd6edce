//! Dense Qwen3.5: Gated DeltaNet layers, with gated attention in every fourth.
//!
//! The defaults are those of transformers' `Qwen3_5TextConfig`.

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::blueprint::{AttentionSpec, Blueprint, LayerSpec, MixerSpec};
use super::config::{Config, Size, full_attention_layers};
use super::llama::{Decoder, Heads};
use super::rotary::Rope;
use crate::ops::{Activation, DeltaShape};

#[derive(Deserialize)]
struct Settings {
    layer_types: Option<Vec<String>>,
    full_attention_interval: Option<Size>,
    linear_num_key_heads: Option<Size>,
    linear_num_value_heads: Option<Size>,
    linear_key_head_dim: Option<Size>,
    linear_value_head_dim: Option<Size>,
    linear_conv_kernel_dim: Option<Size>,
}

pub fn blueprint(config: &Config) -> Result<Blueprint> {
    let decoder: Decoder = config.parse()?;
    let heads: Heads = config.parse()?;
    let settings: Settings = config.parse()?;
    let base = decoder.without_layers("qwen3_5");
    ensure!(base.activation == Activation::Silu, "`hidden_act` must be `silu` in a qwen3_5 model");

    let attention = AttentionSpec { normalizes_queries_and_keys: true, gated: true, ..heads.attention(256) };
    let delta_net = MixerSpec::DeltaNet {
        shape: DeltaShape {
            key_heads: Size::or(settings.linear_num_key_heads, 16),
            value_heads: Size::or(settings.linear_num_value_heads, 32),
            key_size: Size::or(settings.linear_key_head_dim, 128),
            value_size: Size::or(settings.linear_value_head_dim, 128),
        },
        kernel: Size::or(settings.linear_conv_kernel_dim, 4),
    };
    let has_attention = full_attention_layers(
        settings.layer_types.as_deref(),
        decoder.num_hidden_layers.0,
        "linear_attention",
        Size::or(settings.full_attention_interval, 4),
    )?;
    let layer = |has_attention| LayerSpec {
        mixer: if has_attention { MixerSpec::Attention(attention) } else { delta_net },
        intermediate: decoder.intermediate_size.0,
    };
    Ok(Blueprint {
        // `Qwen3_5RMSNorm` multiplies by one more than its stored weight.
        norm_offset: 1.0,
        rotaries: vec![Rope::of_model(config)?.rates(attention.shape.head_size, 0.25)?],
        layers: has_attention.into_iter().map(layer).collect(),
        ..base
    })
}
