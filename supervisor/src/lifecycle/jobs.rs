//! The admitted jobs: a queue in the front, which survives a crash, and a window in the backend.
//!
//! A job's caller gets exactly one answer unless it hangs up first. Jobs start in order of admission and
//! share one timeout, so both lists are sorted by deadline.

use std::collections::{HashSet, VecDeque};
use std::time::{Duration, Instant};

use axum::body::Bytes;
use bytesize::ByteSize;
use gavel_protocol::link::{JobResult, Ready, ToBackend};
use gavel_protocol::{Code, Error};

use super::blame::{Blame, BodyHash};
use super::{Action, Order};

#[derive(Clone, Debug)]
pub(crate) struct Job {
    pub id: u64,
    /// The `job` frame.
    pub line: Bytes,
    pub body_hash: BodyHash,
}

pub(super) struct Jobs {
    max_queue: usize,
    timeout: Duration,
    waiting: VecDeque<Entry>,
    running: Vec<Entry>,
    /// That of the last backend that got ready.
    window: Option<Window>,
    blame: Blame,
}

/// How much a backend may hold at once.
#[derive(Clone, Copy)]
pub(super) struct Window {
    jobs: usize,
    /// The sum of the jobs' lines.
    bytes: u64,
}

struct Entry {
    job: Job,
    admitted: Instant,
    /// False once cancelled. The job then keeps its place in the window until its `done`.
    has_caller: bool,
    runs_alone: bool,
}

impl Job {
    pub fn new(id: u64, owner: [u8; 32], request: &gavel_protocol::Request) -> Self {
        use sha2::Digest;
        let body_hash =
            sha2::Sha256::digest(ToBackend::Job { id: 0, owner: [0; 32], request }.to_line()).into();
        Self {
            id,
            line: ToBackend::Job { id, owner, request }.to_line().into_boxed_slice().into(),
            body_hash,
        }
    }

    fn bytes(&self) -> u64 {
        self.line.len() as u64
    }
}

impl Window {
    pub fn of(ready: &Ready) -> Self {
        Self { jobs: ready.window.max(1), bytes: ready.window_bytes }
    }

    /// Refuses a job that would not fit even alone.
    fn refusal(self, job: &Job) -> Option<Error> {
        if job.bytes() <= self.bytes {
            return None;
        }
        Some(Error::too_long(format!(
            "the request takes {}, and the backend has room for {} of requests; shorten it or raise --memory-cap",
            ByteSize(job.bytes()),
            ByteSize(self.bytes)
        )))
    }
}

impl Jobs {
    pub fn new(max_queue: usize, timeout: Duration) -> Self {
        Self {
            max_queue,
            timeout,
            waiting: VecDeque::new(),
            running: Vec::new(),
            window: None,
            blame: Blame::default(),
        }
    }

    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    pub fn running(&self) -> usize {
        self.running.len()
    }

    pub fn callers(&self) -> usize {
        self.waiting.len() + self.running.iter().filter(|entry| entry.has_caller).count()
    }

    /// Queues the job or refuses it. `closed` is why no job is admitted now.
    pub fn admit(&mut self, job: Job, closed: Option<Error>, now: Instant, out: &mut Vec<Action>) {
        match self.refusal(&job, closed, now) {
            Some(refusal) => out.push(Action::Answer(job.id, Err(refusal))),
            None => self.waiting.push_back(Entry { job, admitted: now, has_caller: true, runs_alone: false }),
        }
    }

    /// Takes the window of a new backend, which may be too small for a job that its predecessor admitted.
    pub fn set_window(&mut self, window: Window, out: &mut Vec<Action>) {
        debug_assert!(self.running.is_empty(), "a new backend holds no job");
        self.window = Some(window);
        self.refuse_waiting(out, |_, job| window.refusal(job));
    }

    /// Sends waiting jobs to the backend, in order, for as long as the next one fits.
    pub fn dispatch(&mut self, now: Instant, out: &mut Vec<Action>) {
        while let Some(mut next) = self.waiting.pop_front() {
            next.runs_alone |= self.blame.is_suspect(&next.job.body_hash, now);
            if !self.has_room_for(&next) {
                debug_assert!(!self.running.is_empty(), "every waiting job fits an empty window");
                self.waiting.push_front(next);
                return;
            }
            out.push(Action::Run { job: next.job.clone(), waited: now - next.admitted });
            self.running.push(next);
        }
    }

    pub fn acquit_all(&mut self) {
        self.blame.acquit_all();
    }

