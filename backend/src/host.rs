//! This process's memory and processor, as Linux reports and limits them.

use std::fs;

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};

use crate::limit::{Kind, Limit};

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

/// Makes any allocation past `bytes` fail, which aborts this process and no other. A lower limit stays.
pub fn cap_memory(bytes: u64) -> nix::Result<()> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_DATA)?;
    setrlimit(Resource::RLIMIT_DATA, bytes.min(soft), hard)
}

/// The address space that is taken and that [`allocated_bytes`] leaves out: code, and what is only reserved.
pub fn reserved_bytes() -> u64 {
    kibibytes("/proc/self/status", "VmSize").unwrap_or(0).saturating_sub(allocated_bytes())
}

/// Finds the limits that Linux puts on this process's memory.
///
/// `committed` is what the process has already. `waiting` is memory that is taken, and that it is about to make its own.
pub fn memory_limits(committed: u64, waiting: u64) -> Vec<Limit> {
    let machine = kibibytes("/proc/meminfo", "MemAvailable").map(|free| committed + waiting + free);
    let group = gavel_cgroup::memory_limit().map(|limit| committed + limit.saturating_sub(resident_bytes()));
    let limits = [
        (Kind::Machine, machine),
        (Kind::ControlGroup, group),
        (Kind::Data, soft_limit(Resource::RLIMIT_DATA)),
        (Kind::AddressSpace, soft_limit(Resource::RLIMIT_AS)),
        (Kind::FileSize, soft_limit(Resource::RLIMIT_FSIZE)),
    ];
    limits.into_iter().filter_map(|(kind, bytes)| Some(Limit { kind, bytes: bytes? })).collect()
}

pub fn is_address_space_limited() -> bool {
    soft_limit(Resource::RLIMIT_AS).is_some()
}

fn soft_limit(resource: Resource) -> Option<u64> {
    getrlimit(resource).ok().map(|(soft, _)| soft).filter(|&soft| soft != RLIM_INFINITY)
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
