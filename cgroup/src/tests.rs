//! Each test lays out the files of one kind of machine in a temporary folder.

use tempfile::TempDir;

use super::*;

const V2_MOUNT: &str = "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n";
const V1_NO_LIMIT: &str = "9223372036854771712\n";

struct Machine(TempDir);

impl Machine {
    fn new(memberships: &str, mounts: &str) -> Self {
        let machine = Self(tempfile::tempdir().unwrap());
        machine.write("proc/self/cgroup", memberships);
        machine.write("proc/self/mountinfo", &format!("22 1 8:1 / / rw - ext4 /dev/sda1 rw\n{mounts}"));
        machine
    }

    /// Both versions are mounted, and version 1 has the memory controller.
    fn hybrid(group: &str, top_group: &str) -> Self {
        let mounts = format!(
            "37 36 0:33 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n\
             40 36 0:36 {top_group} /sys/fs/cgroup/memory rw - cgroup cgroup rw,hugetlb,memory\n\
             46 36 0:42 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
        );
        Self::new(&format!("0::/\n5:cpu:/elsewhere\n4:hugetlb,memory:{group}\n"), &mounts)
    }

    fn write(&self, name: &str, text: &str) {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    fn group(&self) -> MemoryGroup {
        MemoryGroup::find(self.0.path()).expect("the process has a group")
    }
}

#[test]
fn in_version_2_the_least_limit_of_the_group_and_its_ancestors_counts() {
    let machine = Machine::new("0::/pods/pod/gavel\n", V2_MOUNT);
    machine.write("sys/fs/cgroup/pods/pod/gavel/memory.max", "max\n");
    machine.write("sys/fs/cgroup/pods/neighbour/memory.max", "1\n");
    assert_eq!(machine.group().limit(), None);
    machine.write("sys/fs/cgroup/pods/memory.max", "3000\n");
    machine.write("sys/fs/cgroup/pods/pod/memory.max", "4000\n");
    assert_eq!(machine.group().limit(), Some(3000));
    machine.write("sys/fs/cgroup/pods/pod/gavel/memory.max", "2000\n");
    assert_eq!(machine.group().limit(), Some(2000));
}

#[test]
fn in_version_1_a_huge_number_means_no_limit() {
    let machine = Machine::hybrid("/jobs/gavel", "/");
    machine.write("sys/fs/cgroup/memory/memory.limit_in_bytes", V1_NO_LIMIT);
    machine.write("sys/fs/cgroup/memory/jobs/gavel/memory.limit_in_bytes", V1_NO_LIMIT);
    assert_eq!(machine.group().limit(), None);
    machine.write("sys/fs/cgroup/memory/jobs/memory.limit_in_bytes", "5000\n");
    assert_eq!(machine.group().limit(), Some(5000));
}

#[test]
fn in_a_container_the_top_of_the_mount_stands_for_a_group_that_is_not_under_it() {
    for top_group in ["/docker/abc", "/", "/other"] {
        let machine = Machine::hybrid("/docker/abc", top_group);
        machine.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
        machine.write("sys/fs/cgroup/memory/memory.oom_control", "oom_kill_disable 9\noom_kill 2\n");
        assert_eq!(machine.group().limit(), Some(5000), "{top_group}");
        assert_eq!(machine.group().oom_kills(), Some(2), "{top_group}");
    }
    let machine = Machine::new("0::/../outside\n", V2_MOUNT);
    machine.write("sys/fs/cgroup/memory.max", "6000\n");
    machine.write("sys/fs/outside/memory.max", "1\n");
    assert_eq!(machine.group().limit(), Some(6000));
}

#[test]
fn a_group_inside_a_container_is_found_below_the_containers_own() {
    let machine = Machine::hybrid(r"/a\x2db c/gavel", r"/a\134x2db\040c");
    machine.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
    machine.write("sys/fs/cgroup/memory/gavel/memory.limit_in_bytes", "4000\n");
    assert_eq!(machine.group().limit(), Some(4000));
}

#[test]
fn in_version_1_a_limit_above_the_container_counts() {
    let machine = Machine::hybrid("/pod/abc", "/pod/abc");
    machine.write("sys/fs/cgroup/memory/memory.limit_in_bytes", V1_NO_LIMIT);
    machine.write("sys/fs/cgroup/memory/memory.stat", "cache 1\nhierarchical_memory_limit 7000\n");
    assert_eq!(machine.group().limit(), Some(7000));
}

#[test]
fn kills_are_counted_in_the_nearest_group_that_counts_them() {
    let machine = Machine::new("0::/slice/gavel\n", V2_MOUNT);
    assert_eq!(machine.group().oom_kills(), None);
    machine.write("sys/fs/cgroup/slice/memory.events", "oom 7\noom_kill 5\n");
    assert_eq!(machine.group().oom_kills(), Some(5));
    machine.write("sys/fs/cgroup/slice/gavel/memory.events", "oom 7\noom_kill 3\noom_group_kill 1\n");
    assert_eq!(machine.group().oom_kills(), Some(3));
}

#[test]
fn a_machine_without_control_groups_has_no_group() {
    assert!(MemoryGroup::find(tempfile::tempdir().unwrap().path()).is_none());
    assert!(MemoryGroup::find(Machine::new("0::/\n", "").0.path()).is_none());
}
