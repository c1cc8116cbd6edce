//! The requests that a start puts to its own models before it says that it is ready.

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use gavel_protocol::link::{DeviceId, Level, Settings};
use gavel_protocol::{Request, Route};

use crate::device::Device;
use crate::engine::{Engine, Logits};
use crate::family::Family;
use crate::memory::largest_extent;
use crate::planner::Planner;
use crate::report::Reporter;
use crate::tree::Tree;

/// Takes the device memory that the largest request needs, so that too little of it shows now. The first start
/// finds out how much by running that request.
pub fn claim_peak(
    engine: &mut Engine<()>,
    families: &[&Family],
    device: &Device,
    settings: &Settings,
    reporter: &Reporter,
) -> Result<()> {
    if let Some(peak) = settings.proven_peak {
        return device.reserve(peak);
    }
    let extents = families.iter().map(|family| largest_extent(family, settings.max_rows));
    run_alone(engine, 0, extents.map(Tree::largest).collect())
        .context("a trial request as large as --max-tokens and --max-rows allow failed")?;
    let memory = device.memory();
    let peak = ByteSize(memory.peak);
    if let Some(cap) = memory.cap.map(ByteSize) {
        ensure!(peak <= cap, "--memory-cap is {cap}, but the driver let the largest request take {peak}");
    }
    reporter.log(Level::Info, format!("the largest request peaks at {peak} of device memory"));
    Ok(())
}

/// Has each model answer one small request, which proves the whole path from text to probabilities.
pub fn warm_up(engine: &mut Engine<()>, planner: &Planner, device: &Device) -> Result<()> {
    (0..planner.model_count()).try_for_each(|model| warm_up_one(engine, planner, model, device))
}

fn warm_up_one(engine: &mut Engine<()>, planner: &Planner, model: usize, device: &Device) -> Result<()> {
    const FAILURE: &str = "the warm-up request failed";
    let body = br#"{"state": "", "questions": {"q": {"type": "noul", "instructions": "Ready?"}}}"#;
    let request = Request::parse(Route::SystemOne, body, usize::MAX)?;
    let planned = planner.plan_unlimited(model, &request).context(FAILURE)?;
    let logits = run_alone(engine, planned.first_part, planned.trees).context(FAILURE)?;
    let (outcome, _) = planned.key.outcome(logits);
    if request.respond("", &outcome).is_err() {
        let otherwise =
            if device.profile.id == DeviceId::Cpu { "" } else { ", or it overflows f16 and needs --bf16" };
        bail!("the model's answer to the warm-up request is not finite; its weights are damaged{otherwise}");
    }
    Ok(())
}

fn run_alone(
    engine: &mut Engine<()>,
    first_part: usize,
    trees: Vec<Tree>,
) -> candle_core::Result<Vec<Logits>> {
    engine.submit_to(first_part, None, (), trees);
    loop {
        if let Some(((), logits)) = engine.step()?.finished.pop() {
            return Ok(logits);
        }
    }
}
