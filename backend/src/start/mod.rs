//! From settings to warmed-up models: sources, families, the memory plan, loading, and a trial.
//!
//! Each step is cheaper than the next, so a start fails as early as its fault allows.

mod check;
mod checkpoints;
mod files;
mod identity;
mod sizing;
mod trial;

use anyhow::{Context, Result};
use gavel_protocol::link::{DeviceId, Phase, Ready, Settings};
use indexmap::IndexSet;

use crate::device::{self, Device, Profile};
use crate::engine::{self, Engine};
use crate::memory::Plan;
use crate::planner::{ModelPlanner, Planner};
use crate::report::Reporter;
pub use check::check;
use checkpoints::Checkpoints;
pub use sizing::tightest_limit;

/// The scheduler orders every job before each pass, so their number bounds the time between passes.
const MAX_JOBS: usize = 1024;

pub struct Started {
    pub device: Device,
    pub plan: Plan,
    pub engine: Engine<()>,
    pub planner: Planner,
    pub ready: Ready,
}

pub fn start(settings: &Settings, reporter: &Reporter) -> Result<Started> {
    let mut device = open_device(settings, reporter)?;
    let (mut models, pin) = Checkpoints::read_all(settings, reporter)?;
    let plan = sizing::plan(settings, &mut models, &device.profile, &device.room(0), reporter)?;
    let families: Vec<_> = models.iter().flat_map(|model| &model.families).collect();
    let packings = IndexSet::<_>::from_iter(families.iter().map(|family| family.packing.as_str()));
    device.begin_loading(&Vec::from_iter(packings).join("\n"), plan.needs.weights)?;

    let names = models.iter().flat_map(|model| &model.served.parts).map(|part| &part.model);
    let mut parts: Vec<engine::Part> = Vec::new();
    for ((family, name), &footprint) in families.iter().zip(names).zip(&plan.footprints) {
        let twin = families.iter().zip(&parts).find(|(earlier, _)| earlier.packing == family.packing);
        let part = match twin {
            Some((_, loaded)) => loaded.clone(),
            None => {
                engine::Part::load(device.ops_for(&family.blueprint, family.precision), family, footprint)
                    .with_context(|| format!("cannot load {name}"))?
            }
        };
        parts.push(part);
    }
    let mut engine = Engine::new(parts, plan.engine);

    reporter.enter(Phase::WarmingUp);
    let is_on_cpu = device.profile.id == DeviceId::Cpu;
    // On a CPU the largest request would take minutes, and the plan has to do.
    if !is_on_cpu {
        trial::claim_peak(&mut engine, &families, &device, settings, reporter)?;
    }
    let in_f16 =
        |model: &Checkpoints| model.families.iter().any(|part| device.computes_in_f16(&part.blueprint));
    let are_in_f16: Vec<_> = models.iter().map(in_f16).collect();
    let served: Vec<_> = models.iter().map(|model| model.served.clone()).collect();
    let mut planner = Planner::new(settings.max_rows);
    for Checkpoints { served, families, heads, .. } in models {
        let first_part = planner.models_by_part().len();
        let run = |tree| Ok(trial::run_alone(&mut engine, first_part, vec![tree])?.remove(0));
        planner.add_model(served, ModelPlanner::new(families, heads, plan.option_cache_bytes, run)?);
    }
    // These very weights have answered before, and on a CPU a pass would be much of a respawn's time.
    if !(is_on_cpu && settings.proven_peak.is_some()) {
        for (model, is_in_f16) in are_in_f16.into_iter().enumerate() {
            trial::warm_up(&mut engine, &planner, model, is_in_f16)?;
        }
    }
    if let Some(profiler) = &device.profiler {
        // The trials are no part of the profile.
        profiler.take()?;
    }
    device.finish_loading()?;
    let ready = Ready {
        models: served,
        max_rows: settings.max_rows,
        device: device.profile.id,
        device_name: device.name.clone(),
        window: MAX_JOBS,
        window_bytes: plan.planning.window_bytes,
        memory: device.memory(),
        pin,
    };
    Ok(Started { device, plan, engine, planner, ready })
}

fn open_device(settings: &Settings, reporter: &Reporter) -> Result<Device> {
    let options = device::Options::of(settings);
    if Profile::of(&options).id == DeviceId::Cpu {
        return Device::open(&options, &reporter.progress);
    }
    reporter.enter(Phase::Compiling);
    let device = Device::open(&options, &reporter.progress)?;
    reporter.enter(Phase::Resolving);
    Ok(device)
}