    /// Takes a `done`. False if `id` is not in flight.
    pub fn finish(&mut self, id: u64, result: JobResult, out: &mut Vec<Action>) -> bool {
        let Some(index) = self.running.iter().position(|entry| entry.job.id == id) else { return false };
        let entry = self.running.remove(index);
        let answer = match result {
            JobResult::Answered { outcome, .. } => {
                self.blame.acquit(&entry.job.body_hash);
                Ok(outcome)
            }
            JobResult::Refused(error) => Err(error),
            JobResult::Failed { .. } => Err(Error::internal(
                "the backend could not answer this request; the server's log has the cause",
            )),
            JobResult::Cancelled {} => Err(Error::internal("the backend gave this request no answer")),
        };
        if entry.has_caller {
            out.push(Action::Answer(id, answer));
        }
        true
    }

    pub fn abandon(&mut self, id: u64, out: &mut Vec<Action>) {
        self.waiting.retain(|entry| entry.job.id != id);
        if let Some(entry) = self.running.iter_mut().find(|entry| entry.job.id == id && entry.has_caller) {
            entry.has_caller = false;
            out.push(Action::Backend(Order::Send(ToBackend::Cancel { id })));
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.oldest_with_caller().map(|entry| entry.admitted + self.timeout)
    }

    pub fn expire(&mut self, now: Instant, out: &mut Vec<Action>) {
        while let Some(entry) = self.oldest_with_caller().filter(|entry| entry.admitted + self.timeout <= now)
        {
            let message = format!(
                "no answer within {}; retry, send less, or raise --request-timeout",
                humantime::format_duration(self.timeout)
            );
            self.fail(entry.job.id, Error::new(Code::DeadlineExceeded, message), out);
        }
    }

    pub fn fail_all(&mut self, error: &Error, out: &mut Vec<Action>) {
        while let Some(entry) = self.oldest_with_caller() {
            self.fail(entry.job.id, error.clone(), out);
        }
    }

    /// Blames the jobs in flight at a death: one alone fails, and several are each replayed alone.
    pub fn backend_lost(&mut self, now: Instant, out: &mut Vec<Action>) {
        let lost = std::mem::take(&mut self.running);
        // Copies of one body share a strike, or one death would quarantine them.
        for body in lost.iter().map(|entry| entry.job.body_hash).collect::<HashSet<_>>() {
            self.blame.strike(body, now);
        }
        let was_alone = lost.len() == 1;
        for entry in lost.into_iter().rev().filter(|entry| entry.has_caller) {
            if was_alone {
                let message = "the backend died under this request and is being replaced; retry";
                out.push(Action::Answer(entry.job.id, Err(Error::new(Code::EngineUnavailable, message))));
            } else {
                self.waiting.push_front(Entry { runs_alone: true, ..entry });
            }
        }
        self.refuse_waiting(out, |blame, job| blame.is_quarantined(&job.body_hash, now).then(quarantined));
    }

    /// The lasting reasons come first, because a 503 would invite a retry that cannot succeed.
    fn refusal(&self, job: &Job, closed: Option<Error>, now: Instant) -> Option<Error> {
        if self.blame.is_quarantined(&job.body_hash, now) {
            Some(quarantined())
        } else if let Some(too_long) = self.window.and_then(|window| window.refusal(job)) {
            Some(too_long)
        } else if closed.is_some() {
            closed
        } else if self.callers() >= self.max_queue {
            Some(self.overloaded())
        } else {
            None
        }
    }

    fn refuse_waiting(&mut self, out: &mut Vec<Action>, refusal: impl Fn(&Blame, &Job) -> Option<Error>) {
        for entry in std::mem::take(&mut self.waiting) {
            match refusal(&self.blame, &entry.job) {
                Some(error) => out.push(Action::Answer(entry.job.id, Err(error))),
                None => self.waiting.push_back(entry),
            }
        }
    }

    fn has_room_for(&self, next: &Entry) -> bool {
        let Some(window) = self.window else { return false };
        if let Some(first) = self.running.first()
            && (first.runs_alone || next.runs_alone)
        {
            return false;
        }
        let held_bytes: u64 = self.running.iter().map(|entry| entry.job.bytes()).sum();
        self.running.len() < window.jobs && held_bytes + next.job.bytes() <= window.bytes
    }

    fn fail(&mut self, id: u64, error: Error, out: &mut Vec<Action>) {
        self.abandon(id, out);
        out.push(Action::Answer(id, Err(error)));
    }

    fn oldest_with_caller(&self) -> Option<&Entry> {
        self.running.iter().chain(&self.waiting).find(|entry| entry.has_caller)
    }

    fn overloaded(&self) -> Error {
        let message = format!("the queue is full ({} requests); retry, or raise --max-queue", self.max_queue);
        Error::new(Code::Overloaded, message)
    }
}

fn quarantined() -> Error {
    Error::new(
        Code::Quarantined,
        "the backend died twice under this body, so it is refused for ten minutes or until `gavel restart`; \
         change the request, and tell the server's operator",
    )
}
