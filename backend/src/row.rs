//! What a layout asks a model to read.

use std::ops::Range;
use std::sync::Arc;

use gavel_protocol::{Error, QuestionType};

/// One prompt: `prefix`, then `suffix`. Positions count from the start of the prefix.
///
/// Reads give their *results* in the order that rows are given. A result is a list of logits, or a hidden state.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Row {
    /// Rows with the same opening hold one allocation, which the tree recognises by its address.
    pub prefix: Arc<[u32]>,
    pub suffix: Vec<u32>,
    pub reads: Vec<Read>,
    /// Empty for a causal prompt. Otherwise the rising ends of its blocks, the last being the prompt's
    /// length: in attention layers a token sees earlier blocks and the whole of its own.
    pub block_ends: Vec<usize>,
    pub landmarks: Landmarks,
    /// Why it must not be answered, if a part of it is longer than the model reads. It can still be counted.
    pub excess: Option<Error>,
}

/// Where a later request's prompt is likely to part from this one. Each is 0 if it is not known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Landmarks {
    /// The end of what the layout writes before every state.
    pub opening_end: usize,
    pub state_end: usize,
}

/// What is wanted once the model has come to `position`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Read {
    pub position: usize,
    pub target: Target,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    /// One result: a logit for each of these token ids, or positions in a separate readout head. With none, the
    /// result is the hidden state itself.
    Labels(Vec<u32>),
    /// One result for each field, with a logit for each of its options.
    Form(Form),
    /// One result: the vector that an embedding model makes of the states from `first` to the read's own. They lie
    /// in one bidirectional block.
    Pooled { first: usize },
}

/// Questions whose options are scored where they stand in the prompt, by a head of the checkpoint's own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Form {
    pub fields: Vec<Field>,
    /// Whether the head sees the state of every token up to the read's, or only those in the fields.
    pub sees_every_token: bool,
}

/// The positions of one question's parts. None is empty, or lies past its read's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Field {
    pub kind: QuestionType,
    pub question: Range<usize>,
    pub options: Vec<Range<usize>>,
}

impl Read {
    pub fn labels(position: usize, labels: Vec<u32>) -> Self {
        Self { position, target: Target::Labels(labels) }
    }

    /// The number of logits in each of its results.
    pub fn logit_counts(&self) -> Vec<usize> {
        match &self.target {
            Target::Labels(labels) => vec![labels.len()],
            Target::Form(form) => form.fields.iter().map(|field| field.options.len()).collect(),
            Target::Pooled { .. } => vec![0],
        }
    }

    /// The positions whose hidden states it needs, in rising order.
    pub fn seen(&self) -> Vec<Range<usize>> {
        let first = match &self.target {
            Target::Labels(_) => self.position,
            Target::Pooled { first } => *first,
            Target::Form(form) if form.sees_every_token => 0,
            Target::Form(form) => {
                let parts =
                    form.fields.iter().flat_map(|field| field.options.iter().chain([&field.question]));
                return merged(parts.cloned().collect());
            }
        };
        std::iter::once(first..self.position + 1).collect()
    }
}

impl Row {
    /// A causal prompt, read at its last token.
    pub fn read_at_end(prefix: Arc<[u32]>, suffix: Vec<u32>, labels: Vec<u32>) -> Self {
        let position = (prefix.len() + suffix.len()).saturating_sub(1);
        Self { prefix, suffix, reads: vec![Read::labels(position, labels)], ..Self::default() }
    }

    /// A causal prompt that ends with its form.
    pub fn with_form(prefix: Arc<[u32]>, suffix: Vec<u32>, form: Form) -> Self {
        let read = Read { position: prefix.len() + suffix.len() - 1, target: Target::Form(form) };
        Self { prefix, suffix, reads: vec![read], ..Self::default() }
    }

    pub fn token_count(&self) -> usize {
        self.prefix.len() + self.suffix.len()
    }

    pub fn tokens(&self) -> impl Iterator<Item = u32> {
        self.prefix.iter().chain(&self.suffix).copied()
    }
}

/// How many items both begin with.
pub fn shared_length<T: PartialEq>(
    left: impl IntoIterator<Item = T>,
    right: impl IntoIterator<Item = T>,
) -> usize {
    left.into_iter().zip(right).take_while(|(left, right)| left == right).count()
}

/// The same positions, as rising ranges that do not touch.
pub fn merged(mut ranges: Vec<Range<usize>>) -> Vec<Range<usize>> {
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|later, earlier| {
        let touches = later.start <= earlier.end;
        if touches {
            earlier.end = earlier.end.max(later.end);
        }
        touches
    });
    ranges
}

/// The positions that lie in both. It may be empty.
pub fn overlap(left: &Range<usize>, right: &Range<usize>) -> Range<usize> {
    left.start.max(right.start)..left.end.min(right.end)
}
