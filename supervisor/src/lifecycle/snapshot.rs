//! The lifecycle's state as of its latest event, for those who must not wait on it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use gavel_protocol::link::{Memory, Ready};

use super::child::Child;
use super::machine::Machine;
use super::{LaneLoad, State};
use crate::status::HistoryEntry;

#[derive(Clone)]
pub(crate) struct Snapshot {
    pub state: State,
    pub phase: &'static str,
    pub pid: Option<u32>,
    pub spawned: Option<Instant>,
    /// From the last backend that got ready.
    pub ready: Option<Arc<Ready>>,
    pub last_start: Duration,
    pub memory: Memory,
    pub waiting: usize,
    pub running: usize,
    /// The tokens that admitted jobs have left. Those of jobs that the backend has not planned are estimates.
    pub backlog_tokens: u64,
    /// How long those will take. This and the rate are `None` until the backend has been busy.
    pub backlog: Option<Duration>,
    /// The main model's.
    pub tokens_per_second: Option<f64>,
    /// By model.
    pub lanes: Arc<[LaneLoad]>,
    /// When a backend that is missing is expected to be ready.
    ready_at: Option<Instant>,
    pub restarts: u64,
    /// Newest first.
    pub history: Arc<[HistoryEntry]>,
}

impl Snapshot {
    pub(super) fn of(
        machine: &Machine,
        child: Option<&Child>,
        restarts: u64,
        history: Arc<[HistoryEntry]>,
    ) -> Self {
        let service = machine.service();
        let lanes = machine.jobs().lane_loads();
        let backlog_tokens: f64 = lanes.iter().map(|lane| lane.backlog_tokens).sum();
        // A lane's rate already allows for the other models' passes, so the slowest lane ends last.
        let seconds = lanes.iter().filter_map(|lane| Some(lane.backlog_tokens / lane.tokens_per_second?));
        Self {
            state: machine.state(),
            phase: machine.phase(),
            pid: child.map(Child::pid),
            spawned: child.map(|child| child.spawned),
            ready: service.map(|service| service.ready.clone()),
            last_start: service.map_or(Duration::ZERO, |service| service.start_time),
            memory: service.map_or(Memory::default(), |service| service.memory),
            waiting: machine.jobs().waiting(),
            running: machine.jobs().running(),
            backlog_tokens: backlog_tokens as u64,
            backlog: seconds.filter_map(|seconds| Duration::try_from_secs_f64(seconds).ok()).max(),
            tokens_per_second: lanes[0].tokens_per_second,
            lanes: lanes.into(),
            ready_at: machine.ready_at(),
            restarts,
            history,
        }
    }

    /// Zero while a backend serves, and when the next one is overdue.
    pub fn time_until_ready(&self) -> Duration {
        self.ready_at.map_or(Duration::ZERO, |ready_at| ready_at.saturating_duration_since(Instant::now()))
    }
}
