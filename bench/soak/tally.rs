//! What the soak saw, and which of that breaks a promise.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::harness::percentile;

/// Breaches after this many of one server's are counted, and not described.
const DESCRIBED: usize = 5;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Breach {
    Lost,
    Wrong,
    Quarantined,
    Disturbed,
    Misreported,
    LeakedProcess,
    LeakedDescriptor,
    Stuck,
}

#[derive(Default)]
pub struct Tally {
    /// By the fault's name: the milliseconds until its requests had ended and the server was ready.
    recoveries: BTreeMap<&'static str, Vec<f64>>,
    outcomes: BTreeMap<String, usize>,
    breaches: BTreeMap<Breach, usize>,
    /// The most that any front's resident memory came to.
    pub front_peak_bytes: u64,
}

impl Breach {
    const ALL: [Self; 8] = [
        Self::Lost,
        Self::Wrong,
        Self::Quarantined,
        Self::Disturbed,
        Self::Misreported,
        Self::LeakedProcess,
        Self::LeakedDescriptor,
        Self::Stuck,
    ];

    fn name(self) -> &'static str {
        match self {
            Self::Lost => "Requests without an outcome, or not answered by a server that had recovered",
            Self::Wrong => "Wrong answers, or errors other than 503",
            Self::Quarantined => "Quarantined requests",
            Self::Disturbed => "Requests failed by a restart, a swap or a typo",
            Self::Misreported => "Restarts that should have passed and failed, or should not have happened",
            Self::LeakedProcess => "Leaked processes",
            Self::LeakedDescriptor => "Leaked descriptors",
            Self::Stuck => "Servers that hung or exited",
        }
    }
}

impl Tally {
    pub fn recovery(&mut self, fault: &'static str, took: Duration) {
        self.recoveries.entry(fault).or_default().push(took.as_secs_f64() * 1e3);
    }

    pub fn outcome(&mut self, name: impl Into<String>) {
        *self.outcomes.entry(name.into()).or_default() += 1;
    }

    pub fn breach(&mut self, breach: Breach, detail: &str) {
        if self.breaches.values().sum::<usize>() < DESCRIBED {
            eprintln!("{}: {detail}", breach.name());
        }
        *self.breaches.entry(breach).or_default() += 1;
    }

    pub fn merge(&mut self, other: Self) {
        for (fault, times) in other.recoveries {
            self.recoveries.entry(fault).or_default().extend(times);
        }
        for (outcome, count) in other.outcomes {
            *self.outcomes.entry(outcome).or_default() += count;
        }
        for (breach, count) in other.breaches {
            *self.breaches.entry(breach).or_default() += count;
        }
        self.front_peak_bytes = self.front_peak_bytes.max(other.front_peak_bytes);
    }

    pub fn is_clean(&self) -> bool {
        self.breaches.is_empty()
    }

    pub fn print(&mut self) {
        println!("| Fault | Count | Median time to recover, ms | Longest, ms |\n|---|---|---|---|");
        for (fault, times) in &mut self.recoveries {
            let median = percentile(times, 50);
            let longest = percentile(times, 100);
            println!("| {fault} | {} | {median:.0} | {longest:.0} |", times.len());
        }
        println!("| All | {} | | |", self.recoveries.values().map(Vec::len).sum::<usize>());
        println!("\n| Result | Count |\n|---|---|");
        for (outcome, count) in &self.outcomes {
            println!("| {outcome} | {count} |");
        }
        for breach in Breach::ALL {
            println!("| {} | {} |", breach.name(), self.breaches.get(&breach).unwrap_or(&0));
        }
        println!("\nThe largest front peaked at {} MiB.", self.front_peak_bytes >> 20);
    }
}
