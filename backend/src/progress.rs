//! Proof of life from the thread that drives the device.
//!
//! The reporter is thread-local, so these calls do nothing on any other thread. A heartbeat that
//! another thread could send would beat on through a stuck kernel.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use gavel_protocol::link::{FileProgress, Phase, Progress};

const INTERVAL: Duration = Duration::from_millis(100);

struct Reporter {
    send: Box<dyn Fn(Progress)>,
    phase: Phase,
    last_sent: Instant,
}

thread_local! {
    static REPORTER: RefCell<Option<Reporter>> = const { RefCell::new(None) };
}

/// Makes this thread the one that reports.
pub fn report_to(send: impl Fn(Progress) + 'static) {
    REPORTER.set(Some(Reporter { send: Box::new(send), phase: Phase::Resolving, last_sent: Instant::now() }));
}

pub fn enter(phase: Phase) {
    report(Some(phase), || None);
}

/// Cheap enough to call after every small piece of work.
pub fn beat() {
    report(None, || None);
}

pub fn file(name: &str, done_bytes: u64, total_bytes: u64) {
    report(None, || Some(FileProgress { name: name.into(), done_bytes, total_bytes }));
}

fn report(phase: Option<Phase>, file: impl FnOnce() -> Option<FileProgress>) {
    REPORTER.with_borrow_mut(|reporter| {
        let Some(reporter) = reporter else { return };
        if phase.is_some() || reporter.last_sent.elapsed() >= INTERVAL {
            reporter.phase = phase.unwrap_or(reporter.phase);
            reporter.last_sent = Instant::now();
            (reporter.send)(Progress { phase: reporter.phase, file: file(), pass: None });
        }
    });
}
