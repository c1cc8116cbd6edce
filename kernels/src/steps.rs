//! How a product is cut into tasks, and a task into steps.

use std::ops::Range;

use crate::tiles::TILE_TOKENS;

/// Panels that share one fetch of a block of inputs. Their sums must fit the second-level cache too.
pub const MAX_TASK_PANELS: usize = 8;
/// Fewer tiles than this do not repay a second fetch of a strip's weights.
const MIN_HALF_TILES: usize = 8;

/// The sizes of some tokens' product with matrices of one shape.
#[derive(Clone, Copy)]
pub struct Work {
    pub tokens: usize,
    pub matrices: usize,
    pub panels: usize,
    pub strip_panels: usize,
    pub blocks: usize,
}

/// Whole strips, for some tiles of inputs.
#[derive(Clone, Debug)]
pub struct Task {
    panels: Range<usize>,
    tiles: Range<usize>,
}

/// One block of one strip of one matrix.
#[derive(Clone, Debug)]
pub struct Step {
    pub matrix: usize,
    pub panel: usize,
    pub block: usize,
    pub tiles: Range<usize>,
    /// How many strips come before this one in its task.
    pub strip: usize,
    /// The strip's sums are whole after this step, in every matrix.
    pub is_last: bool,
}

impl Work {
    /// Tasks shrink towards the end, so that the threads finish together.
    pub fn tasks(self, threads: usize) -> Vec<Task> {
        let tiles = self.tokens.div_ceil(TILE_TOKENS);
        let mut tasks = Vec::new();
        let mut first = 0;
        while first < self.panels {
            let left = self.panels - first;
            let fair = (left / (2 * threads)).clamp(1, MAX_TASK_PANELS / self.matrices);
            let panels = first..first + fair.next_multiple_of(self.strip_panels);
            first = panels.end;
            if threads > 1 && left <= threads * self.strip_panels && tiles >= 2 * MIN_HALF_TILES {
                tasks.push(Task { panels: panels.clone(), tiles: 0..tiles / 2 });
                tasks.push(Task { panels, tiles: tiles / 2..tiles });
            } else {
                tasks.push(Task { panels, tiles: 0..tiles });
            }
        }
        tasks
    }

    /// By block, then by strip, then by matrix.
    pub fn steps(self, task: &Task) -> impl Iterator<Item = Step> {
        let strips = task.panels.len() / self.strip_panels;
        (0..self.blocks * strips * self.matrices).map(move |index| {
            let matrix = index % self.matrices;
            let strip = index / self.matrices % strips;
            let block = index / self.matrices / strips;
            Step {
                matrix,
                panel: task.panels.start + strip * self.strip_panels,
                block,
                tiles: task.tiles.clone(),
                strip,
                is_last: matrix + 1 == self.matrices && block + 1 == self.blocks,
            }
        })
    }
}
