//! The link between front and backend: a socket on the backend's stdin, one JSON object a line.
//!
//! ```text
//! backend: hello         progress…  log…  ready        begun  backlog…  progress…  done        pong  fatal
//! front:          start                          job…         cancel                     ping
//! ```
//!
//! A backend that is started only to check sends `checked` in place of `ready`, and exits.
//!
//! Every `job` gets exactly one `done`, cancelled or not, so the front always knows which ids are in
//! flight. Ids are never reused.
//!
//! Once the backend is ready, only `progress` and `pong` show that it is alive. A `done` does not: planners
//! go on refusing requests while the device is stuck.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::fitted::{Basis, QuestionKey};
use crate::{Error, Outcome, QuestionType, Request};

/// Changes with any frame, so that mismatched binaries refuse each other.
pub const VERSION: u32 = 4;

/// The longest line that a backend may write.
pub const MAX_BACKEND_LINE: usize = 4 << 20;

/// The digest of a caller's API key. What a backend keeps for one owner is never used for another.
pub type Owner = [u8; 32];

/// `R` is the form of a job's request. The front writes it from a reference, and the backend keeps it as
/// text until a planner is free to parse it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToBackend<R = Box<Request>> {
    /// The first frame, sent once.
    Start(Box<Settings>),
    Job {
        id: u64,
        owner: Owner,
        wanted: Wanted,
        request: R,
    },
    /// Ignored if the job is already done.
    Cancel {
        id: u64,
    },
    /// Answered by the thread that drives the device.
    Ping {},
}

