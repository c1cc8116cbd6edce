//! `gavel serve`: runs the front until it is stopped.

use std::process::ExitCode;

use anyhow::Result;

use crate::flags::Flags;
use crate::invocation;
use crate::variables::Unknown;

#[derive(clap::Args)]
#[command(after_help = "GAVEL_API_KEY gives one bearer key; a key is never a flag's value.

Examples:
  gavel serve
  gavel serve --model HuggingFaceTB/SmolLM2-1.7B-Instruct
  gavel serve --model /models/decider-2b --host 0.0.0.0 --api-key-file keys.txt --memory-cap 8GiB
  gavel serve --config gavel.toml")]
pub struct Args {
    #[command(flatten)]
    flags: Flags,
}

pub fn run(args: Args, unknown: &[Unknown]) -> Result<ExitCode> {
    invocation::run::<Args>(&args.flags, unknown, gavel_supervisor::serve)
}
