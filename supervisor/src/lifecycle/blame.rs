//! Strikes against the bodies that were in flight when a backend died.
//!
//! A body with one strike runs alone, so that a second death convicts nobody else. With two it is refused.

use std::collections::HashMap;
use std::time::{Duration, Instant};

pub(super) const STRIKE_LIFETIME: Duration = Duration::from_secs(600);
const MAX_BODIES: usize = 4096;

pub(super) type BodyHash = [u8; 32];

#[derive(Default)]
pub(super) struct Blame {
    strikes: HashMap<BodyHash, Strikes>,
}

struct Strikes {
    count: u32,
    expires: Instant,
}

impl Blame {
    pub fn strike(&mut self, body: BodyHash, now: Instant) {
        let count = self.count(&body, now) + 1;
        self.strikes.insert(body, Strikes { count, expires: now + STRIKE_LIFETIME });
        if self.strikes.len() > MAX_BODIES
            && let Some((&oldest, _)) = self.strikes.iter().min_by_key(|(_, strikes)| strikes.expires)
        {
            self.strikes.remove(&oldest);
        }
    }

    pub fn is_suspect(&self, body: &BodyHash, now: Instant) -> bool {
        self.count(body, now) >= 1
    }

    pub fn is_quarantined(&self, body: &BodyHash, now: Instant) -> bool {
        self.count(body, now) >= 2
    }

    pub fn acquit(&mut self, body: &BodyHash) {
        self.strikes.remove(body);
    }

    pub fn acquit_all(&mut self) {
        self.strikes.clear();
    }

    fn count(&self, body: &BodyHash, now: Instant) -> u32 {
        self.strikes.get(body).filter(|strikes| now < strikes.expires).map_or(0, |strikes| strikes.count)
    }
}
