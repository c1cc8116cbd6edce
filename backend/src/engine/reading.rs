//! Gives the reads that a pass has completed to the head, and their results to their tasks.

use candle_core::{Result, Tensor};

use super::task::Task;
use super::walk::Visit;
use crate::model::{FormQuery, Head, Query};
use crate::row::Target;

/// A task, and the place of a result among its tree's.
type Destination = (usize, usize);

/// The hidden states of a pass.
pub struct States<'a> {
    /// The tokens that reads see, in rising order.
    pub tokens: &'a [usize],
    /// A row for each of those, if there are any.
    pub rows: Option<&'a Tensor>,
    pub pass_tokens: usize,
}

/// `visits` are by task.
pub fn answer(head: &Head, tasks: &mut [&mut Task], visits: &[Vec<Visit>], states: &States) -> Result<()> {
    let row_of = |token: usize| states.tokens.partition_point(|&earlier| earlier < token);
    let mut queries = Vec::new();
    let mut forms = Vec::new();
    let mut spans = Vec::new();
    let mut pooled_destinations: Vec<Destination> = Vec::new();
    let mut label_destinations: Vec<Destination> = Vec::new();
    let mut form_destinations: Vec<Destination> = Vec::new();
    for (owner, (task, visits)) in tasks.iter_mut().zip(visits).enumerate() {
        let Task { tree, trail, .. } = &mut **task;
        let tree = &*tree;
        for visit in visits {
            if head.reads_forms() {
                trail.go_back_to(visit.positions.start);
                let seen: Vec<_> = visit.seen(tree).collect();
                if let (Some(&first), Some(rows)) = (seen.first(), states.rows) {
                    let own = rows.narrow(0, row_of(visit.token(first)), seen.len())?;
                    trail.push(seen, own);
                }
            }
            let reads = tree.segments[visit.segment].reads.iter();
            for numbered in reads.filter(|numbered| visit.positions.contains(&numbered.read.position)) {
                let read = &numbered.read;
                match &read.target {
                    Target::Labels(labels) => {
                        queries.push(Query { state: row_of(visit.token(read.position)), labels });
                        label_destinations.push((owner, numbered.number));
                    }
                    Target::Pooled { first } => {
                        spans.push(row_of(visit.token(*first))..row_of(visit.token(read.position)) + 1);
                        pooled_destinations.push((owner, numbered.number));
                    }
                    Target::Form(form) => {
                        let tokens =
                            head.needs_tokens().then(|| tree.tokens(visit.segment, 0..read.position + 1));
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
    if let Some(rows) = states.rows.filter(|_| !spans.is_empty()) {
        results.extend(head.pooled(rows, &spans)?);
    }
    let destinations = label_destinations.into_iter().chain(form_destinations).chain(pooled_destinations);
    for ((owner, number), result) in destinations.zip(results) {
        tasks[owner].logits[number] = result;
    }
    for task in tasks.iter_mut().filter(|task| task.unwalked_tokens() > 0) {
        task.trail.outlast_pass()?;
    }
    Ok(())
}
