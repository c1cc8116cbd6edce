//! This process's memory and processor, as Linux reports and limits them.

use std::fs;

use nix::sys::resource::{Resource, getrlimit, setrlimit};

pub fn processor_name() -> String {
    field("/proc/cpuinfo", "model name").unwrap_or_else(|| format!("{} CPU", std::env::consts::ARCH))
}

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

pub fn resident_bytes() -> u64 {
    kibibytes("/proc/self/status", "VmRSS").unwrap_or(0)
}

pub fn peak_resident_bytes() -> u64 {
    kibibytes("/proc/self/status", "VmHWM").unwrap_or(0)
}

/// What counts against [`cap_memory`].
pub fn allocated_bytes() -> u64 {
    kibibytes("/proc/self/status", "VmData").unwrap_or(0)
}

/// Makes any allocation past `bytes` fail, which aborts this process and no other.
pub fn cap_memory(bytes: u64) -> nix::Result<()> {
    let (_, hard) = getrlimit(Resource::RLIMIT_DATA)?;
    setrlimit(Resource::RLIMIT_DATA, bytes.min(hard), hard)
}

/// How much more this process could allocate before the kernel kills something, as far as it can tell.
///
/// `waiting` is memory that is taken already and that this process is about to make its own.
pub fn available_bytes(waiting: u64) -> u64 {
    let machine = kibibytes("/proc/meminfo", "MemAvailable").unwrap_or(u64::MAX).saturating_add(waiting);
    match gavel_cgroup::memory_limit() {
        Some(limit) => machine.min(limit.saturating_sub(resident_bytes())),
        None => machine,
    }
}

/// When the machine runs out of memory, the backend should die and the front live to restart it.
pub fn volunteer_for_the_oom_killer() {
    let _ = fs::write("/proc/self/oom_score_adj", "1000");
}

fn kibibytes(file: &str, name: &str) -> Option<u64> {
    Some(field(file, name)?.strip_suffix(" kB")?.parse::<u64>().ok()? << 10)
}

fn field(file: &str, name: &str) -> Option<String> {
    let text = fs::read_to_string(file).ok()?;
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    fields.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim().to_owned())
}
