//! From settings to warmed-up models, failing as early and as cheaply as each fault allows.

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use gavel_protocol::link::{self, Phase, Pin, Ready, Settings};
use gavel_protocol::{Request, Route};

use crate::checkpoint::{self, Checkpoint, Weights, weight_files};
use crate::device::Device;
use crate::engine::{Budget, Engine, Tree};
use crate::layout::{Options, Prompter as Reader};
use crate::model::{Blueprint, Model, ReadoutHead};
use crate::ops::cpu;
use crate::progress;
use crate::service::{Member, Service};

const DEFAULT_MAX_TOKENS: usize = 36_864;

/// A part whose small files have been read, and whose weights have not.
struct Prepared {
    part: checkpoint::Part,
    blueprint: Blueprint,
    reader: Reader,
    weights: Weights,
    readout: Option<ReadoutHead>,
    max_tokens: usize,
    budget: Budget,
}

pub fn start(settings: &Settings) -> Result<(Service, Ready)> {
    let mut device = Device::open(settings)?;
    let checkpoints = resolve(settings)?;
    progress::enter(Phase::Loading);
    let prepare = |part: checkpoint::Part| {
        let model = part.model.clone();
        Prepared::new(part, settings, &device).with_context(|| format!("cannot load {model}"))
    };
    let mut parts =
        checkpoints.iter().flat_map(Checkpoint::parts).map(prepare).collect::<Result<Vec<_>>>()?;
    cpu::release_freed_memory();
    share_memory(&device, &mut parts)?;
    device.enforce_cap()?;

    let described: Vec<_> = parts.iter().map(Prepared::describe).collect();
    let release_date = parts.iter().map(Prepared::release_date).max().unwrap_or_default();
    let mut members = parts.into_iter().map(|part| part.load(&device)).collect::<Result<Vec<_>>>()?;
    progress::enter(Phase::WarmingUp);
    // On a CPU this would take minutes, and the estimate in `share_memory` has to do.
    if !device.ops.device().is_cpu() {
        rehearse(&device, &mut members, settings.max_rows)?;
    }
    let mut service = Service::new(device, members, settings.max_rows);
    warm_up(&mut service)?;

    let device = service.device();
    let list = |text: fn(&link::Part) -> String, separator| {
        described.iter().map(text).collect::<Vec<_>>().join(separator)
    };
    let ready = Ready {
        model: list(|part| part.model.clone(), "+"),
        description: list(
            |part| format!("{} checkpoint read in the {} layout", part.architecture, part.layout),
            " and ",
        ),
        release_date,
        device: device.id,
        device_name: device.name.clone(),
        parts: described,
        window: device.window,
        window_bytes: u64::MAX,
        memory: device.memory(),
        pin: Pin(serde_json::to_value(&checkpoints).context("the model's path is not valid UTF-8")?),
    };
    Ok((service, ready))
}

fn resolve(settings: &Settings) -> Result<Vec<Checkpoint>> {
    ensure!(!settings.models.is_empty(), "no model was given; pass --model");
    let pinned = settings.pin.as_ref().map(|pin| serde_json::from_value::<Vec<Checkpoint>>(pin.0.clone()));
    let mut pinned = pinned.transpose()?.into_iter().flatten();
    let one = |model: &String| {
        match pinned.next() {
            Some(checkpoint) => checkpoint.reopen(settings.accept_changes),
            None => Checkpoint::resolve(model),
        }
        .with_context(|| format!("cannot load {model}"))
    };
    settings.models.iter().map(one).collect()
}

/// Checks that the largest request fits under the cap, and divides what is left among the parts' caches.
fn share_memory(device: &Device, parts: &mut [Prepared]) -> Result<()> {
    let weights: u64 = parts.iter().map(|part| part.weights.bytes()).sum();
    let pass = parts.iter().map(|part| part.budget.pass_bytes()).max().unwrap_or(0);
    let needed = device.committed_bytes()
        + weights
        + pass
        + parts.iter().map(|part| part.budget.cache_bytes).sum::<u64>();
    let ceiling = device.ceiling_bytes();
    if needed > ceiling {
        let tokens = parts.iter().map(|part| part.max_tokens).max().unwrap_or(0);
        let [needed, weights, ceiling] = [needed, weights, ceiling].map(ByteSize);
        let need =
            format!("one request of --max-tokens {tokens} needs {needed}, of which {weights} is weights");
        ensure!(
            device.cap.is_none(),
            "--memory-cap is {ceiling}, but {need}; raise the cap or lower --max-tokens"
        );
        eprintln!("about {ceiling} of memory is free, but {need}; a long request may end the backend");
    }
    let spare = ceiling.saturating_sub(needed) / parts.len() as u64;
    parts.iter_mut().for_each(|part| part.budget.cache_bytes += spare);
    Ok(())
}

