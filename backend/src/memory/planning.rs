//! The host memory that requests take before and beside their passes: their lines, planners and trees.

use crate::host;

/// Where memory is limited, all of this needs at least so much.
pub const LEAST_BYTES: u64 = 64 << 20;
const MOST_QUICK_PLANNERS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Planning {
    /// For the lines of the jobs that are in the backend.
    pub window_bytes: u64,
    /// A short request is first tried by one of these.
    pub quick_planners: usize,
    pub quick: PlannerMemory,
    /// One more planner takes the requests that are too large for those, so that they hold up no small one.
    pub large: PlannerMemory,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PlannerMemory {
    /// For parsing a request, and writing and tokenizing its prompts.
    pub scratch_bytes: u64,
    /// For the trees that it is building.
    pub tree_bytes: u64,
    /// It begins no request while its finished trees hold more than this.
    pub waiting_bytes: u64,
}

impl Planning {
    /// Beside a GPU the plan does not cover the host's memory, and only the limits on requests bound it.
    pub fn uncapped() -> Self {
        Self {
            window_bytes: u64::MAX,
            quick_planners: host::cores().min(MOST_QUICK_PLANNERS),
            quick: PlannerMemory { scratch_bytes: 64 << 20, tree_bytes: 2 << 20, waiting_bytes: 64 << 20 },
            large: PlannerMemory { scratch_bytes: u64::MAX, tree_bytes: u64::MAX, waiting_bytes: 256 << 20 },
        }
    }

    /// Divides `bytes` in 128 shares. 21 are left for what is not named here: each planner's stack and regex
    /// caches, the line that is being read, and the answer that is being written.
    pub fn within(bytes: u64) -> Self {
        debug_assert!(bytes >= LEAST_BYTES);
        let share = bytes / 128;
        let uncapped = Self::uncapped();
        let quick_planners = uncapped.quick_planners.min((bytes / LEAST_BYTES) as usize);
        let quick_share = share / quick_planners as u64;
        Self {
            window_bytes: 3 * share,
            quick_planners,
            quick: PlannerMemory {
                scratch_bytes: uncapped.quick.scratch_bytes.min(9 * quick_share),
                tree_bytes: uncapped.quick.tree_bytes.min(quick_share),
                waiting_bytes: 2 * quick_share,
            },
            large: PlannerMemory {
                scratch_bytes: 82 * share,
                tree_bytes: 8 * share,
                waiting_bytes: 2 * share,
            },
        }
    }
}
