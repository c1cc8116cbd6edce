//! What is known of one model's work. Models take turns in the backend, so each has a line of its own here: it is
//! ordered and admitted by itself, and the other models only make it slower.

use std::time::{Duration, Instant};

use gavel_protocol::link::{PassReport, Ready};

use super::admission::Shedding;
use super::entry::Entry;
use super::sizes::Sizes;
use super::speed::Speed;
use super::{Job, Jobs};
use crate::lifecycle::Action;

#[derive(Default)]
pub(super) struct Lane {
    pub sizes: Sizes,
    pub speed: Speed,
    pub shedding: Option<Shedding>,
    /// The other models' passes that its jobs have sat through since its own last pass.
    delay: Duration,
}

/// One model's share of the queue.
#[derive(Clone, Copy, Default)]
pub(crate) struct LaneLoad {
    pub waiting: usize,
    pub running: usize,
    /// Those of jobs that the backend has not planned are estimates.
    pub backlog_tokens: f64,
    /// `None` until it has been busy.
    pub tokens_per_second: Option<f64>,
}

impl Jobs {
    /// By model.
    pub fn lane_loads(&self) -> Vec<LaneLoad> {
        let load = |(lane, Lane { speed, .. }): (usize, &Lane)| LaneLoad {
            waiting: self.in_lane(lane).filter(|entry| entry.is_waiting()).count(),
            running: self.in_lane(lane).filter(|entry| !entry.is_waiting()).count(),
            backlog_tokens: self.backlog_of(lane),
            tokens_per_second: speed.expected().map(|rate| rate.0),
        };
        self.lanes.iter().enumerate().map(load).collect()
    }

    pub fn on_pass(&mut self, pass: &PassReport, now: Instant) {
        let loads = self.lane_loads();
        let is_full = 2.0 * pass.tokens as f64 >= self.pass_tokens();
        for (index, (lane, load)) in self.lanes.iter_mut().zip(loads).enumerate() {
            if index != pass.model {
                lane.delay = if load.running > 0 { lane.delay + pass.took } else { Duration::ZERO };
                continue;
            }
            let took = pass.took + std::mem::take(&mut lane.delay);
            // A pass that is small for want of work says little about a busy backend.
            if is_full || load.waiting > 0 {
                lane.speed.on_pass(&PassReport { took, ..*pass }, now);
            }
        }
    }

    /// Gives each of a new backend's models a lane. One that is served as before keeps what has been learned.
    pub(super) fn lay_out_lanes(&mut self, ready: &Ready) {
        let earlier = self.ready.as_ref().map_or(&[][..], |last| &last.models);
        let mut lanes = Vec::new();
        for served in &ready.models {
            let same = earlier.iter().position(|last| {
                (&last.name, &last.model, last.precision) == (&served.name, &served.model, served.precision)
            });
            lanes.push(same.map(|index| std::mem::take(&mut self.lanes[index])).unwrap_or_default());
        }
        self.lanes = lanes;
        for entry in &mut self.entries {
            entry.lane = lane_of(&entry.job, Some(ready));
        }
        self.estimate_again();
    }

    /// In a full queue, takes a place from the model that has the most, if that has two more than this one.
    pub(super) fn make_room_in(&mut self, lane: usize, out: &mut Vec<Action>) -> bool {
        let fullest = (0..self.lanes.len()).max_by_key(|&other| self.callers_in(other)).unwrap_or(lane);
        if self.callers_in(fullest) <= self.callers_in(lane) + 1 {
            return false;
        }
        let newest = self.entries.iter().rposition(|entry| entry.lane == fullest && entry.is_waiting());
        let Some(index) = newest else { return false };
        self.fail(index, self.queue_full(), out);
        true
    }

    /// Oldest first.
    pub(super) fn in_lane(&self, lane: usize) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(move |entry| entry.lane == lane)
    }

    /// The jobs that came before this one, for the same model.
    pub(super) fn older_than(&self, index: usize) -> impl Iterator<Item = &Entry> {
        let lane = self.entries[index].lane;
        self.entries.range(..index).filter(move |entry| entry.lane == lane)
    }

    pub(super) fn callers_in(&self, lane: usize) -> usize {
        self.in_lane(lane).filter(|entry| entry.has_caller).count()
    }

    pub(super) fn backlog_of(&self, lane: usize) -> f64 {
        self.in_lane(lane).map(|entry| entry.left().likely).sum()
    }
}

/// A name that is not served, or no longer, means the main model.
pub(super) fn lane_of(job: &Job, ready: Option<&Ready>) -> usize {
    ready.and_then(|ready| ready.models.iter().position(|served| served.name == job.model)).unwrap_or(0)
}
