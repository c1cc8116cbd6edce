//! The requests that a start puts to its own models before it says that it is ready.

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use gavel_protocol::link::{Level, Settings};
use gavel_protocol::{Call, MAX_OPTIONS, QuestionType, Response};

use crate::device::Device;
use crate::engine::{Engine, Logits};
use crate::family::Family;
use crate::memory::largest_extent;
use crate::planner::Planner;
use crate::report::Reporter;
use crate::row::{Field, Form, Read, Row, Target};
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
    let trees =
        families.iter().map(|family| largest_tree(family, settings.max_rows, device.profile.pass_tokens));
    run_alone(engine, 0, trees.collect())
        .context("a trial request as large as --max-tokens and --max-rows allow failed")?;
    let memory = device.memory();
    let peak = ByteSize(memory.peak);
    if let Some(cap) = memory.cap.map(ByteSize) {
        ensure!(peak <= cap, "--memory-cap is {cap}, but the driver let the largest request take {peak}");
    }
    reporter.log(Level::Info, format!("the largest request peaks at {peak} of device memory"));
    Ok(())
}

fn largest_tree(family: &Family, max_rows: usize, pass_tokens: usize) -> Tree {
    let length = family.longest_row();
    let with_form = |token: u32| {
        let options = (0..length.min(MAX_OPTIONS)).map(|at| at..at + 1).collect();
        let field = Field { kind: QuestionType::Choice, question: length - 1..length, options };
        let sees_every_token = family.head.forms.as_ref().is_some_and(|forms| forms.most_states.is_none());
        Row::with_form([].into(), vec![token; length], Form { fields: vec![field], sees_every_token })
    };
    let pooled = |token: u32| {
        let reads = vec![Read { position: length - 1, target: Target::Pooled { first: 0 } }];
        Row { suffix: vec![token; length], reads, ..Row::default() }
    };
    if !family.blueprint.is_causal {
        // Its rows share nothing, so more than fill a pass take no more.
        let tokens = (0..family.blueprint.vocabulary as u32).take(pass_tokens.div_ceil(length));
        let row = |token| if family.head.pooling.is_some() { pooled(token) } else { with_form(token) };
        return tokens.map(|token| Row { block_ends: vec![length], ..row(token) }).collect();
    }
    let form = family.head.forms.is_some().then(|| with_form(0));
    largest_extent(family, max_rows).largest_rows().chain(form).collect()
}

/// Has a model answer one small request, which proves the whole path from text to probabilities.
pub fn warm_up(engine: &mut Engine<()>, planner: &Planner, model: usize, is_in_f16: bool) -> Result<()> {
    const FAILURE: &str = "the warm-up request failed";
    let body = r#"{"state": "", "questions": {"q": {"type": "choice", "instructions": "Ready?",
        "criteria": {"yes": null, "no": null}}}}"#;
    let request = Call::unlimited(body)?.request;
    let planned = planner.plan_unlimited(model, &request).context(FAILURE)?;
    let logits = run_alone(engine, planned.first_part, planned.trees).context(FAILURE)?;
    let (outcome, _) = planned.key.outcome(logits);
    if Response::new(&request, "", &outcome).is_err() {
        // Only in f16 can sound weights overflow. If they are damaged after all, the start in bf16 says so.
        let cause = if is_in_f16 {
            "it overflows f16, so start with --bf16"
        } else {
            "its weights are damaged, so copy or download them again"
        };
        bail!("the model's answer to the warm-up request is not finite; {cause}");
    }
    Ok(())
}

pub fn run_alone(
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
