//! What the front tells a backend to load, and how.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{MAX_QUESTIONS, QuestionType};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    /// The main model, and then the named ones.
    pub models: Vec<ModelSettings>,
    /// Whether `gavel restart --model` chose the main model's sources. They then outrank the flags and the file.
    pub is_swapped: bool,
    /// From an earlier `ready`: load exactly that for each source that it knows, with no network.
    pub pin: Option<Pin>,
    /// Sources to look up afresh, whatever the pin says.
    pub unpinned: Vec<String>,
    /// Whether a pinned folder may have changed. Only an operator's restart allows it.
    pub accept_changes: bool,
    /// The front's own build, which the backend must share.
    pub build: String,
    /// `None` leaves the choice to the backend.
    pub device: Option<DeviceId>,
    pub threads: Option<usize>,
    pub max_questions: usize,
    pub max_rows: usize,
    pub memory_cap: Option<u64>,
    /// Run every op in its plain candle form.
    pub plain_ops: bool,
    /// On CUDA, compute every model in bf16, even one that would get f16.
    pub bf16: bool,
    /// Time every op.
    pub profile: bool,
    /// Bytes for prefixes that are kept between requests. `None` for the default.
    pub prefix_cache: Option<u64>,
    /// A memory file that the front holds open. A backend on a CPU packs its weights into it, and a later one
    /// maps them from it.
    pub weight_store: Option<PathBuf>,
    /// The device memory that an earlier start of these very settings found that the largest request takes. That
    /// start has checked the kernels too, so this one only reserves the memory.
    pub proven_peak: Option<u64>,
    /// Do all of a start that needs no device, send `checked`, and exit.
    pub check_only: Option<CheckOnly>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ModelSettings {
    /// What requests call it. The main model has none.
    pub name: Option<String>,
    /// Hub repositories (`owner/name[@revision]`) or folders. More than one is an ensemble.
    pub sources: Vec<String>,
    pub layout: Option<String>,
    /// Replaces the checkpoint's temperature for these types.
    pub temperatures: BTreeMap<QuestionType, f64>,
    pub max_tokens: Option<usize>,
    pub precision: Precision,
    pub fitted: Vec<FittedFile>,
}

/// A `--fitted` file, as the front last read it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FittedFile {
    pub path: PathBuf,
    pub text: Arc<str>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CheckOnly {
    /// The memory that a serving backend gives back before these settings are started. It counts as free.
    pub freed_bytes: u64,
    pub purpose: Purpose,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    /// A start will follow, from the check's pin.
    #[default]
    Swap,
    /// Nothing will start, so weights are read only if they have a published hash.
    Report,
    /// As for a report, and only as far as verifying the files.
    Pull,
}

/// The arithmetic of the products with weights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Precision {
    #[default]
    Full,
    Int16,
    Int8,
    /// The weights are held in 8 bits, and multiplied as at `Full`.
    Fp8,
}

impl Precision {
    pub const ALL: [Self; 4] = [Self::Full, Self::Int16, Self::Int8, Self::Fp8];

    pub fn name(self) -> &'static str {
        match self {
            Self::Full => "full",
            Self::Int16 => "int16",
            Self::Int8 => "int8",
            Self::Fp8 => "fp8",
        }
    }
}

/// Written `cpu` or `cuda:N`. A bare `cuda` is the first GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DeviceId {
    Cpu,
    Cuda(u16),
}

/// What a start resolved its models to. Only the backend looks inside.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pin(pub serde_json::Value);

impl Settings {
    /// Whether a backend holds the same weights, and needs the same memory, under both.
    pub fn loads_as(&self, other: &Self) -> bool {
        let what_is_loaded = |settings: &Self| {
            let mut settings = Self { is_swapped: false, ..settings.clone() };
            for model in &mut settings.models {
                model.temperatures.clear();
                model.fitted.clear();
            }
            settings
        };
        what_is_loaded(self) == what_is_loaded(other)
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            models: vec![ModelSettings::default()],
            is_swapped: false,
            pin: None,
            unpinned: Vec::new(),
            accept_changes: false,
            build: String::new(),
            device: None,
            threads: None,
            max_questions: MAX_QUESTIONS,
            max_rows: 1024,
            memory_cap: None,
            plain_ops: false,
            bf16: false,
            profile: false,
            prefix_cache: None,
            weight_store: None,
            proven_peak: None,
            check_only: None,
        }
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => write!(formatter, "cpu"),
            Self::Cuda(ordinal) => write!(formatter, "cuda:{ordinal}"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("not cpu, cuda or cuda:N")]
pub struct UnknownDevice;

impl FromStr for DeviceId {
    type Err = UnknownDevice;

    fn from_str(text: &str) -> Result<Self, UnknownDevice> {
        match text {
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            _ => {
                let ordinal = text.strip_prefix("cuda:").ok_or(UnknownDevice)?;
                ordinal.parse().map(Self::Cuda).map_err(|_| UnknownDevice)
            }
        }
    }
}
