//! Tells the kernel's out-of-memory kill from any other SIGKILL, by whether its count of them rose, and names the
//! limit that a backend ran into.

use std::fs;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use nix::sys::signal::Signal;

/// The counter also counts other processes, so it is compared with a recent reading.
const REFRESH_INTERVAL: Duration = Duration::from_secs(5);

/// Says what to do if lack of memory is why a backend got `signal`. It inherits this process's limits.
pub(super) fn advice(signal: Option<Signal>) -> String {
    if signal == Some(Signal::SIGKILL) {
        return match gavel_cgroup::memory_limit().map(ByteSize) {
            Some(limit) => {
                format!("raise the container's or cgroup's limit (now {limit}), or set --memory-cap below it")
            }
            None => "free some of the machine's, or set --memory-cap to what it can spare".into(),
        };
    }
    let resources =
        [(Resource::RLIMIT_DATA, "data (RLIMIT_DATA"), (Resource::RLIMIT_AS, "address space (RLIMIT_AS")];
    let described = resources.into_iter().filter_map(|(resource, name)| {
        let (soft, _) = getrlimit(resource).ok().filter(|&(soft, _)| soft != RLIM_INFINITY)?;
        Some(format!("the limit on {name}, now {})", ByteSize(soft)))
    });
    let limits: Vec<_> = described.collect();
    if limits.is_empty() {
        return "raise --memory-cap if it is set, or lower --max-tokens".into();
    }
    format!("raise {} and any cap below it, or lower --max-tokens", limits.join(", "))
}

pub(super) struct OomWatch {
    read_kills: fn() -> Option<u64>,
    /// The reading before the latest. The latest may have been taken after the kill.
    baseline: u64,
    latest: u64,
    read_at: Instant,
}

impl OomWatch {
    /// Watches this process's control group, or the whole machine if the group keeps no count.
    pub fn new() -> Self {
        if gavel_cgroup::oom_kills().is_some() {
            Self::watching(gavel_cgroup::oom_kills)
        } else {
            Self::watching(machine_kills)
        }
    }

    fn watching(read_kills: fn() -> Option<u64>) -> Self {
        let kills = read_kills().unwrap_or(0);
        Self { read_kills, baseline: kills, latest: kills, read_at: Instant::now() }
    }

    pub fn refresh(&mut self, now: Instant) {
        if now - self.read_at >= REFRESH_INTERVAL {
            self.baseline = self.latest;
            self.latest = self.kills();
            self.read_at = now;
        }
    }

    pub fn kills_rose(&self) -> bool {
        self.kills() > self.baseline
    }

    fn kills(&self) -> u64 {
        (self.read_kills)().unwrap_or(self.latest)
    }
}

fn machine_kills() -> Option<u64> {
    let counters = fs::read_to_string("/proc/vmstat").ok()?;
    counters.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU64, Ordering};

    use super::*;

    #[test]
    fn only_a_recent_rise_in_kills_counts() {
        static KILLS: AtomicU64 = AtomicU64::new(2);
        let mut watch = OomWatch::watching(|| Some(KILLS.load(Ordering::Relaxed)));
        assert!(!watch.kills_rose());
        KILLS.store(3, Ordering::Relaxed);
        assert!(watch.kills_rose());
        watch.refresh(watch.read_at + REFRESH_INTERVAL);
        assert!(watch.kills_rose(), "the latest reading may have come between the kill and the reaping");
        watch.refresh(watch.read_at + REFRESH_INTERVAL);
        assert!(!watch.kills_rose());
    }
}
