//! What a layout asks a model to read.

/// One prompt. Reads are answered in the order that rows are given, each with one logit a label.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Row {
    pub tokens: Vec<u32>,
    pub reads: Vec<Read>,
    /// Empty for a causal prompt. Otherwise the rising ends of its blocks, the last being the prompt's
    /// length: in attention layers a token sees earlier blocks and the whole of its own.
    pub block_ends: Vec<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Read {
    pub position: usize,
    /// Rows of the head: token ids, or positions in a separate readout head.
    pub labels: Vec<u32>,
}

impl Row {
    /// A causal prompt, read at its last token.
    pub fn read_at_end(tokens: Vec<u32>, labels: Vec<u32>) -> Self {
        let reads = vec![Read { position: tokens.len().saturating_sub(1), labels }];
        Self { tokens, reads, block_ends: Vec::new() }
    }
}
