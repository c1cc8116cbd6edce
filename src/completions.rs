//! `gavel completions`: a script that lets a shell complete Gavel's commands and flags.

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use clap_complete::Shell;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  gavel completions bash > ~/.local/share/bash-completion/completions/gavel
  gavel completions zsh > ~/.zfunc/_gavel
  gavel completions fish > ~/.config/fish/completions/gavel.fish")]
pub struct Args {
    shell: Shell,
}

pub fn run(args: &Args, mut command: clap::Command) -> Result<ExitCode> {
    // The generator panics on a failed write, so it gets a buffer.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "gavel", &mut script);
    std::io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}
