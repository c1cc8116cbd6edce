//! What Linux's control groups, v1 and v2, say about this process's memory.
//!
//! The front and the backend both ask here, so that they cannot disagree about which group they are in.

#[cfg(test)]
mod tests;

use std::fs;
use std::path::{Component, Path, PathBuf};

/// Version 1 writes "no limit" as a number just under 2⁶³, which depends on the page size.
const UNLIMITED: u64 = 1 << 62;

/// The least limit, in bytes, of this process's group and its ancestors. `None` if there is none.
pub fn memory_limit() -> Option<u64> {
    MemoryGroup::find(Path::new("/"))?.limit()
}

/// How many processes in this process's group the kernel has killed for lack of memory.
pub fn oom_kills() -> Option<u64> {
    MemoryGroup::find(Path::new("/"))?.oom_kills()
}

/// The group that accounts for a process's memory.
struct MemoryGroup {
    version: Version,
    /// The group's own folder, then each ancestor's up to the mount. Some of them may not exist.
    folders: Vec<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Version {
    One,
    Two,
}

/// A place where a hierarchy of groups can be read.
struct Mount {
    /// The group that the mount's top folder shows. In a container that is often the container's own.
    top_group: PathBuf,
    folder: PathBuf,
}

impl MemoryGroup {
    /// `root` is `/`, except in tests.
    fn find(root: &Path) -> Option<Self> {
        let memberships = read(&root.join("proc/self/cgroup"))?;
        let (version, group) = memory_membership(&memberships)?;
        let mounts = read(&root.join("proc/self/mountinfo"))?;
        let mounts: Vec<_> = mounts.lines().filter_map(|line| Mount::parse(line, version)).collect();
        // A later mount hides an earlier one in the same place.
        let showing_group = mounts.iter().rfind(|mount| mount.path_to(group).is_some());
        let mount = showing_group.or(mounts.last())?;

        let top = root.join(mount.folder.strip_prefix("/").ok()?);
        let below_top = mount.path_to(group).unwrap_or(Path::new(""));
        let folders = below_top.ancestors().map(|ancestor| top.join(ancestor)).collect();
        Some(Self { version, folders })
    }

    fn limit(&self) -> Option<u64> {
        let mut limits = Vec::new();
        for folder in &self.folders {
            match self.version {
                Version::One => {
                    limits.extend(read_number(&folder.join("memory.limit_in_bytes")));
                    // This figure also covers the ancestors that a container cannot see.
                    limits.extend(read_field(&folder.join("memory.stat"), "hierarchical_memory_limit"));
                }
                // With no limit the file holds `max`, which is not a number.
                Version::Two => limits.extend(read_number(&folder.join("memory.max"))),
            }
        }
        limits.into_iter().filter(|&limit| limit < UNLIMITED).min()
    }

    fn oom_kills(&self) -> Option<u64> {
        let file = match self.version {
            Version::One => "memory.oom_control",
            Version::Two => "memory.events",
        };
        self.folders.iter().find_map(|folder| read_field(&folder.join(file), "oom_kill"))
    }
}

impl Mount {
    /// Reads a line of `mountinfo`, as proc(5) describes it, if it mounts this version's memory controller.
    fn parse(line: &str, version: Version) -> Option<Self> {
        let (place, file_system) = line.split_once(" - ")?;
        let mut file_system = file_system.split(' ');
        let kind = file_system.next()?;
        let options = file_system.nth(1)?;
        let is_wanted = match version {
            Version::One => kind == "cgroup" && lists_memory(options),
            Version::Two => kind == "cgroup2",
        };
        if !is_wanted {
            return None;
        }
        let mut paths = place.split(' ').skip(3).map(unescape);
        Some(Self { top_group: paths.next()?, folder: paths.next()? })
    }

    /// The way down from the top folder to `group`, if the group lies under this mount.
    fn path_to<'a>(&self, group: &'a Path) -> Option<&'a Path> {
        let path = group.strip_prefix(&self.top_group).ok()?;
        // A group outside the process's cgroup namespace is written with `..`.
        let leaves_mount = path.components().any(|step| step == Component::ParentDir);
        if leaves_mount { None } else { Some(path) }
    }
}

/// Reads lines of the form `ID:CONTROLLERS:GROUP`. A machine may run both versions, and then version 1 has
/// the memory controller if it lists it.
fn memory_membership(memberships: &str) -> Option<(Version, &Path)> {
    let mut unified = None;
    for line in memberships.lines() {
        let mut fields = line.splitn(3, ':').skip(1);
        let controllers = fields.next()?;
        let group = Path::new(fields.next()?);
        if lists_memory(controllers) {
            return Some((Version::One, group));
        }
        if controllers.is_empty() {
            unified = Some((Version::Two, group));
        }
    }
    unified
}

fn lists_memory(names: &str) -> bool {
    names.split(',').any(|name| name == "memory")
}

/// `mountinfo` writes a space or a backslash in octal. systemd puts backslashes in its groups' names.
fn unescape(path: &str) -> PathBuf {
    path.replace(r"\040", " ").replace(r"\134", r"\").into()
}

fn read_number(file: &Path) -> Option<u64> {
    read(file)?.trim().parse().ok()
}

/// Reads a file of `NAME NUMBER` lines.
fn read_field(file: &Path, name: &str) -> Option<u64> {
    read(file)?.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
}

/// The path of some unrelated mount may not be UTF-8, which must not hide the other lines.
fn read(file: &Path) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(file).ok()?).into_owned())
}
