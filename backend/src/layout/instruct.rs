//! Gavel's own layout for stock chat models: one user turn for each prompt, read in the reply.
//!
//! ```text
//!            choice, score                 noul
//! user       Context:                      Context:
//!            {STATE}                       {STATE}
//!
//!            Question: {INSTRUCTIONS}      Question: {INSTRUCTIONS}
//!            Options:                      Answer Yes or No.
//!            (A) {OPTION}
//! assistant  Answer: (
//! ```
//!
//! Small models favour some positions and words. So a choice is read in two orders unless the request
//! sets `orderings`, a noul with and without its last line, and a score with its highest level first.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use gavel_protocol::{Content, Criteria, MAX_LEVELS, Question, QuestionType, Request};

use super::orderings::{self, ShownQuestion};
use super::python::text_or_json;
use super::readout::Meaning;
use super::temperature::Rule;
use super::template::ChatTemplate;
use super::tokenizer::{Encoder, Label, Tokenizer, label_ids};
use super::{AddRow, BareLayout, Files, Format, Layout, Loaded, PromptError, RowSink, Surface, decider};
use crate::row::Row;

pub const FORMAT: Format =
    Format { name: "instruct", recognises: |files, _| Ok(files.template_source()?.is_some()), load };

const CUE: &str = "Answer: (";
/// The quote makes the next word the answer itself, so the hidden state says most about it.
const BARE_CUE: &str = "Answer: \"";
const NOUL_ENDINGS: [&str; 2] = ["", "\nAnswer Yes or No."];
/// In how many orders a choice is read if the request does not say.
const DEFAULT_ORDERINGS: usize = 2;
/// These were fitted to SmolLM2-1.7B-Instruct.
const TEMPERATURES: [(QuestionType, f64); 3] =
    [(QuestionType::Choice, 0.68), (QuestionType::Noul, 0.56), (QuestionType::Score, 1.96)];

struct Instruct {
    letters: Vec<Label>,
    no_yes: Vec<u32>,
    /// The template's markup around the user turn's content.
    head: String,
    tail: String,
}

/// What follows the question in one prompt.
struct PromptEnding {
    text: String,
    /// The start of the assistant's reply.
    cue: &'static str,
    labels: Vec<u32>,
    meaning: Meaning,
}

impl Layout for Instruct {
    fn count_rows(&self, orderings: Option<usize>, questions: &[&Question]) -> usize {
        let rows = |question: &&Question| match question.criteria {
            Criteria::Noul { .. } => NOUL_ENDINGS.len(),
            _ => orderings::count(or_default(orderings), question),
        };
        questions.iter().map(rows).sum()
    }

    fn write(&self, encoder: &mut Encoder, request: &Request, sink: &mut RowSink) -> Result<(), PromptError> {
        let tokenizer = encoder.tokenizer();
        let context = self.context(encoder, &request.state)?;
        for shown in orderings::waves(or_default(request.orderings), &request.questions).flatten() {
            if !sink.wants(&shown) {
                continue;
            }
            let question = decider::instructions(shown.question.filled_instructions());
            for PromptEnding { text, cue, labels, meaning } in self.asks(&shown) {
                let text = tokenizer.quote(&format!("\n\nQuestion: {question}{text}"));
                let suffix = encoder.later_markup(&format!("{text}{}{cue}", self.tail))?;
                sink.add(Row::read_at_end(context.clone(), suffix, labels), vec![meaning])?;
            }
        }
        Ok(())
    }

    fn bare(&self) -> Option<&dyn BareLayout> {
        Some(self)
    }
}

impl BareLayout for Instruct {
    fn write_bare(
        &self,
        encoder: &mut Encoder,
        state: &Content,
        instructions: &[Option<&Content>],
        add: AddRow,
    ) -> Result<(), PromptError> {
        let context = self.context(encoder, state)?;
        for &instructions in instructions {
            let text =
                encoder.tokenizer().quote(&format!("\n\nQuestion: {}", decider::instructions(instructions)));
            let suffix = encoder.later_markup(&format!("{text}{}{BARE_CUE}", self.tail))?;
            add(Row::read_at_end(context.clone(), suffix, Vec::new()))?;
        }
        Ok(())
    }
}

impl Instruct {
    fn context(&self, encoder: &mut Encoder, state: &Content) -> Result<Arc<[u32]>, PromptError> {
        let state = encoder.tokenizer().quote(&text_or_json(state));
        Ok(encoder.markup(&format!("{}Context:\n{state}", self.head))?.into())
    }

    fn asks(&self, shown: &ShownQuestion) -> Vec<PromptEnding> {
        match &shown.question.criteria {
            Criteria::Choice(_) => vec![self.lettered(&decider::options(shown), shown.options())],
            Criteria::Score(levels) => {
                let highest_first =
                    Vec::from_iter(levels.iter().rev().map(|level| text_or_json(level).into()));
                vec![self.lettered(&highest_first, shown.options_reversed())]
            }
            Criteria::Noul { no, yes } => {
                let ask = |ending| PromptEnding {
                    text: format!("{}{}{ending}", noul_line("Yes", yes), noul_line("No", no)),
                    cue: "",
                    labels: self.no_yes.clone(),
                    meaning: shown.options(),
                };
                NOUL_ENDINGS.map(ask).into()
            }
        }
    }

    fn lettered(&self, options: &[String], meaning: Meaning) -> PromptEnding {
        let text = format!("\nOptions:{}", decider::option_lines(&self.letters, options));
        PromptEnding { text, cue: CUE, labels: label_ids(&self.letters, options.len()), meaning }
    }
}

fn noul_line(word: &str, description: &Option<Content>) -> String {
    match description {
        Some(description) if !description.is_blank() => format!("\n{word}: {}", text_or_json(description)),
        _ => String::new(),
    }
}

fn or_default(orderings: Option<usize>) -> Option<usize> {
    orderings.or(Some(DEFAULT_ORDERINGS))
}

fn load(files: &Files, tokenizer: &mut Tokenizer) -> Result<Loaded> {
    let (head, tail) = ChatTemplate::load(files)?.around_user_turn()?;
    let letters = tokenizer.labels(&format!("{tail}{CUE}"), "")?;
    ensure!(
        letters.len() >= MAX_LEVELS,
        "its tokenizer does not keep letters as single tokens after `{CUE}`"
    );
    let no = first_token_of_reply(tokenizer, &tail, "No")?;
    let yes = first_token_of_reply(tokenizer, &tail, "Yes")?;
    ensure!(no != yes, "its tokenizer starts the words Yes and No with the same token");
    Ok(Loaded {
        surface: Surface { max_options: letters.len(), ..Surface::default() },
        layout: Box::new(Instruct { letters, no_yes: vec![no, yes], head, tail }),
        temperature: Rule::PerType { by_type: TEMPERATURES.into(), otherwise: 1.0 },
    })
}

/// Finds the token that follows the template's `tail` when the assistant replies `word`.
fn first_token_of_reply(tokenizer: &Tokenizer, tail: &str, word: &str) -> Result<u32> {
    let mut encoder = Encoder::unlimited(tokenizer);
    let before = encoder.later_markup(tail)?;
    match encoder.later_markup(&format!("{tail}{word}"))?.strip_prefix(&before[..]) {
        Some([first, ..]) => Ok(*first),
        _ => bail!("the end of its chat template merges with the word `{word}`"),
    }
}
