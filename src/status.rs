//! `gavel status`: what `GET /status` holds, for a person or as JSON.

use std::cmp::Reverse;
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;
use gavel_protocol::excerpt;
use gavel_protocol::status::{
    Account, Cause, HeadStatus, HistoryEntry, ModelStatus, OptionStatus, State, Status,
};

use crate::target::Target;

const SHOWN_RESTARTS: usize = 5;
const SHOWN_KEYS: usize = 5;
const SHOWN_OPTIONS: usize = 8;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  gavel status
  gavel status --port 8081 --json | jq '.history[0]'")]
pub struct Args {
    /// Print the JSON of `GET /status`
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: Target,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let status = args.target.connect()?.status()?;
    let mut out = io::stdout().lock();
    // The exit code is the answer even if nobody reads the rest.
    let _ = if args.json {
        writeln!(out, "{}", serde_json::to_string_pretty(&status)?)
    } else {
        describe(&mut out, &status)
    };
    Ok(if status.backend.state == State::Ready { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn describe(out: &mut impl Write, status: &Status) -> io::Result<()> {
    let backend = &status.backend;
    match backend.state.name() {
        state if state == backend.phase => writeln!(out, "state     {state}")?,
        state => writeln!(out, "state     {state} ({})", backend.phase)?,
    }
    if let (Some(model), Some(device), Some(name)) = (&backend.model, &backend.device, &backend.device_name) {
        writeln!(out, "model     {model}\ndevice    {device} ({name})")?;
    }
    for ModelStatus { name, model, waiting, running, account, .. } in &status.models {
        if let Some(name) = name {
            let answered = account.requests.answered;
            writeln!(
                out,
                "also      {name}: {model}; {answered} answered, {waiting} waiting, {running} running"
            )?;
        }
    }
    writeln!(
        out,
        "front     pid {}, up {}, version {}",
        status.pid,
        span(status.uptime_seconds),
        status.version
    )?;
    if let (Some(pid), Some(uptime)) = (backend.pid, backend.uptime_seconds) {
        let used = ByteSize(backend.memory.used);
        let peak = ByteSize(backend.memory.peak);
        let cap = backend.memory.cap.map_or("no cap".into(), |cap| format!("cap {}", ByteSize(cap)));
        writeln!(out, "backend   pid {pid}, up {}\nmemory    {used}, peak {peak}, {cap}", span(uptime))?;
    }
    describe_work(out, status)?;
    for head in &status.heads {
        describe_head(out, head)?;
    }
    if let Some(log) = status.decision_log {
        writeln!(out, "log       {} decisions written, {} dropped", log.written, log.dropped)?;
    }
    writeln!(out, "restarts  {}", status.restarts)?;
    for (age, HistoryEntry { incident, time }) in status.history.iter().take(SHOWN_RESTARTS).enumerate() {
        let cause = incident.cause.name();
        let message = incident.message.lines().next().unwrap_or_default();
        writeln!(out, "  {time}  {cause} after {}: {message}", span(incident.uptime_seconds))?;
        if age == 0 && incident.cause != Cause::Operator {
            for line in &incident.last_words {
                writeln!(out, "    | {line}")?;
            }
        }
    }
    Ok(())
}

fn describe_work(out: &mut impl Write, status: &Status) -> io::Result<()> {
    let Status { queue, requests, .. } = status;
    writeln!(out, "queue     {} waiting, {} running, limit {}", queue.waiting, queue.running, queue.limit)?;
    if let (Some(seconds), Some(speed)) = (queue.backlog_seconds, queue.tokens_per_second) {
        writeln!(out, "backlog   {} tokens, {seconds:.1} s at {speed:.0} a second", queue.backlog_tokens)?;
    }
    writeln!(
        out,
        "requests  {} answered, {} refused, {} failed, {} abandoned",
        requests.answered, requests.refused, requests.failed, requests.abandoned
    )?;
    let mut keys: Vec<_> = status.by_key.iter().collect();
    keys.sort_by_key(|(_, account)| Reverse(account.tokens.input));
    for (name, Account { requests, tokens, .. }) in keys.into_iter().take(SHOWN_KEYS) {
        writeln!(
            out,
            "  {name}: {} answered of {}, {} tokens",
            requests.answered, requests.total, tokens.input
        )?;
    }
    let shed: u64 = queue.shed.values().sum();
    if shed > 0 {
        writeln!(out, "shed      {shed} of the failed were turned away because the server was busy")?;
    }
    Ok(())
}

fn describe_head(out: &mut impl Write, head: &HeadStatus) -> io::Result<()> {
    let model = head.model.as_ref().map(|name| format!(" on {name}")).unwrap_or_default();
    let (question, file) = (excerpt(&head.question), excerpt(&head.head));
    writeln!(out, "head      `{question}` in {file}{model}: {} answered", head.answers)?;
    let Some(confidence) = head.mean_confidence else { return Ok(()) };
    let percent = |part: u64, whole: u64| format!("{:.1}%", 100.0 * part as f64 / whole as f64);
    write!(out, "  mean confidence {confidence:.2}")?;
    if let Some(expected) = head.expected_unfamiliar_share {
        let unfamiliar = percent(head.unfamiliar, head.answers);
        write!(out, "; {unfamiliar} unfamiliar, where {:.1}% is expected", 100.0 * expected)?;
    }
    writeln!(out)?;
    let all_labels: usize = head.options.iter().filter_map(|option| option.labels).sum();
    let mut options = Vec::from_iter(&head.options);
    options.sort_by_key(|option| Reverse(option.answers));
    for OptionStatus { option, answers, labels } in options.iter().take(SHOWN_OPTIONS) {
        let of_labels =
            labels.map(|labels| format!(", {:>6} of labels", percent(labels as u64, all_labels as u64)));
        writeln!(
            out,
            "  {:>6} of answers{}: {option}",
            percent(*answers, head.answers),
            of_labels.unwrap_or_default()
        )?;
    }
    if options.len() > SHOWN_OPTIONS {
        writeln!(out, "  --json has all {} options", options.len())?;
    }
    Ok(())
}

fn span(seconds: f64) -> humantime::FormattedDuration {
    humantime::format_duration(Duration::from_secs(seconds as u64))
}
