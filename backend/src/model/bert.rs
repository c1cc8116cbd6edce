//! BERT, RoBERTa and XLM-RoBERTa: encoders with learned positions, and a norm after each block.
//!
//! The defaults are those of transformers' `BertConfig` and `RobertaConfig`.

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::blueprint::{
    Alias, AttentionSpec, Blueprint, EMBEDDING, LayerSpec, LearnedPositions, MixerSpec, NormKind, NormPlace,
};
use super::config::{Config, Size, Switch};
use super::llama::{Decoder, Heads};
use crate::ops::Activation;

const ALIASES: &[Alias] = &[
    Alias::whole(EMBEDDING, "embeddings.word_embeddings"),
    Alias::whole("embedding_norm", "embeddings.LayerNorm"),
    Alias::whole("self_attn.q_proj", "attention.self.query"),
    Alias::whole("self_attn.k_proj", "attention.self.key"),
    Alias::whole("self_attn.v_proj", "attention.self.value"),
    Alias::whole("self_attn.o_proj", "attention.output.dense"),
    Alias::whole("post_attention_layernorm", "attention.output.LayerNorm"),
    Alias::whole("mlp.up_proj", "intermediate.dense"),
    Alias::whole("mlp.down_proj", "output.dense"),
    Alias::whole("post_feedforward_layernorm", "output.LayerNorm"),
];

#[derive(Clone, Copy)]
pub enum Variant {
    Bert,
    Roberta,
    XlmRoberta,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Settings {
    layer_norm_eps: Option<f32>,
    type_vocab_size: Option<Size>,
    pad_token_id: Option<usize>,
    position_embedding_type: Option<String>,
    is_decoder: Switch,
}

pub fn blueprint(config: &Config, variant: Variant) -> Result<Blueprint> {
    let decoder: Decoder = config.parse()?;
    let heads: Heads = config.parse()?;
    let settings: Settings = config.parse()?;
    settings.is_decoder.refuse("is_decoder", "use an encoder")?;
    let positions = settings.position_embedding_type.as_deref().unwrap_or("absolute");
    ensure!(positions == "absolute", "the `position_embedding_type` `{positions}` is not supported");

    // RoBERTa numbers its positions from the one after the padding token's id.
    let after_padding = settings.pad_token_id.unwrap_or(1).saturating_add(1);
    let (name, first) = match variant {
        Variant::Bert => ("bert", 0),
        Variant::Roberta => ("roberta", after_padding),
        Variant::XlmRoberta => ("xlm-roberta", after_padding),
    };
    let base = decoder.without_layers(name);
    ensure!(first < base.context, "`max_position_embeddings` leaves no room after `pad_token_id`");
    let head_size = base.hidden / heads.num_attention_heads.0;
    let attention = AttentionSpec { rotary: None, has_biases: true, ..heads.attention(head_size) };
    let layer =
        LayerSpec { mixer: MixerSpec::Attention(attention), intermediate: decoder.intermediate_size.0 };
    Ok(Blueprint {
        is_causal: false,
        layers_name: "encoder.layer",
        aliases: ALIASES,
        context: base.context - first,
        normalizes_embedding: true,
        learned_positions: Some(LearnedPositions {
            first,
            token_types: Size::or(settings.type_vocab_size, 2),
        }),
        epsilon: settings.layer_norm_eps.unwrap_or(1e-12),
        norm_kind: NormKind::Layer,
        norm_place: NormPlace::After,
        is_biased_throughout: true,
        is_gated: false,
        activation: decoder.hidden_act.map_or(Activation::ExactGelu, |named| named.0),
        layers: vec![layer; decoder.num_hidden_layers.0],
        ..base
    })
}
