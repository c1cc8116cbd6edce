//! What a person sees: bars, progress, and other people's text made safe to print.

use std::io::{self, Write};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};

/// A bar that fills `share` of `width` cells, to an eighth of a cell, padded with spaces.
pub fn bar(share: f64, width: usize) -> String {
    const EIGHTHS: [&str; 8] = ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"];
    let eighths = (share.clamp(0.0, 1.0) * (width * 8) as f64).round() as usize;
    format!("{:width$}", "█".repeat(eighths / 8) + EIGHTHS[eighths % 8])
}

/// Escapes control characters, so that the text stays on one line and cannot move the cursor or set colours.
pub fn printable(text: &str) -> String {
    let escaped = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.to_string() };
    text.trim().chars().map(escaped).collect()
}

/// Makes a progress bar, which is drawn on stderr if that is a terminal. It counts `things`.
pub fn progress(length: Option<usize>, things: &str) -> ProgressBar {
    let (bar, template) = match length {
        Some(length) => {
            (ProgressBar::new(length as u64), format!("{{bar:30}} {{pos}}/{{len}} {things}, {{eta}} left"))
        }
        None => (ProgressBar::no_length(), format!("{{pos}} {things}")),
    };
    bar.with_style(ProgressStyle::with_template(&(template + " {wide_msg}")).expect("the template is valid"))
}

/// Counts one more thing as done, which also ends a wait.
pub fn advance(progress: &ProgressBar) {
    if !progress.message().is_empty() {
        progress.set_message("");
    }
    progress.inc(1);
}

/// Shows why a request is waiting: beside the bar, or as a line where there is no bar.
pub fn show_wait(progress: &ProgressBar, cause: &str) {
    let message = format!("(trying again: {cause})");
    if progress.is_hidden() && progress.message() != message {
        note(&message);
    }
    progress.set_message(message);
}

/// Writes a line to stderr. If nobody reads that any more, the work goes on without it.
pub fn note(text: impl AsRef<str>) {
    let _ = writeln!(io::stderr(), "{}", text.as_ref());
}

/// Writes to stdout. It is no error if the other end has closed the pipe, as `head` does.
pub fn print(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write to standard output"),
    }
}

/// A count and its noun, such as `1 answer` or `2 answers`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn percent(share: f64) -> String {
    format!("{:.1}%", share * 100.0)
}

/// Reads `0.05` or `5%`.
pub fn parse_share(given: &str) -> Option<f64> {
    match given.strip_suffix('%') {
        Some(percent) => percent.trim().parse().ok().map(|percent: f64| percent / 100.0),
        None => given.parse().ok(),
    }
}
