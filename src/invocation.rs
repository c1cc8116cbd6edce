//! `gavel serve` or `gavel check` as it was started: its flags, its variables and its `--config` file together.

use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Result;
use clap::{ArgMatches, Args, Command, FromArgMatches};
use gavel_protocol::link::ModelSettings;
use gavel_supervisor::{Config, Options, Reread};
use tracing_subscriber::filter::LevelFilter;

use crate::config_file::ConfigFile;
use crate::flags::Flags;
use crate::logging::{self, Format};

/// What a restart applies. Any other flag belongs to the front, or is fixed at the first start.
const BACKEND_FLAGS: [&str; 13] = [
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
    named_models: Vec<ModelSettings>,
    matches: ArgMatches,
}

/// Starts the log and runs `job`. A log of JSON also gets its error, so that stderr holds only JSON.
///
/// `A` is the subcommand's arguments, and `given` is what they say without the file.
pub fn run<A: Args + 'static>(
    given: &Flags,
    warnings: &[String],
    job: impl FnOnce(Config, Options) -> Result<()>,
) -> Result<ExitCode> {
    let path = given.config.clone();
    let read = move || Invocation::read(A::augment_args(Command::new("gavel")), path.as_deref());
    let first = read();
    let Flags { log_format, log_level, .. } = *first.as_ref().map_or(given, |first| &first.flags);
    let _flush = logging::start(log_format, log_level.max(LevelFilter::ERROR), warnings);
    let result = first.and_then(|first| {
        let config = first.flags.config_with(first.named_models)?;
        let mut options = Options::default();
        options.hosted = first.flags.is_hosted();
        options.reread = Some(Arc::new(move || {
            let now = read()?;
            Ok(Reread::new(
                now.flags.settings(now.named_models)?,
                needing_a_stop(&first.matches, &now.matches),
            ))
        }));
        job(config, options)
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

impl Invocation {
    fn read(mut command: Command, file: Option<&std::path::Path>) -> Result<Self> {
        let mut named_models = Vec::new();
        if let Some(file) = file.map(ConfigFile::read).transpose()? {
            for (name, matches) in file.named_models(&command)? {
                let model = Flags::from_arg_matches(&matches)?.model()?;
                named_models.push(ModelSettings { name: Some(name), ..model });
            }
            command = file.lay_under(command)?;
        }
        // The subcommand's name stands where a program's would.
        let matches = command.try_get_matches_from(std::env::args_os().skip(1))?;
        Ok(Self { flags: Flags::from_arg_matches(&matches)?, named_models, matches })
    }
}

fn needing_a_stop(first: &ArgMatches, now: &ArgMatches) -> Vec<String> {
    let mut changed = Vec::new();
    for flag in Flags::augment_args(Command::new("gavel")).get_arguments() {
        let name = flag.get_long().unwrap_or_default();
        let [was, is] =
            [first, now].map(|matches| matches.get_raw(flag.get_id().as_str()).map(Vec::from_iter));
        if was != is && !BACKEND_FLAGS.contains(&name) {
            changed.push(name.to_owned());
        }
    }
    changed
}