/// Runs the largest request that will be accepted, so that too little memory shows now.
fn rehearse(device: &Device, members: &mut [Member], max_rows: usize) -> Result<()> {
    for Member { reader, engine, max_tokens } in members {
        engine.submit(0, Tree::largest(*max_tokens, max_rows, reader.surface().bidirectional));
        while !engine.is_idle() {
            engine.step().with_context(|| {
                format!("a trial request of --max-tokens {max_tokens} and --max-rows {max_rows} failed")
            })?;
        }
    }
    let peak = ByteSize(device.memory().peak);
    if let Some(cap) = device.cap.map(ByteSize) {
        ensure!(peak <= cap, "--memory-cap is {cap}, but the driver let the largest request take {peak}");
    }
    eprintln!("the largest request peaks at {peak} of device memory");
    Ok(())
}

/// Answers one small request, which proves the whole path from text to probabilities.
fn warm_up(service: &mut Service) -> Result<()> {
    let body = br#"{"state": "", "questions": {"q": {"type": "noul", "instructions": "Ready?"}}}"#;
    let request = Request::parse(Route::SystemOne, body, usize::MAX)?;
    let outcome = service.answer_alone(&request).context("the warm-up request failed")?;
    if request.respond("", &outcome).is_err() {
        let on_cpu = service.device().ops.device().is_cpu();
        let otherwise = if on_cpu { "" } else { ", or it overflows f16 and needs --plain-ops" };
        bail!(
            "the model's answer to the warm-up request is not finite; its weights are damaged or, on CUDA, it needs --bf16{otherwise}"
        );
    }
    Ok(())
}

impl Prepared {
    fn new(part: checkpoint::Part, settings: &Settings, device: &Device) -> Result<Self> {
        let folder = &part.folder;
        let blueprint = Blueprint::read(folder)?;
        let weights = Weights::open(folder, &weight_files(folder)?)?;
        let reader = Reader::load(folder, &Options { layout: settings.layout.clone(), temperatures: settings.temperatures.clone(), max_tokens: settings.max_tokens }, blueprint.vocabulary)?;
        progress::beat();
        let surface = reader.surface().clone();
        let readout = surface.readout_head.map(|file| {
            let head = Weights::open(folder, &[file.into()])?;
            ensure!(head.names().eq(["weight"]), "{file} must hold one tensor, `weight`");
            let weight = head.get("weight", &[surface.max_options, blueprint.hidden])?;
            Ok(ReadoutHead { weight, round_to_bf16: surface.round_readout_to_bf16 })
        });

        let context = blueprint.context.min(surface.token_ceiling.unwrap_or(usize::MAX));
        let usual = surface.default_max_tokens.unwrap_or(DEFAULT_MAX_TOKENS).min(context);
        let max_tokens = settings.max_tokens.unwrap_or(usual);
        ensure!(
            max_tokens <= context,
            "--max-tokens is {max_tokens}, but its context is {context} tokens; lower it"
        );
        let mut budget =
            Budget { pass_tokens: device.pass_tokens, footprint: blueprint.footprint(), cache_bytes: 0 };
        let largest_block = if surface.bidirectional { max_tokens } else { 0 };
        budget.cache_bytes = budget.job_bytes(max_tokens, settings.max_rows, largest_block);
        Ok(Self { readout: readout.transpose()?, part, blueprint, reader, weights, max_tokens, budget })
    }

    fn describe(&self) -> link::Part {
        let surface = self.reader.surface();
        link::Part {
            model: self.part.model.clone(),
            architecture: self.blueprint.architecture.into(),
            layout: surface.layout.into(),
            max_tokens: self.max_tokens,
            max_questions: surface.max_questions,
            max_options: surface.max_options,
            depends_on_siblings: surface.depends_on_siblings,
            temperatures: surface.temperatures.clone(),
        }
    }

    /// The date that the checkpoint states, or else the day that its files were written here.
    fn release_date(&self) -> String {
        self.reader.surface().release_date.clone().unwrap_or_else(|| {
            let written =
                self.part.folder.path().join("config.json").metadata().and_then(|file| file.modified());
            let written = written.unwrap_or(std::time::UNIX_EPOCH).max(std::time::UNIX_EPOCH);
            humantime::format_rfc3339_seconds(written).to_string()[.."YYYY-MM-DD".len()].into()
        })
    }

    fn load(self, device: &Device) -> Result<Member> {
        let ops = device.ops_for(&self.blueprint);
        let model = Model::load(&*ops, &self.blueprint, &self.weights, self.readout)
            .with_context(|| format!("cannot load {}", self.part.model))?;
        let engine = Engine::new(ops, model, self.budget);
        Ok(Member { reader: self.reader, engine, max_tokens: self.max_tokens })
    }
}
