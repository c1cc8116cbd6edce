//! What crosses Gavel's boundaries: requests, answers, errors and the frames between front and backend.
//!
//! Parsing is validation, so a [`Request`] that exists obeys every rule of the API. This crate knows
//! no socket and no tensor.

mod answer;
pub mod body;
mod content;
mod decide;
mod error;
mod fields;
pub mod fitted;
mod form;
mod hash;
mod key_file;
pub mod link;
mod reader;
mod request;
mod systemone;

pub use answer::{Answer, Distribution, Outcome, Response, Usage, first_maximum};
pub use content::{Content, Number, Style};
pub use decide::{DecideResponse, DecideResult, SharedResponse};
pub use error::{Code, Error, excerpt};
pub use form::AnswerForm;
pub use hash::sha256_hex;
pub use key_file::{KeyLine, key_lines};
pub use request::{Criteria, MAX_DECISIONS, MAX_LEVELS, MAX_OPTIONS, MAX_ORDERINGS, MAX_QUESTIONS};
pub use request::{Question, QuestionType, Request, Route};
