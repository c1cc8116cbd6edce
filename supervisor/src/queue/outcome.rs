//! How a job ends, as its caller is told.

use std::sync::Arc;
use std::time::Duration;

use gavel_protocol::link::{Effort, Extras, JobResult, Ready, Shed, ShedReason};
use gavel_protocol::{Error, Outcome};

#[derive(Debug)]
pub(crate) struct Answered {
    pub outcome: Outcome,
    pub extras: Extras,
    pub effort: Effort,
    /// The backend that answered. It may have been swapped in while the job waited.
    pub by: Arc<Ready>,
    pub timing: Timing,
}

/// Together these are the time from admission to the answer.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Timing {
    /// All waiting: for a planner, for other jobs' passes, and through a restart.
    pub queue: Duration,
    pub plan: Duration,
    /// The passes that held any of the job's tokens.
    pub compute: Duration,
}

#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub error: Error,
    /// If a busy server turned the job away: why, and when a retry is likely to be admitted.
    pub shed: Option<(ShedReason, Duration)>,
    /// A backend died under this job alone, so it may kill any other that it is sent to.
    pub killed_backend: bool,
}

/// Turns what a backend made of a job into its caller's outcome. `took` is the time since its admission.
pub(super) fn of(result: JobResult, by: Arc<Ready>, took: Duration) -> Result<Answered, Failure> {
    let internal = |message| Err(Error::internal(message).into());
    match result {
        JobResult::Answered { outcome, effort, extras } => {
            let Effort { plan, compute, .. } = effort;
            let timing = Timing { queue: took.saturating_sub(plan.saturating_add(compute)), plan, compute };
            Ok(Answered { outcome, extras, effort, by, timing })
        }
        JobResult::Refused(error) => Err(error.into()),
        JobResult::Shed(shed) => Err(shed.into()),
        JobResult::Failed { .. } => {
            internal("the backend could not answer this request; the server's log has the cause")
        }
        JobResult::Cancelled {} => internal("the backend gave this request no answer"),
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, shed: None, killed_backend: false }
    }
}

impl From<Shed> for Failure {
    fn from(Shed { reason, error, retry_after }: Shed) -> Self {
        Self { error, shed: Some((reason, retry_after)), killed_backend: false }
    }
}
