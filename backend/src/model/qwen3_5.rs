//! Dense Qwen3.5: Gated DeltaNet layers, with gated attention in every fourth.

use anyhow::{Result, ensure};

use super::blueprint::{AttentionPlan, Blueprint, LayerPlan, MixerPlan};
use super::config::Config;
use super::{llama, rotary};
use crate::ops::{Activation, DeltaShape};

pub fn blueprint(config: &Config) -> Result<Blueprint> {
    let frame = llama::frame(config, "qwen3_5")?;
    ensure!(frame.activation == Activation::Silu, "`hidden_act` must be `silu` in a qwen3_5 model");
    let attention =
        AttentionPlan { normalizes_queries_and_keys: true, gated: true, ..llama::attention(config, 256)? };
    let delta_net = MixerPlan::DeltaNet {
        shape: DeltaShape {
            key_heads: config.size_or("linear_num_key_heads", 16)?,
            value_heads: config.size_or("linear_num_value_heads", 32)?,
            key_size: config.size_or("linear_key_head_dim", 128)?,
            value_size: config.size_or("linear_value_head_dim", 128)?,
        },
        kernel: config.size_or("linear_conv_kernel_dim", 4)?,
    };
    let intermediate = config.size("intermediate_size")?;
    let layers =
        config.full_attention_layers("linear_attention", config.size_or("full_attention_interval", 4)?)?;
    let mixers =
        layers.into_iter().map(|full| if full { MixerPlan::Attention(attention) } else { delta_net });
    Ok(Blueprint {
        norm_offset: 1.0,
        rotaries: vec![rotary::rates(&rotary::settings(config)?, attention.shape.head_size, 0.25)?],
        layers: mixers.map(|mixer| LayerPlan { mixer, intermediate }).collect(),
        ..frame
    })
}
