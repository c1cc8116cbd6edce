//! The admitted jobs: those that wait in the front, where they survive a crash, and a window in the backend.
//!
//! A job's caller gets exactly one answer unless it hangs up first. [`order`] decides which job goes next,
//! [`admission`] which are turned away, and [`replay`] what a lost backend's jobs do. They count in tokens,
//! by what [`sizes`], [`speed`] and [`patience`] have learned. Each model has a [`lane`].

mod admission;
mod entry;
mod job;
mod lane;
mod order;
mod patience;
mod replay;
mod sizes;
mod speed;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use gavel_protocol::link::{JobResult, Ready, ToBackend, TokensLeft};
use gavel_protocol::{Code, Error};

use super::blame::Blame;
use super::{Action, Answered, Failure, Order, Timing};
use entry::{Entry, Run};
pub(crate) use job::Job;
#[cfg(test)]
pub(super) use job::{Opening, Text};
pub(crate) use lane::LaneLoad;
use lane::{Lane, lane_of};
use patience::Patience;
use sizes::Estimate;

pub(super) struct Jobs {
    max_queue: usize,
    timeout: Duration,
    /// Oldest first. They share one timeout, so that is also the order of their deadlines.
    entries: VecDeque<Entry>,
    /// From the last backend that got ready.
    ready: Option<Arc<Ready>>,
    /// A suspect has just run alone, so other jobs go before the next one does.
    others_have_a_turn: bool,
    /// By model. There is always one.
    lanes: Vec<Lane>,
    blame: Blame,
    patience: Patience,
}

