//! Gemma 4's dense text models: sliding and global attention, each with its own heads and rotation.
//!
//! The defaults are those of transformers' `Gemma4TextConfig` and `Gemma4UnifiedTextConfig`.

use anyhow::{Context, Result, ensure};
use indexmap::IndexMap;
use serde::Deserialize;

use super::blueprint::{AttentionSpec, Blueprint, KeySource, LayerSpec, MixerSpec, NormPlace};
use super::config::{Config, NamedActivation, Size, Switch, full_attention_layers};
use super::llama::{Decoder, Heads};
use super::rotary::Rope;
use crate::ops::{Activation, AttentionShape};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Variant {
    Original,
    /// It has no per-layer input, and a longer window by default.
    Unified,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Settings {
    enable_moe_block: Switch,
    hidden_size_per_layer_input: Option<usize>,
    use_bidirectional_attention: Option<String>,
    hidden_activation: Option<NamedActivation>,
    layer_types: Option<Vec<String>>,
    sliding_window: Option<Size>,
    num_kv_shared_layers: usize,
    attention_k_eq_v: bool,
    use_double_wide_mlp: bool,
    global_head_dim: Option<Size>,
    num_global_key_value_heads: Option<Size>,
    /// By the layer's number.
    per_layer_config: Option<IndexMap<String, Option<Config>>>,
    rope_parameters: Option<RopeByKind>,
}

#[derive(Deserialize)]
struct RopeByKind {
    full_attention: Option<Rope>,
    sliding_attention: Option<Rope>,
}

pub fn blueprint(config: &Config, variant: Variant) -> Result<Blueprint> {
    let settings: Settings = config.parse()?;
    settings.refuse_what_is_not_implemented(variant)?;
    let default_window = if variant == Variant::Unified { 1024 } else { 512 };
    let decoder: Decoder = config.parse()?;
    let count = decoder.num_hidden_layers.0;
    let mut are_global =
        full_attention_layers(settings.layer_types.as_deref(), count, "sliding_attention", 6)?;
    // `Gemma4TextConfig` makes the last layer global, whatever the file says.
    are_global[count - 1] = true;
    let first_borrower = count.saturating_sub(settings.num_kv_shared_layers);

    let mut layers = Vec::new();
    let mut rotaries = Vec::new();
    for (index, &is_global) in are_global.iter().enumerate() {
        let shape = settings.heads(config, index, is_global)?.attention(256).shape;
        let rates = settings.rates(is_global, shape.head_size)?;
        let rotary = rotaries.iter().position(|known| *known == rates).unwrap_or(rotaries.len());
        if rotary == rotaries.len() {
            rotaries.push(rates);
        }
        let key_source = if index >= first_borrower {
            // `Gemma4TextAttention` borrows from the last layer of its own kind that has keys.
            let lender = are_global[..first_borrower].iter().rposition(|&other| other == is_global);
            KeySource::Layer(lender.context("`num_kv_shared_layers` leaves a layer with no keys to share")?)
        } else if is_global && settings.attention_k_eq_v {
            KeySource::KeysAsValues
        } else {
            KeySource::Own
        };
        let window = if is_global { None } else { Some(Size::or(settings.sliding_window, default_window)) };
        let attention = AttentionSpec {
            shape: AttentionShape { scale: 1.0, window, ..shape },
            rotary: Some(rotary),
            has_biases: false,
            normalizes_queries_and_keys: true,
            normalizes_values: true,
            gated: false,
            key_source,
        };
        let is_double_wide = index >= first_borrower && settings.use_double_wide_mlp;
        let intermediate = decoder.intermediate_size.0 * if is_double_wide { 2 } else { 1 };
        layers.push(LayerSpec { mixer: MixerSpec::Attention(attention), intermediate });
    }
    let base = decoder.without_layers("gemma4");
    Ok(Blueprint {
        tied: decoder.tie_word_embeddings.unwrap_or(true),
        embedding_scale: (base.hidden as f32).sqrt(),
        norm_place: NormPlace::Sandwich,
        // With a norm after every block, nothing in training keeps the values inside one small.
        needs_bf16_range: true,
        activation: settings.hidden_activation.map_or(Activation::Gelu, |named| named.0),
        rotaries,
        layers,
        ..base
    })
}

impl Settings {
    fn refuse_what_is_not_implemented(&self, variant: Variant) -> Result<()> {
        self.enable_moe_block
            .refuse("enable_moe_block", "experts are not implemented, so use a dense Gemma 4")?;
        ensure!(
            variant == Variant::Unified || self.hidden_size_per_layer_input.unwrap_or(256) == 0,
            "`hidden_size_per_layer_input` is not supported; per-layer embeddings (the E-series) are not implemented"
        );
        ensure!(
            self.use_bidirectional_attention.as_deref() != Some("all"),
            "`use_bidirectional_attention` is `all`, which is not supported"
        );
        Ok(())
    }

    /// Newer files list each layer's differences; the released ones give them once for all global layers.
    fn heads(&self, config: &Config, index: usize, is_global: bool) -> Result<Heads> {
        if let Some(by_layer) = &self.per_layer_config {
            return match by_layer.iter().find(|(number, _)| number.parse() == Ok(index)) {
                Some((_, Some(differences))) => config.overlaid(differences).parse(),
                _ => config.parse(),
            };
        }
        let mut heads: Heads = config.parse()?;
        if is_global {
            heads.head_dim = Some(self.global_head_dim.unwrap_or(Size(512)));
            if self.attention_k_eq_v {
                heads.num_key_value_heads = self.num_global_key_value_heads.or(heads.num_key_value_heads);
            }
        }
        Ok(heads)
    }

    fn rates(&self, is_global: bool, head_size: usize) -> Result<Vec<f32>> {
        let rope = match (&self.rope_parameters, is_global) {
            (Some(by_kind), true) => {
                by_kind.full_attention.as_ref().context("`rope_parameters` has no `full_attention`")?
            }
            (Some(by_kind), false) => {
                by_kind.sliding_attention.as_ref().context("`rope_parameters` has no `sliding_attention`")?
            }
            (None, true) => &Rope::proportional(0.25, 1e6),
            (None, false) => &Rope::default(),
        };
        rope.rates(head_size, 1.0)
    }
}
