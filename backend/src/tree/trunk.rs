//! The trunk is the start of a tree, which the prefix cache can keep for later requests.

use std::sync::Arc;

use super::{Segment, Tree};
use crate::row::{Landmarks, Row};

/// The part of their prefix that all rows share. It ends before the first token whose hidden state a read
/// needs.
#[derive(Clone, Debug, Default)]
pub struct Trunk {
    prefix: Arc<[u32]>,
    length: usize,
    /// Whether it is one bidirectional block, which can only be reused whole.
    pub is_block: bool,
    pub landmarks: Landmarks,
}

impl Trunk {
    pub(super) fn of(segments: &[Segment], first_row: Row) -> Self {
        let Row { prefix, landmarks, reads, .. } = first_row;
        let roots = segments.iter().filter(|segment| segment.parent.is_none()).count();
        // A row that is not read is not in the tree.
        if roots != 1 || reads.is_empty() {
            return Self::default();
        }
        let root = &segments[0];
        if root.bidirectional {
            let is_shareable = root.seen.is_empty() && root.end() <= prefix.len();
            let length = if is_shareable { root.end() } else { 0 };
            return Self { prefix, length, is_block: true, landmarks };
        }
        let mut length = 0;
        for (index, segment) in segments.iter().enumerate() {
            let first_seen = segment.seen.first().map(|seen| seen.start);
            length = first_seen.unwrap_or(segment.end());
            if first_seen.is_some() || segment.last_child != Some(index + 1) {
                break;
            }
        }
        Self { length: length.min(prefix.len()), prefix, is_block: false, landmarks }
    }

    pub fn tokens(&self) -> &[u32] {
        &self.prefix[..self.length]
    }
}

impl Tree {
    /// Splits a segment, if need be, so that one ends at `position` of the trunk.
    pub fn cut_trunk(&mut self, position: usize) {
        debug_assert!((1..=self.trunk.length).contains(&position));
        let Some(upper) = self.segments.iter().position(|segment| segment.end() >= position) else { return };
        if self.segments[upper].end() == position {
            return;
        }
        debug_assert!(!self.segments[upper].bidirectional);
        // The trunk has no branch, so every later segment descends from the one that is cut.
        for segment in &mut self.segments[upper..] {
            segment.parent = segment.parent.map(|parent| parent + 1);
            segment.last_child = segment.last_child.map(|child| child + 1);
        }
        let lower = &mut self.segments[upper];
        let start = lower.position;
        let own = lower.own.drain(..position - start).collect();
        lower.own.shrink_to_fit();
        lower.position = position;
        lower.parent = Some(upper);
        let parent = upper.checked_sub(1);
        let last_child = Some(upper + 1);
        self.segments
            .insert(upper, Segment { own, position: start, parent, last_child, ..Segment::default() });
    }
}
