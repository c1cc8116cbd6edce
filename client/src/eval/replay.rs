//! Asks a decision log's requests again, and reports which answers change.

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use gavel_protocol::{Content, excerpt};
use indexmap::IndexMap;
use serde::Serialize;

use super::Args;
use crate::answer::{Answer, Question, text};
use crate::input::{Record, UserFile};
use crate::query::{Outcome, Place, Query};
use crate::request::Request;
use crate::server::{Failure, Heads, Reply, Server};
use crate::sweep::Sweep;
use crate::terminal::{self, counted, percent, printable};

/// How many changes, and how many kinds of change for each question, the report for a person lists.
const LISTED: usize = 20;

/// A line of the log.
struct Decision {
    id: String,
    state: Content,
    request: Request,
    model_name: Option<String>,
    heads: Heads,
    /// One for each question.
    answers: Vec<Answer>,
}

struct DecisionQuery<'a> {
    server: &'a Server,
    place: Place<'a>,
    decision: Result<Decision, String>,
}

#[derive(Default, Serialize)]
struct Replay {
    model: String,
    fingerprint: Option<String>,
    rows: usize,
    failed_rows: usize,
    compared: usize,
    /// The largest move of any option's probability.
    largest_shift: f64,
    by_question: IndexMap<String, QuestionTally>,
    changed: Vec<Change>,
}

#[derive(Default, Serialize)]
struct QuestionTally {
    compared: usize,
    changed: usize,
}

#[derive(Serialize)]
struct Change {
    line: usize,
    id: String,
    question: String,
    before: Pick,
    after: Pick,
    state: Content,
}

#[derive(Serialize)]
struct Pick {
    option: String,
    probability: f64,
}

pub fn run(file: &UserFile, args: &Args) -> Result<ExitCode> {
    let has_labels = args.labelled.questions_file().is_some();
    ensure!(
        !has_labels && args.save.is_none() && args.against.is_none() && args.wrong.is_none(),
        "{} is a decision log, which has no labels, so --questions, --save, --against and --wrong do not apply; \
         --json lists every change",
        file.name
    );
    let workers = args.concurrency.into();
    let server = &Server::new(&args.server, workers)?;
    let sweep = Sweep::new(file.check_text()?, workers);
    let mut records = file.json_records();
    let query = |record: Record| DecisionQuery {
        server,
        place: Place { file: &file.name, line: record.line },
        decision: Decision::of(record, args.unfitted),
    };
    let queries =
        move |most| Ok(records.take_ready(most)?.map(|group| group.into_iter().map(query).collect()));
    let mut replay = Replay::default();
    sweep.run_once(queries, "run the command again", |query: DecisionQuery, outcome| {
        replay.rows += 1;
        let (Ok(decision), Ok(stamped)) = (query.decision, outcome) else {
            replay.failed_rows += 1;
            return Ok(());
        };
        replay.fingerprint = stamped.fingerprint;
        replay.compare(query.place.line, &decision, &stamped.response).map_err(anyhow::Error::msg)
    })?;
    ensure!(replay.compared > 0, "no row of {} could be asked again", file.name);
    terminal::print(&if args.json {
        serde_json::to_string_pretty(&replay)? + "\n"
    } else {
        replay.render()
    })?;
    let (changed, allowed) = (replay.changed.len(), args.max_changed.unwrap_or(usize::MAX));
    ensure!(changed <= allowed, "{} changed, and --max-changed is {allowed}", counted(changed, "answer"));
    Ok(if replay.failed_rows == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

impl Decision {
    fn of(record: Record, unfitted: bool) -> Result<Self, String> {
        let Content::Object(mut logged) = record.state(&[])? else {
            return Err("it is not a decision".into());
        };
        let mut take =
            |name: &str| logged.swap_remove(name).ok_or_else(|| format!("the row has no `{name}`"));
        let state = take("state")?;
        let mut fields = IndexMap::from([("questions".to_owned(), take("questions")?)]);
        fields.extend(take("orderings").map(|count| ("orderings".to_owned(), count)));
        // Without --model, each request goes to the model of the name that answered it.
        let model_name = take("model_name").ok().as_ref().map(text);
        fields.extend(model_name.as_deref().map(|name| ("model".to_owned(), name.into())));
        let heads = if unfitted || take("unfitted").is_ok() { Heads::Bypassed } else { Heads::Used };
        let id = take("id").as_ref().map(text).unwrap_or_default();
        let request = Request::of_fields(fields)?;
        let reply = Reply { body: logged, latency: Duration::ZERO };
        let answers =
            request.questions.iter().map(|question| question.answer_in(&reply)).collect::<Result<_, _>>();
        Ok(Self {
            id,
            state,
            model_name,
            heads,
            answers: answers.map_err(|_| "the row lacks its answers")?,
            request,
        })
    }
}

impl Query for DecisionQuery<'_> {
    type Response = Reply;

    fn place(&self) -> Place<'_> {
        self.place
    }

    fn key(&self) -> Result<String, String> {
        let decision = self.decision.as_ref().map_err(String::clone)?;
        Ok(self.server.body(decision.request.about(decision.state.clone())))
    }

    fn model(&self) -> Option<&str> {
        self.decision.as_ref().ok()?.model_name.as_deref()
    }

    fn send(&self, waiting: impl FnMut(&str)) -> Outcome<Reply> {
        let decision = self.decision.as_ref().map_err(|problem| Failure::Request(problem.clone()))?;
        let body = self.key().map_err(Failure::Request)?;
        self.server.answer(&body, decision.heads, &decision.request.questions, waiting)
    }
}

