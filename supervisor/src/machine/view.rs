//! What the machine's state looks like from outside.

use std::time::Instant;

use gavel_protocol::Error;
use gavel_protocol::link::Phase;
use gavel_protocol::status::State;

use super::service::Service;
use super::{Backend, LOADING, Machine, STOPPING, unavailable};
use crate::queue::Queue;

impl Machine {
    /// When a backend that is missing should be ready, going by the last start.
    pub fn ready_at(&self) -> Option<Instant> {
        let service = self.service.as_ref()?;
        let spawned = match &self.backend {
            Backend::Absent { until } => *until,
            Backend::Present(process) if process.is_serving() => return None,
            Backend::Present(process) if process.is_ending() && service.is_lost => {
                self.now + service.backoff()
            }
            Backend::Present(process) if process.is_ending() => self.now,
            Backend::Present(process) => self.now - process.age(self.now),
            Backend::Finished => return None,
        };
        Some(spawned + service.respawn_time)
    }

    pub fn service(&self) -> Option<&Service> {
        self.service.as_ref()
    }

    pub fn queue(&self) -> &Queue {
        &self.queue
    }

    pub fn state(&self) -> State {
        if self.stopping {
            return State::Stopping;
        }
        match &self.service {
            None => State::Starting,
            Some(service) if service.is_lost => State::Recovering,
            Some(_) if self.backend_is_serving() && !self.restarts.is_coming() => State::Ready,
            Some(_) => State::Restarting,
        }
    }

    /// What a start is doing, or what a restart's check is `checking`, or else the state.
    pub fn phase(&self, checking: Option<Phase>) -> &'static str {
        let loading = match &self.backend {
            _ if self.stopping => None,
            Backend::Present(process) if process.is_serving() => checking,
            Backend::Present(process) => process.loading_phase(),
            _ => None,
        };
        match loading {
            Some(Phase::Resolving) => "resolving",
            Some(Phase::Downloading) => "downloading",
            Some(Phase::Verifying) => "verifying",
            Some(Phase::Compiling) => "compiling",
            Some(Phase::Loading) => "loading",
            Some(Phase::WarmingUp | Phase::Computing) => "warming_up",
            None => self.state().name(),
        }
    }

    pub(super) fn backend_is_serving(&self) -> bool {
        matches!(&self.backend, Backend::Present(process) if process.is_serving())
    }

    pub(super) fn why_closed(&self) -> Option<Error> {
        match self.state() {
            State::Ready | State::Restarting => None,
            State::Starting => Some(unavailable(LOADING)),
            State::Recovering => Some(unavailable("the backend is being replaced after a fault; retry")),
            State::Stopping => Some(unavailable(STOPPING)),
        }
    }
}
