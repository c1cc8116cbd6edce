//! Products with a model's weights on a CPU: `inputs · weightsᵀ`, in f32, int16 or int8.
//!
//! | Word | Means |
//! |---|---|
//! | word | 32 bits that hold one, two or four neighbouring columns of a row |
//! | panel, line | Sixteen rows of weights; one word from each of them, which is a cache line |
//! | block | 256 columns. Integers have one scale for each row of a block, and FP8 has two |
//! | strip | The panels that an instruction set multiplies at once |
//! | tile | Up to six tokens, by one strip, over one block. It is the unit of the innermost loop |
//!
//! A vector's lanes hold different outputs, and each token is quantised by itself. So a token's result does
//! not depend on the other tokens or on the number of threads. Integer sums are exact, so int16 and int8 also
//! give the same bits in every instruction set.
//!
//! This crate knows no tensors and no files. It is public for `gavel-backend` only, and is free to change.

mod check;
mod encoding;
pub mod fp8;
#[allow(unsafe_code)]
mod inputs;
mod instruction_set;
mod int8;
mod lookahead;
mod packed;
#[allow(unsafe_code)]
mod product;
mod quantize;
mod rotate;
mod steps;
mod tasks;
#[allow(unsafe_code)]
mod team;
#[cfg(test)]
mod tests;
#[allow(unsafe_code)]
mod tiles;
mod widen;

pub use check::compare_with_portable;
pub use encoding::{Encoding, Float, Line, PANEL_ROWS};
pub use inputs::Inputs;
pub use instruction_set::{InstructionSet, once};
pub use packed::{Packed, Shape};
pub use product::{Outputs, Sink, THREAD_BYTES, multiply};
pub use quantize::largest_magnitude;
pub use tasks::for_each_task;
pub use team::stay_awake_until;
pub use tiles::{prefetch, prefetch_to_write};
