//! The threads that plan, and the memory that each may use.
//!
//! Quick planners try short requests within a small allowance. Those that need more, and long ones, go to the
//! one large planner, so a stream of huge requests delays no small one. A planner whose trees still fill its share
//! takes no new request until the engine has finished some.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

use crossbeam_channel::{Receiver, Sender, unbounded};
use gavel_protocol::Error;
use gavel_protocol::link::{JobResult, Owner};

use super::{AfterRow, Planned};
use crate::layout::PromptError;
use crate::memory::{PlannerMemory, Planning};
use crate::progress::Progress;

/// A longer line takes more than a few milliseconds to plan.
const QUICK_LINE_BYTES: usize = 32 << 10;

/// Its queues hold no more than the front's window of jobs.
pub struct Pool {
    quick: Sender<Unplanned>,
    large: Sender<Unplanned>,
}

/// A job's id, and whether its caller still wants it. Whoever holds the job looks, and sends its `done`.
#[derive(Clone, Debug)]
pub struct Ticket {
    pub id: u64,
    pub owner: Owner,
    pub cancelled: Arc<AtomicBool>,
    pub planning_time: Duration,
}

/// A planned job's claim on its planner's memory, until it is dropped.
pub struct Hold {
    ledger: Arc<Ledger>,
    bytes: u64,
}

/// A job for the engine, or the result of one that will not reach it.
pub type Verdict = Result<(Planned, Hold), JobResult>;

struct Unplanned {
    ticket: Ticket,
    line: String,
}

/// What the planners share.
struct Work<B, P, D> {
    begin: B,
    plan: P,
    deliver: D,
    progress: Progress,
}

/// How much one planner's finished trees hold.
#[derive(Default)]
struct Ledger {
    held: Mutex<u64>,
    released: Condvar,
}

impl Pool {
    /// Starts the threads. A job's id goes to `begin` before any work on it, and the job to `deliver` exactly once.
    pub fn start<B, P, D>(
        memory: Planning,
        progress: Progress,
        begin: B,
        plan: P,
        deliver: D,
    ) -> io::Result<Self>
    where
        B: Fn(u64) + Send + Sync + 'static,
        P: Fn(&str, PlannerMemory, AfterRow) -> Result<Planned, PromptError> + Send + Sync + 'static,
        D: Fn(Ticket, Verdict) + Send + Sync + 'static,
    {
        let work = Arc::new(Work { begin, plan, deliver, progress });
        let (quick, quick_jobs) = unbounded();
        let (large, large_jobs) = unbounded();
        for _ in 0..memory.quick_planners {
            let work = work.clone();
            let jobs = quick_jobs.clone();
            let large = large.clone();
            thread::Builder::new()
                .name("planner".into())
                .spawn(move || work.serve(&jobs, memory.quick, Some(&large)))?;
        }
        thread::Builder::new()
            .name("large-planner".into())
            .spawn(move || work.serve(&large_jobs, memory.large, None))?;
        Ok(Self { quick, large })
    }

    pub fn submit(&self, ticket: Ticket, line: String) {
        let queue = if line.len() > QUICK_LINE_BYTES { &self.large } else { &self.quick };
        queue.send(Unplanned { ticket, line }).expect("planners outlive their pool");
    }
}

