//! The gated delta rule as one loop.
//!
//! A state's columns do not affect each other, so it is kept as strips of sixteen that stay in the
//! first-level cache. One sweep of a strip decays it, writes a token, reads that token's output and
//! recalls what the next token's key holds.

use std::ops::Range;

use candle_core::{Result, Tensor};
use gavel_kernels::{InstructionSet, for_each_task};
use pulp::Simd;

use super::buffer::{Borrowed, Output, Rows, borrow_rows};
use super::lanes::{LANES, Lanes, Line, sigmoid, vectorize};
use crate::ops::{DeltaInputs, DeltaRule, DeltaShape, Later, Pass};
use crate::progress::Progress;

/// Tokens that one strip takes before the next strip's turn, while their keys are still in cache.
const CHUNK: usize = 12;
/// Each of a strip's sums waits for its last term. A second strip fills those waits, where there are registers for it.
const STRIPS_AT_ONCE: usize = 2;

/// What one token gives one head.
struct Step<'a> {
    row: usize,
    query: &'a [f32],
    key: &'a [f32],
    value: &'a [f32],
    decay: f32,
    strength: f32,
}

pub fn delta_rule(
    set: InstructionSet,
    pass: &Pass,
    rule: &DeltaRule,
    inputs: &DeltaInputs,
    before: &[Option<Tensor>],
    progress: &Progress,
) -> Result<(Tensor, Vec<Option<Tensor>>)> {
    let DeltaShape { key_heads, value_heads, key_size, value_size } = rule.shape;
    borrow_rows!(queries = &inputs.queries, keys = &inputs.keys, values = &inputs.values);
    borrow_rows!(a = &inputs.a, b = &inputs.b, rate = &rule.rate, bias = &rule.bias);
    let before = before.iter().map(|state| state.as_ref().map(|state| state.flatten_to(1)).transpose());
    let before = before.collect::<Result<Vec<_>>>()?;
    let before = Borrowed::each(before.iter().map(Option::as_ref))?;
    let before = Borrowed::rows_of_each(&before)?;

    let step = |row: usize, head: usize| Step {
        row,
        query: queries.head(row, head / (value_heads / key_heads), key_size),
        key: keys.head(row, head / (value_heads / key_heads), key_size),
        value: values.head(row, head, value_size),
        decay: (-rate.row(0)[head] * softplus(a.row(row)[head] + bias.row(0)[head])).exp(),
        strength: sigmoid(b.row(row)[head]),
    };
    let output = Output::new(pass.tokens().len(), value_heads * value_size);
    let kept = pass
        .pieces()
        .iter()
        .map(|piece| (piece.later == Later::Resume).then(|| Output::new(value_heads * key_size, value_size)));
    let kept: Vec<_> = kept.collect();
    let lineages = lineages(pass);
    let last_child = pass.last_children();

    for_each_task(lineages.len() * value_heads, Vec::new, |steps, task| {
        let lineage = lineages[task / value_heads].clone();
        let head = task % value_heads;
        // The states of pieces with children still to come. In depth-first order a parent's is on top.
        let mut waiting: Vec<Vec<Line>> = Vec::new();
        for index in lineage {
            let piece = &pass.pieces()[index];
            let inherited = match piece.parent {
                Some(parent) if last_child[parent] == Some(index) => waiting.pop(),
                Some(_) => waiting.last().cloned(),
                None => None,
            };
            let mut state = inherited.unwrap_or_else(|| strips(&rule.shape, before[index], head));
            for first in piece.span.clone().step_by(CHUNK) {
                steps.clear();
                steps.extend((first..piece.span.end).take(CHUNK).map(|row| step(row, head)));
                let groups = state.chunks_mut(STRIPS_AT_ONCE * key_size);
                for (strips, first_column) in groups.zip((0..).step_by(STRIPS_AT_ONCE * LANES)) {
                    let results = vectorize!(set, |lanes| advance_group(lanes, strips, steps, first_column));
                    for (results, column) in results.iter().zip((first_column..value_size).step_by(LANES)) {
                        for (step, result) in steps.iter().zip(results) {
                            let result = &result[..LANES.min(value_size - column)];
                            // SAFETY: each head of each row belongs to one task.
                            unsafe { output.write(step.row, head * value_size + column, result) };
                        }
                    }
                }
            }
            if let Some(kept) = &kept[index] {
                for (at, line) in state.iter().enumerate() {
                    let row = head * key_size + at % key_size;
                    let column = at / key_size * LANES;
                    // SAFETY: each head of a piece's state belongs to one task.
                    unsafe { kept.write(row, column, &line[..LANES.min(value_size - column)]) };
                }
            }
            if last_child[index].is_some() {
                waiting.push(state);
            }
            progress.tick();
        }
    });

    // SAFETY: the tasks cover every head of every piece.
    let finish = |output: Output| unsafe { output.finish() };
    let as_state = |kept| finish(kept)?.reshape((value_heads, key_size, value_size));
    Ok((finish(output)?, kept.into_iter().map(|kept| kept.map(as_state).transpose()).collect::<Result<_>>()?))
}

