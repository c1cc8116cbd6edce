//! KnowLine: one prompt for each question, in the checkpoint's own chat template, read after `Answer:`.
//!
//! ```text
//! user  {STATE}                          or the state's own turns
//! user  {ASK}
//!
//!       Question: {INSTRUCTIONS}
//!       Options:
//!       A. {OPTION}
//! user  Read the same input again before answering:      a short request has all of it twice
//!       {STATE}
//! user  {ASK} ...
//! ```
//!
//! Some releases put a header that lists the questions before a state that is read once.
//!
//! The first reading follows `render` in llm2jev's prompt.py. No package has the second, or the header: they belong
//! to `knowline_layout.py` in the checkpoint's repository, and are written here from a description of that file.

mod flat;
mod release;
mod turns;

use anyhow::{Result, ensure};
use gavel_protocol::{Content, Criteria, Error, MAX_OPTIONS, Request};

use super::chat_state::{self, Conversation};
use super::orderings::{self, ShownQuestion};
use super::python::trim_end;
use super::slotted::SlottedPrompt;
use super::temperature::Rule;
use super::template::{ChatTemplate, turn};
use super::tokenizer::{Encoder, Label, SLOT, Tokenizer, label_ids};
use super::{AddRow, BareLayout, Files, Format, Layout, Loaded, PromptError, RowSink, Surface};
use crate::row::Row;
use flat::flat;
use release::Release;
pub use release::{LAUNCHER, SCRIPT, SERVER, TEMPERATURES};
use turns::{Neighbours, Reading, with_question};

pub const FORMAT: Format =
    Format { name: "knowline", recognises: |files, _| Ok(release::is_marked(files.folder)), load };

const HEADER: &str = "Questions that will be asked about the conversation or state below:";
/// A request is read twice if one reading takes at most this many tokens, counting the shared opening once.
const MAX_TOKENS_TO_READ_TWICE: usize = 3000;
const CUE: &str = "Answer:";
/// While a template's output is tokenized, it is held with spare capacity, unquoted, and joined to a
/// question.
const MARKUP_COPIES: u64 = 4;
/// Quoting can make text four times as long. It is then held with spare capacity, in a turn, and by the template.
const HEADER_COPIES: u64 = 20;

struct KnowLine {
    template: ChatTemplate,
    labels: Vec<Label>,
    release: Release,
}

impl Layout for KnowLine {
    fn check(&self, request: &Request) -> Result<(), Error> {
        match chat_state::messages(&request.state) {
            Some(turns) => chat_state::check(turns),
            None => Ok(()),
        }
    }

    fn write(&self, encoder: &mut Encoder, request: &Request, sink: &mut RowSink) -> Result<(), PromptError> {
        let once = self.prompt(encoder, &request.state, Reading::Once)?;
        let mut twice = None;
        let mut headed = None;
        for wave in orderings::waves(request.orderings, &request.questions) {
            let mut prompt = &once;
            if self.release.reads_twice && self.is_short(encoder, &once, &wave)? {
                if twice.is_none() {
                    twice = Some(self.prompt(encoder, &request.state, Reading::Twice)?);
                }
                prompt = twice.as_ref().unwrap_or(prompt);
            } else if let Some(limit) = self.release.header_up_to.filter(|&limit| once.prefix().len() < limit)
            {
                if headed.is_none() {
                    headed = Some(self.headed_prompt(encoder, request)?);
                }
                if let Some(headed) = &headed
                    && self.fits(encoder, headed, &wave, limit)?
                {
                    prompt = headed;
                }
            }
            for shown in &wave {
                if !sink.wants(shown) {
                    continue;
                }
                let criteria = &shown.question.criteria;
                let labels = label_ids(&self.labels, criteria.option_count());
                // A noul shows Yes before No.
                let is_noul = matches!(criteria, Criteria::Noul { .. });
                let meaning = if is_noul { shown.options_reversed() } else { shown.options() };
                let suffix = prompt.fill(encoder, &self.question_text(shown))?;
                sink.add(Row::read_at_end(prompt.prefix().clone(), suffix, labels), vec![meaning])?;
            }
        }
        Ok(())
    }

    fn bare(&self) -> Option<&dyn BareLayout> {
        Some(self)
    }
}

impl BareLayout for KnowLine {
    fn write_bare(
        &self,
        encoder: &mut Encoder,
        state: &Content,
        instructions: &[Option<&Content>],
        add: AddRow,
    ) -> Result<(), PromptError> {
        let prompt = self.prompt(encoder, state, Reading::Once)?;
        for &given in instructions {
            let suffix = prompt.fill(encoder, &format!("Question: {}", stem(given)))?;
            add(Row::read_at_end(prompt.prefix().clone(), suffix, Vec::new()))?;
        }
        Ok(())
    }
}

impl KnowLine {
    /// Whether the request, as `wave` shows it, is short enough to be read twice.
    fn is_short(
        &self,
        encoder: &mut Encoder,
        once: &SlottedPrompt,
        wave: &[ShownQuestion],
    ) -> Result<bool, PromptError> {
        let opening = once.opening_length(encoder)?;
        let mut total = opening;
        for shown in wave {
            if total > MAX_TOKENS_TO_READ_TWICE {
                break;
            }
            let length = once.prefix().len() + once.fill(encoder, &self.question_text(shown))?.len();
            total += length.saturating_sub(opening);
        }
        Ok(total <= MAX_TOKENS_TO_READ_TWICE)
    }