impl<B, P, D> Work<B, P, D>
where
    B: Fn(u64),
    P: Fn(&str, PlannerMemory, AfterRow) -> Result<Planned, PromptError>,
    D: Fn(Ticket, Verdict),
{
    /// `larger` takes the jobs that `memory` is too small for.
    fn serve(&self, jobs: &Receiver<Unplanned>, memory: PlannerMemory, larger: Option<&Sender<Unplanned>>) {
        let ledger = Arc::new(Ledger::default());
        for mut job in jobs {
            (self.begin)(job.ticket.id);
            let began = Instant::now();
            let attempt = self.attempt(&job, memory);
            job.ticket.planning_time += began.elapsed();
            let verdict = match (attempt, larger) {
                _ if job.ticket.is_cancelled() => Err(JobResult::Cancelled {}),
                (Ok(Ok(planned)), _) => {
                    let hold = Hold::new(&ledger, planned.heap_bytes);
                    Ok((planned, hold))
                }
                (Ok(Err(PromptError::Refused(error))), _) => Err(JobResult::Refused(error)),
                (Ok(Err(PromptError::NeedsMemory)), Some(larger)) => {
                    larger.send(job).expect("the large planner outlives the others");
                    continue;
                }
                (Ok(Err(PromptError::NeedsMemory)), None) => Err(JobResult::Refused(Error::too_many_tokens(
                    "writing this request's prompts takes more memory than the server has for it, and they may \
                     pass the maximum context length; send less, or raise --memory-cap",
                ))),
                (Err(panic), _) => Err(JobResult::Failed { detail: format!("planning panicked: {panic}") }),
            };
            drop(job.line);
            self.progress.tick();
            (self.deliver)(job.ticket, verdict);
            ledger.wait_until_within(memory.waiting_bytes);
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
        let planning =
            AssertUnwindSafe(|| after_row().and_then(|()| (self.plan)(&job.line, memory, &after_row)));
        catch_unwind(planning).map_err(|payload| match payload.downcast::<String>() {
            Ok(message) => *message,
            Err(payload) => payload.downcast_ref::<&str>().copied().unwrap_or("no message").into(),
        })
    }
}

impl Ticket {
    pub fn new(id: u64, owner: Owner) -> Self {
        Self { id, owner, cancelled: Arc::default(), planning_time: Duration::ZERO }
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancelled.load(Ordering::Relaxed)
    }
}

impl Ledger {
    fn wait_until_within(&self, bytes: u64) {
        let held = self.held.lock().unwrap_or_else(PoisonError::into_inner);
        drop(self.released.wait_while(held, |held| *held > bytes));
    }
}

impl Hold {
    fn new(ledger: &Arc<Ledger>, bytes: u64) -> Self {
        *ledger.held.lock().unwrap_or_else(PoisonError::into_inner) += bytes;
        Self { ledger: ledger.clone(), bytes }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        *self.ledger.held.lock().unwrap_or_else(PoisonError::into_inner) -= self.bytes;
        self.ledger.released.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use gavel_protocol::Code;

    use super::*;
    use crate::tree::{Extent, Tree};

    const QUICK: PlannerMemory = PlannerMemory { scratch_bytes: 1, tree_bytes: 0, waiting_bytes: 0 };
    const LARGE: PlannerMemory = PlannerMemory { scratch_bytes: 2, ..QUICK };

    /// A pool whose planner does what each line says. A `slow` job writes rows until its gate opens.
    struct Rig {
        pool: Pool,
        gate: Sender<()>,
        verdicts: Receiver<(u64, Verdict)>,
    }

    impl Rig {
        fn new() -> Self {
            let (gate, opened) = unbounded();
            let (delivered, verdicts) = unbounded();
            let plan = move |line: &str, memory: PlannerMemory, after_row: AfterRow| {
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
            let deliver = move |ticket: Ticket, verdict| drop(delivered.send((ticket.id, verdict)));
            let memory = Planning { window_bytes: 0, quick_planners: 1, quick: QUICK, large: LARGE };
            Self {
                pool: Pool::start(memory, Progress::default(), drop, plan, deliver).unwrap(),
                gate,
                verdicts,
            }
        }

        fn submit(&self, id: u64, line: &str) -> Ticket {
            let ticket = Ticket::new(id, Owner::default());
            self.pool.submit(ticket.clone(), line.into());
            ticket
        }

        /// The next job to come out, and its result unless it was planned.
        fn next(&self) -> (u64, Option<JobResult>) {
            let (id, verdict) = self.verdicts.recv().unwrap();
            (id, verdict.err())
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
        let first = rig.verdicts.recv().unwrap();
        rig.submit(2, "small");
        assert!(rig.verdicts.recv_timeout(Duration::from_millis(100)).is_err());
        drop(first);
        assert_eq!(rig.next(), (2, None));
    }
}
