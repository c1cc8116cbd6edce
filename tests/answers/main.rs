//! Gavel's answers are the checkpoints' own: the real binaries on the tiny checkpoints, against what
//! transformers and the makers' code gave.

mod batches;
mod cases;
mod decide;
mod embeddings;
mod ensembles;
mod forms;
#[path = "../harness/mod.rs"]
mod harness;
mod hosted;
mod limits;
mod loading;
mod named_models;
mod openai;
mod orderings;
mod parity;
mod precisions;
mod prompts;
mod reference_rows;
