//! Kev: one causal prompt for each question, whose last token points at the end of an option.
//!
//! ```text
//! <|fim_prefix|>{STATE}<|fim_middle|>{INSTRUCTIONS}<|box_start|>{OPTION}<|box_end|>…<|fim_suffix|>
//! ```
//!
//! It follows `to_record` in Kev's api.py and `encode` in its model.py.

use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result};
use gavel_protocol::{Content, Criteria, Error, Request};
use regex::Regex;

use super::orderings::{self, ShownQuestion};
use super::python::{pystr, trim_start};
use super::temperature::{Rule, Temperature};
use super::tokenizer::{Encoder, Tokenizer};
use super::{AddRow, BareLayout, Files, Format, HeadKind, Layout, Loaded, PromptError, RowSink, Surface};
use crate::row::{Field, Form, Row};
use crate::tree::Usage;
use crate::weights::KEV_FILE;

pub const FORMAT: Format = Format { name: "kev", recognises: |files, _| Ok(files.head_file.is_kevs()), load };

/// Its makers' limits: on a state with its marker, and on a prompt.
const MAX_STATE_TOKENS: usize = 65_536;
const MAX_TOKENS: usize = 73_728;

/// The ids of the control tokens in Kev's prompt.
struct Kev {
    state: u32,
    question: u32,
    option: u32,
    option_end: u32,
    decide: u32,
}

impl Layout for Kev {
    fn write(&self, encoder: &mut Encoder, request: &Request, sink: &mut RowSink) -> Result<(), PromptError> {
        let prefix = self.prefix(encoder, &request.state)?;
        for shown in orderings::waves(request.orderings, &request.questions).flatten() {
            if !sink.wants(&shown) {
                continue;
            }
            let mut suffix = self.asking(encoder, shown.question.instructions.as_ref())?;
            let mark = |suffix: &mut Vec<u32>, marker: u32| {
                suffix.push(marker);
                prefix.len() + suffix.len() - 1..prefix.len() + suffix.len()
            };
            let mut ends = Vec::new();
            for option in options(&shown) {
                suffix.push(self.option);
                append(encoder, &mut suffix, &option)?;
                ends.push(mark(&mut suffix, self.option_end));
            }
            let question = mark(&mut suffix, self.decide);
            let field = Field { kind: shown.question.criteria.question_type(), question, options: ends };
            let row =
                Row::with_form(prefix.clone(), suffix, Form { fields: vec![field], sees_every_token: false });
            sink.add(Row { excess: state_excess(&prefix), ..row }, vec![shown.options()])?;
        }
        Ok(())
    }

    fn bare(&self) -> Option<&dyn BareLayout> {
        Some(self)
    }
}

/// The usual prompt without its options.
impl BareLayout for Kev {
    fn write_bare(
        &self,
        encoder: &mut Encoder,
        state: &Content,
        instructions: &[Option<&Content>],
        add: AddRow,
    ) -> Result<(), PromptError> {
        let prefix = self.prefix(encoder, state)?;
        for &instructions in instructions {
            let mut suffix = self.asking(encoder, instructions)?;
            suffix.push(self.decide);
            add(Row {
                excess: state_excess(&prefix),
                ..Row::read_at_end(prefix.clone(), suffix, Vec::new())
            })?;
        }
        Ok(())
    }
}

impl Kev {
    fn prefix(&self, encoder: &mut Encoder, state: &Content) -> Result<Arc<[u32]>, PromptError> {
        let mut tokens = vec![self.state];
        append(encoder, &mut tokens, &text(state))?;
        Ok(tokens.into())
    }

    fn asking(&self, encoder: &mut Encoder, instructions: Option<&Content>) -> Result<Vec<u32>, PromptError> {
        let mut tokens = vec![self.question];
        append(encoder, &mut tokens, &instructions.map(text).unwrap_or_default())?;
        Ok(tokens)
    }
}

