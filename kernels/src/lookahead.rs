//! Prefetches a strip's next block while the tiles run over its present one.

use crate::encoding::Line;
use crate::tiles::Trickle;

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
    /// How many of a panel's lines each tile prefetches.
    share: usize,
    bytes_per_group: usize,
    /// This is 0 if there are so many tiles that each prefetches from only one panel.
    lines_of_each_panel: usize,
    /// Where the next share begins.
    panel: usize,
    line: usize,
}

impl<'a> Lookahead<'a> {
    /// Divides the prefetching of `block` among `tiles` tiles, of `groups` groups each.
    #[inline]
    pub fn new(block: Block<'a>, tiles: usize, groups: usize) -> Self {
        let turns = tiles / block.panels;
        let takes_turns = turns > 0 && turns * groups >= block.panel_lines;
        let share = block.panel_lines.div_ceil(if takes_turns { turns } else { tiles });
        let bytes_per_group = (share * size_of::<Line>()).div_ceil(groups);
        let lines_of_each_panel = if takes_turns { 0 } else { share.div_ceil(groups) };
        Self { block, share, bytes_per_group, lines_of_each_panel, panel: 0, line: 0 }
    }

    /// Gives the lines that the first of the next `tiles` tiles is to prefetch as it runs. The others' follow those.
    #[inline(always)]
    pub fn for_next_tiles(&mut self, tiles: usize) -> Trickle {
        let Block { lines, panel_stride, panels, panel_lines } = self.block;
        if self.line >= panel_lines {
            return Trickle {
                first: lines.as_ptr().cast(),
                bytes_per_group: 0,
                lines_of_each_panel: 0,
                panel_stride,
            };
        }
        let first = lines.as_ptr().wrapping_add(self.panel * panel_stride + self.line).cast();
        self.panel += 1;
        if self.panel == panels || self.lines_of_each_panel > 0 {
            self.panel = 0;
            self.line += tiles * self.share;
        }
        let Self { bytes_per_group, lines_of_each_panel, .. } = *self;
        Trickle { first, bytes_per_group, lines_of_each_panel, panel_stride }
    }
}
