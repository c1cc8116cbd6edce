//! Decider: one prompt for each question, or for each level of a score, read at its last token.
//!
//! ```text
//! Context:
//! {STATE}
//!
//! Question: {INSTRUCTIONS}
//! Options:
//! (A) {OPTION}
//! (B) {OPTION}
//! Answer: (
//! ```
//!
//! The chat form puts all but the last line in one user turn. The makers tokenize the context and the
//! question apart, so the same is done here. Upstream functions are named from their package, decider-ai.

mod config;
mod indexed;

use std::borrow::Cow;
use std::sync::{Arc, LazyLock};

use anyhow::{Result, ensure};
use gavel_protocol::{Content, Criteria, Question, Request};
use regex::Regex;

use super::orderings::{self, ShownQuestion};
use super::python::text_or_json;
use super::template::ChatTemplate;
use super::tokenizer::{Encoder, Label, Tokenizer, label_ids};
use super::{AddRow, BareLayout, Files, Format, Layout, Loaded, PromptError, RowSink, Surface};
use crate::row::Row;
pub use config::{CONFIG, Config};

pub const PLAIN: Format = Format {
    name: "decider",
    recognises: |files, _| Ok(files.folder.has(CONFIG)),
    load: |files, tokenizer| load(files, tokenizer, false),
};

pub const CHAT: Format = Format {
    name: "decider-chat",
    recognises: |files, _| files.decider_config()?.is_chat(),
    load: |files, tokenizer| load(files, tokenizer, true),
};

/// `NOUL_WITHOUT_INSTRUCTIONS` in systemone.py.
const NEUTRAL_QUESTION: &str = "Which answer fits the context?";
const CUE: &str = "Answer: (";
/// With more options than this, each label is put in as a token of its own. It is `NARROW` in prompt.py.
const MAX_PLAIN_LABELS: usize = 10;

struct Decider {
    labels: Vec<Label>,
    isolated_levels: bool,
    chat: Option<ChatTokens>,
}

/// What the chat form adds.
struct ChatTokens {
    before_context: Vec<u32>,
    /// The end of the user's turn, the generation prompt and the cue.
    after_options: Vec<u32>,
}

impl Layout for Decider {
    fn count_rows(&self, orderings: Option<usize>, questions: &[&Question]) -> usize {
        let rows = |question| match self.isolated_levels(question) {
            Some(levels) => levels.len(),
            None => orderings::count(orderings, question),
        };
        questions.iter().copied().map(rows).sum()
    }

    fn write(&self, encoder: &mut Encoder, request: &Request, sink: &mut RowSink) -> Result<(), PromptError> {
        let context = self.context(encoder, &request.state)?;
        let mut row = |question: &str, options: &[String]| {
            let suffix = self.ask(encoder, question, options)?;
            let labels = label_ids(&self.labels, options.len());
            Ok::<_, PromptError>(Row::read_at_end(context.clone(), suffix, labels))
        };
        for shown in orderings::waves(request.orderings, &request.questions).flatten() {
            if !sink.wants(&shown) {
                continue;
            }
            let question = instructions(shown.question.filled_instructions());
            let Some(levels) = self.isolated_levels(shown.question) else {
                sink.add(row(&question, &options(&shown))?, vec![shown.options()])?;
                continue;
            };
            // This follows `isolated_rows` in systemone.py.
            for level in levels.iter().map(text_or_json) {
                let level = without_number(&level);
                let question = format!("{question}\nProposed answer: {level}\nDoes the proposed answer fit?");
                sink.add(row(&question, &["no".into(), "yes".into()])?, vec![shown.level()])?;
            }
        }
        Ok(())
    }

    fn bare(&self) -> Option<&dyn BareLayout> {
        Some(self)
    }
}

impl BareLayout for Decider {
    fn write_bare(
        &self,
        encoder: &mut Encoder,
        state: &Content,
        instructions: &[Option<&Content>],
        add: AddRow,
    ) -> Result<(), PromptError> {
        let context = self.context(encoder, state)?;
        for &given in instructions {
            let mut suffix = encoder.text(&format!("\n\nQuestion: {}", self::instructions(given)))?;
            self.append_cue(encoder, &mut suffix)?;
            add(Row::read_at_end(context.clone(), suffix, Vec::new()))?;
        }
        Ok(())
    }
}

