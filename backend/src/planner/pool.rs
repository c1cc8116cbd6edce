//! The threads that plan, and the memory that each may use.
//!
//! Quick planners try short requests within a small allowance. Those that need more, and long ones, go to the
//! one large planner, so a stream of huge requests delays no small one.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;
use std::{io, thread};

use gavel_protocol::Error;
use gavel_protocol::link::JobResult;
use gavel_scheduler::Terms;

use super::queue::{Lease, Queue, Ticket, Unplanned};
use super::{AfterRow, Planned};
use crate::layout::PromptError;
use crate::memory::{PlannerMemory, Planning};
use crate::progress::Progress;

/// A longer line takes more than a few milliseconds to plan.
const QUICK_LINE_BYTES: usize = 32 << 10;

pub struct Pool {
    quick: Arc<Queue>,
    large: Arc<Queue>,
}

/// A job for the engine, or the result of one that will not reach it.
pub type PlanResult = Result<(Planned, Lease), JobResult>;

/// What the planners share.
struct Planners<P, D> {
    plan: P,
    deliver: D,
    progress: Progress,
}

impl Pool {
    /// Starts the threads. Each job goes to `deliver` exactly once.
    pub fn start<P, D>(memory: Planning, progress: Progress, plan: P, deliver: D) -> io::Result<Self>
    where
        P: Fn(&Terms, &str, PlannerMemory, AfterRow) -> Result<Planned, PromptError> + Send + Sync + 'static,
        D: Fn(Ticket, PlanResult) + Send + Sync + 'static,
    {
        let planners = Arc::new(Planners { plan, deliver, progress });
        let quick = Queue::new(memory.quick_planners as u64 * memory.quick.waiting_bytes);
        let large = Queue::new(memory.large.waiting_bytes);
        for _ in 0..memory.quick_planners {
            let (planners, quick, large) = (planners.clone(), quick.clone(), large.clone());
            let serve = move || planners.serve(&quick, memory.quick, Some(&large));
            thread::Builder::new().name("planner".into()).spawn(serve)?;
        }
        let queue = large.clone();
        let serve = move || planners.serve(&queue, memory.large, None);
        thread::Builder::new().name("large-planner".into()).spawn(serve)?;
        Ok(Self { quick, large })
    }

    pub fn submit(&self, ticket: Ticket, line: String) {
        let queue = if line.len() > QUICK_LINE_BYTES { &self.large } else { &self.quick };
        queue.push(Unplanned { ticket, line });
    }
}

