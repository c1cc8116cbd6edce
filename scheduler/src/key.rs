//! The order of one key's jobs.
//!
//! A job's *finish tag* is the service that its flow will have had when the job is done, and the lowest tag goes
//! first, as in weighted fair queueing. So a small job overtakes a long one, and a long one waits only until the
//! smaller flows have had as much as it needs. It then runs at full speed, which wastes less work under overload
//! than if all jobs crept towards their deadlines together.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use gavel_protocol::link::Owner;

use crate::speed::{Costs, MEMORY};
use crate::{FairShare, Job};

/// Jobs up to this size are one flow. Ordering them by size would save less than a pass.
const SMALLEST_CLASS_TOKENS: usize = 128;
/// Under overload, a job is begun only if it has this many times the time that it should need. The speed of
/// shared cores drifts by up to a fifth.
const OVERLOAD_MARGIN: f64 = 1.2;
/// A hang-up is heeded for this many times its caller's wait. While an overload lasts, another comes sooner.
const HANG_UP_MEMORY: u32 = 2;
/// A key that has lately used less of the device than this slows no other.
const NEGLIGIBLE_SECONDS: f64 = 1e-3;

#[derive(Default)]
pub struct Key {
    flows: FairShare<Flow>,
    /// Its seconds on the device, of which older ones fade.
    recent_use: f64,
    /// Set when a job is refused for the work ahead of it.
    overloaded_until: Option<Instant>,
    latest_hang_up: Option<HangUp>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Flow {
    model: usize,
    /// Its jobs have up to this many tokens, and more than half as many.
    class_tokens: usize,
}

struct HangUp {
    waited: Duration,
    at: Instant,
}

/// One key's jobs, in the order in which they would run.
pub struct Line {
    pub owner: Owner,
    /// The service that the key has had.
    pub served: f64,
    pub slots: VecDeque<Slot>,
    /// How many times longer the other keys make its work take.
    pub slowdown: f64,
    pub is_overloaded: bool,
    pub has_hang_ups: bool,
}

pub struct Slot {
    /// Of the job.
    pub index: usize,
    pub priority: Priority,
    /// What the job has left to do.
    pub seconds: f64,
    pub finish_tag: f64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// It has begun, and its work would be wasted if it gave way any longer.
    Urgent,
    Normal,
    /// It waits for another job to cache their prefix.
    Blocked,
    /// Its caller will probably hang up before it could finish.
    Stale,
}

impl Key {
    pub fn recent_use(&self) -> f64 {
        self.recent_use
    }

    pub fn let_use_fade(&mut self, elapsed: Duration) {
        self.recent_use *= (-elapsed.div_duration_f64(MEMORY)).exp();
    }

    /// Charges a job's part of a pass, which took `slowness` times the `seconds` that were expected.
    pub fn charge(&mut self, job: &Job, seconds: f64, slowness: f64, now: Instant) {
        // A long job's late tokens are slow. If they cost no more, it would be owed passes that shut small jobs
        // out. Under overload they must cost no more, or the credit that its flow saved would not see it through.
        self.flows.charge(Flow::of(job), if self.is_pressed(now) { seconds } else { slowness * seconds });
        self.recent_use += seconds;
    }

    pub fn note_overload(&mut self, until: Instant) {
        self.overloaded_until = Some(until);
    }

    pub fn note_hang_up(&mut self, waited: Duration, now: Instant) {
        self.latest_hang_up = Some(HangUp { waited, at: now });
    }

    /// Whether a key that has no jobs differs from a new one.
    pub fn is_worth_remembering(&self, now: Instant) -> bool {
        self.is_pressed(now) || self.recent_use > NEGLIGIBLE_SECONDS
    }

