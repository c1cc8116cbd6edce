//! The bytes of a file or a pipe, which can be read from the start any number of times.
//!
//! What a pipe gives is kept in a temporary file for that. A file is read only as far as it reached when it was
//! opened, so that a log that grows meanwhile has an end.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use nix::poll::{PollFd, PollFlags, poll};

/// A pipe that gives nothing for this many milliseconds is taken to be fed as things happen.
const IDLE_MILLISECONDS: u16 = 300;

pub struct Origin {
    /// The file itself, or what has been kept of the pipe.
    stored: File,
    length: AtomicU64,
    modified: SystemTime,
    pipe: Option<Pipe>,
}

struct Pipe {
    file: File,
    /// Readers take turns by this lock.
    has_ended: Mutex<bool>,
}

/// One reading, with a position of its own.
#[derive(Clone)]
pub struct Reading {
    origin: Arc<Origin>,
    position: u64,
    /// Whether what it takes from a pipe is kept for later readings.
    keeps: bool,
}

impl Origin {
    /// `-` is standard input.
    pub fn open(path: &Path) -> io::Result<Arc<Self>> {
        let mut file = match path.to_str() {
            Some("-") => io::stdin().as_fd().try_clone_to_owned()?.into(),
            _ => File::open(path)?,
        };
        let metadata = file.metadata()?;
        if metadata.is_dir() {
            return Err(io::Error::other("it is a folder; name one of its files"));
        }
        if metadata.is_file() && metadata.len() > 0 && file.stream_position()? == 0 {
            return Self::of_file(file);
        }
        let pipe = Some(Pipe { file, has_ended: false.into() });
        let stored = tempfile::tempfile()?;
        Ok(Arc::new(Self { stored, length: 0.into(), modified: SystemTime::UNIX_EPOCH, pipe }))
    }

    pub fn of_file(file: File) -> io::Result<Arc<Self>> {
        let metadata = file.metadata()?;
        let (length, modified) = (metadata.len().into(), metadata.modified()?);
        Ok(Arc::new(Self { stored: file, length, modified, pipe: None }))
    }

    pub fn reading(self: &Arc<Self>) -> Reading {
        Reading { origin: self.clone(), position: 0, keeps: true }
    }

    /// Begins a reading after which there is no other, so that an endless pipe does not fill the disk.
    pub fn last_reading(self: &Arc<Self>) -> Reading {
        Reading { keeps: false, ..self.reading() }
    }

    /// Reads a pipe to its end, for a format whose index is there.
    pub fn drain(self: &Arc<Self>) -> io::Result<()> {
        io::copy(&mut Reading { position: self.length(), ..self.reading() }, &mut io::sink()).map(drop)
    }

    pub fn length(&self) -> u64 {
        self.length.load(SeqCst)
    }

    pub fn is_pipe(&self) -> bool {
        self.pipe.is_some()
    }

    /// Waits briefly, and says whether a pipe still has nothing to give.
    pub fn is_idle(&self) -> bool {
        self.pipe.as_ref().is_some_and(|pipe| {
            poll(&mut [PollFd::new(pipe.file.as_fd(), PollFlags::POLLIN)], IDLE_MILLISECONDS) == Ok(0)
        })
    }

    pub fn has_changed(&self) -> io::Result<bool> {
        Ok(!self.is_pipe() && self.stored.metadata()?.modified()? != self.modified)
    }
}

impl Reading {
    pub fn length(&self) -> u64 {
        self.origin.length()
    }
}

impl Read for Reading {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let origin = &*self.origin;
        let stored_ahead = || origin.length().saturating_sub(self.position);
        let mut turn = origin
            .pipe
            .as_ref()
            .filter(|_| stored_ahead() == 0 && !buffer.is_empty())
            .map(|pipe| (&pipe.file, pipe.has_ended.lock().expect("a read does not panic")));
        let count = match &mut turn {
            // Another reader may have stored more while this one waited for its turn.
            Some((pipe, has_ended)) if stored_ahead() == 0 && !**has_ended => {
                let count = pipe.read(buffer)?;
                **has_ended = count == 0;
                if self.keeps {
                    origin.stored.write_all_at(&buffer[..count], self.position)?;
                    origin.length.fetch_add(count as u64, SeqCst);
                }
                count
            }
            _ => {
                let most = buffer.len().min(stored_ahead() as usize);
                origin.stored.read_at(&mut buffer[..most], self.position)?
            }
        };
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for Reading {
    fn seek(&mut self, target: SeekFrom) -> io::Result<u64> {
        let position = match target {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(offset) => self.length().checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
