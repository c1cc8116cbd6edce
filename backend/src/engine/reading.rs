//! Runs the head on the hidden states of a finished pass, and stores each result in its task.

use candle_core::{Result, Tensor};

use super::task::Task;
use super::walk::SegmentSpan;
use crate::model::{FormQuery, Head, Query};
use crate::row::Target;

/// The index of a task, and the index of a result within that task.
type Destination = (usize, usize);

/// The hidden states of a pass.
pub struct States<'a> {
    /// The indices in the pass of the tokens whose hidden states are needed, in ascending order.
    pub tokens: &'a [usize],
    /// One hidden state for each of those tokens, or `None` if there are none.
    pub rows: Option<&'a Tensor>,
    pub pass_tokens: usize,
}

/// Computes the result of every read that ends in this pass. `spans` has one list for each task.
pub fn answer(
    head: &Head,
    tasks: &mut [&mut Task],
    spans: &[Vec<SegmentSpan>],
    states: &States,
) -> Result<()> {
    let row_of = |token: usize| states.tokens.partition_point(|&earlier| earlier < token);
    let mut queries = Vec::new();
    let mut forms = Vec::new();
    let mut pooled_rows = Vec::new();
    let mut pooled_destinations: Vec<Destination> = Vec::new();
    let mut label_destinations: Vec<Destination> = Vec::new();
    let mut form_destinations: Vec<Destination> = Vec::new();
    for (owner, (task, spans)) in tasks.iter_mut().zip(spans).enumerate() {
        let Task { tree, trail, .. } = &mut **task;
        let tree = &*tree;
        for span in spans {
            if head.reads_forms() {
                trail.go_back_to(span.positions.start);
                let seen: Vec<_> = span.seen(tree).collect();
                if let (Some(&first), Some(rows)) = (seen.first(), states.rows) {
                    let own = rows.narrow(0, row_of(span.token(first)), seen.len())?;
                    trail.push(seen, own);
                }
            }
            let reads = tree.segments[span.segment].reads.iter();
            for numbered in reads.filter(|numbered| span.positions.contains(&numbered.read.position)) {
                let read = &numbered.read;
                match &read.target {
                    Target::Labels(labels) => {
                        queries.push(Query { state: row_of(span.token(read.position)), labels });
                        label_destinations.push((owner, numbered.number));
                    }
                    Target::Pooled { first } => {
                        pooled_rows.push(row_of(span.token(*first))..row_of(span.token(read.position)) + 1);
                        pooled_destinations.push((owner, numbered.number));
                    }
                    Target::Form(form) => {
                        let tokens =
                            head.needs_tokens().then(|| tree.tokens(span.segment, 0..read.position + 1));
                        let states = trail.states(&read.seen())?;
                        forms.push(FormQuery {
                            fields: &form.fields,
                            states,
                            tokens: tokens.unwrap_or_default(),
                        });
                        form_destinations
                            .extend((0..form.fields.len()).map(|field| (owner, numbered.number + field)));
                    }
                }
            }
        }
    }

    let mut results = match states.rows {
        Some(rows) if !queries.is_empty() => head.logits(rows, &queries)?,
        _ => Vec::new(),
    };
    results.extend(head.form_logits(&forms, states.pass_tokens)?);
    if let Some(rows) = states.rows.filter(|_| !pooled_rows.is_empty()) {
        results.extend(head.pooled(rows, &pooled_rows)?);
    }
    let destinations = label_destinations.into_iter().chain(form_destinations).chain(pooled_destinations);
    for ((owner, number), result) in destinations.zip(results) {
        tasks[owner].logits[number] = result;
    }
    for task in tasks.iter_mut().filter(|task| task.unscheduled_tokens() > 0) {
        task.trail.copy_out_of_pass()?;
    }
    Ok(())
}