    /// Whether none of the prompts of `wave` has more than `limit` tokens.
    fn fits(
        &self,
        encoder: &mut Encoder,
        prompt: &SlottedPrompt,
        wave: &[ShownQuestion],
        limit: usize,
    ) -> Result<bool, PromptError> {
        for shown in wave {
            if prompt.prefix().len() + prompt.fill(encoder, &self.question_text(shown))?.len() > limit {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn headed_prompt(&self, encoder: &mut Encoder, request: &Request) -> Result<SlottedPrompt, PromptError> {
        let mut header = HEADER.to_owned();
        for question in &request.questions {
            let line = format!("\n- {}", stem(question.instructions.as_ref()));
            encoder.set_aside(HEADER_COPIES * line.len() as u64)?;
            header += &encoder.tokenizer().quote(&line);
        }
        self.prompt(encoder, &request.state, Reading::Headed(&header))
    }

    fn prompt(
        &self,
        encoder: &mut Encoder,
        state: &Content,
        reading: Reading,
    ) -> Result<SlottedPrompt, PromptError> {
        let markup = self.markup(encoder, state, reading)?;
        encoder.set_aside(MARKUP_COPIES * markup.len() as u64)?;
        SlottedPrompt::new(encoder, &markup)
    }

    /// Writes the whole prompt, with a slot for each copy of the question. A chat that the template refuses
    /// is flattened like any other state.
    fn markup(&self, encoder: &Encoder, state: &Content, reading: Reading) -> Result<String, PromptError> {
        if let Some(turns) = chat_state::messages(state)
            && let Some(markup) = self.markup_of_turns(encoder, turns, reading)?
        {
            return Ok(markup);
        }
        match self.markup_of_turns(encoder, &[turn("user", flat(state))], reading)? {
            Some(markup) => Ok(markup),
            None => Err(Error::invalid("state: this model's chat template refuses it").into()),
        }
    }

    /// Renders a chat with its question. It gives `None` if the template refuses the turns, or drops or
    /// repeats the question, even with neighbours merged.
    fn markup_of_turns(
        &self,
        encoder: &Encoder,
        turns: &[Content],
        reading: Reading,
    ) -> Result<Option<String>, PromptError> {
        let conversation = Conversation { tokenizer: encoder.tokenizer(), template: &self.template };
        let repeats = match reading {
            Reading::Once | Reading::Headed(_) => 1,
            Reading::Twice => 2,
        };
        for neighbours in [Neighbours::Apart, Neighbours::Merged] {
            let arrange = |quoted| with_question(quoted, reading, neighbours);
            if let Some(markup) = conversation.render(encoder, turns, repeats, arrange)?
                && markup.matches(SLOT).count() as u64 == repeats
            {
                return Ok(Some(markup + CUE));
            }
        }
        Ok(None)
    }

    fn question_text(&self, shown: &ShownQuestion) -> String {
        let stem = stem(shown.question.instructions.as_ref());
        let mut lines = String::new();
        for (label, option) in self.labels.iter().zip(options(shown, self.release.describe_side)) {
            lines += &format!("\n{}. {option}", label.name);
        }
        format!("Question: {stem}\nOptions:{}", trim_end(&lines))
    }
}

fn stem(instructions: Option<&Content>) -> String {
    match instructions {
        None | Some(Content::Null) => "Answer using the options below.".into(),
        Some(instructions) => flat(instructions),
    }
}

/// This follows `options_of` in llm2jev's prompt.py.
fn options(shown: &ShownQuestion, describe_side: fn(&Content) -> String) -> Vec<String> {
    let side = |description: &Option<Content>, default: &str| {
        description.as_ref().map_or(default.into(), describe_side)
    };
    let described = |(name, description): &(String, Content)| match description {
        Content::Null => name.clone(),
        _ => format!("{name}: {}", flat(description)),
    };
    match &shown.question.criteria {
        Criteria::Choice(options) => shown.in_order(options).map(described).collect(),
        Criteria::Score(levels) => {
            levels.iter().enumerate().map(|(index, level)| format!("{index}: {}", flat(level))).collect()
        }
        Criteria::Noul { no, yes } => {
            vec![format!("Yes: {}", side(yes, "yes")), format!("No: {}", side(no, "no"))]
        }
    }
}

fn load(files: &Files, tokenizer: &mut Tokenizer) -> Result<Loaded> {
    tokenizer.split_as_its_class_does()?;
    let template = ChatTemplate::load(files)?;
    // A template that cannot show one user turn is refused now, with the reason.
    template.around_user_turn()?;
    let release = Release::read(files.folder)?;
    // One more question can tip the whole request from two readings to one, and it changes a header.
    let depends_on_siblings = release.reads_twice || release.header_up_to.is_some();
    let variant = if release.reads_twice { "" } else { "older" };
    let mut layout = KnowLine { template, labels: Vec::new(), release };
    // Labels are tried at the end of a real prompt, whose last option line is a noul's.
    let probe = layout.markup(&Encoder::unlimited(tokenizer), &"x".into(), Reading::Once)?;
    layout.labels = tokenizer.labels(&probe.replace(SLOT, "B. No: no"), " ")?;
    let count = layout.labels.len();
    ensure!(
        count == MAX_OPTIONS,
        "its tokenizer has {count} labels of one token, and {MAX_OPTIONS} are needed"
    );
    Ok(Loaded {
        layout: Box::new(layout),
        temperature: Rule::PerType { by_type: release::temperatures(files.folder)?, otherwise: 1.0 },
        surface: Surface { variant, depends_on_siblings, ..Surface::default() },
    })
}
