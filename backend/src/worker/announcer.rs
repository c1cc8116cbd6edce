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
        let is_blamed_already = |unwritten: &[FromBackend]| match (unwritten, jobs) {
            ([FromBackend::Planned { id }], [only]) => *id == only.id,
            _ => false,
        };
        let frames = [FromBackend::Backlog(backlog), FromBackend::Computing(ids)];
        self.writer.write_soon(frames, is_blamed_already);
        compute()
    }

    /// The turn lasts until the result is dropped.
    fn wait_for_turn(&self, alone: bool) -> impl Sized {
        let exclusive = alone.then(|| self.isolation.write().unwrap_or_else(PoisonError::into_inner));
        let shared = (!alone).then(|| self.isolation.read().unwrap_or_else(PoisonError::into_inner));
        (exclusive, shared)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::unix::net::UnixStream;
    use std::time::{Duration, Instant};

    use super::*;
    use crate::progress::Progress;

    /// Plans these jobs in turn, and gives what the front has been told when a pass of the first ones begins.
    fn told_before_pass(planned: u64, in_pass: usize) -> Vec<FromBackend> {
        let (ours, mut front) = UnixStream::pair().unwrap();
        let announcer =
            Announcer::new(Arc::new(Writer::new(Arc::new(ours))), Activity::new(Progress::default()));
        let terms = |id| Terms {
            id,
            owner: [0; 32],
            arrived: Instant::now(),
            timeout: Duration::MAX,
            is_suspect: false,
        };
        let jobs: Vec<_> = (0..planned).map(terms).collect();
        jobs.iter().for_each(|job| announcer.planning(job, || ()));
        let mut lines = vec![0; 4096];
        let length =
            announcer.computing(&jobs[..in_pass], Backlog::default(), || front.read(&mut lines).unwrap());
        serde_json::Deserializer::from_slice(&lines[..length]).into_iter().map(Result::unwrap).collect()
    }

    #[test]
    fn a_pass_is_announced_unless_the_front_would_blame_just_its_job_anyway() {
        assert!(matches!(told_before_pass(1, 1)[..], [FromBackend::Planning { id: 0 }]));
        for in_pass in [1, 2] {
            let told = told_before_pass(2, in_pass);
            let [.., FromBackend::Planned { id: 1 }, _, FromBackend::Computing(ids)] = &told[..] else {
                panic!("{told:?}")
            };
            assert_eq!(ids.len(), in_pass);
        }
    }
}
