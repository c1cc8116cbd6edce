//! `gavel reload`: rereads the keys, lifts the quarantines and reopens the decision log. It leaves the backend alone.

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;

use crate::target::Target;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  gavel reload      # after editing --api-key-file or moving --decision-log away; the backend is not touched")]
pub struct Args {
    #[command(flatten)]
    target: Target,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let reloaded = args.target.connect()?.reload()?;
    let keys = match reloaded.keys {
        0 => "no --api-key-file to reread".into(),
        count => format!("{} accepted", counted(count, "key")),
    };
    let _ = writeln!(
        std::io::stdout(),
        "Reloaded; {keys}, {} lifted",
        counted(reloaded.lifted_quarantines, "quarantine")
    );
    Ok(ExitCode::SUCCESS)
}

fn counted(count: usize, noun: &str) -> String {
    if count == 1 { format!("1 {noun}") } else { format!("{count} {noun}s") }
}
