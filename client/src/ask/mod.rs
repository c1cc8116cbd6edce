//! `gavel ask`: one request from the command line, or the same questions about every record of a file.

mod bars;
mod batch;
mod columns;
mod output;
mod review;
mod writing;

use std::io::IsTerminal;
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use gavel_protocol::{Content, Style};
use indicatif::ProgressBar;

use self::review::{NEEDS_REVIEW, Review, Threshold, parse_threshold};
use crate::request;
use crate::server::{Heads, Server, ServerArgs};
use crate::terminal;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  gavel ask 'Is this urgent?' --state 'The site is down.'
  gavel ask 'Which team?' --option delivery --option 'billing=Charges and refunds' < mail.txt
  gavel ask 'How happy is the writer?' --level angry --level calm --level glad --state 'Thanks!'
  gavel ask --request examples/ticket.json | jq .answers.route.choice
  gavel ask --questions examples/questions.json --input examples/tickets.csv --output answers.csv
  gavel ask --questions team.json --input mail.xlsx --column text --threshold 0.8 --output routed.xlsx

Run an interrupted command again to resume it.")]
pub struct Args {
    #[command(flatten)]
    request: request::RequestArgs,
    /// Print the response as JSON even on a terminal
    #[arg(long, conflicts_with = "input")]
    json: bool,
    /// Mark for review a row with a confidence under this: 0.8, or team=0.8 for one question; may be repeated
    #[arg(long = "threshold", value_name = "[QUESTION=]CONFIDENCE", value_parser = parse_threshold)]
    thresholds: Vec<Threshold>,
    /// Get the model's own answers, whatever fitted heads the server has
    #[arg(long)]
    unfitted: bool,
    #[command(flatten)]
    batch: batch::BatchArgs,
    #[command(flatten)]
    server: ServerArgs,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut request = request::Request::new(&args.request)?;
    let questions = request.questions.clone();
    let review = Review::new(&args.thresholds, &questions)?;
    if let Some(input) = &args.batch.input {
        return batch::run(input, &args, &request, review.as_ref());
    }
    let server = Server::new(&args.server, 1)?;
    let state = request.take_state(&args.request)?;
    let no_bar = ProgressBar::hidden();
    let body = server.body(request.about(state));
    let heads = if args.unfitted { Heads::Bypassed } else { Heads::Used };
    let reply = server.answer(&body, heads, &[], |cause| terminal::show_wait(&no_bar, cause));
    let mut reply = reply.map_err(|failure| anyhow!("{}", failure.message()))?.response;
    let needs_review = review.map(|review| review.is_needed(Some(&reply)));
    let text = if args.json || !std::io::stdout().is_terminal() {
        reply
            .body
            .extend(needs_review.map(|needs_review| (NEEDS_REVIEW.into(), Content::Bool(needs_review))));
        Content::Object(reply.body).to_json(Style::Compact) + "\n"
    } else {
        let verdict =
            if needs_review == Some(true) { "This needs review: it is under the threshold.\n" } else { "" };
        bars::render(&questions, &reply).map_err(|problem| anyhow!(problem))? + verdict
    };
    terminal::print(&text)?;
    Ok(ExitCode::SUCCESS)
}
