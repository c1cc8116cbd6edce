//! Gemma 4's dense text models: sliding and global attention, each with its own heads and rotation.

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::blueprint::{AttentionPlan, Blueprint, LayerPlan, MixerPlan, Source};
use super::config::Config;
use super::{llama, rotary};
use crate::ops::{Activation, AttentionShape};

pub fn blueprint(config: &Config) -> Result<Blueprint> {
    config.refuse(&["enable_moe_block"], "experts are not implemented, so use a dense Gemma 4")?;
    ensure!(
        config.or("hidden_size_per_layer_input", 256)? == 0,
        "`hidden_size_per_layer_input` is not supported; per-layer embeddings (the E-series) are not implemented"
    );
    ensure!(
        config.optional::<String>("use_bidirectional_attention")?.as_deref() != Some("all"),
        "`use_bidirectional_attention` is `all`, which is not supported"
    );
    let mut global = config.full_attention_layers("sliding_attention", 6)?;
    // transformers makes the last layer global, whatever the file says.
    global.last_mut().into_iter().for_each(|last| *last = true);
    let sharing = config.or("num_kv_shared_layers", 0)?;
    let first_sharing = global.len().saturating_sub(sharing);

    let (mut layers, mut rotaries) = (Vec::new(), Vec::new());
    for (index, &is_global) in global.iter().enumerate() {
        let base = llama::attention(&layer_config(config, index, is_global)?, 256)?;
        let rates = rotary::rates(&rotary_settings(config, is_global)?, base.shape.head_size, 1.0)?;
        let rotary = rotaries.iter().position(|known| *known == rates).unwrap_or_else(|| {
            rotaries.push(rates);
            rotaries.len() - 1
        });
        let source = if index >= first_sharing {
            let provider = global[..first_sharing].iter().rposition(|&other| other == is_global);
            Source::Layer(provider.context("`num_kv_shared_layers` leaves a layer with no keys to share")?)
        } else if is_global && config.or("attention_k_eq_v", false)? {
            Source::KeysAsValues
        } else {
            Source::Own
        };
        let window = if is_global { None } else { Some(config.size_or("sliding_window", 512)?) };
        let attention = AttentionPlan {
            shape: AttentionShape { scale: 1.0, window, ..base.shape },
            rotary,
            normalizes_queries_and_keys: true,
            normalizes_values: true,
            gated: false,
            source,
        };
        let doubled = index >= first_sharing && config.or("use_double_wide_mlp", false)?;
        let intermediate = config.size("intermediate_size")? * if doubled { 2 } else { 1 };
        layers.push(LayerPlan { mixer: MixerPlan::Attention(attention), intermediate });
    }
    let frame = llama::frame(config, "gemma4")?;
    Ok(Blueprint {
        tied: config.or("tie_word_embeddings", true)?,
        embedding_scale: (frame.hidden as f32).sqrt(),
        sandwich: true,
        // With a norm after every block, nothing in training keeps the values inside one small.
        needs_bf16_range: true,
        activation: config.activation("hidden_activation", Activation::Gelu)?,
        rotaries,
        layers,
        ..frame
    })
}

/// Newer files list each layer's differences; the released ones give them once for all global layers.
fn layer_config(config: &Config, index: usize, is_global: bool) -> Result<Config> {
    if let Some(by_layer) = config.section("per_layer_config")? {
        let key = by_layer.keys().find(|key| key.parse() == Ok(index));
        return Ok(
            config.overlaid(&key.map(|key| by_layer.section(key)).transpose()?.flatten().unwrap_or_default())
        );
    }
    let mut overrides = serde_json::Map::new();
    if is_global {
        overrides.insert("head_dim".into(), config.size_or("global_head_dim", 512)?.into());
        if let Some(heads) = config.optional::<usize>("num_global_key_value_heads")?
            && config.or("attention_k_eq_v", false)?
        {
            overrides.insert("num_key_value_heads".into(), heads.into());
        }
    }
    Ok(config.overlaid(&Config::new(overrides)?))
}

fn rotary_settings(config: &Config, is_global: bool) -> Result<Config> {
    let kind = if is_global { "full_attention" } else { "sliding_attention" };
    match config.section("rope_parameters")? {
        Some(by_kind) => by_kind.section(kind)?.with_context(|| format!("`rope_parameters` has no `{kind}`")),
        None if is_global => Config::new(serde_json::from_value(
            json!({"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}),
        )?),
        None => Ok(Config::default()),
    }
}
