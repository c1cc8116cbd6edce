//! What the last backend that got ready offers, and how things have gone since.

use std::sync::Arc;
use std::time::Duration;

use gavel_protocol::link::{CheckOnly, Memory, Purpose, Ready};

/// After this many failed starts in a row, what earlier starts left for their successors may be the cause.
const FAILED_STARTS_TO_DISTRUST: u32 = 2;
/// The first wait is none, since one crash is usually chance. Then it doubles from this.
const MIN_BACKOFF: Duration = Duration::from_millis(500);
/// A device that has recovered is not left idle for longer.
const MAX_BACKOFF: Duration = Duration::from_secs(30);

pub(crate) struct Service {
    pub ready: Arc<Ready>,
    pub start_time: Duration,
    /// The same without finding, downloading and verifying the files, which a respawn does not do again.
    pub respawn_time: Duration,
    pub memory: Memory,
    /// The most memory that the trial of these weights took.
    pub proven_peak: u64,
    /// False from when the store is closed for other weights.
    pub has_store: bool,
    /// The backend was lost and no successor is ready. An operator's restart is not a loss.
    pub is_lost: bool,
    /// Starts in a row that never got ready.
    pub failed_starts: u32,
    /// Deaths and failed starts since the last answer. They set the wait before a respawn.
    pub setbacks: u32,
}

impl Service {
    pub fn is_trusted(&self) -> bool {
        self.failed_starts < FAILED_STARTS_TO_DISTRUST
    }

    /// The wait before a respawn.
    pub fn backoff(&self) -> Duration {
        match self.setbacks {
            0 => Duration::ZERO,
            count => MIN_BACKOFF.saturating_mul(2u32.saturating_pow(count - 1)).min(MAX_BACKOFF),
        }
    }

    /// The weights stay in the store while no backend is there, so they count even then.
    pub fn check_of_successor(&self) -> CheckOnly {
        CheckOnly { freed_bytes: self.memory.used.max(self.ready.memory.used), purpose: Purpose::Swap }
    }
}
