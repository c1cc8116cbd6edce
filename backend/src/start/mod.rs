//! From settings to warmed-up models: sources, families, the memory plan, loading, and a trial.
//!
//! Each step is cheaper than the next, so a start fails as early as its fault allows.

mod checkpoints;
mod trial;

use anyhow::{Context, Result, bail};
use bytesize::ByteSize;
use gavel_protocol::link::{self, Checked, DeviceId, Level, Phase, Ready, Settings};

use crate::device::{self, Device, Profile, Room};
use crate::engine::{self, Engine};
use crate::family::Family;
use crate::host;
use crate::memory::{self, Plan, Verdict};
use crate::planner::Planner;
use crate::report::Reporter;
use checkpoints::Checkpoints;

pub struct Started {
    pub device: Device,
    pub plan: Plan,
    pub engine: Engine<()>,
    pub planner: Planner,
    pub ready: Ready,
}

pub fn start(settings: &Settings, reporter: &Reporter) -> Result<Started> {
    let mut device = Device::open(&device::Options::of(settings), &reporter.progress)?;
    let checkpoints = Checkpoints::read(settings, reporter)?;
    let families = &checkpoints.families;
    let plan = Plan::new(families, &device.profile, device.room(), memory::Options::of(settings));
    judge(&plan, families, reporter)?;
    report_smaller_cache(&plan, settings, reporter);
    device.begin_loading(&checkpoints.digests, plan.needs.weights)?;

    let mut parts = Vec::new();
    for ((family, name), footprint) in families.iter().zip(&checkpoints.names).zip(&plan.footprints) {
        let part = engine::Part::load(device.ops_for(&family.blueprint), family, *footprint);
        parts.push(part.with_context(|| format!("cannot load {name}"))?);
    }
    let mut engine = Engine::new(parts, plan.engine);

    reporter.enter(Phase::WarmingUp);
    // On a CPU this would take minutes, and the plan has to do.
    if device.profile.id != DeviceId::Cpu {
        let extents: Vec<_> =
            families.iter().map(|family| memory::largest_extent(family, settings.max_rows)).collect();
        trial::rehearse(&mut engine, &extents, &device, reporter)?;
    }
    let mut ready = describe(&checkpoints, &device, &plan);
    let planner = Planner::new(checkpoints.families, settings.max_rows);
    trial::warm_up(&mut engine, &planner, &device)?;
    device.finish_loading()?;
    ready.memory = device.memory();
    Ok(Started { device, plan, engine, planner, ready })
}

/// Does all of a start that needs no device.
pub fn check(settings: &Settings, reporter: &Reporter) -> Result<Checked> {
    let profile = Profile::of(&device::Options::of(settings));
    let checkpoints = Checkpoints::read(settings, reporter)?;
    let mut room = Room { committed: 0, available: u64::MAX, cap: settings.memory_cap };
    if profile.id == DeviceId::Cpu {
        let freed = settings.check_only.unwrap_or_default().freed_bytes;
        room.committed = host::allocated_bytes();
        room.available = host::available_bytes(freed).saturating_add(room.committed);
    }
    let plan = Plan::new(&checkpoints.families, &profile, room, memory::Options::of(settings));
    judge(&plan, &checkpoints.families, reporter)?;
    Ok(Checked {
        model: checkpoints.names.join("+"),
        parts: parts_of(&checkpoints),
        needs_bytes: plan.needs.total(),
        pin: checkpoints.pin,
    })
}

/// Stops a start whose cap is too small, and warns of one that may run short.
fn judge(plan: &Plan, families: &[Family], reporter: &Reporter) -> Result<()> {
    let tokens = families.iter().map(|family| family.max_tokens).max().unwrap_or(0);
    let needed = ByteSize(plan.needs.total());
    let weights = ByteSize(plan.needs.weights);
    let need = format!("one request of --max-tokens {tokens} needs {needed}, of which {weights} is weights");
    let supply = match plan.room.cap {
        Some(cap) if cap < plan.needs.total() => format!("--memory-cap is {}", ByteSize(cap)),
        _ => format!("about {} of memory is free", ByteSize(plan.room.available)),
    };
    match plan.verdict() {
        Verdict::Fits => {}
        Verdict::Risky => {
            reporter.log(Level::Warn, format!("{supply}, but {need}; a long request may end the backend"))
        }
        Verdict::OverTheCap => bail!("{supply}, but {need}; raise the cap or lower --max-tokens"),
    }
    Ok(())
}

fn report_smaller_cache(plan: &Plan, settings: &Settings, reporter: &Reporter) {
    let asked = ByteSize(settings.prefix_cache.unwrap_or(memory::DEFAULT_PREFIX_CACHE_BYTES));
    let given = ByteSize(plan.engine.prefix_cache_bytes);
    if given < asked {
        let level = if settings.prefix_cache.is_some() { Level::Warn } else { Level::Info };
        let advice = "for more, allow more memory or lower --max-tokens";
        reporter.log(
            level,
            format!("--prefix-cache is {asked}, but the memory plan leaves it {given}; {advice}"),
        );
    }
}

fn parts_of(checkpoints: &Checkpoints) -> Vec<link::Part> {
    let mut parts = Vec::new();
    for (family, name) in checkpoints.families.iter().zip(&checkpoints.names) {
        let architecture = family.blueprint.architecture;
        let surface = family.prompter.surface();
        parts.push(link::Part {
            model: name.clone(),
            architecture: architecture.into(),
            layout: surface.layout.into(),
            max_tokens: family.max_tokens,
            max_questions: surface.max_questions,
            max_options: surface.max_options,
            depends_on_siblings: surface.depends_on_siblings,
            temperatures: surface.temperatures.clone(),
        });
    }
    parts
}

fn describe(checkpoints: &Checkpoints, device: &Device, plan: &Plan) -> Ready {
    let parts = parts_of(checkpoints);
    let descriptions: Vec<_> = parts
        .iter()
        .map(|part| format!("{} checkpoint read in the {} layout", part.architecture, part.layout))
        .collect();
    Ready {
        model: checkpoints.names.join("+"),
        description: descriptions.join(" and "),
        release_date: checkpoints
            .families
            .iter()
            .map(|family| family.release_date.clone())
            .max()
            .unwrap_or_default(),
        device: device.profile.id,
        device_name: device.name.clone(),
        parts,
        pass_tokens: device.profile.pass_tokens,
        window: device.profile.window,
        window_bytes: plan.planning.window_bytes,
        memory: device.memory(),
        pin: checkpoints.pin.clone(),
    }
}
