//! What crosses Gavel's boundaries: requests, answers, errors and the frames between front and backend.
//!
//! Parsing is validation, so a [`Request`] that exists obeys every rule of the API. This crate knows
//! no socket and no tensor.

mod answer;
pub mod batch;
pub mod body;
mod call;
mod content;
pub mod control;
pub mod count;
mod decide;
pub mod decisions;
mod error;
mod fields;
pub mod fitted;
mod form;
mod hash;
mod hints;
pub mod hosted;
mod key_file;
pub mod link;
pub mod openai;
mod reader;
mod request;
mod rules;
pub mod status;
mod systemone;

pub use answer::{Answer, Distribution, FittedAnswer, Outcome, Response, Usage, first_maximum};
pub use call::{Api, Call, CallForm};
pub use content::{Content, Number, Style};
pub use decide::{DecideResponse, DecideResult, SharedResponse};
use error::listed;
pub use error::{Code, Error, excerpt};
pub use hash::sha256_hex;
pub use hints::nearest;
pub use key_file::{KeyLine, key_lines};
pub use request::{Criteria, MAX_DECISIONS, MAX_LEVELS, MAX_OPTIONS, MAX_ORDERINGS, MAX_QUESTIONS};
pub use request::{Question, QuestionType, Request, Route};
pub use rules::{MOST_QUESTIONS, Rules};
