//! Tells the kernel's out-of-memory kill from any other SIGKILL, by whether its count of them rose.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// The counter also counts other processes, so it is compared with a recent reading.
const REFRESH_INTERVAL: Duration = Duration::from_secs(5);

pub(super) struct OomWatch {
    file: Option<PathBuf>,
    /// The reading before the latest, which may have been taken after the kill.
    baseline: u64,
    latest: u64,
    read_at: Instant,
}

impl OomWatch {
    pub fn new() -> Self {
        let cgroups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let found = counter_files(&cgroups).into_iter().find_map(|file| Some((read_kills(&file)?, file)));
        let (kills, file) = found.map_or((0, None), |(kills, file)| (kills, Some(file)));
        Self { file, baseline: kills, latest: kills, read_at: Instant::now() }
    }

    pub fn refresh(&mut self) {
        if self.read_at.elapsed() >= REFRESH_INTERVAL {
            (self.baseline, self.latest, self.read_at) = (self.latest, self.kills(), Instant::now());
        }
    }

    pub fn kills_rose(&self) -> bool {
        self.kills() > self.baseline
    }

    fn kills(&self) -> u64 {
        self.file.as_deref().and_then(read_kills).unwrap_or(self.latest)
    }
}

/// The narrowest counter first: this process's cgroup (v2, then v1), then the whole machine.
fn counter_files(cgroups: &str) -> Vec<PathBuf> {
    let in_cgroup = cgroups.lines().filter_map(|line| match line.split_once(':')?.1.split_once(':')? {
        ("", group) => Some(format!("/sys/fs/cgroup{group}/memory.events")),
        ("memory", group) => Some(format!("/sys/fs/cgroup/memory{group}/memory.oom_control")),
        _ => None,
    });
    in_cgroup.chain(["/proc/vmstat".into()]).map(PathBuf::from).collect()
}

fn read_kills(file: &Path) -> Option<u64> {
    fs::read_to_string(file).ok()?.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cgroups_counter_comes_before_the_machines() {
        let expected = [
            "/sys/fs/cgroup/memory/old/memory.oom_control",
            "/sys/fs/cgroup/system.slice/gavel.service/memory.events",
            "/proc/vmstat",
        ];
        let cgroups = "5:devices:/\n4:memory:/old\n0::/system.slice/gavel.service\n";
        assert_eq!(counter_files(cgroups), expected.map(PathBuf::from));
    }

    #[test]
    fn only_a_rise_in_kills_counts() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let watch =
            OomWatch { file: Some(file.path().into()), baseline: 2, latest: 2, read_at: Instant::now() };
        fs::write(&file, "oom_kill_disable 9\noom 7\noom_kill 2\n").unwrap();
        assert!(!watch.kills_rose());
        fs::write(&file, "oom_kill_disable 9\noom 7\noom_kill 3\n").unwrap();
        assert!(watch.kills_rose());
    }
}