    /// Puts the jobs at `indices` in order. `slowdown` is how many times longer other keys make its work take.
    pub fn order(
        &mut self,
        indices: Vec<usize>,
        jobs: &[Job],
        costs: &Costs,
        slowdown: f64,
        now: Instant,
    ) -> VecDeque<Slot> {
        let patience = self.patience(now);
        let is_overloaded = self.is_overloaded(now);
        let slot = |index: usize| {
            let job = &jobs[index];
            let seconds = costs.seconds(job.model, job.tokens_left);
            let safe_seconds = with_margin(seconds, job, costs, slowdown);
            let priority = priority(job, seconds, safe_seconds, is_overloaded, patience, now);
            Slot { index, priority, seconds, finish_tag: 0.0 }
        };
        let mut slots: Vec<_> = indices.into_iter().map(slot).collect();
        // While callers hang up, the newest job is the one whose caller will still be there.
        if patience.is_some() {
            slots.reverse();
        }
        slots.sort_by_key(|slot| (slot.priority, !jobs[slot.index].has_begun()));

        // Under overload a flow's jobs are mostly refused. Unless it saved up for one, a long one would never fit.
        let is_pressed = self.is_pressed(now);
        let credit =
            |flow: &Flow| if is_pressed { costs.seconds(flow.model, flow.class_tokens) } else { 0.0 };
        let wanting_a_turn = slots.iter().filter(|slot| slot.priority <= Priority::Normal);
        self.flows.set_backlogged(wanting_a_turn.map(|slot| Flow::of(&jobs[slot.index])), credit);

        let mut last_tags = HashMap::new();
        for slot in &mut slots {
            let flow = Flow::of(&jobs[slot.index]);
            let tag = last_tags.entry(flow).or_insert_with(|| self.flows.served(&flow));
            *tag += slot.seconds;
            slot.finish_tag = *tag;
        }
        slots.sort_by(|a, b| a.priority.cmp(&b.priority).then(a.finish_tag.total_cmp(&b.finish_tag)));
        slots.into()
    }

    pub fn is_overloaded(&self, now: Instant) -> bool {
        self.overloaded_until.is_some_and(|until| now < until)
    }

    fn is_pressed(&self, now: Instant) -> bool {
        self.is_overloaded(now) || self.patience(now).is_some()
    }

    /// How long its callers wait, if one has lately hung up.
    pub fn patience(&self, now: Instant) -> Option<Duration> {
        let HangUp { waited, at } = self.latest_hang_up.as_ref()?;
        (now - *at < HANG_UP_MEMORY * *waited).then_some(*waited)
    }
}

/// The time to allow, under overload, for `seconds` of a key's work that end with `job`.
pub fn with_margin(seconds: f64, job: &Job, costs: &Costs, slowdown: f64) -> f64 {
    // The job's last pass is filled up with others' tokens.
    OVERLOAD_MARGIN * slowdown * seconds + costs.pass(job.model)
}

fn priority(
    job: &Job,
    seconds: f64,
    safe_seconds: f64,
    is_overloaded: bool,
    patience: Option<Duration>,
    now: Instant,
) -> Priority {
    let until_deadline = job.seconds_until(job.terms.timeout, now);
    let until_hang_up = patience.map_or(f64::INFINITY, |patience| job.seconds_until(patience, now));
    if job.tokens_ready == 0 {
        return Priority::Blocked;
    }
    if !job.has_begun() {
        return if safe_seconds > until_hang_up { Priority::Stale } else { Priority::Normal };
    }
    if seconds > until_hang_up && job.tokens_left > job.tokens_done {
        return Priority::Stale;
    }
    // Without overload the few jobs that overtake it are worth the risk, since it might hold them up for minutes.
    let risks_deadline = is_overloaded && safe_seconds > until_deadline;
    let risks_hang_up = (seconds..safe_seconds).contains(&until_hang_up);
    if risks_deadline || risks_hang_up { Priority::Urgent } else { Priority::Normal }
}

impl Flow {
    fn of(job: &Job) -> Self {
        let tokens = job.tokens_done + job.tokens_left;
        Self { model: job.model, class_tokens: tokens.max(SMALLEST_CLASS_TOKENS).next_power_of_two() }
    }
}
