//! The memory plan: what a start needs, and who gets what is left.
//!
//! It is arithmetic on the checkpoints' shapes and the device's types. It is made once, before any weights
//! are read, and never changes. The planners and the engine then keep within their shares by waiting.

mod footprint;
mod planning;
#[cfg(test)]
mod tests;

use std::collections::HashSet;

use gavel_protocol::link::{DeviceId, Settings};

pub use footprint::{Footprint, JobMemory};
pub use planning::{PlannerMemory, Planning};

use crate::device::{Profile, Room};
use crate::family::Family;
use crate::limit::{Kind, Limit};
use crate::tree::Extent;

/// Of the memory beyond what is needed, planning gets one in this many bytes, and jobs the rest.
const SPARE_PER_PLANNING_BYTE: u64 = 4;
pub const DEFAULT_PREFIX_CACHE_BYTES: u64 = 512 << 20;
/// About 9,000 options of 384 values, which is many times what a key's questions have.
const MOST_OPTION_CACHE_BYTES: u64 = 16 << 20;
/// What is spare where no limit is known: more than any machine has, and little enough that no sum overflows.
const UNLIMITED_BYTES: u64 = u64::MAX / 2;

#[derive(Clone, Debug)]
pub struct Plan {
    pub needs: Needs,
    /// The limit that leaves the least to spare.
    pub tightest: Option<Demand>,
    /// By part.
    pub footprints: Vec<Footprint>,
    pub engine: EngineLimits,
    pub planning: Planning,
    /// For the vectors of options, in each embedding model.
    pub option_cache_bytes: u64,
    /// What `--prefix-cache` comes to: the prefixes and the options' vectors together.
    pub cache_bytes: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub max_rows: usize,
    pub cap: Option<u64>,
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
    /// What single ops take for themselves.
    pub scratch: u64,
}

/// A limit, and how much of the needs count against it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Demand {
    pub limit: Limit,
    pub bytes: u64,
}

impl Plan {
    pub fn new(families: &[&Family], profile: &Profile, room: &Room, options: Options) -> Self {
        let Options { max_rows, cap, prefix_cache } = options;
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
        let mut counted = HashSet::new();
        // A job runs its parts one after another, so it needs only the most that any of them does.
        for (family, footprint) in families.iter().zip(&footprints) {
            if counted.insert(&family.packing) {
                needs.weights += footprint::weight_bytes(family, profile);
            }
            let buffers = longest_pass(profile.pass_tokens) as u64 * footprint.token_bytes;
            needs.pass = needs.pass.max(buffers + footprint::widening_bytes(family, profile));
            needs.largest_job = needs.largest_job.max(footprint.job(largest_extent(family, max_rows)).bytes);
            needs.scratch = needs.scratch.max(footprint::scratch_bytes(family, profile));
        }

        let packed = if is_on_host && !profile.plain_ops { needs.weights } else { 0 };
        let demand = |limit: Limit| {
            let bytes = match limit.kind {
                Kind::Data => needs.total() - packed,
                Kind::AddressSpace => needs.total() + room.reserved,
                Kind::FileSize => packed,
                Kind::Cap | Kind::ControlGroup | Kind::Machine | Kind::Card => needs.total(),
            };
            Demand { limit, bytes }
        };
        let cap = cap.map(|bytes| Limit { kind: Kind::Cap, bytes });
        // Nothing but the weights counts against a file's size, so a limit that they fit leaves the rest free.
        let binds = |demand: &Demand| demand.limit.kind != Kind::FileSize || !demand.is_met();
        let demands = room.limits.iter().copied().chain(cap).map(demand).filter(binds);
        let tightest = demands.min_by_key(|demand| i128::from(demand.limit.bytes) - i128::from(demand.bytes));

        let mut spare =
            tightest.map_or(UNLIMITED_BYTES, |demand| demand.limit.bytes.saturating_sub(demand.bytes));
        let mut planning = Planning::uncapped();
        if is_on_host {
            let extra = spare / SPARE_PER_PLANNING_BYTE;
            planning = Planning::within(needs.planning + extra);
            spare -= extra;
        }
        // Forgotten prefixes leave gaps in the heap that a long job's tensors may not fit in, so as much again as
        // the cache holds is given to nobody.
        let cache_bytes = prefix_cache.unwrap_or(DEFAULT_PREFIX_CACHE_BYTES).min(spare / 2);
        spare -= cache_bytes;
        let jobs_bytes = needs.largest_job + spare;
        let embedders = families.iter().filter(|family| family.reader.embedder().is_some()).count() as u64;
        let option_cache_bytes = MOST_OPTION_CACHE_BYTES.min(cache_bytes / families.len().max(1) as u64);
        let prefix_cache_bytes = cache_bytes - embedders * option_cache_bytes;
        let engine = EngineLimits { pass_tokens: profile.pass_tokens, jobs_bytes, prefix_cache_bytes };
        Self { needs, tightest, footprints, engine, planning, option_cache_bytes, cache_bytes }
    }

    /// Gives the demand that a limit does not meet, if there is one.
    pub fn shortage(&self) -> Option<Demand> {
        self.tightest.filter(|demand| !demand.is_met())
    }
}

impl Demand {
    fn is_met(self) -> bool {
        self.bytes <= self.limit.bytes
    }
}

impl Options {
    pub fn of(settings: &Settings) -> Self {
        Self { max_rows: settings.max_rows, cap: settings.memory_cap, prefix_cache: settings.prefix_cache }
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

/// The largest request that the limits let through.
pub fn largest_extent(family: &Family, max_rows: usize) -> Extent {
    let longest_row = family.longest_row();
    let largest_block = if family.reader.surface().bidirectional { longest_row } else { 0 };
    Extent { longest_row, leaves: max_rows, largest_block }
}

/// A bidirectional block cannot be cut, so a pass may run over. An eighth more is planned for.
fn longest_pass(pass_tokens: usize) -> usize {
    pass_tokens + pass_tokens.div_ceil(8)
}
