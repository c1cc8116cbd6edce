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

mod served;
mod settings;

use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::count::Count;
use crate::{Error, Outcome, Request};
pub use served::{Fitting, Part, Served};
pub use settings::{
    CheckOnly, DeviceId, FittedFile, ModelSettings, Pin, Precision, Purpose, Settings, UnknownDevice,
};

/// Changes with any frame, so that mismatched binaries refuse each other.
pub const VERSION: u32 = 6;

/// The longest line that a backend may write.
pub const MAX_BACKEND_LINE: usize = 4 << 20;

/// The digest of a caller's API key. What a backend keeps for one owner is never used for another.
pub type Owner = [u8; 32];

/// `R` and `S` are the forms of a job's request and states. The front writes them from references, and the backend
/// keeps them as text until a planner is free to parse them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToBackend<R = Box<Request>, S = Option<Vec<String>>> {
    /// The first frame, sent once.
    Start(Box<Settings>),
    Job {
        id: u64,
        owner: Owner,
        wanted: Wanted,
        request: R,
        /// For a batch, each state's JSON. They take the place of the request's own.
        states: S,
    },
    /// Ignored if the job is already done.
    Cancel { id: u64 },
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
    Count,
    UnfittedCount,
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
    /// Sent after each pass, if the settings ask for it.
    Profile(Vec<OpTime>),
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

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OpTime {
    pub op: String,
    pub calls: u64,
    pub took: Duration,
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

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Extras {
    /// The index of the model that answered.
    pub model: usize,
    /// By question: the fitted file that answered it. It is empty if none did.
    pub fitted: Vec<Option<String>>,
    /// By question, and finite. These, or one of the next two, come in place of the outcome's distributions.
    pub features: Vec<Vec<f32>>,
    /// By state: its outcome, or why it is too long.
    pub batch: Vec<Result<Outcome, Error>>,
    pub count: Option<Count>,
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

/// What a start would serve.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Checked {
    /// The main model first. A pull gives only their `model`, and `folders`.
    pub models: Vec<Served>,
    /// What it takes to answer the largest request that would be accepted.
    pub needs_bytes: u64,
    pub memory: MemoryPlan,
    pub device: Option<DeviceId>,
    pub pin: Pin,
    /// Where a pull left each source.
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
    /// A GPU is being opened. Its driver compiles the kernels that it has not cached, and reports no progress.
    Compiling,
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
    /// The index of the model that ran.
    pub model: usize,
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
    /// The main model first.
    pub models: Vec<Served>,
    pub max_rows: usize,
    /// Later starts must ask for this one.
    pub device: DeviceId,
    pub device_name: String,
    /// The tokens of a full pass.
    pub pass_tokens: usize,
    /// How many jobs the front may have in the backend at once.
    pub window: usize,
    /// How many bytes those jobs' lines may have together. One that is longer alone must be refused.
    pub window_bytes: u64,
    pub memory: Memory,
    pub pin: Pin,
}

impl Ready {
    pub fn main(&self) -> &Served {
        &self.models[0]
    }
}

impl<R: Serialize, S: Serialize> ToBackend<R, S> {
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
