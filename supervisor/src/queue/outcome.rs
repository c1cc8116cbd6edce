//! How a job ends, as its caller is told.

use std::sync::Arc;
use std::time::Duration;

use gavel_protocol::link::{Effort, Extras, JobResult, Ready, Served, Shed, ShedReason};
use gavel_protocol::{Error, Outcome};

#[derive(Debug)]
pub(crate) struct Answered {
    pub outcome: Outcome,
    pub extras: Extras,
    pub receipt: Receipt,
}

/// Who answered a job, and what that took.
#[derive(Clone, Debug)]
pub(crate) struct Receipt {
    /// It may have been swapped in while the job waited.
    backend: Arc<Ready>,
    model: usize,
    pub input_tokens: usize,
    pub effort: Effort,
    /// All waiting: for a planner, for other jobs' passes, and through a restart.
    pub waited: Duration,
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
pub(super) fn of(result: JobResult, backend: Arc<Ready>, took: Duration) -> Result<Answered, Failure> {
    let internal = |message| Err(Error::internal(message).into());
    match result {
        JobResult::Answered { extras, .. } if extras.model >= backend.models.len() => {
            internal("the backend answered for no model of its own")
        }
        JobResult::Answered { outcome, effort, extras } => {
            let waited = took.saturating_sub(effort.plan.saturating_add(effort.compute));
            let receipt =
                Receipt { backend, model: extras.model, input_tokens: outcome.input_tokens, effort, waited };
            Ok(Answered { outcome, extras, receipt })
        }
        JobResult::Refused(error) => Err(error.into()),
        JobResult::Shed(shed) => Err(shed.into()),
        JobResult::Failed { .. } => {
            internal("the backend could not answer this request; the server's log has the cause")
        }
        JobResult::Cancelled {} => internal("the backend gave this request no answer"),
    }
}

impl Receipt {
    pub fn served(&self) -> &Served {
        &self.backend.models[self.model]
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
