//! The things that can limit the backend's memory, and how an operator lifts each.

use std::fmt;

use bytesize::ByteSize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limit {
    pub kind: Kind,
    /// The most that this process may take in all.
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// `--memory-cap`.
    Cap,
    /// `RLIMIT_DATA`, which does not count packed weights, since they are a read-only mapping.
    Data,
    /// `RLIMIT_AS`, which also counts code, and addresses that are only reserved.
    AddressSpace,
    /// `RLIMIT_FSIZE`, which counts only packed weights, since they are a memory file.
    FileSize,
    ControlGroup,
    /// What this process has, and what is free on the machine.
    Machine,
    /// The same on a GPU.
    Card,
}

impl Limit {
    /// Says how to get more memory.
    pub fn remedy(self) -> &'static str {
        match self.kind {
            Kind::Cap => "raise the cap",
            Kind::Data | Kind::AddressSpace | Kind::FileSize | Kind::ControlGroup => "raise that limit",
            Kind::Machine | Kind::Card => "free some",
        }
    }

    /// Whether it is what the machine, the control group or the card has, and not a setting of this process.
    pub fn is_free_memory(self) -> bool {
        matches!(self.kind, Kind::ControlGroup | Kind::Machine | Kind::Card)
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size = ByteSize(self.bytes);
        match self.kind {
            Kind::Cap => write!(formatter, "--memory-cap is {size}"),
            Kind::Data => write!(formatter, "the limit on data (RLIMIT_DATA, `ulimit -d`) is {size}"),
            Kind::AddressSpace => {
                write!(formatter, "the limit on address space (RLIMIT_AS, `ulimit -v`) is {size}")
            }
            Kind::FileSize => {
                write!(formatter, "the limit on a file's size (RLIMIT_FSIZE, `ulimit -f`) is {size}")
            }
            Kind::ControlGroup => write!(formatter, "the container's or cgroup's memory limit leaves {size}"),
            Kind::Machine => write!(formatter, "the machine has about {size} of free memory"),
            Kind::Card => write!(formatter, "the GPU has about {size} of free memory"),
        }
    }
}
