//! Brings a strip's next block from memory while the tiles run over its present one.

use crate::encoding::Line;
use crate::tiles::{Trickle, prefetch};

/// One block of a strip, as it is stored.
#[derive(Clone, Copy)]
pub struct Block<'a> {
    /// Begins with the first panel's lines. The other panels' follow, `panel_stride` lines apart.
    pub lines: &'a [Line],
    pub panel_stride: usize,
    pub panels: usize,
    pub panel_lines: usize,
}

pub struct Lookahead<'a> {
    block: Block<'a>,
    /// How many of a panel's lines are asked for at a turn.
    share: usize,
    /// It is `None` where tiles are too few to ask for the block a little at a time.
    bytes_per_group: Option<usize>,
    /// Where the next share begins.
    panel: usize,
    line: usize,
}

impl<'a> Lookahead<'a> {
    /// The work is shared among this many tiles, of this many groups each.
    pub fn new(block: Block<'a>, tiles: usize, groups: usize) -> Self {
        let turns = tiles / block.panels;
        let trickles = turns > 0 && turns * groups >= block.panel_lines;
        let share = block.panel_lines.div_ceil(if trickles { turns } else { tiles });
        let bytes_per_group = trickles.then(|| (share * size_of::<Line>()).div_ceil(groups));
        Self { block, share, bytes_per_group, panel: 0, line: 0 }
    }

    /// What the next tile is to ask for as it runs. Where tiles are too few for that, this asks for its share at once.
    #[inline(always)]
    pub fn for_next_tile(&mut self) -> Trickle {
        let Block { lines, panel_stride, panels, panel_lines } = self.block;
        let address = |panel: usize, line: usize| lines.as_ptr().wrapping_add(panel * panel_stride + line);
        match self.bytes_per_group {
            Some(bytes_per_group) if self.line < panel_lines => {
                let first = address(self.panel, self.line).cast();
                self.panel += 1;
                if self.panel == panels {
                    self.panel = 0;
                    self.line += self.share;
                }
                Trickle { first, bytes_per_group }
            }
            _ => {
                for panel in 0..panels {
                    for line in self.line..panel_lines.min(self.line + self.share) {
                        prefetch(address(panel, line));
                    }
                }
                self.line += self.share;
                Trickle { first: lines.as_ptr().cast(), bytes_per_group: 0 }
            }
        }
    }
}
