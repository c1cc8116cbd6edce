//! Sends jobs to the backend within its window, and follows what it does with them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use gavel_protocol::link::{Backlog, FromBackend, JobHeader, Owner, Ready};

use super::{Effect, Queue, Run, UnknownJob};
use crate::shares::may_take;

/// What one key has in the backend, and its oldest job that is not there.
#[derive(Default)]
struct Holding {
    jobs: u64,
    bytes: u64,
    next: Option<usize>,
}

impl Queue {
    /// Takes on a new backend, which may have too little room for a job that its predecessor admitted.
    pub fn backend_ready(&mut self, ready: Arc<Ready>, now: Instant) {
        debug_assert!(!self.has_jobs_in_backend(), "a new backend holds no job");
        self.ready = Some(ready);
        self.backlog = Backlog::default();
        self.refuse_hopeless_jobs(now);
    }

    /// Sends the backend every job that it has room for.
    pub fn dispatch(&mut self, now: Instant) {
        while let Some(index) = self.next_to_send() {
            let entry = &mut self.entries[index];
            let is_suspect = self.blame.is_suspect(&entry.job.content, now);
            let bytes = entry.job.bytes();
            entry.run = Some(Run {
                sent: now,
                bytes,
                is_suspect,
                is_in_planner: false,
                is_in_pass: false,
                first_pass: None,
            });
            let (id, owner) = (entry.job.id, entry.job.owner);
            let header =
                JobHeader { id, owner, age: now - entry.admitted, timeout: self.timeout, is_suspect };
            self.effects.push(Effect::Run(header, entry.job.line.clone()));
        }
    }

    /// Takes in what the backend says of its jobs.
    pub fn on_report(&mut self, frame: FromBackend, now: Instant) -> Result<(), UnknownJob> {
        match frame {
            FromBackend::Planning { id } => self.run_of(id)?.is_in_planner = true,
            FromBackend::Planned { id } => self.run_of(id)?.is_in_planner = false,
            FromBackend::Computing(ids) => {
                for run in self.entries.iter_mut().filter_map(|entry| entry.run.as_mut()) {
                    run.is_in_pass = false;
                }
                for id in ids {
                    let run = self.run_of(id)?;
                    run.is_in_pass = true;
                    run.first_pass.get_or_insert(now);
                }
            }
            FromBackend::Backlog(backlog) => self.backlog = backlog,
            FromBackend::Done { id, result } => self.on_done(id, result, now)?,
            _ => {}
        }
        Ok(())
    }

    /// Gives the index of the oldest job of the key that has fewest in the backend, among those that fit.
    fn next_to_send(&self) -> Option<usize> {
        let ready = self.ready.as_ref().filter(|_| self.entries.iter().any(|entry| entry.run.is_none()))?;
        let mut holdings = BTreeMap::<&Owner, Holding>::new();
        for (index, entry) in self.entries.iter().enumerate() {
            let holding = holdings.entry(&entry.job.owner).or_default();
            match &entry.run {
                Some(run) => (holding.jobs, holding.bytes) = (holding.jobs + 1, holding.bytes + run.bytes),
                None => holding.next = holding.next.or(Some(index)),
            }
        }
        let free_jobs = ready.window as u64 - holdings.values().map(|holding| holding.jobs).sum::<u64>();
        let free_bytes = ready.window_bytes - holdings.values().map(|holding| holding.bytes).sum::<u64>();
        let fitting = holdings.values().filter_map(|holding| {
            let index = holding.next?;
            let bytes = self.entries[index].job.bytes();
            let fits = may_take(holding.jobs, 1, free_jobs) && may_take(holding.bytes, bytes, free_bytes);
            fits.then_some((holding.jobs, index))
        });
        fitting.min().map(|(_, index)| index)
    }

    fn run_of(&mut self, id: u64) -> Result<&mut Run, UnknownJob> {
        let entry = self.entries.iter_mut().find(|entry| entry.job.id == id);
        entry.and_then(|entry| entry.run.as_mut()).ok_or(UnknownJob(id))
    }
}