impl Decider {
    /// Gives the levels of a score, if each of them gets a prompt of its own.
    fn isolated_levels<'a>(&self, question: &'a Question) -> Option<&'a [Content]> {
        match &question.criteria {
            Criteria::Score(levels) if self.isolated_levels => Some(levels),
            _ => None,
        }
    }

    /// This follows `context_ids` in prompt_fast.py, but never cuts the state.
    fn context(&self, encoder: &mut Encoder, state: &Content) -> Result<Arc<[u32]>, PromptError> {
        let mut text = String::from("Context:\n");
        indexed::write_state(&mut text, state);
        let mut tokens = match &self.chat {
            Some(chat) => chat.before_context.clone(),
            None => Vec::new(),
        };
        encoder.append_text(&mut tokens, &text)?;
        Ok(tokens.into())
    }

    /// Gives the tokens after the context. The pieces are tokenized separately, as in `question_piece` and
    /// `_chat_row` in prompt_fast.py.
    fn ask(
        &self,
        encoder: &mut Encoder,
        question: &str,
        options: &[String],
    ) -> Result<Vec<u32>, PromptError> {
        let heading = format!("\n\nQuestion: {question}\nOptions:");
        if self.chat.is_none() && options.len() <= MAX_PLAIN_LABELS {
            return encoder.text(&format!("{heading}{}\n{CUE}", option_lines(&self.labels, options)));
        }
        let mut tokens = encoder.text(&heading)?;
        if options.len() <= MAX_PLAIN_LABELS {
            encoder.append_text(&mut tokens, &option_lines(&self.labels, options))?;
        } else {
            let before_label = encoder.text("\n(")?;
            for (label, option) in self.labels.iter().zip(options) {
                tokens.extend(&before_label);
                tokens.push(label.id);
                encoder.append_text(&mut tokens, &format!(") {option}"))?;
            }
        }
        self.append_cue(encoder, &mut tokens)?;
        Ok(tokens)
    }

    fn append_cue(&self, encoder: &mut Encoder, tokens: &mut Vec<u32>) -> Result<(), PromptError> {
        match &self.chat {
            Some(chat) => tokens.extend(&chat.after_options),
            None => encoder.append_text(tokens, &format!("\n{CUE}"))?,
        }
        Ok(())
    }
}

pub fn instructions(filled: Option<&Content>) -> Cow<'_, str> {
    filled.map_or(NEUTRAL_QUESTION.into(), text_or_json)
}

/// This follows `render_question` in systemone.py.
pub fn options(shown: &ShownQuestion) -> Vec<String> {
    let described = |name: &str, description: Option<&Content>| match description {
        Some(description) if !description.is_blank() => format!("{name}: {}", text_or_json(description)),
        _ => name.to_owned(),
    };
    let numbered = |(index, level)| format!("{index}: {}", text_or_json(level));
    match &shown.question.criteria {
        Criteria::Choice(options) => {
            shown.in_order(options).map(|(name, description)| described(name, Some(description))).collect()
        }
        Criteria::Noul { no, yes } => vec![described("no", no.as_ref()), described("yes", yes.as_ref())],
        Criteria::Score(levels) => levels.iter().enumerate().map(numbered).collect(),
    }
}

/// Writes `(A) …` and so on, each after a line break.
pub fn option_lines(labels: &[Label], options: &[String]) -> String {
    debug_assert!(options.len() <= labels.len());
    labels.iter().zip(options).map(|(label, option)| format!("\n({}) {option}", label.name)).collect()
}

/// Turns `2: somewhat` into `somewhat`, as `strip_level_number` in systemone.py does. Python's `\s` also
/// matches U+001C to U+001F.
fn without_number(level: &str) -> Cow<'_, str> {
    static NUMBER: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"^[\s\x1c-\x1f]*-?\d+[\s\x1c-\x1f]*:[\s\x1c-\x1f]*").expect("a valid pattern")
    });
    NUMBER.replace(level, "")
}

fn load(files: &Files, tokenizer: &mut Tokenizer, is_chat: bool) -> Result<Loaded> {
    // decider-ai uses `AutoTokenizer` of transformers 5, which for Decider's architecture takes the class that is named.
    tokenizer.split_as_its_class_does()?;
    let config = files.decider_config()?;
    ensure!(!config.schema_first, "{CONFIG}: `schema_first` prompts are not supported");
    ensure!(
        !config.asks_for_second_reading(),
        "{CONFIG}: `second_reading` is not supported; remove it to serve the first reading alone"
    );
    let labels = tokenizer.labels("", "")?;
    ensure!(
        labels.get(MAX_PLAIN_LABELS - 1).is_some_and(|label| label.name == "J"),
        "its tokenizer does not have one token for each of the labels A to J"
    );
    let surface =
        Surface { max_options: labels.len(), release_date: config.release_date(), ..Surface::default() };
    let chat = if is_chat { Some(chat_tokens(files, tokenizer, &labels)?) } else { None };
    let layout = Decider { labels, isolated_levels: config.isolated_levels, chat };
    Ok(Loaded { layout: Box::new(layout), temperature: config.temperature_rule()?, surface })
}

/// This follows the class `ChatTemplate` in prompt.py.
fn chat_tokens(files: &Files, tokenizer: &Tokenizer, labels: &[Label]) -> Result<ChatTokens> {
    let (head, tail) = ChatTemplate::load(files)?.around_user_turn()?;
    ensure!(
        tokenizer.labels(CUE, "")?.starts_with(&labels[..MAX_PLAIN_LABELS]),
        "its tokenizer does not keep the labels as single tokens after `{CUE}`"
    );
    let mut encoder = Encoder::unlimited(tokenizer);
    let mut after_options = encoder.markup(&tail)?;
    encoder.append_text(&mut after_options, CUE)?;
    ensure!(
        after_options == encoder.markup(&(tail + CUE))?,
        "the end of its chat template merges with `{CUE}`"
    );
    Ok(ChatTokens { before_context: encoder.markup(&head)?, after_options })
}
