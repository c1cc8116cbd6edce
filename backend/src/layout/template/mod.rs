//! A checkpoint's chat template, run as transformers' `apply_chat_template` runs it, with thinking off.
//!
//! Turns go in as markup and markup comes out: see [`super::tokenizer`].

mod jinja;
mod source;
mod values;

use std::io::{self, Write};

use anyhow::{Context, Result, anyhow};
use gavel_protocol::Content;
use minijinja::{Environment, Error, Value};

use super::Files;
use super::tokenizer::SLOT;
pub use source::{
    JINJA_FILE, JSON_FILE, SPECIAL_TOKENS, SpecialToken, Templates, read_source, special_tokens,
};

const NAME: &str = "chat template";

pub struct ChatTemplate(Environment<'static>);

/// A template's output, which fails rather than pass its limit.
struct Output {
    bytes: Vec<u8>,
    limit: u64,
}

impl ChatTemplate {
    pub fn load(files: &Files) -> Result<Self> {
        let source = files.template_source()?.context("it has no chat template")?;
        let mut environment = jinja::environment();
        for (name, token) in source::special_tokens(files.folder, &files.tokenizer_config)? {
            environment.add_global(name, token);
        }
        environment
            .add_template_owned(NAME, jinja::without_generation_blocks(source))
            .map_err(|error| anyhow!("its chat template is not valid: {error}"))?;
        Ok(Self(environment))
    }

    /// Renders the turns and the generation prompt. Markup longer than `max_bytes` is a `WriteFailure`.
    pub fn render(&self, turns: &[Content], max_bytes: u64) -> Result<String, Error> {
        let messages: Value = turns.iter().map(values::to_value).collect();
        let context = minijinja::context! {
            messages, add_generation_prompt => true, enable_thinking => false, tools => (), documents => (),
        };
        let mut output = Output { bytes: Vec::new(), limit: max_bytes };
        self.0.get_template(NAME)?.render_captured_to(context, &mut output)?;
        Ok(String::from_utf8(output.bytes).expect("a template writes only whole strings"))
    }

    /// Gives the markup before and after the content of a lone user turn, up to where the answer starts. This
    /// follows the class `ChatTemplate` in Decider's prompt.py.
    pub fn around_user_turn(&self) -> Result<(String, String)> {
        let text = self.render(&[turn("user", SLOT.to_string())], u64::MAX);
        let text = text.map_err(|error| anyhow!("its chat template fails on one user turn: {error}"))?;
        let once = text.split_once(SLOT).filter(|(_, tail)| !tail.contains(SLOT));
        let (head, tail) = once.context("its chat template does not show a user turn exactly once")?;
        // A template that ignores `enable_thinking` leaves its thinking block open, so it is closed here.
        let closing = if tail.ends_with("<think>\n") || tail.ends_with("<think>") {
            "</think>\n\n"
        } else if tail.ends_with("<|channel>thought\n") {
            "<channel|>"
        } else {
            ""
        };
        Ok((head.into(), format!("{tail}{closing}")))
    }
}

pub fn turn(role: &str, content: String) -> Content {
    Content::Object([("role".into(), role.into()), ("content".into(), Content::String(content))].into())
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if (self.bytes.len() + bytes.len()) as u64 > self.limit {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
