//! Gavel's answers are the checkpoints' own: the real binaries on the tiny checkpoints, against what
//! transformers and the makers' code gave.

mod cases;
mod decide;
mod ensembles;
#[path = "../harness/mod.rs"]
mod harness;
mod limits;
mod loading;
mod orderings;
mod parity;
mod precisions;
mod prompts;
mod reference_rows;