impl Jobs {
    pub fn new(max_queue: usize, timeout: Duration) -> Self {
        Self {
            max_queue,
            timeout,
            entries: VecDeque::new(),
            ready: None,
            others_have_a_turn: false,
            lanes: vec![Lane::default()],
            blame: Blame::default(),
            patience: Patience::default(),
        }
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    pub fn waiting(&self) -> usize {
        self.entries.len() - self.running()
    }

    pub fn running(&self) -> usize {
        self.in_backend().count()
    }

    pub fn callers(&self) -> usize {
        self.entries.iter().filter(|entry| entry.has_caller).count()
    }

    /// Queues the job or refuses it. `closed` is why no job is admitted now.
    pub fn admit(&mut self, job: Job, closed: Option<Error>, now: Instant, out: &mut Vec<Action>) {
        // The lasting reasons come first, because a 503 would invite a retry that cannot succeed.
        if let Some(error) = self.lasting_refusal(&job, now).or(closed) {
            return out.push(Action::Answer(job.id, Err(error.into())));
        }
        let lane = lane_of(&job, self.ready.as_deref());
        if self.callers() >= self.max_queue && !self.make_room_in(lane, out) {
            return out.push(Action::Answer(job.id, Err(self.queue_full())));
        }
        if self.callers() == 0 {
            self.patience.on_empty_queue();
        }
        if self.callers_in(lane) == 0 {
            // Whatever overload there was is over.
            self.lanes[lane].shedding = None;
            self.lanes[lane].speed.on_waking(now);
        }
        let sizes = &self.lanes[lane].sizes;
        let look = sizes.look_at(&job.text);
        self.entries.push_back(Entry::new(job, lane, look, sizes.estimate(look), now));
    }

    /// Takes on a new backend, which may have too little room for a job that its predecessor admitted.
    pub fn backend_ready(&mut self, ready: Arc<Ready>, now: Instant, out: &mut Vec<Action>) {
        debug_assert_eq!(self.running(), 0, "a new backend holds no job");
        self.lay_out_lanes(&ready);
        self.ready = Some(ready);
        self.refuse_waiting(now, out);
    }

    /// Sends the backend what it should have now, and turns away what cannot wait for its turn.
    pub fn dispatch(&mut self, now: Instant, out: &mut Vec<Action>) {
        while let Some(index) = self.next_to_send(now) {
            match self.too_late_to_begin(&self.entries[index], now) {
                Some(failure) => self.fail(index, failure, out),
                None => self.send(index, now, out),
            }
        }
        if !self.in_backend().any(|(_, run)| run.is_alone) {
            self.others_have_a_turn = false;
        }
        for lane in 0..self.lanes.len() {
            self.judge_waiting(lane, now, out);
        }
        if let Some(newest) = self.entries.back().filter(|entry| entry.admitted == now) {
            self.lanes[newest.lane].sizes.remember(&newest.job.text);
        }
    }

    /// Gives the number of quarantines that this lifts.
    pub fn acquit_all(&mut self, now: Instant) -> usize {
        self.blame.acquit_all(now)
    }

    /// False if `id` is not in flight.
    pub fn on_begun(&mut self, id: u64) -> bool {
        let run =
            self.entries.iter_mut().find(|entry| entry.job.id == id).and_then(|entry| entry.run.as_mut());
        let Some(run) = run else { return false };
        run.has_begun = true;
        true
    }

    pub fn on_backlog(&mut self, backlog: &[TokensLeft], now: Instant, out: &mut Vec<Action>) {
        for entry in &mut self.entries {
            let Some(run) = &mut entry.run else { continue };
            let Some(counted) = backlog.iter().find(|counted| counted.id == entry.job.id) else { continue };
            if run.tokens_left.replace(counted.tokens).is_none() {
                entry.size = Estimate::exactly(counted.tokens as f64);
                if !entry.look.is_repeat() {
                    self.lanes[entry.lane].sizes.learn(entry.look, counted.tokens);
                }
            }
        }
        self.estimate_again();
        self.judge_running(now, out);
    }

    /// False if `id` is not in flight.
    pub fn on_done(&mut self, id: u64, result: JobResult, now: Instant, out: &mut Vec<Action>) -> bool {
        let index = self.entries.iter().position(|entry| entry.job.id == id && !entry.is_waiting());
        let Some(entry) = index.and_then(|index| self.entries.remove(index)) else { return false };
        let answer = match result {
            JobResult::Answered { outcome, effort, extras } => {
                // A count runs no pass, so it says nothing of the backend's health.
                if extras.count.is_none() && self.blame.on_answer(&entry.job.content) {
                    self.refuse_waiting(now, out);
                }
                if entry.look.is_repeat() {
                    self.lanes[entry.lane].sizes.learn(entry.look, effort.computed_tokens);
                }
                let queue = (now - entry.admitted).saturating_sub(effort.plan.saturating_add(effort.compute));
                Ok(Answered {
                    outcome,
                    extras,
                    by: self.ready.clone().expect("only a backend that got ready has jobs"),
                    timing: Timing { queue, plan: effort.plan, compute: effort.compute },
                    computed_tokens: effort.computed_tokens,
                    saved_tokens: effort.saved_tokens,
                    cached_tokens: effort.cached_tokens,
                })
            }
            JobResult::Refused(error) => Err(error),
            JobResult::Failed { .. } => Err(Error::internal(
                "the backend could not answer this request; the server's log has the cause",
            )),
            JobResult::Cancelled {} => Err(Error::internal("the backend gave this request no answer")),
        };
        if entry.has_caller {
            out.push(Action::Answer(id, answer.map_err(Failure::from)));
        }
        true
    }

    pub fn on_hang_up(&mut self, id: u64, now: Instant, out: &mut Vec<Action>) {
        if let Some(index) = self.entries.iter().position(|entry| entry.job.id == id && entry.has_caller) {
            let entry = &self.entries[index];
            self.patience.on_hang_up(entry.job.owner, now - entry.admitted, now);
            self.cancel(index, out);
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        Some(self.entries[self.oldest_with_caller()?].admitted + self.timeout)
    }

    pub fn expire(&mut self, now: Instant, out: &mut Vec<Action>) {
        while let Some(index) = self.oldest_with_caller()
            && self.entries[index].admitted + self.timeout <= now
        {
            let message = format!(
                "no answer within {}; retry, send less, or raise --request-timeout",
                humantime::format_duration(self.timeout)
            );
            self.fail(index, Error::new(Code::DeadlineExceeded, message).into(), out);
        }
    }

    pub fn fail_all(&mut self, error: &Error, out: &mut Vec<Action>) {
        while let Some(index) = self.oldest_with_caller() {
            self.fail(index, error.clone().into(), out);
        }
    }

    fn send(&mut self, index: usize, now: Instant, out: &mut Vec<Action>) {
        let is_alone = self.is_suspect(index, now);
        self.others_have_a_turn |= is_alone;
        let tokens = self.entries[index].size.likely;
        let lane = self.entries[index].lane;
        for older in self.entries.range_mut(..index).filter(|older| older.lane == lane) {
            older.overtaken_by += tokens;
        }
        let entry = &mut self.entries[index];
        entry.run = Some(Run { since: now, is_alone, has_begun: false, tokens_left: None });
        out.push(Action::Run { job: entry.job.clone(), waited: now - entry.admitted });
    }

    fn estimate_again(&mut self) {
        for entry in self.entries.iter_mut().filter(|entry| entry.is_waiting()) {
            entry.size = self.lanes[entry.lane].sizes.estimate(entry.look);
        }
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
                "the request takes {}, and the backend has room for {} of requests; shorten it or raise --memory-cap",
                ByteSize(job.bytes()),
                ByteSize(room)
            ))
        })
    }

    fn refuse_waiting(&mut self, now: Instant, out: &mut Vec<Action>) {
        for index in (0..self.entries.len()).rev() {
            let entry = &self.entries[index];
            if let Some(error) = self.lasting_refusal(&entry.job, now).filter(|_| entry.is_waiting()) {
                self.fail(index, error.into(), out);
            }
        }
    }

    /// A waiting job leaves the entries at once.
    fn fail(&mut self, index: usize, failure: Failure, out: &mut Vec<Action>) {
        let id = self.entries[index].job.id;
        self.cancel(index, out);
        out.push(Action::Answer(id, Err(failure)));
    }

    fn cancel(&mut self, index: usize, out: &mut Vec<Action>) {
        let entry = &mut self.entries[index];
        if entry.is_waiting() {
            self.entries.remove(index);
        } else {
            entry.has_caller = false;
            out.push(Action::Backend(Order::Send(ToBackend::Cancel { id: entry.job.id })));
        }
    }

    fn in_backend(&self) -> impl Iterator<Item = (&Entry, &Run)> {
        self.entries.iter().filter_map(|entry| Some((entry, entry.run.as_ref()?)))
    }

    fn oldest_with_caller(&self) -> Option<usize> {
        self.entries.iter().position(|entry| entry.has_caller)
    }

    fn pass_tokens(&self) -> f64 {
        self.ready.as_ref().map_or(0.0, |ready| ready.pass_tokens as f64)
    }
}
