//! Llama, and dense Qwen3, which is Llama with a norm on each query and key.

use anyhow::Result;

use super::blueprint::{AttentionPlan, Blueprint, LayerPlan, MixerPlan, Source};
use super::config::Config;
use super::rotary;
use crate::ops::{Activation, AttentionShape};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    Llama,
    Qwen3,
}

pub fn blueprint(config: &Config, family: Family) -> Result<Blueprint> {
    config.refuse(&["use_sliding_window"], "use a checkpoint with full attention")?;
    let (architecture, head_size) = match family {
        Family::Llama => ("llama", config.size("hidden_size")? / config.size("num_attention_heads")?),
        Family::Qwen3 => ("qwen3", 128),
    };
    let attention = AttentionPlan {
        normalizes_queries_and_keys: family == Family::Qwen3,
        ..attention(config, head_size)?
    };
    let layer =
        LayerPlan { mixer: MixerPlan::Attention(attention), intermediate: config.size("intermediate_size")? };
    Ok(Blueprint {
        rotaries: vec![rotary::rates(&rotary::settings(config)?, attention.shape.head_size, 1.0)?],
        layers: vec![layer; config.size("num_hidden_layers")?],
        ..frame(config, architecture)?
    })
}

/// Llama's settings, without layers. Other architectures say how they differ from it.
pub fn frame(config: &Config, architecture: &'static str) -> Result<Blueprint> {
    Ok(Blueprint {
        architecture,
        vocabulary: config.size("vocab_size")?,
        hidden: config.size("hidden_size")?,
        context: config.size("max_position_embeddings")?,
        tied: config.or("tie_word_embeddings", false)?,
        embedding_scale: 1.0,
        softcap: config.optional("final_logit_softcapping")?,
        epsilon: config.or("rms_norm_eps", 1e-6)?,
        norm_offset: 0.0,
        sandwich: false,
        needs_bf16_range: false,
        activation: config.activation("hidden_act", Activation::Silu)?,
        rotaries: Vec::new(),
        layers: Vec::new(),
    })
}

pub fn attention(config: &Config, default_head_size: usize) -> Result<AttentionPlan> {
    let (heads, head_size) =
        (config.size("num_attention_heads")?, config.size_or("head_dim", default_head_size)?);
    let kv_heads = config.size_or("num_key_value_heads", heads)?;
    Ok(AttentionPlan {
        shape: AttentionShape {
            heads,
            kv_heads,
            head_size,
            scale: (head_size as f32).sqrt().recip(),
            window: None,
        },
        rotary: 0,
        normalizes_queries_and_keys: false,
        normalizes_values: false,
        gated: false,
        source: Source::Own,
    })
}
