//! `gavel restart`: returns when the new backend is ready, or fails with the cause.

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};

use crate::target::Target;

#[derive(clap::Args)]
#[command(
    after_help = "The old backend serves until the new model has been downloaded and checked. Until then,
Ctrl-C calls the restart off.

Examples:
  gavel restart                      # reread the key file and --config, and load the models again
  gavel restart --model ./tuned      # swap; the previous model stays if this one fails"
)]
pub struct Args {
    /// Serve this hub repository or folder from now on; give it twice for an ensemble
    // This flag has no variable, because GAVEL_MODEL in an operator's shell must not turn a restart into a swap.
    #[arg(long = "model", value_name = "MODEL")]
    models: Vec<String>,
    #[command(flatten)]
    target: Target,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let models = args.models.iter().map(|model| from_any_folder(model)).collect::<Result<_>>()?;
    let restarted = args.target.connect()?.restart(models)?;
    let _ = writeln!(std::io::stdout(), "Restarted; serving {}", restarted.model);
    if !restarted.needs_stop.is_empty() {
        let names = restarted.needs_stop.join(", ");
        let _ =
            writeln!(std::io::stderr(), "warning: these changes take effect only after a full stop: {names}");
    }
    Ok(ExitCode::SUCCESS)
}

/// Makes a folder's path absolute, since the server has a working directory of its own.
fn from_any_folder(model: &str) -> Result<String> {
    if !model.starts_with('.') && !Path::new(model).exists() {
        return Ok(model.into());
    }
    let path = std::path::absolute(model).with_context(|| format!("cannot resolve --model {model}"))?;
    path.to_str().map(String::from).with_context(|| format!("the path {} is not UTF-8", path.display()))
}
