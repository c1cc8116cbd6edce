//! A start that stops after the memory plan, for a restart, `gavel check` or `gavel pull`.

use anyhow::Result;
use gavel_protocol::link::{CheckOnly, Checked, DeviceId, Level, MemoryPlan, Purpose, Served, Settings};

use super::checkpoints::Checkpoints;
use super::files::Files;
use super::sizing;
use crate::device::{self, Device, Profile, Room};
use crate::memory::{Needs, Plan};
use crate::report::Reporter;

/// About what a CUDA context and its kernels take. Only an open device can tell exactly.
const USUAL_CONTEXT_BYTES: u64 = 768 << 20;

pub fn check(settings: &Settings, reporter: &Reporter) -> Result<Checked> {
    let asked = settings.check_only.unwrap_or_default();
    if asked.purpose == Purpose::Pull {
        let (files, _) = Files::fetch_all(settings, reporter)?;
        let named = |files: &Files| Served { model: files.names().join("+"), ..Served::default() };
        let folders = files.iter().flat_map(Files::folders).collect();
        return Ok(Checked { models: files.iter().map(named).collect(), folders, ..Checked::default() });
    }

    // The store belongs to the backend that serves.
    let options = device::Options::of(&Settings { weight_store: None, ..settings.clone() });
    let profile = Profile::of(&options);
    options.check()?;
    // A CPU is not held by opening it, and its threads count against a cap as they will in the start.
    let mut cpu = None;
    if profile.id == DeviceId::Cpu {
        cpu = Some(Device::open(&options, &reporter.progress)?);
    } else if !cfg!(feature = "cuda") {
        reporter.log(Level::Warn, "this build can plan for CUDA, but has no support to serve on it".into());
    }
    let (mut models, pin) = Checkpoints::read_all(settings, reporter)?;
    let room = cpu.as_ref().map_or_else(|| unopened_card(asked), |cpu| cpu.room(asked.freed_bytes));
    let plan = sizing::plan(settings, &mut models, &profile, &room, reporter)?;
    Ok(Checked {
        models: models.into_iter().map(|model| model.served).collect(),
        folders: Vec::new(),
        device: Some(profile.id),
        needs_bytes: plan.needs.total(),
        memory: describe(&plan, &room, settings.memory_cap),
        pin,
    })
}

/// Its free memory is unknown, so only the cap is judged.
fn unopened_card(asked: CheckOnly) -> Room {
    // A guess must not stop a restart that the card has room for.
    let committed = if asked.purpose == Purpose::Swap { 0 } else { USUAL_CONTEXT_BYTES };
    Room { committed, reserved: 0, limits: Vec::new() }
}

fn describe(plan: &Plan, room: &Room, cap: Option<u64>) -> MemoryPlan {
    let Needs { committed, weights, pass, largest_job, planning, scratch } = plan.needs;
    MemoryPlan {
        program: committed,
        weights,
        pass,
        largest_job,
        planning,
        scratch,
        prefix_cache: plan.cache_bytes,
        free: room.limits.iter().filter(|limit| limit.is_free_memory()).map(|limit| limit.bytes).min(),
        cap,
    }
}
