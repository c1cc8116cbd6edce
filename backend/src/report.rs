//! What a start tells the front as it goes: its phase, the file in hand, and lines for the log.

use std::sync::{Mutex, MutexGuard, PoisonError};

use gavel_protocol::link::{self, FileProgress, FromBackend, Level, Phase};

use crate::progress::Progress;

pub struct Reporter {
    pub progress: Progress,
    latest: Mutex<link::Progress>,
    send: Box<dyn Fn(FromBackend) + Send + Sync>,
}

impl Reporter {
    pub fn new(send: impl Fn(FromBackend) + Send + Sync + 'static) -> Self {
        let latest = link::Progress { phase: Phase::Resolving, file: None, pass: None };
        Self { progress: Progress::default(), latest: Mutex::new(latest), send: Box::new(send) }
    }

    /// A new phase is sent at once, so that even a short one reaches the log.
    pub fn enter(&self, phase: Phase) {
        let entered = link::Progress { phase, file: None, pass: None };
        *self.lock() = entered.clone();
        (self.send)(FromBackend::Progress(entered));
    }

    /// Counts a step through a file. The next report of progress says how far it has come.
    pub fn advance_file(&self, name: &str, done_bytes: u64, total_bytes: u64) {
        self.lock().file = Some(FileProgress { name: name.into(), done_bytes, total_bytes });
        self.progress.tick();
    }

    pub fn latest(&self) -> link::Progress {
        self.lock().clone()
    }

    pub fn log(&self, level: Level, message: String) {
        (self.send)(FromBackend::Log { level, message });
    }

    fn lock(&self) -> MutexGuard<'_, link::Progress> {
        self.latest.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
