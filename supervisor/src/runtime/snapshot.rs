//! The machine's state as of its latest event, for those who must not wait on it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use gavel_protocol::link::{Backlog, Memory, Phase, Ready};
use gavel_protocol::status::{HistoryEntry, State};

use super::child::Child;
use crate::machine::Machine;
use crate::queue::Depth;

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
    /// By model.
    pub depths: Vec<Depth>,
    pub backlog: Backlog,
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
        checking: Option<Phase>,
        restarts: u64,
        history: Arc<[HistoryEntry]>,
    ) -> Self {
        let service = machine.service();
        Self {
            state: machine.state(),
            phase: machine.phase(checking),
            pid: child.map(Child::pid),
            spawned: child.map(|child| child.spawned),
            ready: service.map(|service| service.ready.clone()),
            last_start: service.map_or(Duration::ZERO, |service| service.start_time),
            memory: service.map_or(Memory::default(), |service| service.memory),
            depths: machine.queue().depths(),
            backlog: machine.queue().backlog().clone(),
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