/// What a job's caller wants of its request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Wanted {
    Answers,
    /// The model's own answers, whatever heads are served.
    UnfittedAnswers,
    Features,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FromBackend {
    /// The first frame. Every version can read every other's.
    Hello {
        protocol: u32,
        /// Names the source that the program was built from. Only the shipped binaries know theirs.
        #[serde(default)]
        build: Option<String>,
    },
    /// A line for the server's log.
    Log {
        level: Level,
        message: String,
    },
    /// Proof of life, at most a few times a second while loading or computing.
    Progress(Progress),
    Ready(Box<Ready>),
    Checked(Box<Checked>),
    /// Written before any work on the job, so a job without it cannot have caused a death.
    Begun {
        id: u64,
    },
    /// Sent before each pass, with every job that has been planned.
    Backlog(Vec<TokensLeft>),
    Done {
        id: u64,
        result: JobResult,
    },
    Pong {
        memory: Memory,
    },
    /// The backend's last frame before it exits.
    Fatal {
        cause: FatalCause,
        message: String,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TokensLeft {
    pub id: u64,
    pub tokens: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Info,
    Warn,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FatalCause {
    OutOfMemory,
    Other,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobResult {
    Answered {
        outcome: Outcome,
        effort: Effort,
        extras: Extras,
    },
    /// The request is at fault, and the message is for its caller.
    Refused(Error),
    /// The backend is at fault. The detail may name a file, so it is for the log alone.
    Failed {
        detail: String,
    },
    Cancelled {},
}

/// Each list is empty, or has an item for each question.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Extras {
    /// The fitted file that answered it, if one did.
    pub fitted: Vec<Option<String>>,
    /// These come in place of the outcome's distributions, and are finite.
    pub features: Vec<Vec<f32>>,
}

/// What an answer took.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Effort {
    /// Tokens that went through the model.
    pub computed_tokens: usize,
    /// Tokens of the request's prompts that the prefix tree did not compute again.
    pub saved_tokens: usize,
    /// Tokens that came from the prefix cache.
    pub cached_tokens: usize,
    pub plan: Duration,
    /// The passes that held any of the job's tokens.
    pub compute: Duration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    /// Hub repositories (`owner/name[@revision]`) or folders. More than one is an ensemble.
    pub models: Vec<String>,
    /// From an earlier `ready` for the same `models`: load exactly that, with no network.
    pub pin: Option<Pin>,
    /// Whether a pinned folder may have changed. Only an operator's restart allows it.
    pub accept_changes: bool,
    /// The front's own build, which a backend that knows its build must share.
    pub build: Option<String>,
    /// `None` leaves the choice to the backend.
    pub device: Option<DeviceId>,
    pub threads: Option<usize>,
    pub layout: Option<String>,
    /// Replaces the checkpoint's temperature for these types.
    pub temperatures: BTreeMap<QuestionType, f64>,
    pub max_tokens: Option<usize>,
    pub max_rows: usize,
    pub memory_cap: Option<u64>,
    /// Run every op in its plain candle form.
    pub plain_ops: bool,
    /// On CUDA, compute every model in bf16, even one that would get f16.
    pub bf16: bool,
    pub precision: Precision,
    /// Bytes for prefixes that are kept between requests. `None` for the default.
    pub prefix_cache: Option<u64>,
    pub fitted: Vec<FittedFile>,
    /// A memory file that the front holds open. A backend on a CPU packs its weights into it, and a later one
    /// maps them from it.
    pub weight_store: Option<PathBuf>,
    /// The device memory that an earlier start of these very settings found that the largest request takes. That
    /// start has checked the kernels too, so this one only reserves the memory.
    pub proven_peak: Option<u64>,
    /// Do all of a start that needs no device, send `checked`, and exit.
    pub check_only: Option<CheckOnly>,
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

/// What a start would serve.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Checked {
    pub model: String,
    pub parts: Vec<Part>,
    /// What it takes to answer the largest request that would be accepted.
    pub needs_bytes: u64,
    pub memory: MemoryPlan,
    pub device: Option<DeviceId>,
    pub pin: Pin,
    /// Where a pull left each model. A pull gives only this and `model`.
    pub folders: Vec<PathBuf>,
}

/// In bytes. The fields down to `scratch` add up to what a start needs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryPlan {
    /// The program and its tokenizers, or on CUDA the context.
    pub program: u64,
    pub weights: u64,
    pub pass: u64,
    pub largest_job: u64,
    pub planning: u64,
    pub scratch: u64,
    /// The most that the prefix cache would take of the rest.
    pub prefix_cache: u64,
    /// `None` for a card, which a check does not open.
    pub free: Option<u64>,
    pub cap: Option<u64>,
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    pub phase: Phase,
    /// Set while a file is downloaded or verified.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file: Option<FileProgress>,
    /// Set once for each pass, when it ends.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pass: Option<PassReport>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Resolving,
    Downloading,
    Verifying,
    Loading,
    WarmingUp,
    Computing,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileProgress {
    pub name: String,
    pub done_bytes: u64,
    pub total_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PassReport {
    pub tokens: usize,
    pub jobs: usize,
    pub took: Duration,
    pub memory: Memory,
}

/// Bytes of device memory on CUDA, and of the backend's own memory on the CPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Memory {
    pub used: u64,
    pub peak: u64,
    pub cap: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ready {
    /// `name@revision`; an ensemble's parts are joined with `+`.
    pub model: String,
    pub description: String,
    /// YYYY-MM-DD.
    pub release_date: String,
    /// Later starts must ask for this one.
    pub device: DeviceId,
    pub device_name: String,
    /// One for each part of an ensemble.
    pub parts: Vec<Part>,
    /// The tokens of a full pass.
    pub pass_tokens: usize,
    /// How many jobs the front may have in the backend at once.
    pub window: usize,
    /// How many bytes those jobs' lines may have together. One that is longer alone must be refused.
    pub window_bytes: u64,
    pub memory: Memory,
    pub pin: Pin,
    /// A hash of all that decides the answers.
    pub fingerprint: String,
    pub fitting: Fitting,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Fitting {
    /// `None` if this model gives no features.
    pub basis: Option<Basis>,
    /// The name and hash of each file that is served.
    pub files: Vec<String>,
    /// The questions that their heads answer.
    pub questions: Vec<QuestionKey>,
}

/// One checkpoint and how it is read. It holds no path, so `/health` may show it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Part {
    pub model: String,
    pub architecture: String,
    pub layout: String,
    pub max_tokens: usize,
    pub max_questions: usize,
    pub max_options: usize,
    /// Whether an answer can change with the other questions of its request.
    pub depends_on_siblings: bool,
    /// By question type: a number, or the checkpoint's rule where it varies.
    pub temperatures: serde_json::Value,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            models: Vec::new(),
            pin: None,
            accept_changes: false,
            build: None,
            device: None,
            threads: None,
            layout: None,
            temperatures: BTreeMap::new(),
            max_tokens: None,
            max_rows: 1024,
            memory_cap: None,
            plain_ops: false,
            bf16: false,
            precision: Precision::Full,
            prefix_cache: None,
            fitted: Vec::new(),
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

impl<R: Serialize> ToBackend<R> {
    pub fn to_line(&self) -> Vec<u8> {
        to_line(self)
    }
}

impl FromBackend {
    pub fn to_line(&self) -> Vec<u8> {
        to_line(self)
    }
}

fn to_line(frame: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(frame).expect("frames have string keys and valid content");
    line.push(b'\n');
    line
}
