//! The admitted jobs. Each is kept here until it is answered, so that it survives its backend.
//!
//! A job's caller gets exactly one answer unless it leaves first. Jobs go to the backend as soon as it has room,
//! and its scheduler, which knows their sizes, decides the order of work.

mod blame;
mod dispatch;
mod job;
mod outcome;
mod replay;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Bytes;
use bytesize::ByteSize;
use gavel_protocol::link::{Backlog, JobHeader, JobResult, Ready, Shed, ShedReason, ToBackend};
use gavel_protocol::{Code, Error};

use crate::shares::who_gives_way;
use blame::Blame;
pub(crate) use blame::Origin;
#[cfg(test)]
pub(crate) use blame::STRIKE_LIFETIME;
pub(crate) use job::Job;
pub(crate) use outcome::{Answered, Failure, Receipt};

pub(crate) struct Queue {
    max_queue: usize,
    timeout: Duration,
    /// Oldest first. They share one timeout, so that is also the order of their deadlines.
    entries: VecDeque<Entry>,
    /// From the last backend that got ready.
    ready: Option<Arc<Ready>>,
    /// The backend's latest report.
    backlog: Backlog,
    blame: Blame,
    effects: Vec<Effect>,
}

/// What the queue needs done.
#[derive(Debug)]
pub(crate) enum Effect {
    /// Sends the backend a job's two lines.
    Run(JobHeader, Bytes),
    Tell(ToBackend),
    Answer(u64, Result<Answered, Failure>),
}

/// The backend named a job that it does not hold.
pub(crate) struct UnknownJob(pub u64);

struct Entry {
    job: Job,
    admitted: Instant,
    /// False once cancelled. The job then keeps its place in the backend's window until its `done`.
    has_caller: bool,
    /// How many backends have died while working on it.
    deaths: u32,
    /// `None` while it is only in the front.
    run: Option<Run>,
}

/// A job's stay in one backend.
struct Run {
    sent: Instant,
    bytes: u64,
    is_suspect: bool,
    is_in_planner: bool,
    is_in_pass: bool,
    first_pass: Option<Instant>,
}

/// How many admitted jobs wait in the front, and how many are in the backend.
#[derive(Clone, Copy, Default)]
pub(crate) struct Depth {
    pub waiting: usize,
    pub running: usize,
}

impl Queue {
    pub fn new(max_queue: usize, timeout: Duration) -> Self {
        Self {
            max_queue,
            timeout,
            entries: VecDeque::new(),
            ready: None,
            backlog: Backlog::default(),
            blame: Blame::default(),
            effects: Vec::new(),
        }
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    pub fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }

    pub fn callers(&self) -> usize {
        self.entries.iter().filter(|entry| entry.has_caller).count()
    }

    pub fn has_jobs_in_backend(&self) -> bool {
        self.entries.iter().any(|entry| entry.run.is_some())
    }

    /// Gives each model's depth. A job whose model is no longer served counts for the main one.
    pub fn depths(&self) -> Vec<Depth> {
        let models = self.ready.as_ref().map_or(&[][..], |ready| &ready.models);
        let mut depths = vec![Depth::default(); models.len().max(1)];
        for entry in &self.entries {
            let depth =
                &mut depths[models.iter().position(|model| model.name == entry.job.model).unwrap_or(0)];
            depth.running += usize::from(entry.run.is_some());
            depth.waiting += usize::from(entry.run.is_none());
        }
        depths
    }

    pub fn backlog(&self) -> &Backlog {
        &self.backlog
    }

    /// Queues the job or refuses it. `closed` is why no job is admitted now.
    pub fn admit(&mut self, job: Job, closed: Option<Error>, now: Instant) {
        // The lasting reasons come first, because a 503 would invite a retry that cannot succeed.
        if let Some(error) = self.lasting_refusal(&job, now).or(closed) {
            return self.effects.push(Effect::Answer(job.id, Err(error.into())));
        }
        if self.callers() >= self.max_queue {
            let Some(victim) = self.choose_victim(&job) else {
                return self.effects.push(Effect::Answer(job.id, Err(self.queue_full())));
            };
            self.fail(victim, self.queue_full());
        }
        self.entries.push_back(Entry { job, admitted: now, has_caller: true, deaths: 0, run: None });
    }

    fn on_done(&mut self, id: u64, result: JobResult, now: Instant) -> Result<(), UnknownJob> {
        let index = self.entries.iter().position(|entry| entry.job.id == id && entry.run.is_some());
        let entry = index.and_then(|index| self.entries.remove(index)).ok_or(UnknownJob(id))?;
        // A count runs no pass, so it says nothing of the backend's health.
        let was_computed = matches!(&result, JobResult::Answered { extras, .. } if extras.count.is_none());
        if was_computed && self.blame.on_answer(&entry.job.content) {
            self.refuse_hopeless_jobs(now);
        }
        if entry.has_caller {
            let ready = self.ready.clone().expect("only a backend that got ready has jobs");
            self.effects.push(Effect::Answer(id, outcome::of(result, ready, now - entry.admitted)));
        }
        if !self.has_jobs_in_backend() {
            self.clear_backlog();
        }
        Ok(())
    }

