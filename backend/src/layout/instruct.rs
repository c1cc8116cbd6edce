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

use std::borrow::Cow;

use anyhow::{Result, bail, ensure};
use gavel_protocol::{Content, Criteria, MAX_LEVELS, Question, QuestionType, Request};

use super::orderings::{self, Shown};
use super::python::text_or_json;
use super::readout::Meaning;
use super::temperature::Rule;
use super::template::ChatTemplate;
use super::tokenizer::{Label, Tokenizer, label_ids};
use super::{Format, Layout, Loaded, Plan, PromptError, Surface, decider};
use crate::{folder::Folder, row::Row};

pub const FORMAT: Format =
    Format { name: "instruct", recognises: |folder, _| ChatTemplate::exists(folder), load };

const CUE: &str = "Answer: (";
const NOUL_ENDINGS: [&str; 2] = ["", "\nAnswer Yes or No."];
/// Fitted to SmolLM2-1.7B-Instruct.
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
struct Ask {
    text: String,
    cue: &'static str,
    labels: Vec<u32>,
    meaning: Meaning,
}

impl Layout for Instruct {
    fn count_rows(&self, request: &Request) -> usize {
        let request = in_two_orders(request);
        let rows = |question: &Question| match question.criteria {
            Criteria::Noul { .. } => NOUL_ENDINGS.len(),
            _ => orderings::count(&request, question),
        };
        request.questions.iter().map(rows).sum()
    }

    fn write(&self, tokenizer: &Tokenizer, request: &Request, plan: &mut Plan) -> Result<(), PromptError> {
        let state = tokenizer.quote(&text_or_json(&request.state));
        let context = tokenizer.markup(&format!("{}Context:\n{state}", self.head))?;
        for shown in orderings::waves(&in_two_orders(request)).flatten().filter(|shown| shown.is_read) {
            let question = decider::instructions(&shown.question);
            for Ask { text, cue, labels, meaning } in self.asks(&shown) {
                let text = tokenizer.quote(&format!("\n\nQuestion: {question}{text}"));
                let ask = tokenizer.markup(&format!("{text}{}{cue}", self.tail))?;
                plan.add(
                    Row::read_at_end(Default::default(), [&context[..], &ask].concat(), labels),
                    [meaning],
                )?;
            }
        }
        Ok(())
    }
}

impl Instruct {
    fn asks(&self, shown: &Shown) -> Vec<Ask> {
        let lettered = |options: Vec<String>, meaning| {
            let lines =
                self.letters.iter().zip(&options).map(|(label, text)| format!("\n({}) {text}", label.name));
            let text = format!("\nOptions:{}", String::from_iter(lines));
            vec![Ask { text, cue: CUE, labels: label_ids(&self.letters, options.len()), meaning }]
        };
        match &shown.question.criteria {
            choice @ Criteria::Choice(_) => lettered(decider::options(choice), shown.options()),
            Criteria::Score(levels) => {
                let highest_first = levels.iter().rev().map(|level| text_or_json(level).into());
                lettered(highest_first.collect(), shown.options_reversed())
            }
            Criteria::Noul { no, yes } => {
                let side = |word: &str, text: &Option<Content>| match text {
                    Some(text) if !text.is_blank() => format!("\n{word}: {}", text_or_json(text)),
                    _ => String::new(),
                };
                let ask = |ending| Ask {
                    text: format!("{}{}{ending}", side("Yes", yes), side("No", no)),
                    cue: "",
                    labels: self.no_yes.clone(),
                    meaning: shown.options(),
                };
                NOUL_ENDINGS.map(ask).into()
            }
        }
    }
}

fn in_two_orders(request: &Request) -> Cow<'_, Request> {
    match request.orderings {
        Some(_) => Cow::Borrowed(request),
        None => Cow::Owned(Request { orderings: Some(2), ..request.clone() }),
    }
}

fn load(folder: &Folder, tokenizer: &mut Tokenizer) -> Result<Loaded> {
    let (head, tail) = ChatTemplate::load(folder)?.around_user_turn()?;
    let letters = tokenizer.labels(&format!("{tail}{CUE}"), "")?;
    ensure!(
        letters.len() >= MAX_LEVELS,
        "its tokenizer does not keep letters as single tokens after `{CUE}`"
    );
    let opening = tokenizer.markup(&tail)?;
    let first_token = |word| match tokenizer.markup(&format!("{tail}{word}"))?.strip_prefix(&opening[..]) {
        Some([first, ..]) => Ok(*first),
        _ => bail!("the end of its chat template merges with the word `{word}`"),
    };
    let no_yes = vec![first_token("No")?, first_token("Yes")?];
    ensure!(no_yes[0] != no_yes[1], "its tokenizer starts the words Yes and No with the same token");
    Ok(Loaded {
        surface: Surface { max_options: letters.len(), ..Surface::default() },
        layout: Box::new(Instruct { letters, no_yes, head, tail }),
        temperature: Rule::PerType { by_type: TEMPERATURES.into(), otherwise: 1.0 },
    })
}
