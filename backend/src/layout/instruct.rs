//! Gavel's own layout for stock chat models: one user turn, read where the reply starts.

use anyhow::{Result, ensure};
use gavel_protocol::{Criteria, Error, Request};

use super::python::text_or_json;
use super::temperature::Rule;
use super::template::ChatTemplate;
use super::tokenizer::{Label, Tokenizer, label_ids};
use super::{Format, Layout, Loaded, Plan, Surface, decider, orderings};
use crate::{folder::Folder, row::Row};

pub const FORMAT: Format =
    Format { name: "instruct", recognises: |folder, _| ChatTemplate::exists(folder), load };

struct Instruct {
    labels: Vec<Label>,
    no_yes: Vec<u32>,
    head: Vec<u32>,
    tail: String,
}

impl Layout for Instruct {
    fn write(&self, tokenizer: &Tokenizer, request: &Request, plan: &mut Plan) -> Result<(), Error> {
        let state = tokenizer.stretch(&format!("Context:\n{}", text_or_json(&request.state)), false)?;
        for shown in orderings::waves(request).flatten().filter(|shown| shown.is_read) {
            let question = decider::instructions(&shown.question);
            let options = decider::options(&shown.question.criteria);
            let (text, cue, labels) = if let Criteria::Noul { .. } = shown.question.criteria {
                (format!("\n\nQuestion: {question}\nAnswer Yes or No."), "", self.no_yes.clone())
            } else {
                let lines = self
                    .labels
                    .iter()
                    .zip(&options)
                    .map(|(label, text)| format!("\n({}) {text}", label.name));
                let text = format!("\n\nQuestion: {question}\nOptions:{}", String::from_iter(lines));
                (text, "Answer: (", label_ids(&self.labels, options.len()))
            };
            let ask = tokenizer.markup(&format!("{}{}{cue}", tokenizer.quote(&text), self.tail))?;
            plan.add(Row::read_at_end([&self.head[..], &state, &ask].concat(), labels), [shown.options()])?;
        }
        Ok(())
    }
}

fn load(folder: &Folder, tokenizer: &mut Tokenizer) -> Result<Loaded> {
    let (head, tail) = ChatTemplate::load(folder)?.around_user_turn()?;
    let labels = tokenizer.labels("Answer: (", "")?;
    ensure!(labels.len() >= gavel_protocol::MAX_LEVELS, "its tokenizer has too few labels of one token");
    let no_yes = vec![tokenizer.text("No")?[0], tokenizer.text("Yes")?[0]];
    let surface = Surface { max_options: labels.len(), ..Surface::default() };
    let layout = Instruct { labels, no_yes, head: tokenizer.markup(&head)?, tail };
    Ok(Loaded { layout: Box::new(layout), temperature: Rule::fixed(1.0), surface })
}