impl<P, D> Planners<P, D>
where
    P: Fn(&Terms, &str, PlannerMemory, AfterRow) -> Result<Planned, PromptError>,
    D: Fn(Ticket, PlanResult),
{
    /// Plans the jobs of a queue for ever. `larger` takes those that `memory` is too small for.
    fn serve(&self, queue: &Arc<Queue>, memory: PlannerMemory, larger: Option<&Queue>) {
        loop {
            let mut job = queue.pop();
            let owner = job.ticket.terms.owner;
            let began = Instant::now();
            let attempt = self.attempt(&job, memory);
            let took = began.elapsed();
            job.ticket.planning_time += took;
            queue.charge(owner, took);
            let result = match (attempt, larger) {
                _ if job.ticket.is_cancelled() => Err(JobResult::Cancelled {}),
                (Ok(Ok(planned)), _) => {
                    let lease = queue.lease(owner, planned.heap_bytes);
                    Ok((planned, lease))
                }
                (Ok(Err(PromptError::Refused(error))), _) => Err(JobResult::Refused(error)),
                (Ok(Err(PromptError::NeedsMemory)), Some(larger)) => {
                    larger.push(job);
                    continue;
                }
                (Ok(Err(PromptError::NeedsMemory)), None) => Err(JobResult::Refused(Error::too_many_tokens(
                    "writing this request's prompts takes more memory than the server has for it, and they may \
                     pass the maximum context length; send less, or give the server more memory",
                ))),
                (Err(panic), _) => Err(JobResult::Failed { detail: format!("planning panicked: {panic}") }),
            };
            drop(job.line);
            self.progress.tick();
            (self.deliver)(job.ticket, result);
        }
    }

    /// The outer error is the message of a panic, which fails this job and no other.
    fn attempt(
        &self,
        job: &Unplanned,
        memory: PlannerMemory,
    ) -> Result<Result<Planned, PromptError>, String> {
        let after_row = || {
            self.progress.tick();
            if job.ticket.is_cancelled() {
                return Err(Error::internal("the request was cancelled").into());
            }
            Ok(())
        };
        // Planning changes nothing that another job can see, so a panic leaves nothing half done.
        let planning = AssertUnwindSafe(|| {
            after_row().and_then(|()| (self.plan)(&job.ticket.terms, &job.line, memory, &after_row))
        });
        catch_unwind(planning).map_err(|payload| match payload.downcast::<String>() {
            Ok(message) => *message,
            Err(payload) => payload.downcast_ref::<&str>().copied().unwrap_or("no message").into(),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering;
    use std::time::Duration;

    use crossbeam_channel::{Receiver, Sender, unbounded};
    use gavel_protocol::Code;

    use super::*;
    use crate::tree::{Extent, Tree};

    const QUICK: PlannerMemory = PlannerMemory { scratch_bytes: 1, tree_bytes: 0, waiting_bytes: 0 };
    const LARGE: PlannerMemory = PlannerMemory { scratch_bytes: 2, ..QUICK };

    /// A pool whose planner does what each line says. A `slow` job writes rows until its gate opens.
    struct Rig {
        pool: Pool,
        gate: Sender<()>,
        results: Receiver<(u64, PlanResult)>,
    }

    impl Rig {
        fn new() -> Self {
            let (gate, opened) = unbounded();
            let (delivered, results) = unbounded();
            let plan = move |_: &Terms, line: &str, memory: PlannerMemory, after_row: AfterRow| {
                assert_ne!(line, "panic");
                if line == "huge" || line == "slow" && memory == QUICK {
                    return Err(PromptError::NeedsMemory);
                }
                while line == "slow" && opened.recv_timeout(Duration::from_millis(1)).is_err() {
                    after_row()?;
                }
                let tree =
                    Tree::from_iter(Extent { longest_row: 8, leaves: 1, largest_block: 0 }.largest_rows());
                Ok(Planned { trees: vec![tree], heap_bytes: 1, ..Planned::default() })
            };
            let deliver = move |ticket: Ticket, result| drop(delivered.send((ticket.terms.id, result)));
            let memory = Planning { window_bytes: 0, quick_planners: 1, quick: QUICK, large: LARGE };
            Self { pool: Pool::start(memory, Progress::default(), plan, deliver).unwrap(), gate, results }
        }

        fn submit(&self, id: u64, line: &str) -> Ticket {
            // Each hundred of ids is one key's.
            let (owner, timeout) = ([(id / 100) as u8; 32], Duration::MAX);
            let ticket =
                Ticket::new(Terms { id, owner, arrived: Instant::now(), timeout, is_suspect: false });
            self.pool.submit(ticket.clone(), line.into());
            ticket
        }

        /// The next job to come out, and its result unless it was planned.
        fn next(&self) -> (u64, Option<JobResult>) {
            let (id, result) = self.results.recv().unwrap();
            (id, result.err())
        }
    }

    #[test]
    fn a_panic_fails_its_own_request_and_the_next_is_planned() {
        let rig = Rig::new();
        rig.submit(1, "panic");
        rig.submit(2, "small");
        assert!(matches!(rig.next(), (1, Some(JobResult::Failed { detail })) if detail.contains("panic")));
        assert_eq!(rig.next(), (2, None));
    }

    #[test]
    fn a_small_request_is_planned_while_large_ones_wait_for_each_other() {
        let rig = Rig::new();
        for (id, line) in [(1, "slow"), (2, "huge"), (3, "small")] {
            rig.submit(id, line);
        }
        assert_eq!(rig.next(), (3, None));
        rig.gate.send(()).unwrap();
        assert_eq!(rig.next(), (1, None));
        assert!(matches!(rig.next(), (2, Some(JobResult::Refused(error))) if error.code == Code::TooLong));
    }

    #[test]
    fn a_quiet_keys_large_request_goes_ahead_of_those_that_another_key_has_queued() {
        let rig = Rig::new();
        for (id, line) in [(1, "slow"), (2, "slow"), (3, "slow"), (101, "huge"), (102, "small")] {
            rig.submit(id, line);
        }
        assert_eq!(rig.next(), (102, None));
        rig.gate.send(()).unwrap();
        let mut first_two = [rig.next().0, rig.next().0];
        first_two.sort_unstable();
        assert_eq!(first_two, [1, 101]);
    }

    #[test]
    fn a_cancel_overtakes_a_plan_that_is_under_way_or_still_queued() {
        let rig = Rig::new();
        let tickets = [rig.submit(1, "slow"), rig.submit(2, "slow")];
        rig.submit(3, "small");
        assert_eq!(rig.next(), (3, None));
        for ticket in tickets.iter().rev() {
            ticket.cancelled.store(true, Ordering::Relaxed);
        }
        assert_eq!([rig.next(), rig.next()], [1, 2].map(|id| (id, Some(JobResult::Cancelled {}))));
    }

    #[test]
    fn a_planner_whose_trees_fill_its_share_waits_for_one_to_be_dropped() {
        let rig = Rig::new();
        rig.submit(1, "small");
        let first = rig.results.recv().unwrap();
        rig.submit(2, "small");
        assert!(rig.results.recv_timeout(Duration::from_millis(100)).is_err());
        drop(first);
        assert_eq!(rig.next(), (2, None));
    }
}
