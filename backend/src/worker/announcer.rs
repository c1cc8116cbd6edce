//! Tells the front which jobs are being worked on, so that a death is blamed on those alone.
//!
//! These frames skip the outbox, since a job that kills the process at once must still be blamed. While a suspect
//! is planned or computed, nothing else is, so a second death has only one possible cause.

use std::sync::{Arc, PoisonError, RwLock};

use gavel_protocol::link::{Backlog, FromBackend};
use gavel_scheduler::Terms;

use super::outbox::Writer;
use super::pulse::Activity;

pub struct Announcer {
    writer: Arc<Writer>,
    activity: Activity,
    /// Work on a suspect holds it for writing, and all other work for reading.
    isolation: RwLock<()>,
}

impl Announcer {
    pub fn new(writer: Arc<Writer>, activity: Activity) -> Self {
        Self { writer, activity, isolation: RwLock::default() }
    }

    pub fn planning<T>(&self, job: &Terms, plan: impl FnOnce() -> T) -> T {
        let _turn = self.wait_for_turn(job.is_suspect);
        if job.is_suspect {
            // The last pass is over, and its jobs must not share the blame.
            self.writer.write(&FromBackend::Computing(Vec::new()));
        }
        self.writer.write(&FromBackend::Planning { id: job.id });
        let planned = plan();
        // An idle device cannot die before it announces a pass, and the frame goes out with that or with the result.
        self.writer.write_soon([FromBackend::Planned { id: job.id }], |_| self.activity.is_device_idle());
        planned
    }

    pub fn computing<T>(&self, jobs: &[Terms], backlog: Backlog, compute: impl FnOnce() -> T) -> T {
        let has_suspect = jobs.iter().any(|job| job.is_suspect);
        let _turn = self.activity.wait_for_planners(|| self.wait_for_turn(has_suspect));
        let ids = jobs.iter().map(|job| job.id).collect();
        // If the front still takes the pass's only job to be in its planner, it would blame the right one already.
        // Waking it would take a core from the pass.
        let is_blamed_already = |unwritten: &[FromBackend]| matches!((unwritten, jobs), ([FromBackend::Planned { id }], [only]) if *id == only.id);
        self.writer
            .write_soon([FromBackend::Backlog(backlog), FromBackend::Computing(ids)], is_blamed_already);
        compute()
    }

    /// The turn lasts until the result is dropped.
    fn wait_for_turn(&self, alone: bool) -> impl Sized {
        let exclusive = alone.then(|| self.isolation.write().unwrap_or_else(PoisonError::into_inner));
        let shared = (!alone).then(|| self.isolation.read().unwrap_or_else(PoisonError::into_inner));
        (exclusive, shared)
    }
}
