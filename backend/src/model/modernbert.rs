//! ModernBERT and mmBERT: an encoder in which most layers see only a window on either side.
//!
//! The defaults are those of transformers' `ModernBertConfig`.

use anyhow::{Context, Result};
use serde::Deserialize;

use super::blueprint::{Alias, AttentionSpec, Blueprint, EMBEDDING, LayerSpec, MixerSpec, NormKind};
use super::config::{Config, NamedActivation, Size, Switch, full_attention_layers};
use super::llama::{Decoder, Heads};
use super::rotary::Rope;
use crate::ops::{Activation, AttentionShape};

const ALIASES: &[Alias] = &[
    Alias::whole(EMBEDDING, "embeddings.tok_embeddings"),
    Alias::whole("embedding_norm", "embeddings.norm"),
    Alias::whole("input_layernorm", "attn_norm"),
    Alias { usual: "self_attn.q_proj", stored: "attn.Wqkv", part: 0, parts: 3 },
    Alias { usual: "self_attn.k_proj", stored: "attn.Wqkv", part: 1, parts: 3 },
    Alias { usual: "self_attn.v_proj", stored: "attn.Wqkv", part: 2, parts: 3 },
    Alias::whole("self_attn.o_proj", "attn.Wo"),
    Alias::whole("post_attention_layernorm", "mlp_norm"),
    Alias { usual: "gate_proj", stored: "Wi", part: 0, parts: 2 },
    Alias { usual: "up_proj", stored: "Wi", part: 1, parts: 2 },
    Alias::whole("down_proj", "Wo"),
    Alias::whole("norm", "final_norm"),
];

#[derive(Deserialize)]
struct Settings {
    hidden_activation: Option<NamedActivation>,
    norm_eps: Option<f32>,
    #[serde(default)]
    norm_bias: Switch,
    layer_types: Option<Vec<String>>,
    global_attn_every_n_layers: Option<Size>,
    /// The width of a window, both sides together.
    local_attention: Option<Size>,
    #[serde(default)]
    rope_parameters: Ropes,
    /// These two are the older spelling of that.
    global_rope_theta: Option<f32>,
    local_rope_theta: Option<f32>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Ropes {
    full_attention: Config,
    sliding_attention: Config,
}

pub fn blueprint(config: &Config) -> Result<Blueprint> {
    let decoder: Decoder = config.parse()?;
    let heads: Heads = config.parse()?;
    let settings: Settings = config.parse()?;
    settings.norm_bias.refuse("norm_bias", "use a checkpoint without biases")?;
    let base = decoder.without_layers("modernbert");

    let full = heads.attention(base.hidden / heads.num_attention_heads.0);
    let window = Some(Size::or(settings.local_attention, 128) / 2 + 1);
    let sliding = AttentionSpec { shape: AttentionShape { window, ..full.shape }, rotary: Some(1), ..full };
    let count = decoder.num_hidden_layers.0;
    let interval = Size::or(settings.global_attn_every_n_layers, 3);
    let are_full = match settings.layer_types.as_deref() {
        None => (0..count).map(|index| index % interval == 0).collect(),
        types => full_attention_layers(types, count, "sliding_attention", interval)?,
    };
    let layer = |is_full| LayerSpec {
        mixer: MixerSpec::Attention(if is_full { full } else { sliding }),
        intermediate: decoder.intermediate_size.0,
    };
    let rates = |rope: &Config, theta: f32| {
        let rope: Rope = rope.parse().context("`rope_parameters`")?;
        rope.with_default_theta(theta).rates(full.shape.head_size, 1.0)
    };
    Ok(Blueprint {
        is_causal: false,
        norm_kind: NormKind::Layer,
        normalizes_embedding: true,
        aliases: ALIASES,
        epsilon: settings.norm_eps.unwrap_or(1e-5),
        activation: settings.hidden_activation.map_or(Activation::ExactGelu, |named| named.0),
        rotaries: vec![
            rates(&settings.rope_parameters.full_attention, settings.global_rope_theta.unwrap_or(160_000.0))?,
            rates(
                &settings.rope_parameters.sliding_attention,
                settings.local_rope_theta.unwrap_or(10_000.0),
            )?,
        ],
        layers: are_full.into_iter().map(layer).collect(),
        ..base
    })
}
