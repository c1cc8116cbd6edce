//! How long each owner's callers wait before they hang up. Their timeouts show in no other way.
//!
//! A few hang-ups only change the order of work, which costs a patient caller nothing but time. Refusals need
//! more, and stop when the queue empties or any caller has outwaited those that hung up.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use gavel_protocol::link::Owner;

const HANG_UPS_TO_REORDER: usize = 3;
const HANG_UPS_TO_REFUSE: usize = 8;
const HANG_UPS_KEPT: usize = 16;
/// Hang-ups are remembered for this many times the callers' patience. Refusing ends the hang-ups, so after half
/// of that time callers are let in again, to see whether they have become more patient.
const MEMORY_IN_PATIENCES: u32 = 20;

#[derive(Default)]
pub(super) struct Patience {
    by_owner: HashMap<Owner, HangUps>,
}

struct HangUps {
    /// Oldest first.
    waits: VecDeque<Duration>,
    /// The lower quartile of those, so that one stray hang-up does not decide.
    short: Duration,
    longest: Duration,
    latest: Instant,
    /// How many there have been since the queue was last empty.
    in_this_overload: usize,
}

impl Patience {
    pub fn on_hang_up(&mut self, owner: Owner, waited: Duration, now: Instant) {
        self.by_owner.retain(|_, hang_ups| hang_ups.are_within(MEMORY_IN_PATIENCES, now));
        let earlier = self.by_owner.remove(&owner);
        let in_this_overload = 1 + earlier.as_ref().map_or(0, |earlier| earlier.in_this_overload);
        let mut waits = earlier.map(|earlier| earlier.waits).unwrap_or_default();
        if waits.len() == HANG_UPS_KEPT {
            waits.pop_front();
        }
        waits.push_back(waited);
        let mut sorted = Vec::from(waits.clone());
        sorted.sort_unstable();
        let short = sorted[sorted.len() / 4];
        self.by_owner.insert(
            owner,
            HangUps { waits, short, longest: sorted[sorted.len() - 1], latest: now, in_this_overload },
        );
    }

    pub fn on_empty_queue(&mut self) {
        for hang_ups in self.by_owner.values_mut() {
            hang_ups.in_this_overload = 0;
        }
    }

    /// After this long, the owner's callers begin to hang up.
    pub fn likely(&self, owner: &Owner, now: Instant) -> Option<Duration> {
        let hang_ups = self.by_owner.get(owner)?;
        let is_known =
            hang_ups.waits.len() >= HANG_UPS_TO_REORDER && hang_ups.are_within(MEMORY_IN_PATIENCES, now);
        is_known.then_some(hang_ups.short)
    }

    /// No caller of this owner is known to wait longer. `longest_wait` is that of those who are still there.
    pub fn at_most(&self, owner: &Owner, longest_wait: Duration, now: Instant) -> Option<Duration> {
        let hang_ups = self.by_owner.get(owner)?;
        let is_known = hang_ups.in_this_overload >= HANG_UPS_TO_REFUSE
            && hang_ups.are_within(MEMORY_IN_PATIENCES / 2, now);
        let is_outwaited = longest_wait > hang_ups.longest + hang_ups.longest / 4;
        (is_known && !is_outwaited).then_some(hang_ups.longest)
    }
}

impl HangUps {
    fn are_within(&self, patiences: u32, now: Instant) -> bool {
        now - self.latest < patiences * self.longest
    }
}
