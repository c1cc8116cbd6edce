//! `gavel serve` or `gavel check` as it was started: its flags, its variables and its `--config` file together.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::{ArgMatches, Args, Command, FromArgMatches};
use gavel_protocol::link::{ModelSettings, Settings};
use gavel_supervisor::{Access, Config, ConfigSource};
use tracing_subscriber::filter::LevelFilter;

use crate::config_file::ConfigFile;
use crate::flags::Flags;
use crate::logging::{self, Format};
use crate::variables::{self, Unknown};

/// What a restart applies. Any other flag belongs to the front, or is fixed at the first start.
const REREAD_FLAGS: [&str; 16] = [
    "api-key-file",
    "operator",
    "no-auth",
    "model",
    "layout",
    "temperature",
    "precision",
    "prefix-cache",
    "fitted",
    "plain-ops",
    "bf16",
    "profile",
    "threads",
    "max-tokens",
    "max-rows",
    "memory-cap",
];

struct Invocation {
    flags: Flags,
    named_models: Vec<(String, ArgMatches)>,
    matches: ArgMatches,
}

/// What it takes to read the invocation again.
struct Source {
    command: Command,
    file: Option<PathBuf>,
    at_start: ArgMatches,
}

/// Starts the log and runs `job`. A log of JSON also gets its error, so that stderr holds only JSON.
///
/// `A` is the subcommand's arguments, and `given` is what they say without the file.
pub fn run<A: Args>(
    given: &Flags,
    unknown: &[Unknown],
    job: impl FnOnce(Config, Box<dyn ConfigSource>) -> Result<()>,
) -> Result<ExitCode> {
    let command = variables::without_service_links(A::augment_args(Command::new("gavel")));
    let file = given.config.clone();
    let first = Invocation::read(command.clone(), file.as_deref());
    let Flags { log_format, log_level, .. } = *first.as_ref().map_or(given, |first| &first.flags);
    let (misspelt, strays): (Vec<_>, Vec<_>) = unknown.iter().partition(|variable| variable.is_misspelt());
    let [misspelt, strays] =
        [misspelt, strays].map(|each| Vec::from_iter(each.into_iter().map(Unknown::message)));
    let _flush = logging::start(log_format, log_level.max(LevelFilter::ERROR), &strays);
    let result = first.and_then(|first| {
        ensure!(misspelt.is_empty(), "{}. Rename it or unset it.", misspelt.join(". Also, "));
        let config = first.flags.config_with(first.named_models()?)?;
        job(config, Box::new(Source { command, file, at_start: first.matches }))
    });
    match result {
        Ok(()) => Ok(ExitCode::SUCCESS),
        Err(error) if log_format == Format::Json => {
            tracing::error!("{error:#}");
            Ok(ExitCode::FAILURE)
        }
        Err(error) => Err(error),
    }
}

impl ConfigSource for Source {
    fn access(&self) -> Result<Access> {
        Invocation::read(self.command.clone(), self.file.as_deref())?.flags.access()
    }

    fn settings(&self) -> Result<(Settings, Vec<String>)> {
        let now = Invocation::read(self.command.clone(), self.file.as_deref())?;
        Ok((now.flags.settings(now.named_models()?)?, needing_a_stop(&self.at_start, &now.matches)))
    }
}

impl Invocation {
    fn read(mut command: Command, file: Option<&Path>) -> Result<Self> {
        let mut named_models = Vec::new();
        if let Some(file) = file.map(ConfigFile::read).transpose()? {
            named_models = file.named_models(&command)?;
            command = file.lay_under(command)?;
        }
        // The subcommand's name stands where a program's would.
        let matches = command.try_get_matches_from(std::env::args_os().skip(1))?;
        Ok(Self { flags: Flags::from_arg_matches(&matches)?, named_models, matches })
    }

    /// Gives the named models, with their fitted files as they are now.
    fn named_models(&self) -> Result<Vec<ModelSettings>> {
        let read = |(name, matches): &(String, ArgMatches)| {
            Ok(ModelSettings { name: Some(name.clone()), ..Flags::from_arg_matches(matches)?.model()? })
        };
        self.named_models.iter().map(read).collect()
    }
}

fn needing_a_stop(first: &ArgMatches, now: &ArgMatches) -> Vec<String> {
    let mut changed = Vec::new();
    for flag in Flags::augment_args(Command::new("gavel")).get_arguments() {
        let name = flag.get_long().unwrap_or_default();
        let [was, is] =
            [first, now].map(|matches| matches.get_raw(flag.get_id().as_str()).map(Vec::from_iter));
        if was != is && !REREAD_FLAGS.contains(&name) {
            changed.push(name.to_owned());
        }
    }
    changed
}
