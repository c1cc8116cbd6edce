//! A response drawn for a terminal.

use std::fmt::Write;

use gavel_protocol::{QuestionType, excerpt};

use crate::answer::Question;
use crate::server::Reply;
use crate::terminal::{bar, printable};

const BAR_WIDTH: usize = 24;

pub fn render(questions: &[Question], reply: &Reply) -> Result<String, String> {
    let mut page = String::new();
    for question in questions {
        let answer = question.answer_in(reply)?;
        let detail = match question.kind {
            QuestionType::Noul => String::new(),
            QuestionType::Choice => format!(" (confidence {:.2})", answer.confidence),
            QuestionType::Score => {
                format!(" (score {:.2}, confidence {:.2})", answer.mean_level(), answer.confidence)
            }
        };
        let _ = writeln!(
            page,
            "{}: {}{detail}",
            excerpt(&question.id),
            excerpt(&question.options[answer.pick()])
        );
        // Names come last, because wide characters in them would push later columns out of line.
        for (option, &p) in question.options.iter().zip(&answer.probabilities) {
            let _ = writeln!(page, "  {} {:5.1}%  {}", bar(p, BAR_WIDTH), p * 100.0, excerpt(option));
        }
        page.push('\n');
    }
    Ok(page + &format!("{}, {} ms\n", printable(reply.model()), reply.latency.as_millis()))
}
