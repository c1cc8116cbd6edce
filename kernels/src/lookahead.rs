//! Brings a strip's next block from memory while the tiles run over its present one.

use crate::encoding::Line;
use crate::tiles::{Trickle, prefetch};

pub struct Lookahead<'a> {
    /// Begins with the block of the strip's first panel. The other panels' follow, `panel_stride` lines apart.
    pub lines: &'a [Line],
    pub panel_stride: usize,
    pub panels: usize,
    pub block_lines: usize,
    /// How many tiles share the work, and how many groups each has.
    pub tiles: usize,
    pub groups: usize,
}

impl Lookahead<'_> {
    /// What one tile is to ask for as it runs. Where tiles are too few for that, this asks for its share at once.
    #[inline(always)]
    pub fn for_tile(&self, tile: usize) -> Trickle {
        let line =
            |panel: usize, line: usize| self.lines.as_ptr().wrapping_add(panel * self.panel_stride + line);
        let turns = self.tiles / self.panels;
        if turns * self.groups < self.block_lines {
            let share = self.block_lines.div_ceil(self.tiles);
            for panel in 0..self.panels {
                for index in tile * share..self.block_lines.min((tile + 1) * share) {
                    prefetch(line(panel, index));
                }
            }
        } else if tile / self.panels < turns {
            let share = self.block_lines.div_ceil(turns);
            let first = line(tile % self.panels, tile / self.panels * share).cast();
            return Trickle { first, bytes_per_group: (share * size_of::<Line>()).div_ceil(self.groups) };
        }
        Trickle { first: self.lines.as_ptr().cast(), bytes_per_group: 0 }
    }
}
