//! Counts how much each of several parties has been served, so that the one served least can go next.
//!
//! This is the virtual time of fair queueing. A party that has no work saves up little or no credit, so it cannot
//! come back and shut the others out.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;

pub struct FairShare<Party> {
    /// In seconds of service.
    served: HashMap<Party, f64>,
    backlogged: HashSet<Party>,
    /// The service that every party with work has had. It never falls.
    level: f64,
}

impl<Party> Default for FairShare<Party> {
    fn default() -> Self {
        Self { served: HashMap::new(), backlogged: HashSet::new(), level: 0.0 }
    }
}

impl<Party: Copy + Eq + Hash> FairShare<Party> {
    /// Says which parties have work now. One that had none may be up to `credit` seconds behind the rest.
    pub fn set_backlogged(
        &mut self,
        parties: impl IntoIterator<Item = Party>,
        credit: impl Fn(&Party) -> f64,
    ) {
        let parties: HashSet<_> = parties.into_iter().collect();
        let least_served =
            parties.intersection(&self.backlogged).map(|party| self.served(party)).reduce(f64::min);
        // If nobody was left waiting, nobody is owed anything.
        let level = least_served.or_else(|| self.served.values().copied().reduce(f64::max));
        self.level = level.map_or(self.level, |level| level.max(self.level));

        let floor = |party: &Party| self.level - credit(party);
        for party in parties.difference(&self.backlogged) {
            let served = self.served.entry(*party).or_insert(f64::MIN);
            *served = served.max(floor(party));
        }
        self.served.retain(|party, served| parties.contains(party) || *served > floor(party));
        self.backlogged = parties;
    }

    pub fn served(&self, party: &Party) -> f64 {
        self.served.get(party).copied().unwrap_or(self.level)
    }

    pub fn charge(&mut self, party: Party, seconds: f64) {
        *self.served.entry(party).or_insert(self.level) += seconds;
    }
}
