//! A row is one prompt as tokens, with its reads: the positions at which a result is wanted.

use std::ops::Range;
use std::sync::Arc;

use gavel_protocol::{Error, QuestionType};

/// One prompt: `prefix`, then `suffix`. Positions count from the start of the prefix.
///
/// Results come back in the order of the rows and their reads. A result is a list of logits, or a hidden
/// state.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Row {
    /// Rows with the same prefix share one allocation, so the tree can compare prefixes by address.
    pub prefix: Arc<[u32]>,
    pub suffix: Vec<u32>,
    pub reads: Vec<Read>,
    /// The ascending ends of a bidirectional prompt's blocks, the last being the prompt's length. In
    /// attention layers a token sees earlier blocks and the whole of its own. A causal prompt has none.
    pub block_ends: Vec<usize>,
    pub landmarks: Landmarks,
    /// The refusal to give if a part of the prompt is longer than the model reads. Its tokens can still be
    /// counted.
    pub excess: Option<Error>,
}

/// The positions at which a later request's prompt is likely to diverge from this one. Each is 0 if it is not
/// known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Landmarks {
    /// The end of what the layout writes before every state.
    pub opening_end: usize,
    pub state_end: usize,
}

/// A result that is wanted once the model has computed the token at `position`.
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

/// The positions of one question's instructions and options. No range is empty or ends after the read.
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

    /// Gives the number of logits in each of its results.
    pub fn logit_counts(&self) -> Vec<usize> {
        match &self.target {
            Target::Labels(labels) => vec![labels.len()],
            Target::Form(form) => form.fields.iter().map(|field| field.options.len()).collect(),
            Target::Pooled { .. } => vec![0],
        }
    }

    /// Gives the positions whose hidden states it needs, in ascending order.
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
    /// Makes a causal prompt that is read at its last token.
    pub fn read_at_end(prefix: Arc<[u32]>, suffix: Vec<u32>, labels: Vec<u32>) -> Self {
        let position = (prefix.len() + suffix.len()).saturating_sub(1);
        Self { prefix, suffix, reads: vec![Read::labels(position, labels)], ..Self::default() }
    }

    /// Makes a causal prompt whose form is scored at its last token.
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

/// Gives the length of the longest common prefix.
pub fn shared_length<T: PartialEq>(
    left: impl IntoIterator<Item = T>,
    right: impl IntoIterator<Item = T>,
) -> usize {
    left.into_iter().zip(right).take_while(|(left, right)| left == right).count()
}

/// Sorts ranges, and merges those that overlap or touch.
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

/// Gives the intersection of two ranges, which may be empty.
pub fn overlap(left: &Range<usize>, right: &Range<usize>) -> Range<usize> {
    left.start.max(right.start)..left.end.min(right.end)
}
