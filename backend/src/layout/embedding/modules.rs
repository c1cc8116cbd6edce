//! What sentence-transformers' own files say of a model: its pooling, Dense layers, prompt and window.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use gavel_protocol::excerpt;
use serde::Deserialize;
use serde_json::Value;

use crate::folder::Folder;
use crate::layout::settings;

pub const MODULES: &str = "modules.json";
const TRANSFORMER_CONFIG: &str = "sentence_bert_config.json";
const MODEL_CONFIG: &str = "config_sentence_transformers.json";
const POOLING_CONFIG: &str = "1_Pooling/config.json";

/// Every file that may be read, at the paths that sentence-transformers uses. The others are ignored without
/// the first.
pub const FILES: &[&str] = &[
    MODULES,
    TRANSFORMER_CONFIG,
    MODEL_CONFIG,
    POOLING_CONFIG,
    "2_Dense/config.json",
    "2_Dense/model.safetensors",
    "3_Dense/config.json",
    "3_Dense/model.safetensors",
];

/// The older spelling of `pooling_mode`, in the order in which the vectors are joined.
const POOLING_FLAGS: [(&str, &str); 6] = [
    ("pooling_mode_cls_token", "cls"),
    ("pooling_mode_max_tokens", "max"),
    ("pooling_mode_mean_tokens", "mean"),
    ("pooling_mode_mean_sqrt_len_tokens", "mean_sqrt_len_tokens"),
    ("pooling_mode_weightedmean_tokens", "weightedmean"),
    ("pooling_mode_lasttoken", "lasttoken"),
];

