//! The link between front and backend: a socket on the backend's stdin, one JSON object a line.
//!
//! ```text
//! backend: hello          progress…  ready          progress…  done        pong   fatal
//! front:          start                      job…   cancel            ping
//! ```
//!
//! Every `job` gets exactly one `done`, cancelled or not, so the front always knows which ids are in
//! flight. Ids are never reused.

use std::collections::BTreeMap;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Error, Outcome, QuestionType, Request};

/// Changes with any frame, so that mismatched binaries refuse each other.
pub const VERSION: u32 = 1;

/// The longest line that a backend may write.
pub const MAX_BACKEND_LINE: usize = 4 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToBackend {
    /// The first frame, sent once.
    Start(Box<Settings>),
    Job {
        id: u64,
        request: Arc<Request>,
    },
    /// Ignored if the job is already done.
    Cancel {
        id: u64,
    },
    /// Answered by the thread that drives the device.
    Ping {},
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FromBackend {
    /// The first frame. Its shape never changes.
    Hello {
        protocol: u32,
    },
    /// Proof of life, at most a few times a second while loading or computing.
    Progress(Progress),
    Ready(Box<Ready>),
    Done {
        id: u64,
        result: JobResult,
    },
    Pong {
        memory: Memory,
    },
    /// The backend's last frame before it exits.
    Fatal {
        out_of_memory: bool,
        message: String,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobResult {
    Answered {
        outcome: Outcome,
        /// Tokens that went through the model.
        computed_tokens: usize,
        /// Tokens of the request's prompts that the prefix tree did not compute again.
        saved_tokens: usize,
    },
    Refused(Error),
    Cancelled {},
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    /// Hub repositories (`owner/name[@revision]`) or folders. More than one is an ensemble.
    pub models: Vec<String>,
    /// From an earlier `ready` for the same `models`: load exactly that, with no network.
    pub pin: Option<Pin>,
    /// Whether a pinned folder may have changed. Only an operator's restart allows it.
    pub accept_changes: bool,
    /// `auto`, `cpu`, `cuda` or `cuda:N`.
    pub device: String,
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
    /// What `device` resolved to: `cpu` or `cuda:N`. Later starts must ask for this one.
    pub device: String,
    pub device_name: String,
    /// One for each part of an ensemble.
    pub parts: Vec<Part>,
    /// How many jobs the front may have in the backend at once.
    pub window: usize,
    pub memory: Memory,
    pub pin: Pin,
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
            device: "auto".into(),
            threads: None,
            layout: None,
            temperatures: BTreeMap::new(),
            max_tokens: None,
            max_rows: 1024,
            memory_cap: None,
            plain_ops: false,
            bf16: false,
        }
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

fn to_line(frame: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(frame).expect("frames have string keys and valid content");
    line.push(b'\n');
    line
}
