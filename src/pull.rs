//! `gavel pull`: brings a hub model into the cache, and verifies it.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use gavel_protocol::link::{ModelSettings, Settings};
use gavel_supervisor::check::pull;
use tracing_subscriber::filter::LevelFilter;

use crate::flags::{find_backend, split_at_commas};
use crate::logging::{self, Format};
use crate::values;

#[derive(clap::Args)]
#[command(after_help = "HF_HOME, HF_TOKEN and HF_ENDPOINT mean what they do to Hugging Face's own tools.

Examples:
  gavel pull HuggingFaceTB/SmolLM2-1.7B-Instruct
  HF_HOME=/var/cache/gavel gavel pull Mapika/decider-2b@main")]
pub struct Args {
    /// A hub repository, with an optional @revision
    model: String,
    /// Give up after this long without progress
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = values::duration)]
    stall_timeout: Duration,
    /// The backend program [default: gavel-backend, beside this one]
    #[arg(long, env = "GAVEL_BACKEND", value_name = "PATH")]
    backend: Option<PathBuf>,
}

pub fn run(args: Args, warnings: &[String]) -> Result<ExitCode> {
    let flush = logging::start(Format::Text, LevelFilter::INFO, warnings);
    let settings = Settings {
        models: vec![ModelSettings { sources: split_at_commas(&args.model), ..ModelSettings::default() }],
        build: env!("BUILD_ID").into(),
        ..Settings::default()
    };
    let pulled = pull(&find_backend(args.backend)?, settings, args.stall_timeout)?;
    drop(flush);
    let folders: Vec<_> = pulled.folders.iter().map(|folder| folder.display().to_string()).collect();
    let _ = writeln!(io::stdout(), "{} is in {}", pulled.model, folders.join(" and "));
    Ok(ExitCode::SUCCESS)
}
