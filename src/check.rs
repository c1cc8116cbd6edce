//! `gavel check`: whether `gavel serve` would start with these flags, and what it would need.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use bytesize::ByteSize;
use gavel_protocol::link::MemoryPlan;
use gavel_supervisor::check::{Findings, ModelDetails, check};

use crate::flags::Flags;
use crate::invocation;
use crate::variables::Unknown;

#[derive(clap::Args)]
#[command(after_help = "It takes the flags of `gavel serve`, and downloads a model that is not in the cache.

Examples:
  gavel check --model ./tuned --memory-cap 8GiB
  gavel check --device cuda --memory-cap 80GiB --json | jq .needs_bytes")]
pub struct Args {
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    flags: Flags,
}

pub fn run(args: Args, unknown: &[Unknown]) -> Result<ExitCode> {
    invocation::run::<Args>(&args.flags, unknown, |config, _| {
        let findings = check(&config)?;
        let mut out = io::stdout().lock();
        // The exit code is the answer even if nobody reads the rest.
        let _ = if args.json {
            writeln!(out, "{}", serde_json::to_string_pretty(&findings)?)
        } else {
            describe(&mut out, &findings)
        };
        Ok(())
    })
}

fn describe(out: &mut impl Write, findings: &Findings) -> io::Result<()> {
    let Findings { model, family, layout, device, limits, .. } = findings;
    writeln!(out, "model     {model}\nfamily    {family}\nlayout    {layout}")?;
    writeln!(out, "device    {device}, {} precision", findings.precision.name())?;
    writeln!(
        out,
        "limits    {} tokens a prompt, {} prompts and {} questions a request, {} options a choice",
        limits.max_tokens.unwrap_or_default(),
        limits.max_rows,
        limits.max_questions.unwrap_or_default(),
        limits.max_options.unwrap_or_default(),
    )?;
    for ModelDetails { name, model, layout, precision, .. } in &findings.models {
        if let Some(name) = name {
            writeln!(out, "also      {name}: {model}, {layout} layout, {precision} precision")?;
        }
    }
    writeln!(out, "needs     {}", ByteSize(findings.needs_bytes))?;
    describe_memory(out, &findings.memory)
}

fn describe_memory(out: &mut impl Write, plan: &MemoryPlan) -> io::Result<()> {
    let shares = [
        (plan.weights, "the weights"),
        (plan.largest_job, "the largest request"),
        (plan.pass, "one pass"),
        (plan.scratch, "scratch"),
        (plan.planning, "planning"),
        (plan.program, "the program"),
    ];
    for (bytes, name) in shares.into_iter().filter(|(bytes, _)| *bytes > 0) {
        writeln!(out, "  {:>11}  {name}", ByteSize(bytes).to_string())?;
    }
    let cap = plan.cap.map_or("no cap".into(), |cap| format!("cap {}", ByteSize(cap)));
    let free = plan.free.map(|free| format!(", {} free", ByteSize(free))).unwrap_or_default();
    writeln!(out, "memory    {cap}{free}; the prefix cache may take {}", ByteSize(plan.prefix_cache))
}