/// Runs of pieces that descend from the first of the run.
fn lineages(pass: &Pass) -> Vec<Range<usize>> {
    let mut lineages = Vec::new();
    let mut start = 0;
    for pieces in pass.pieces().chunk_by(|_, next| next.parent.is_some()) {
        lineages.push(start..start + pieces.len());
        start += pieces.len();
    }
    lineages
}

/// One head of a saved state, or zeros, as strips.
fn strips(shape: &DeltaShape, saved: Option<Rows>, head: usize) -> Vec<Line> {
    let mut lines = Vec::with_capacity(shape.value_size.div_ceil(LANES) * shape.key_size);
    for column in (0..shape.value_size).step_by(LANES) {
        let rows = (head * shape.key_size..).take(shape.key_size);
        lines.extend(
            rows.map(|row| saved.map_or(Line::ZERO, |saved| Line::padded(&saved.row(row)[column..]))),
        );
    }
    lines
}

/// Gives each strip's result for each step. The last group of a head may have only one strip.
#[inline(always)]
fn advance_group<S: Simd, const N: usize>(
    lanes: Lanes<S, N>,
    strips: &mut [Line],
    steps: &[Step],
    first_column: usize,
) -> [[Line; CHUNK]; STRIPS_AT_ONCE] {
    let key_size = steps[0].key.len();
    if N == 1 && strips.len() == STRIPS_AT_ONCE * key_size {
        let (first, second) = strips.split_at_mut(key_size);
        return advance(lanes, [first, second], steps, first_column);
    }
    let mut results = [[Line::ZERO; CHUNK]; STRIPS_AT_ONCE];
    for (index, strip) in strips.chunks_exact_mut(key_size).enumerate() {
        [results[index]] = advance(lanes, [strip], steps, first_column + index * LANES);
    }
    results
}

#[allow(clippy::needless_range_loop)]
#[inline(always)]
fn advance<S: Simd, const N: usize, const STRIPS: usize>(
    lanes: Lanes<S, N>,
    strips: [&mut [Line]; STRIPS],
    steps: &[Step],
    first_column: usize,
) -> [[Line; CHUNK]; STRIPS] {
    let key_size = steps[0].key.len();
    // With their lengths known, the loops below need no bounds checks.
    assert!(strips.iter().all(|strip| strip.len() == key_size));
    let zeros = [lanes.load(&Line::ZERO); STRIPS];
    let mut results = [[Line::ZERO; CHUNK]; STRIPS];
    // The same chain of sums as in the sweep, so it does not matter where a chunk begins.
    let mut recalled = zeros;
    for (row, &key) in steps[0].key.iter().enumerate() {
        for strip in 0..STRIPS {
            recalled[strip] = lanes.mul_add(key, lanes.load(&strips[strip][row]), recalled[strip]);
        }
    }
    for (index, step) in steps.iter().enumerate() {
        let Step { decay, strength, .. } = *step;
        let mut corrections = zeros;
        for strip in 0..STRIPS {
            let value = lanes.load(&Line::padded(&step.value[first_column + strip * LANES..]));
            corrections[strip] = lanes.mul(strength, lanes.mul_add(-decay, recalled[strip], value));
        }
        let keys = &step.key[..key_size];
        let queries = &step.query[..key_size];
        let next_keys = &steps.get(index + 1).unwrap_or(step).key[..key_size];
        let mut sums = zeros;
        recalled = zeros;
        for row in 0..key_size {
            let [key, query, next_key] = [keys[row], queries[row], next_keys[row]];
            for strip in 0..STRIPS {
                let line = &mut strips[strip][row];
                let updated = lanes.mul_add(key, corrections[strip], lanes.mul(decay, lanes.load(line)));
                *line = lanes.store(updated);
                sums[strip] = lanes.mul_add(query, updated, sums[strip]);
                recalled[strip] = lanes.mul_add(next_key, updated, recalled[strip]);
            }
        }
        for strip in 0..STRIPS {
            results[strip][index] = lanes.store(sums[strip]);
        }
    }
    results
}

fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}
