//! The memory plan: what a start needs, and who gets what is left.
//!
//! It is arithmetic on the checkpoints' shapes and the device's types. It is made once, before any weights
//! are read, and never changes. The planners and the engine then keep within their shares by waiting.

mod footprint;
mod planning;
#[cfg(test)]
mod tests;

use gavel_protocol::link::{DeviceId, Settings};

pub use footprint::{Footprint, JobMemory};
pub use planning::{PlannerMemory, Planning};

use crate::device::{Profile, Room};
use crate::family::Family;
use crate::tree::Extent;

/// Of the memory beyond what is needed, planning gets one in this many bytes, and jobs the rest.
const SPARE_PER_PLANNING_BYTE: u64 = 4;
pub const DEFAULT_PREFIX_CACHE_BYTES: u64 = 512 << 20;

#[derive(Clone, Debug)]
pub struct Plan {
    pub needs: Needs,
    pub room: Room,
    /// By part.
    pub footprints: Vec<Footprint>,
    pub engine: EngineLimits,
    pub planning: Planning,
}

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub max_rows: usize,
    /// `None` for the default.
    pub prefix_cache: Option<u64>,
}

/// The engine's share of the plan.
#[derive(Clone, Copy, Debug)]
pub struct EngineLimits {
    pub pass_tokens: usize,
    /// For all the jobs that span passes, together.
    pub jobs_bytes: u64,
    /// The most that the prefix cache holds. It borrows what jobs leave of their share.
    pub prefix_cache_bytes: u64,
}

/// What it takes to answer the largest request that will be accepted, alone.
#[derive(Clone, Copy, Debug)]
pub struct Needs {
    /// The program, its tokenizers, and on CUDA the context.
    pub committed: u64,
    pub weights: u64,
    pub pass: u64,
    pub largest_job: u64,
    /// Zero on CUDA, where requests are planned in the host's memory.
    pub planning: u64,
    /// Only the rarest requests need this, so a cap that lacks it is a warning and not an error.
    pub scratch: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Fits,
    /// The start may go on, but the largest request could end the backend.
    Risky,
    OverTheCap,
}

impl Plan {
    pub fn new(families: &[&Family], profile: &Profile, room: Room, options: Options) -> Self {
        let Options { max_rows, prefix_cache } = options;
        let footprints: Vec<_> = families.iter().map(|family| Footprint::of(family, profile)).collect();
        let is_on_host = profile.id == DeviceId::Cpu;
        let mut needs = Needs {
            committed: room.committed,
            weights: 0,
            pass: 0,
            largest_job: 0,
            planning: if is_on_host { planning::LEAST_BYTES } else { 0 },
            scratch: 0,
        };
        // A job runs its parts one after another, so it needs only the most that any of them does.
        for (family, footprint) in families.iter().zip(&footprints) {
            needs.weights += footprint::weight_bytes(family, profile);
            let buffers = longest_pass(profile.pass_tokens) as u64 * footprint.token_bytes;
            needs.pass = needs.pass.max(buffers + footprint::widening_bytes(family, profile));
            needs.largest_job = needs.largest_job.max(footprint.job(largest_extent(family, max_rows)).bytes);
            needs.scratch = needs.scratch.max(footprint::scratch_bytes(family, profile));
        }

        let mut spare = ceiling(&room).saturating_sub(needs.total());
        let mut planning = Planning::uncapped();
        if is_on_host && room.cap.is_some() {
            let extra = spare / SPARE_PER_PLANNING_BYTE;
            planning = Planning::within(needs.planning + extra);
            spare -= extra;
        }
        // Forgotten prefixes leave gaps in the heap that a long job's tensors may not fit in, so as much again as
        // the cache holds is given to nobody.
        let prefix_cache_bytes = prefix_cache.unwrap_or(DEFAULT_PREFIX_CACHE_BYTES).min(spare / 2);
        spare -= prefix_cache_bytes;
        let jobs_bytes = needs.largest_job + spare;
        let engine = EngineLimits { pass_tokens: profile.pass_tokens, jobs_bytes, prefix_cache_bytes };
        Self { needs, room, footprints, engine, planning }
    }

    pub fn verdict(&self) -> Verdict {
        if self.room.cap.is_some_and(|cap| cap < self.needs.total() - self.needs.scratch) {
            Verdict::OverTheCap
        } else if ceiling(&self.room) < self.needs.total() {
            Verdict::Risky
        } else {
            Verdict::Fits
        }
    }
}

impl Options {
    pub fn of(settings: &Settings) -> Self {
        Self { max_rows: settings.max_rows, prefix_cache: settings.prefix_cache }
    }
}

impl EngineLimits {
    /// With no bound on memory, and no prefix cache.
    pub fn unbounded(pass_tokens: usize) -> Self {
        Self { pass_tokens, jobs_bytes: u64::MAX, prefix_cache_bytes: 0 }
    }
}

impl Needs {
    pub fn total(&self) -> u64 {
        self.committed + self.weights + self.pass + self.largest_job + self.planning + self.scratch
    }
}

/// A long job's tokens in a pass with short ones: only enough to keep moving, since they wait for it.
pub fn trickle(pass_tokens: usize) -> usize {
    pass_tokens.div_ceil(8)
}

/// The largest request that the limits let through.
pub fn largest_extent(family: &Family, max_rows: usize) -> Extent {
    let largest_block = if family.prompter.surface().bidirectional { family.max_tokens } else { 0 };
    Extent { longest_row: family.max_tokens, leaves: max_rows, largest_block }
}

fn longest_pass(pass_tokens: usize) -> usize {
    pass_tokens + trickle(pass_tokens)
}

/// A cap above what the machine or the card has free does not make memory appear.
fn ceiling(room: &Room) -> u64 {
    room.available.min(room.cap.unwrap_or(u64::MAX))
}
