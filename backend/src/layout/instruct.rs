//! Gavel's own layout for stock chat models: one user turn for each question, read in the reply.
//!
//! ```text
//! user       Context:                      Context:
//!            {STATE}                       {STATE}
//!
//!            Question: {INSTRUCTIONS}      Question: {INSTRUCTIONS}
//!            Options:                      Answer Yes or No.
//!            (A) {OPTION}
//! assistant  Answer: (                     Answer:
//! ```

use anyhow::{Result, ensure};
use gavel_protocol::{Content, Criteria, Error, MAX_LEVELS, Request};

use super::orderings::{self, Shown};
use super::python::text_or_json;
use super::readout::Meaning;
use super::temperature::Rule;
use super::template::ChatTemplate;
use super::tokenizer::{Label, Tokenizer, label_ids};
use super::{Format, Layout, Loaded, Plan, Surface, decider};
use crate::{folder::Folder, row::Row};

pub const FORMAT: Format =
    Format { name: "instruct", recognises: |folder, _| ChatTemplate::exists(folder), load };

const LETTER_CUE: &str = "Answer: (";
const WORD_CUE: &str = "Answer:";

struct Instruct {
    letters: Vec<Label>,
    no_yes: Vec<u32>,
    /// The template's markup around the user turn's content.
    head: String,
    tail: String,
}

/// One question's part of a prompt.
struct Ask {
    text: String,
    cue: &'static str,
    labels: Vec<u32>,
    meaning: Meaning,
}

impl Layout for Instruct {
    fn write(&self, tokenizer: &Tokenizer, request: &Request, plan: &mut Plan) -> Result<(), Error> {
        let state = tokenizer.quote(&text_or_json(&request.state));
        let context = tokenizer.markup(&format!("{}Context:\n{state}", self.head))?;
        for shown in orderings::waves(request).flatten().filter(|shown| shown.is_read) {
            let Ask { text, cue, labels, meaning } = self.ask(&shown);
            let ask = tokenizer.markup(&format!("{}{}{cue}", tokenizer.quote(&text), self.tail))?;
            plan.add(Row::read_at_end([&context[..], &ask].concat(), labels), [meaning])?;
        }
        Ok(())
    }
}

impl Instruct {
    fn ask(&self, shown: &Shown) -> Ask {
        let heading = format!("\n\nQuestion: {}", decider::instructions(&shown.question));
        let lettered = |options: Vec<String>, meaning| {
            let lines =
                self.letters.iter().zip(&options).map(|(label, text)| format!("\n({}) {text}", label.name));
            let text = format!("{heading}\nOptions:{}", String::from_iter(lines));
            Ask { text, cue: LETTER_CUE, labels: label_ids(&self.letters, options.len()), meaning }
        };
        match &shown.question.criteria {
            choice @ Criteria::Choice(_) => lettered(decider::options(choice), shown.options()),
            Criteria::Score(levels) => lettered(
                levels.iter().rev().map(|level| text_or_json(level).into()).collect(),
                shown.options_reversed(),
            ),
            Criteria::Noul { no, yes } => {
                let side = |word: &str, text: &Option<Content>| match text {
                    Some(text) if !text.is_blank() => format!("\n{word}: {}", text_or_json(text)),
                    _ => String::new(),
                };
                let text = format!("{heading}{}{}\nAnswer Yes or No.", side("Yes", yes), side("No", no));
                Ask { text, cue: WORD_CUE, labels: self.no_yes.clone(), meaning: shown.options() }
            }
        }
    }
}

fn load(folder: &Folder, tokenizer: &mut Tokenizer) -> Result<Loaded> {
    let (head, tail) = ChatTemplate::load(folder)?.around_user_turn()?;
    let letters = tokenizer.labels(&format!("{tail}{LETTER_CUE}"), "")?;
    ensure!(
        letters.len() >= MAX_LEVELS,
        "its tokenizer does not keep letters as single tokens after `{LETTER_CUE}`"
    );
    let cue = tokenizer.text(WORD_CUE)?;
    let first_token = |word| match tokenizer.text(&format!("{WORD_CUE} {word}"))?.strip_prefix(&cue[..]) {
        Some([first, ..]) => Ok(*first),
        _ => anyhow::bail!("its tokenizer merges `{WORD_CUE}` with the word after it"),
    };
    let no_yes = vec![first_token("No")?, first_token("Yes")?];
    ensure!(no_yes[0] != no_yes[1], "its tokenizer starts the words Yes and No with the same token");
    let surface = Surface { max_options: letters.len(), ..Surface::default() };
    Ok(Loaded {
        layout: Box::new(Instruct { letters, no_yes, head, tail }),
        temperature: Rule::fixed(1.0),
        surface,
    })
}