    /// Drops a job whose caller no longer waits. If the caller `hung_up`, the scheduler learns how long it waited.
    pub fn withdraw(&mut self, id: u64, hung_up: bool, now: Instant) {
        let Some(index) = self.entries.iter().position(|entry| entry.job.id == id && entry.has_caller) else {
            return;
        };
        let entry = &self.entries[index];
        if hung_up && entry.run.is_some() {
            let hang_up = ToBackend::HangUp { owner: entry.job.owner, waited: now - entry.admitted };
            self.effects.push(Effect::Tell(hang_up));
        }
        self.cancel(index);
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        Some(self.entries[self.oldest_with_caller()?].admitted + self.timeout)
    }

    pub fn expire(&mut self, now: Instant) {
        while let Some(index) = self.oldest_with_caller()
            && self.entries[index].admitted + self.timeout <= now
        {
            let timeout = humantime::format_duration(self.timeout);
            let message = format!("no answer within {timeout}; retry, send less, or raise --request-timeout");
            self.fail(index, Error::new(Code::DeadlineExceeded, message).into());
        }
    }

    pub fn fail_all(&mut self, error: &Error) {
        while let Some(index) = self.oldest_with_caller() {
            self.fail(index, error.clone().into());
        }
    }

    /// Clears every strike, and gives the number of quarantines that this lifts.
    pub fn clear_blame(&mut self, now: Instant) -> usize {
        self.blame.clear(now)
    }

    /// Chooses the job that leaves a full queue for `newcomer`: the newest of the key that holds most or, if no
    /// key holds too much, of the model that holds most of the newcomer's own key's places.
    fn choose_victim(&self, newcomer: &Job) -> Option<usize> {
        let jobs = || self.entries.iter().filter(|entry| entry.has_caller).map(|entry| &entry.job);
        let (owner, model) = match who_gives_way(jobs().map(|job| (job.owner, 1)), &newcomer.owner, 1) {
            Some(owner) => (owner, None),
            None => {
                let own = jobs().filter(|job| job.owner == newcomer.owner).map(|job| (&job.model, 1));
                (newcomer.owner, Some(who_gives_way(own, &&newcomer.model, 1)?))
            }
        };
        let is_candidate = |entry: &Entry| {
            entry.has_caller
                && entry.job.owner == owner
                && model.is_none_or(|model| *model == entry.job.model)
        };
        let candidates = self.entries.iter().enumerate().filter(|(_, entry)| is_candidate(entry));
        candidates.max_by_key(|(index, entry)| (!entry.has_begun(), *index)).map(|(index, _)| index)
    }

    fn queue_full(&self) -> Failure {
        let message = format!("the queue is full ({} requests); retry, or raise --max-queue", self.max_queue);
        // A place comes free about as often as a job of the mean size is done.
        let retry_after = self.backlog.time.unwrap_or_default().div_f64(self.max_queue as f64);
        Shed { reason: ShedReason::QueueFull, error: Error::new(Code::Overloaded, message), retry_after }
            .into()
    }

    fn lasting_refusal(&self, job: &Job, now: Instant) -> Option<Error> {
        if self.blame.is_quarantined(&job.content, now) {
            return Some(Error::new(
                Code::Quarantined,
                "the backend keeps dying under this request, so it is refused for ten minutes, or until `gavel \
                 reload` or `gavel restart`; change the request, and tell the server's operator",
            ));
        }
        let room = self.ready.as_ref()?.window_bytes;
        (job.bytes() > room).then(|| {
            Error::too_long(format!(
                "the request takes {}, and the backend has room for {} of requests; shorten it, or give the server more memory",
                ByteSize(job.bytes()),
                ByteSize(room)
            ))
        })
    }

    /// Fails the jobs that have been quarantined, or that a new backend has no room for.
    fn refuse_hopeless_jobs(&mut self, now: Instant) {
        for index in (0..self.entries.len()).rev() {
            let entry = &self.entries[index];
            if let Some(error) = self.lasting_refusal(&entry.job, now).filter(|_| entry.has_caller) {
                self.fail(index, error.into());
            }
        }
    }

    fn fail(&mut self, index: usize, failure: Failure) {
        let id = self.entries[index].job.id;
        self.cancel(index);
        self.effects.push(Effect::Answer(id, Err(failure)));
    }

    /// A job that is only in the front leaves the entries at once.
    fn cancel(&mut self, index: usize) {
        let entry = &mut self.entries[index];
        if entry.run.is_none() {
            self.entries.remove(index);
            return;
        }
        entry.has_caller = false;
        // Its share of the memory for bodies has been given back.
        entry.job.line = Bytes::new();
        self.effects.push(Effect::Tell(ToBackend::Cancel { id: entry.job.id }));
    }

    /// Keeps only the speeds.
    fn clear_backlog(&mut self) {
        self.backlog.tokens = 0;
        self.backlog.time = self.backlog.time.map(|_| Duration::ZERO);
        self.backlog.under_way.clear();
    }

    fn oldest_with_caller(&self) -> Option<usize> {
        self.entries.iter().position(|entry| entry.has_caller)
    }
}

impl Entry {
    fn has_begun(&self) -> bool {
        self.run.as_ref().is_some_and(|run| run.first_pass.is_some())
    }
}
