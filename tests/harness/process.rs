//! Signals for, and facts from `/proc` about, processes that a test started.

use std::fs;
use std::os::unix::fs::MetadataExt;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::wait_until;

#[track_caller]
pub fn signal(pid: u32, signal: Signal) {
    kill(Pid::from_raw(pid.cast_signed()), signal).expect("the process exists");
}

/// Returns once every thread has stopped, which is later than the signal.
pub fn freeze(pid: u32) {
    signal(pid, Signal::SIGSTOP);
    let is_moving = |thread| field(thread, "State").is_some_and(|state| !state.starts_with(['T', 'Z']));
    wait_until("the process to stop", || !threads(pid).into_iter().any(is_moving));
}

/// False for a zombie too, since only its parent can remove that.
pub fn is_running(pid: u32) -> bool {
    field(pid, "State").is_some_and(|state| !state.starts_with(['Z', 'X']))
}

pub fn exists(pid: u32) -> bool {
    field(pid, "State").is_some()
}

/// Zombies included.
pub fn children(parent: u32) -> Vec<u32> {
    let is_child = |pid: &u32| field(*pid, "PPid") == Some(parent.to_string());
    numbered_entries("/proc").into_iter().filter(is_child).collect()
}

pub fn descriptors(pid: u32) -> usize {
    numbered_entries(&format!("/proc/{pid}/fd")).len()
}

/// The inodes of the memory files that the process holds open.
pub fn memory_files(pid: u32) -> Vec<u64> {
    let paths =
        numbered_entries(&format!("/proc/{pid}/fd")).into_iter().map(|fd| format!("/proc/{pid}/fd/{fd}"));
    let is_memory_file =
        |path: &String| fs::read_link(path).is_ok_and(|to| to.to_string_lossy().starts_with("/memfd:"));
    paths.filter(is_memory_file).filter_map(|path| Some(fs::metadata(path).ok()?.ino())).collect()
}

/// A size in `/proc/PID/status`, such as `VmHWM`, the peak of resident memory.
pub fn bytes(pid: u32, name: &str) -> u64 {
    let kib = field(pid, name).and_then(|size| size.strip_suffix(" kB")?.parse::<u64>().ok());
    kib.expect("the process is alive") << 10
}

fn threads(pid: u32) -> Vec<u32> {
    numbered_entries(&format!("/proc/{pid}/task"))
}

fn field(pid: u32, name: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim().into()))
}

fn numbered_entries(folder: &str) -> Vec<u32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}
