//! The link between front and backend: a socket on the backend's stdin, one JSON object a line.
//!
//! ```text
//! backend: hello         progress…  log…  ready      planning  planned  computing…  done        pong  fatal
//! front:          start                          job…            cancel  hang_up           ping
//! ```
//!
//! A backend that is started only to check sends `checked` in place of `ready`, and exits.
//!
//! Every `job` gets exactly one `done`, cancelled or not, so the front always knows which ids are in
//! flight. Ids are never reused.
//!
//! Once the backend is ready, only `progress` and `pong` show that it is alive. A `done` does not: planners
//! go on refusing requests while the device is stuck.

mod job;
mod served;
mod settings;

use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use job::{Effort, Extras, JobHeader, JobResult, Owner, Shed, ShedReason, Wanted, Work};
pub use served::{Fitting, Part, Served, ServedHead};
pub use settings::{
    CheckOnly, DeviceId, FittedFile, ModelSettings, Pin, Precision, Purpose, Settings, UnknownDevice,
};

/// The longest line that a backend may write.
pub const MAX_BACKEND_LINE: usize = 4 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToBackend {
    /// The first frame, sent once.
    Start(Box<Settings>),
    /// The next line is the job's [`Work`].
    Job(JobHeader),
    /// Ignored if the job is already done.
    Cancel { id: u64 },
    /// A caller gave up after waiting so long.
    HangUp { owner: Owner, waited: Duration },
    /// Answered by the thread that drives the device.
    Ping {},
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FromBackend {
    /// The first frame. The other frames are free to change, so the front refuses a backend of another build.
    Hello {
        build: String,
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
    /// A planner has taken the job. This and the next two frames are written before the work that they announce,
    /// so the front knows which jobs can have caused a death.
    Planning {
        id: u64,
    },
    /// The planner has let go of the job.
    Planned {
        id: u64,
    },
    /// The jobs in the pass that begins now. It may come late if the only one is still announced as `planning`.
    Computing(Vec<u64>),
    /// Sent before each pass, and after the `done` of each job that the last one finished.
    Backlog(Backlog),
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

/// The work that planned jobs have left.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Backlog {
    pub tokens: u64,
    /// How long those will take. This and the speeds are `None` until the backend has been busy.
    pub time: Option<Duration>,
    /// By model.
    pub tokens_per_second: Vec<Option<f64>>,
    /// The id of each job that spans passes and has begun, with the time that it still needs.
    pub under_way: Vec<(u64, Duration)>,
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
    pub tokens: usize,
    pub jobs: usize,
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

impl ToBackend {
    pub fn to_line(&self) -> Vec<u8> {
        to_line(self)
    }
}

impl FromBackend {
    pub fn to_line(&self) -> Vec<u8> {
        to_line(self)
    }
}

/// Writes a message of the link or of the control socket.
pub fn to_line(message: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(message).expect("messages have string keys and valid content");
    line.push(b'\n');
    line
}