impl Replay {
    fn compare(&mut self, line: usize, decision: &Decision, reply: &Reply) -> Result<(), String> {
        self.model = reply.model().into();
        for (question, before) in decision.request.questions.iter().zip(&decision.answers) {
            let after = question.answer_in(reply)?;
            let shifts =
                before.probabilities.iter().zip(&after.probabilities).map(|(was, is)| (was - is).abs());
            self.largest_shift = shifts.fold(self.largest_shift, f64::max);
            self.compared += 1;
            let tally = self.by_question.entry(question.id.clone()).or_default();
            tally.compared += 1;
            if before.pick() != after.pick() {
                tally.changed += 1;
                self.changed.push(Change {
                    line,
                    id: decision.id.clone(),
                    question: question.id.clone(),
                    before: Pick::of(question, before),
                    after: Pick::of(question, &after),
                    state: decision.state.clone(),
                });
            }
        }
        Ok(())
    }

    fn render(&self) -> String {
        let mut lines = vec![format!(
            "{}: {} of {} changed, in {} asked again; no probability moved by more than {:.3}",
            printable(&self.model),
            self.changed.len(),
            counted(self.compared, "answer"),
            counted(self.rows - self.failed_rows, "decision"),
            (self.largest_shift * 1e3).ceil() / 1e3
        )];
        for (id, tally) in self.by_question.iter().filter(|(_, tally)| tally.changed > 0).take(LISTED) {
            let share = percent(tally.changed as f64 / tally.compared as f64);
            lines.push(format!(
                "\nQuestion `{}`: {} of {} changed ({share})",
                excerpt(id),
                tally.changed,
                tally.compared
            ));
            let mut moves = BTreeMap::<_, usize>::new();
            for change in self.changed.iter().filter(|change| change.question == *id) {
                *moves.entry((&change.before.option, &change.after.option)).or_default() += 1;
            }
            let mut moves = Vec::from_iter(moves);
            moves.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
            let line = |((from, to), count): &((&String, &String), usize)| {
                format!("  {count:7}  {} -> {}", excerpt(from), excerpt(to))
            };
            lines.extend(moves.iter().take(LISTED).map(line));
        }
        lines.extend((!self.changed.is_empty()).then(String::new));
        for Change { line, question, before, after, state, .. } in self.changed.iter().take(LISTED) {
            let [before, after] = [before, after]
                .map(|pick| format!("{} {}", excerpt(&pick.option), percent(pick.probability)));
            lines.push(format!(
                "  line {line} {}: {before} -> {after}: {}",
                excerpt(question),
                excerpt(&text(state))
            ));
        }
        if self.changed.len() > LISTED {
            lines.push(format!("  These are the first {LISTED}; --json has them all."));
        }
        lines.join("\n") + "\n"
    }
}

impl Pick {
    fn of(question: &Question, answer: &Answer) -> Self {
        Self { option: question.options[answer.pick()].clone(), probability: answer.top_probability() }
    }
}
