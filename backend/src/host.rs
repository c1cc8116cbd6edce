//! This process's memory and processor, as Linux reports and limits them.

use std::fs;

use nix::sys::resource::{RLIM_INFINITY, Resource, UsageWho, getrlimit, getrusage, setrlimit};

use crate::limit::{Kind, Limit};

pub fn processor_name() -> String {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    field(&cpuinfo, "model name").map_or_else(|| format!("{} CPU", std::env::consts::ARCH), String::from)
}

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// Gives what is resident now, and the most that has been.
pub fn resident_bytes() -> (u64, u64) {
    let [now, peak] = own_memory(["VmRSS", "VmHWM"]);
    (now, peak)
}

/// Counts the times that this process has been given a page. It takes far less time than [`resident_bytes`].
pub fn page_faults() -> Option<i64> {
    getrusage(UsageWho::RUSAGE_SELF).ok().map(|usage| usage.minor_page_faults() + usage.major_page_faults())
}

/// What counts against [`cap_memory`].
pub fn allocated_bytes() -> u64 {
    let [allocated] = own_memory(["VmData"]);
    allocated
}

/// Makes any allocation past `bytes` fail, which aborts this process and no other. A lower limit stays.
pub fn cap_memory(bytes: u64) -> nix::Result<()> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_DATA)?;
    setrlimit(Resource::RLIMIT_DATA, bytes.min(soft), hard)
}

/// The address space that is taken and that [`allocated_bytes`] leaves out: code, and what is only reserved.
pub fn reserved_bytes() -> u64 {
    let [all, allocated] = own_memory(["VmSize", "VmData"]);
    all.saturating_sub(allocated)
}

/// Finds the limits that Linux puts on this process's memory.
///
/// `committed` is what the process has already. `waiting` is memory that is taken, and that it is about to make its own.
pub fn memory_limits(committed: u64, waiting: u64) -> Vec<Limit> {
    let meminfo = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let machine = kibibytes(&meminfo, "MemAvailable").map(|free| committed + waiting + free);
    let (resident, _) = resident_bytes();
    let group = gavel_cgroup::memory_limit().map(|limit| committed + limit.saturating_sub(resident));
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

/// Gives these counts of bytes from the process's status, and 0 for any that Linux does not report.
fn own_memory<const N: usize>(names: [&str; N]) -> [u64; N] {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    names.map(|name| kibibytes(&status, name).unwrap_or(0))
}

fn kibibytes(text: &str, name: &str) -> Option<u64> {
    Some(field(text, name)?.strip_suffix(" kB")?.parse::<u64>().ok()? << 10)
}

fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(name)?.trim_start().strip_prefix(':')).map(str::trim)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The allocator may hand out memory that is resident already, so this takes its own.
    #[test]
    fn the_count_of_faults_rises_with_the_memory_that_is_resident() {
        let faults = page_faults().unwrap();
        let mut filled = memmap2::MmapMut::map_anon(16 << 20).unwrap();
        filled.fill(1);
        std::hint::black_box(&filled);
        assert!(page_faults().unwrap() > faults);
        let (now, peak) = resident_bytes();
        assert!(filled.len() as u64 <= now.min(peak));
    }
}
