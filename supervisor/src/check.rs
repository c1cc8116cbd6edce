//! The steps of a start that need no server: what `gavel check` and `gavel pull` do.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use gavel_protocol::link::{CheckOnly, Checked, MemoryPlan, Part, Precision, Purpose, Settings};
use serde::Serialize;

pub use crate::app::{Limits, ModelDetails};
use crate::config::Config;
use crate::keys::Keys;
use crate::process::Process;
use crate::runtime::check_alone;

const NO_MODEL: &str = "the backend named no model";

/// What a server would serve. The fields that `/health` also has are as they would be there.
#[derive(Serialize)]
pub struct Findings {
    /// A folder with no hashes to check has no revision here, since that would take reading its weights.
    pub model: String,
    /// The architecture. An ensemble's are joined with `+`, as its layouts are.
    pub family: String,
    pub layout: String,
    pub device: String,
    pub precision: Precision,
    pub limits: Limits,
    pub parts: Vec<Part>,
    /// What it takes to answer the largest request that would be accepted.
    pub needs_bytes: u64,
    pub memory: MemoryPlan,
    /// The main model, which the fields above are about, and then the named ones.
    pub models: Vec<ModelDetails>,
}

/// A model whose files are on the disk and verified.
pub struct Pulled {
    pub model: String,
    pub folders: Vec<PathBuf>,
}

/// Does all that `gavel serve` does first, short of opening the port, the device or the weights' data.
pub fn check(config: &Config) -> Result<Findings> {
    Keys::load(&config.access, config.address()?)?;
    let checked = run(&config.backend, config.settings.clone(), Purpose::Report, config.stall_timeout)?;
    let Checked { models, device, needs_bytes, memory, .. } = checked;
    let main = models.first().context(NO_MODEL)?;
    let parts = main.parts.clone();
    let max_rows = config.settings.max_rows;
    Ok(Findings {
        model: main.model.clone(),
        family: parts.iter().map(|part| part.architecture.as_str()).collect::<Vec<_>>().join("+"),
        layout: main.layout(),
        device: device.map(|device| device.to_string()).unwrap_or_default(),
        precision: main.precision,
        limits: Limits::of(config, max_rows, &parts),
        parts,
        needs_bytes,
        memory,
        // A fingerprint would take reading the weights.
        models: models
            .iter()
            .map(|served| ModelDetails { fingerprint: None, ..ModelDetails::of(served) })
            .collect(),
    })
}

/// Downloads and verifies the models in `settings`.
pub fn pull(backend: &Path, settings: Settings, stall_timeout: Duration) -> Result<Pulled> {
    let Checked { models, folders, .. } = run(backend, settings, Purpose::Pull, stall_timeout)?;
    Ok(Pulled { model: models.into_iter().next().context(NO_MODEL)?.model, folders })
}

fn run(backend: &Path, mut settings: Settings, purpose: Purpose, stall_timeout: Duration) -> Result<Checked> {
    settings.check_only = Some(CheckOnly { purpose, ..CheckOnly::default() });
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(check_alone(backend, Process::new(settings, stall_timeout, Instant::now())))
}
