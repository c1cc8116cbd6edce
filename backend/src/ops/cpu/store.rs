//! Where packed weights live: one memory file, which can outlast the backend.
//!
//! Its first bytes are a label that says what it holds, and the matrices follow in the order of loading. The label
//! is written last and the file is then sealed, so a sealed file is whole and no fault can have changed it since.

use std::cell::Cell;
use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use memmap2::{Mmap, MmapOptions};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use sha2::{Digest, Sha256};

type Label = [u8; 32];

/// Matrices begin on cache lines.
const FIRST_OFFSET: u64 = 64;

pub struct WeightStore {
    state: Cell<State>,
    file: File,
    label: Label,
    /// Where the next matrix begins.
    end: Cell<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Filling,
    Sealed,
}

/// Writes one matrix's bytes, from any thread.
pub struct Writer<'a> {
    file: &'a File,
    start: u64,
}

impl WeightStore {
    /// A store that ends with this process.
    pub fn private() -> io::Result<Self> {
        let file = memfd_create("gavel-weights", MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?;
        Ok(Self::of(file.into(), State::Filling, Label::default()))
    }

    /// The store at `path`, for the weights that `contents` describes. If it holds others, it is left alone.
    pub fn shared(path: &Path, contents: &str) -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(path)?;
        let label: Label = Sha256::digest(contents).into();
        if !SealFlag::from_bits_truncate(fcntl(&file, FcntlArg::F_GET_SEALS)?)
            .contains(SealFlag::F_SEAL_WRITE)
        {
            // A backend may have died while it was filling the file.
            file.set_len(0)?;
            return Ok(Self::of(file, State::Filling, label));
        }
        let mut found = Label::default();
        file.read_exact_at(&mut found, 0)?;
        if found == label { Ok(Self::of(file, State::Sealed, label)) } else { Self::private() }
    }

    /// The memory that the store at `path` already takes.
    pub fn bytes_at(path: &Path) -> u64 {
        path.metadata().map_or(0, |metadata| metadata.blocks() * 512)
    }

    fn of(file: File, state: State, label: Label) -> Self {
        Self { state: Cell::new(state), file, label, end: Cell::new(FIRST_OFFSET) }
    }

    /// Maps the next matrix. Unless the store has it already, `fill` writes it first.
    pub fn next<E: From<io::Error>>(
        &self,
        bytes: usize,
        fill: impl FnOnce(&Writer) -> Result<(), E>,
    ) -> Result<Mmap, E> {
        let start = self.end.get();
        self.end.set(start + bytes as u64);
        if self.state.get() == State::Filling {
            fill(&Writer { file: &self.file, start })?;
        }
        if self.file.metadata()?.len() < self.end.get() {
            return Err(io::Error::other("the store of packed weights is shorter than the model").into());
        }
        // SAFETY: these bytes are written once, above, and only backends write to the file, one at a time.
        // The mapping is private because a file with a shared one cannot be sealed. It still copies nothing.
        Ok(unsafe { MmapOptions::new().offset(start).len(bytes).populate().map_copy_read_only(&self.file) }?)
    }

    /// Call when all the weights are in, and have proved sound.
    pub fn seal(&self) -> io::Result<()> {
        if self.state.replace(State::Sealed) == State::Filling {
            self.file.write_all_at(&self.label, 0)?;
            let seals = SealFlag::F_SEAL_WRITE | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SHRINK;
            fcntl(&self.file, FcntlArg::F_ADD_SEALS(seals))?;
        }
        Ok(())
    }
}

impl Writer<'_> {
    pub fn write_at(&self, bytes: &[u8], offset: usize) -> io::Result<()> {
        self.file.write_all_at(bytes, self.start + offset as u64)
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use super::*;

    /// Loads two matrices as a backend does. Gives what it then sees, which is `byte` only if it wrote them itself.
    fn load(held: &WeightStore, contents: &str, byte: u8, finishes: bool) -> Vec<u8> {
        let path = format!("/proc/self/fd/{}", held.file.as_raw_fd());
        let store = WeightStore::shared(Path::new(&path), contents).unwrap();
        let matrices =
            [0, 1].map(|index| store.next(64, |writer| writer.write_at(&[byte + index; 64], 0)).unwrap());
        if finishes {
            store.seal().unwrap();
        }
        matrices.iter().map(|matrix| matrix[63]).collect()
    }

    #[test]
    fn a_later_backend_maps_what_an_earlier_one_sealed() {
        let held = WeightStore::private().unwrap();
        assert_eq!(load(&held, "tiny int8", 10, true), [10, 11]);
        assert_eq!(load(&held, "tiny int8", 20, true), [10, 11]);
        assert!(held.file.write_all_at(&[0], FIRST_OFFSET).is_err());
    }

    #[test]
    fn a_store_that_was_left_unfinished_is_filled_again() {
        let held = WeightStore::private().unwrap();
        load(&held, "tiny int8", 10, false);
        assert_eq!(load(&held, "tiny int8", 20, true), [20, 21]);
    }

    #[test]
    fn a_store_of_other_weights_is_neither_used_nor_changed() {
        let held = WeightStore::private().unwrap();
        load(&held, "tiny int8", 10, true);
        assert_eq!(load(&held, "tiny int16", 20, true), [20, 21]);
        assert_eq!(load(&held, "tiny int8", 30, true), [10, 11]);
    }
}