fn state_excess(prefix: &[u32]) -> Option<Error> {
    let count = prefix.len();
    let message =
        || format!("state: has {count} tokens, and this model reads {MAX_STATE_TOKENS}; shorten it");
    (count > MAX_STATE_TOKENS).then(|| Error::too_many_tokens(&message()))
}

/// Appends the tokens of a user's text. The bars of anything that looks like a marker become broken bars, as
/// they did in Kev's training data.
fn append(encoder: &mut Encoder, tokens: &mut Vec<u32>, text: &str) -> Result<(), PromptError> {
    static MARKER: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"<\|([A-Za-z0-9_]+)\|>").expect("a valid pattern"));
    encoder.append_text(tokens, &MARKER.replace_all(text, "<¦${1}¦>"))
}

fn options(shown: &ShownQuestion) -> Vec<String> {
    let named = |name: &str, description: Option<&Content>| match description.filter(|text| !text.is_blank())
    {
        Some(description) => format!("{name}: {}", text(description)),
        None => name.into(),
    };
    match &shown.question.criteria {
        Criteria::Choice(options) => {
            shown.in_order(options).map(|(name, text)| named(name, Some(text))).collect()
        }
        Criteria::Noul { no, yes } => vec![named("no", no.as_ref()), named("yes", yes.as_ref())],
        Criteria::Score(levels) => levels.iter().map(text).collect(),
    }
}

/// Writes content as an outline, like YAML with nothing quoted.
fn text(value: &Content) -> String {
    let mut outline = String::new();
    write_outline(&mut outline, value, 0);
    outline
}

fn write_outline(outline: &mut String, value: &Content, depth: usize) {
    let begin_line = |outline: &mut String, index: usize| {
        if index > 0 {
            outline.push('\n');
        }
        outline.extend(std::iter::repeat_n("  ", depth));
    };
    match value {
        Content::Null => {}
        Content::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                begin_line(outline, index);
                outline.push_str("- ");
                let start = outline.len();
                write_outline(outline, item, depth + 1);
                outline.replace_range(start..outline.len() - trim_start(&outline[start..]).len(), "");
            }
        }
        Content::Object(entries) => {
            for (index, (key, entry)) in entries.iter().enumerate() {
                begin_line(outline, index);
                outline.push_str(key);
                outline.push_str(if matches!(entry, Content::Array(_) | Content::Object(_)) {
                    ":\n"
                } else {
                    ": "
                });
                write_outline(outline, entry, depth + 1);
            }
        }
        scalar => outline.push_str(&pystr(scalar)),
    }
}

fn load(files: &Files, tokenizer: &mut Tokenizer) -> Result<Loaded> {
    let temperature = Temperature::try_from(files.head_file.kev()?.temperature).context(KEV_FILE)?;
    tokenizer.normalize_as_qwen_does()?;
    let marker =
        |text| tokenizer.marker(text).with_context(|| format!("its tokenizer has no `{text}` token"));
    let layout = Kev {
        state: marker("<|fim_prefix|>")?,
        question: marker("<|fim_middle|>")?,
        option: marker("<|box_start|>")?,
        option_end: marker("<|box_end|>")?,
        decide: marker("<|fim_suffix|>")?,
    };
    let surface = Surface {
        token_ceiling: Some(MAX_TOKENS),
        usage: Usage::PrefixOnce,
        head: HeadKind::Kev,
        ..Surface::default()
    };
    Ok(Loaded { layout: Box::new(layout), temperature: Rule::fixed(temperature.get()), surface })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn content_becomes_the_outline_that_kev_was_trained_on() {
        let json = r#"{"a":1.0,"b":null,"c":[{"x":true,"y":"p\nq"},[],"  z"],"e":{}}"#;
        let outline = "a: 1.0\nb: \nc:\n  - x: True\n    y: p\nq\n  - \n  - z\ne:\n";
        assert_eq!(text(&Content::parse(json.as_bytes()).unwrap()), outline);
    }
}
