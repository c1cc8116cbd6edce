//! The `gavel` command. Each subcommand is a file with its `Args` and a `run`.

mod check;
mod completions;
mod config_file;
mod fitted;
mod flags;
mod invocation;
mod logging;
mod pull;
mod reload;
mod restart;
mod serve;
mod status;
mod target;
mod values;
mod variables;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use gavel_client::{ask, eval, fit, pick};

/// A self-hosted server for decision models.
#[derive(Parser)]
#[command(name = "gavel", version, max_term_width = 110)]
#[command(after_help = "Examples:
  gavel serve
  gavel ask 'Is this urgent?' --state 'The site is down.'
  gavel eval examples/labelled.jsonl")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve a model over HTTP
    Serve(Box<serve::Args>),
    /// Say whether `serve` would start with these flags, and what it would need
    Check(Box<check::Args>),
    /// Download a model from the hub, and verify it
    Pull(pull::Args),
    /// Show a running server's state; exit 0 only when it is ready
    Status(status::Args),
    /// Replace a running server's backend without failing a request
    Restart(restart::Args),
    /// Have a running server reread its keys, lift its quarantines and reopen its decision log
    Reload(reload::Args),
    /// Ask a server one question, or the same questions about every row of a file
    Ask(Box<ask::Args>),
    /// Measure a server's accuracy and calibration on labelled rows
    Eval(Box<eval::Args>),
    /// Train on labelled rows, for better answers from the same model
    Fit(Box<fit::Args>),
    /// Choose the rows that are most worth labelling next
    Pick(Box<pick::Args>),
    /// Print a completion script for a shell
    Completions(completions::Args),
}

fn main() -> ExitCode {
    let matches = variables::without_service_links(Cli::command()).get_matches();
    let command = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()).command;
    let unknown = variables::unknown(&Cli::command());
    let warnings: Vec<_> = unknown.iter().map(variables::Unknown::message).collect();
    // A command that has a log puts them there.
    if !matches!(command, Command::Serve(_) | Command::Check(_) | Command::Pull(_)) {
        for warning in &warnings {
            let _ = writeln!(std::io::stderr(), "warning: {warning}");
        }
    }
    let result = match command {
        Command::Serve(args) => serve::run(*args, &unknown),
        Command::Check(args) => check::run(*args, &unknown),
        Command::Pull(args) => pull::run(args, &warnings),
        Command::Status(args) => status::run(&args),
        Command::Restart(args) => restart::run(&args),
        Command::Reload(args) => reload::run(&args),
        Command::Ask(args) => ask::run(*args),
        Command::Eval(args) => eval::run(*args),
        Command::Fit(args) => fit::run(*args),
        Command::Pick(args) => pick::run(*args),
        Command::Completions(args) => completions::run(&args, Cli::command()),
    };
    result.unwrap_or_else(|error| {
        let _ = writeln!(std::io::stderr(), "error: {error:#}");
        ExitCode::FAILURE
    })
}
