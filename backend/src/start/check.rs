//! A start that stops after the memory plan, for a restart, `gavel check` or `gavel pull`.

use anyhow::Result;
use gavel_protocol::link::{CheckOnly, Checked, DeviceId, Level, MemoryPlan, Purpose, Served, Settings};

use super::checkpoints::Checkpoints;
use super::files::Files;
use crate::device::{self, Device, Profile, Room};
use crate::host;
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
    let (models, pin) = Checkpoints::read_all(settings, reporter)?;
    let families: Vec<_> = models.iter().flat_map(|model| &model.families).collect();
    let room = match &cpu {
        Some(cpu) => {
            let room = cpu.room();
            Room {
                available: room.committed.saturating_add(host::available_bytes(asked.freed_bytes)),
                ..room
            }
        }
        None => unopened_card(asked, settings.memory_cap),
    };
    let plan = super::plan(settings, &families, &profile, room, reporter)?;
    Ok(Checked {
        models: models.into_iter().map(|model| model.served).collect(),
        folders: Vec::new(),
        device: Some(profile.id),
        needs_bytes: plan.needs.total(),
        memory: describe(&plan, cpu.is_some()),
        pin,
    })
}

/// Its free memory is unknown, so only the cap is judged.
fn unopened_card(asked: CheckOnly, cap: Option<u64>) -> Room {
    // A guess must not stop a restart that the card has room for.
    let committed = if asked.purpose == Purpose::Swap { 0 } else { USUAL_CONTEXT_BYTES };
    Room { committed, available: u64::MAX, cap }
}

fn describe(plan: &Plan, knows_free_memory: bool) -> MemoryPlan {
    let Needs { committed, weights, pass, largest_job, planning, scratch } = plan.needs;
    MemoryPlan {
        program: committed,
        weights,
        pass,
        largest_job,
        planning,
        scratch,
        prefix_cache: plan.engine.prefix_cache_bytes,
        free: knows_free_memory.then_some(plan.room.available),
        cap: plan.room.cap,
    }
}
