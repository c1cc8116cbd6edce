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
                for (strip, column) in state.chunks_exact_mut(key_size).zip((0..).step_by(LANES)) {
                    let results = vectorize!(set, |lanes| advance(lanes, strip, steps, column));
                    for (step, result) in steps.iter().zip(&results) {
                        let result = &result[..LANES.min(value_size - column)];
                        // SAFETY: each head of each row belongs to one task.
                        unsafe { output.write(step.row, head * value_size + column, result) };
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

#[inline(always)]
fn advance<S: Simd, const N: usize>(
    lanes: Lanes<S, N>,
    strip: &mut [Line],
    steps: &[Step],
    column: usize,
) -> [Line; CHUNK] {
    let zero = lanes.load(&Line::ZERO);
    let mut results = [Line::ZERO; CHUNK];
    // The same chain of sums as in the sweep, so it does not matter where a chunk begins.
    let mut recalled = zero;
    for (line, &key) in strip.iter().zip(steps[0].key) {
        recalled = lanes.mul_add(key, lanes.load(line), recalled);
    }
    for (index, step) in steps.iter().enumerate() {
        let value = lanes.load(&Line::padded(&step.value[column..]));
        let correction = lanes.mul(step.strength, lanes.mul_add(-step.decay, recalled, value));
        let decay = step.decay;
        let next_key = steps.get(index + 1).unwrap_or(step).key;
        let mut result = zero;
        recalled = zero;
        for (((line, &key), &query), &next_key) in
            strip.iter_mut().zip(step.key).zip(step.query).zip(next_key)
        {
            let updated = lanes.mul_add(key, correction, lanes.mul(decay, lanes.load(line)));
            *line = lanes.store(updated);
            result = lanes.mul_add(query, updated, result);
            recalled = lanes.mul_add(next_key, updated, recalled);
        }
        results[index] = lanes.store(result);
    }
    results
}

fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}
