//! A model's structure as plain data, known before any weight is downloaded.

use anyhow::{Context, Result, bail, ensure};

use super::config::{Config, Identity};
use super::{bert, gemma4, llama, modernbert, quantization, qwen3_5};
use crate::folder::Folder;
use crate::ops::{Activation, AttentionShape, DeltaShape};

pub const CONFIG: &str = "config.json";
pub(super) const EMBEDDING: &str = "embed_tokens";

#[derive(Clone, Debug)]
pub struct Blueprint {
    pub architecture: &'static str,
    /// A token sees only those before it. Otherwise each prompt is read as one bidirectional block.
    pub is_causal: bool,
    /// What its checkpoints call the list of layers.
    pub layers_name: &'static str,
    /// The modules that its checkpoints name otherwise than Llama's do.
    pub aliases: &'static [Alias],
    pub vocabulary: usize,
    pub hidden: usize,
    pub context: usize,
    pub tied: bool,
    pub embedding_scale: f32,
    /// The embedding has a norm, so the first layer needs none before its mixer.
    pub normalizes_embedding: bool,
    pub learned_positions: Option<LearnedPositions>,
    pub softcap: Option<f32>,
    pub epsilon: f32,
    pub norm_kind: NormKind,
    pub norm_place: NormPlace,
    /// Added to the stored weight of each norm.
    pub norm_offset: f32,
    /// Every projection and every norm has a bias.
    pub is_biased_throughout: bool,
    /// An MLP multiplies its activation by a second projection.
    pub is_gated: bool,
    pub activation: Activation,
    /// Its activations cannot be trusted to fit in f16.
    pub needs_bf16_range: bool,
    /// Radians a position, for each pair of columns, for each distinct setting.
    pub rotaries: Vec<Vec<f32>>,
    pub layers: Vec<LayerSpec>,
}

/// Tables whose rows are added to the embedding: one for each position, and the first of the token types.
#[derive(Clone, Copy, Debug)]
pub struct LearnedPositions {
    /// The row of a prompt's first token.
    pub first: usize,
    pub token_types: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    Rms,
    /// It takes the mean away first.
    Layer,
}

/// Where the norms stand, around each mixer and each MLP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormPlace {
    /// `x + block(norm(x))`, with one more norm after the last layer.
    Before,
    /// The same with the block's output normalised too. Each layer also has a `layer_scalar`.
    Sandwich,
    /// `norm(x + block(x))`.
    After,
}

/// Where a checkpoint keeps a module. Both names are the last parts of whole ones.
#[derive(Clone, Copy, Debug)]
pub struct Alias {
    pub usual: &'static str,
    pub stored: &'static str,
    /// The stored tensor is `parts` of equal height, and this is the one at `part`.
    pub part: usize,
    pub parts: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct LayerSpec {
    pub mixer: MixerSpec,
    pub intermediate: usize,
}

#[derive(Clone, Copy, Debug)]
pub enum MixerSpec {
    Attention(AttentionSpec),
    DeltaNet { shape: DeltaShape, kernel: usize },
}

#[derive(Clone, Copy, Debug)]
pub struct AttentionSpec {
    pub shape: AttentionShape,
    /// An index into the blueprint's rotaries. `None` for a layer that is told no positions.
    pub rotary: Option<usize>,
    /// Whether `q_proj`, `k_proj` and `v_proj` each have a bias.
    pub has_biases: bool,
    pub normalizes_queries_and_keys: bool,
    pub normalizes_values: bool,
    /// `q_proj` also gives a sigmoid gate for the output.
    pub gated: bool,
    pub key_source: KeySource,
}

/// Where a layer's keys and values come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeySource {
    Own,
    /// `k_proj` gives both.
    KeysAsValues,
    Layer(usize),
}

impl Alias {
    pub const fn whole(usual: &'static str, stored: &'static str) -> Self {
        Self { usual, stored, part: 0, parts: 1 }
    }
}

impl Blueprint {
    pub fn read(folder: &Folder, file: &'static str) -> Result<Self> {
        Self::from_config(&Config::new(folder.json(file)?)?).context(file)
    }

    fn from_config(config: &Config) -> Result<Self> {
        let identity: Identity = config.parse()?;
        quantization::check(config)?;
        identity.attention_bias.refuse("attention_bias", "use a checkpoint without biases")?;
        identity.mlp_bias.refuse("mlp_bias", "use a checkpoint without biases")?;
        let blueprint = match identity.model_type.as_str() {
            "llama" => llama::blueprint(config, llama::Variant::Llama),
            "mistral" | "ministral" => llama::blueprint(config, llama::Variant::Mistral),
            "smollm3" => llama::blueprint(config, llama::Variant::SmolLm3),
            "qwen2" => llama::blueprint(config, llama::Variant::Qwen2),
            "qwen3" | "qwen3_vl" | "qwen3_vl_text" => llama::blueprint(config, llama::Variant::Qwen3),
            "qwen3_5" | "qwen3_5_text" => qwen3_5::blueprint(config),
            "gemma4" | "gemma4_text" => gemma4::blueprint(config, gemma4::Variant::Original),
            "gemma4_unified" | "gemma4_unified_text" => gemma4::blueprint(config, gemma4::Variant::Unified),
            "modernbert" => modernbert::blueprint(config),
            "bert" => bert::blueprint(config, bert::Variant::Bert),
            "roberta" => bert::blueprint(config, bert::Variant::Roberta),
            "xlm-roberta" => bert::blueprint(config, bert::Variant::XlmRoberta),
            other => bail!(
                "the architecture `{other}` is not supported; use a dense llama, mistral, smollm3, qwen2, qwen3, \
                 qwen3_5 or gemma4, or an embedding model of bert, roberta, xlm-roberta or modernbert"
            ),
        }?;
        blueprint.check()?;
        Ok(blueprint)
    }

    /// How the name of the embedding table ends in a checkpoint.
    pub fn embedding_name(&self) -> String {
        let alias = self.aliases.iter().find(|alias| alias.usual == EMBEDDING);
        format!("{}.weight", alias.map_or(EMBEDDING, |alias| alias.stored))
    }

    /// Whether later layers attend with this one's keys and values.
    pub fn lends_keys(&self, layer: usize) -> bool {
        let borrows = |other: &LayerSpec| match other.mixer {
            MixerSpec::Attention(attention) => attention.key_source == KeySource::Layer(layer),
            MixerSpec::DeltaNet { .. } => false,
        };
        self.layers.iter().any(borrows)
    }

    pub fn has_attention_biases(&self) -> bool {
        self.layers.iter().any(|layer| matches!(layer.mixer, MixerSpec::Attention(spec) if spec.has_biases))
    }

    fn check(&self) -> Result<()> {
        ensure!(self.softcap.is_none_or(|cap| cap > 0.0), "`final_logit_softcapping` must be positive");
        for layer in &self.layers {
            let (heads, shared_heads) = match layer.mixer {
                MixerSpec::Attention(AttentionSpec { shape, rotary, .. }) => {
                    ensure!(
                        rotary.is_none_or(|at| (1..=shape.head_size / 2).contains(&self.rotaries[at].len())),
                        "`partial_rotary_factor` does not fit a head"
                    );
                    (shape.heads, shape.kv_heads)
                }
                MixerSpec::DeltaNet { shape, kernel } => {
                    ensure!(kernel > 1, "`linear_conv_kernel_dim` must be at least 2");
                    (shape.value_heads, shape.key_heads)
                }
            };
            ensure!(heads % shared_heads == 0, "{heads} heads cannot share {shared_heads} key heads evenly");
        }
        Ok(())
    }
}
