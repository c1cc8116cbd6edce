//! How a product is cut into tasks, and a task into steps.

use std::ops::Range;

use crate::tasks::even_parts;
use crate::tiles::TILE_TOKENS;

/// Panels that share one fetch of a block of inputs. Their sums must fit the second-level cache too.
pub const MAX_TASK_PANELS: usize = 8;
/// Claiming a task waits for the thread's earlier writes, which costs too much for one panel of a short pass.
const MIN_TASK_PANELS: usize = 2;
/// A strip's tiles are not split into parts smaller than this, since each part fetches the strip's weights
/// again.
const MIN_HALF_TILES: usize = 8;

/// Up to this size, it is cheaper for every thread to fetch all the weights than for cores to exchange
/// outputs.
const SMALL_WEIGHTS_BYTES: usize = 4 << 20;

/// The dimensions of a product: its tokens, and its matrices, which all have one shape.
#[derive(Clone, Copy)]
pub struct Work {
    pub tokens: usize,
    pub matrices: usize,
    pub panels: usize,
    pub strip_panels: usize,
    pub blocks: usize,
    pub weight_bytes: usize,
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
    /// Whether this step completes the strip's sums in every matrix.
    pub is_last: bool,
}

impl Work {
    /// Gives the tasks, and the number of even shares that they fall into.
    pub fn tasks(self, threads: usize) -> (Vec<Task>, usize) {
        let tiles = self.tokens.div_ceil(TILE_TOKENS);
        if self.weight_bytes > SMALL_WEIGHTS_BYTES {
            return (self.shrinking_tasks(tiles, threads), 1);
        }
        // Each thread has tokens of its own if there are enough, and otherwise strips of its own.
        let token_shares = if tiles >= threads * MIN_HALF_TILES { threads } else { 1 };
        let task_panels = self.strip_panels.max(MIN_TASK_PANELS);
        let mut tasks = Vec::with_capacity(token_shares * self.panels / task_panels);
        for tiles in even_parts(tiles, token_shares) {
            let firsts = (0..self.panels).step_by(task_panels);
            tasks.extend(
                firsts.map(|first| Task { panels: first..first + task_panels, tiles: tiles.clone() }),
            );
        }
        (tasks, threads)
    }

    /// Makes tasks that shrink towards the end, so that the threads finish together.
    fn shrinking_tasks(self, tiles: usize, threads: usize) -> Vec<Task> {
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

    /// Gives a task's steps, ordered by block, then by strip, then by matrix.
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