#[derive(Clone, Debug)]
pub struct Modules {
    /// The vectors of these are joined end to end.
    pub pooling: Vec<Pool>,
    pub pools_prompt: bool,
    pub dense: Vec<Dense>,
    pub normalizes: bool,
    /// How many of a vector's values are kept, at the very end.
    pub width: usize,
    /// It is put before every text.
    pub prompt: String,
    pub lowercases: bool,
    /// The most tokens that the model reads at once, if these files say.
    pub window: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pool {
    Cls,
    Max,
    Mean,
    MeanSqrtLength,
    LastToken,
}

#[derive(Clone, Debug)]
pub struct Dense {
    /// The file that holds its weights.
    pub file: String,
    pub inputs: usize,
    pub outputs: usize,
    pub has_bias: bool,
    pub has_tanh: bool,
}

#[derive(Deserialize)]
struct Entry {
    r#type: String,
    path: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct TransformerConfig {
    max_seq_length: Option<usize>,
    do_lower_case: Option<bool>,
    transformer_task: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ModelConfig {
    model_type: Option<String>,
    prompts: Option<BTreeMap<String, Option<String>>>,
    default_prompt_name: Option<String>,
    truncate_dim: Option<usize>,
}

#[derive(Deserialize)]
struct PoolingConfig {
    pooling_mode: Option<OneOrMore>,
    include_prompt: Option<bool>,
    #[serde(flatten)]
    flags: BTreeMap<String, Value>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum OneOrMore {
    One(String),
    More(Vec<String>),
}

#[derive(Deserialize)]
struct DenseConfig {
    in_features: usize,
    out_features: usize,
    bias: Option<bool>,
    activation_function: Option<String>,
    use_residual: Option<bool>,
}

impl Modules {
    /// `hidden` is the width of the model's states.
    pub fn read(folder: &Folder, hidden: usize) -> Result<Self> {
        // These are the defaults of sentence-transformers for a plain encoder.
        let mut modules = Self {
            pooling: vec![Pool::Mean],
            pools_prompt: true,
            dense: Vec::new(),
            normalizes: false,
            width: hidden,
            prompt: String::new(),
            lowercases: false,
            window: None,
        };
        match folder.optional_json::<Vec<Entry>>(MODULES)? {
            Some(entries) => {
                modules.add_entries(folder, &entries)?;
                modules.apply_model_config(folder)?;
            }
            None => {
                if let Some(file) = FILES.iter().find(|file| folder.has(file)) {
                    bail!("it has {file}, but {MODULES} is missing; copy or download the whole checkpoint");
                }
            }
        }
        Ok(modules)
    }

    fn add_entries(&mut self, folder: &Folder, entries: &[Entry]) -> Result<()> {
        for (index, Entry { r#type, path }) in entries.iter().enumerate() {
            let class =
                r#type.strip_prefix("sentence_transformers.").and_then(|name| name.rsplit('.').next());
            match (index, class, path.as_str()) {
                (0, Some("Transformer"), "") => self.apply_transformer_config(folder)?,
                (1, Some("Pooling"), "1_Pooling") => self.apply_pooling_config(folder)?,
                (2.., Some("Dense"), "2_Dense" | "3_Dense") if !self.normalizes => {
                    self.add_dense(folder, path)?
                }
                (2.., Some("Normalize"), _) => self.normalizes = true,
                _ => bail!(
                    "{MODULES}: `{}` in the folder `{}` is not supported; Gavel reads a Transformer, a Pooling, up to \
                     two Dense and a Normalize, in that order",
                    excerpt(r#type),
                    excerpt(path)
                ),
            }
        }
        ensure!(entries.len() >= 2, "{MODULES} has no Pooling, so the model gives no vector for a text");
        Ok(())
    }

    fn apply_transformer_config(&mut self, folder: &Folder) -> Result<()> {
        let config: TransformerConfig =
            settings::read_optional(folder, TRANSFORMER_CONFIG)?.unwrap_or_default();
        if let Some(task) = config.transformer_task.filter(|task| task != "feature-extraction") {
            bail!("{TRANSFORMER_CONFIG}: the `transformer_task` `{}` is not supported", excerpt(&task));
        }
        self.window = config.max_seq_length;
        self.lowercases = config.do_lower_case == Some(true);
        Ok(())
    }

    fn apply_pooling_config(&mut self, folder: &Folder) -> Result<()> {
        let config: PoolingConfig = settings::read(folder, POOLING_CONFIG)?;
        let modes = match config.pooling_mode {
            Some(OneOrMore::One(mode)) => vec![mode],
            Some(OneOrMore::More(modes)) => modes,
            None => {
                let is_on = |flag: &str| config.flags.get(flag).is_some_and(|value| *value == true);
                POOLING_FLAGS
                    .iter()
                    .filter(|(flag, _)| is_on(flag))
                    .map(|(_, mode)| mode.to_string())
                    .collect()
            }
        };
        if !modes.is_empty() {
            self.pooling = modes.iter().map(|mode| Pool::named(mode)).collect::<Result<_>>()?;
        }
        self.pools_prompt = config.include_prompt != Some(false);
        self.width *= self.pooling.len();
        Ok(())
    }

    fn add_dense(&mut self, folder: &Folder, path: &str) -> Result<()> {
        let file = format!("{path}/config.json");
        let config: DenseConfig = settings::read(folder, &file)?;
        ensure!(config.use_residual != Some(true), "{file}: `use_residual` is not supported");
        ensure!(
            config.in_features == self.width,
            "{file}: `in_features` is {}, but the module before it gives {}",
            config.in_features,
            self.width
        );
        let has_tanh = match config.activation_function.as_deref() {
            None | Some("torch.nn.modules.activation.Tanh") => true,
            Some("torch.nn.modules.linear.Identity") => false,
            Some(other) => bail!("{file}: the `activation_function` `{}` is not supported", excerpt(other)),
        };
        self.dense.push(Dense {
            file: format!("{path}/model.safetensors"),
            inputs: self.width,
            outputs: config.out_features,
            has_bias: config.bias != Some(false),
            has_tanh,
        });
        self.width = config.out_features;
        Ok(())
    }

    fn apply_model_config(&mut self, folder: &Folder) -> Result<()> {
        let config: ModelConfig = settings::read_optional(folder, MODEL_CONFIG)?.unwrap_or_default();
        if let Some(kind) = config.model_type.filter(|kind| kind != "SentenceTransformer") {
            bail!("{MODEL_CONFIG}: a `{}` is not supported; use a SentenceTransformer", excerpt(&kind));
        }
        if let Some(name) = config.default_prompt_name {
            let prompt = config.prompts.unwrap_or_default().remove(&name);
            let missing = || format!("{MODEL_CONFIG}: `prompts` lacks the default, `{}`", excerpt(&name));
            self.prompt = prompt.with_context(missing)?.unwrap_or_default();
        }
        self.width = config.truncate_dim.map_or(self.width, |kept| kept.clamp(1, self.width));
        Ok(())
    }
}

impl Pool {
    fn named(mode: &str) -> Result<Self> {
        match mode {
            "cls" => Ok(Self::Cls),
            "max" => Ok(Self::Max),
            "mean" => Ok(Self::Mean),
            "mean_sqrt_len_tokens" => Ok(Self::MeanSqrtLength),
            "lasttoken" => Ok(Self::LastToken),
            _ => bail!("{POOLING_CONFIG}: the pooling `{}` is not supported", excerpt(mode)),
        }
    }
}
