//! Why a backend ended: from what the front saw and how the process exited, to a cause and one sentence.

use std::time::Duration;

use gavel_protocol::link::{Checked, FatalCause};
use gavel_protocol::status::{Cause, Incident};
use nix::sys::signal::Signal;

use super::REBUILD_ADVICE;

/// Why the front gave up on a backend.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Reason {
    /// It exited or closed its link.
    Gone,
    Fatal {
        cause: FatalCause,
        message: String,
    },
    Stall(Duration),
    Protocol(String),
    Operator,
    Stopping,
    /// It was started only to check, and what it resolved has passed.
    Checked(Box<Checked>),
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Exit {
    pub spawn_error: Option<String>,
    pub signal: Option<Signal>,
    pub code: Option<i32>,
    pub last_words: Vec<String>,
    /// It printed Rust's message for a failed allocation.
    pub allocation_failed: bool,
    /// The kernel's count of out-of-memory kills rose just before.
    pub oom_kills_rose: bool,
    /// What to do about the limit that it ran into, if either of those two holds.
    pub memory_advice: String,
    /// A signal had stopped it.
    pub was_stopped: bool,
}

/// All that is known about a process once it has been reaped.
pub(crate) struct Death {
    pub reason: Reason,
    pub reached: Milestone,
    pub exit: Exit,
    pub was_killed_by_us: bool,
    pub uptime: Duration,
}

/// How far a backend got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Milestone {
    Spawned,
    Greeted,
    Ready,
}

impl Reason {
    /// Whether the front ended a backend that had done nothing wrong.
    pub fn is_planned(&self) -> bool {
        matches!(self, Self::Operator | Self::Stopping | Self::Checked(_))
    }
}

impl Death {
    /// Whether another process killed or stopped it.
    pub fn came_from_outside(&self) -> bool {
        match (&self.reason, self.exit.signal) {
            (Reason::Stall(_), _) => self.exit.was_stopped,
            (Reason::Gone, Some(Signal::SIGKILL)) => !self.was_killed_by_us && !self.exit.oom_kills_rose,
            (Reason::Gone, Some(Signal::SIGTERM | Signal::SIGINT | Signal::SIGHUP | Signal::SIGQUIT)) => true,
            _ => false,
        }
    }

    pub fn into_incident(self) -> Incident {
        let Self { reason, reached, exit, uptime, .. } = self;
        let (cause, message) = match reason {
            Reason::Gone => exit.explain(reached),
            Reason::Fatal { cause: FatalCause::OutOfMemory, message } => (Cause::Oom, message),
            Reason::Fatal { cause: FatalCause::Other, message } => (Cause::Crash, message),
            Reason::Stall(limit) => {
                let limit = humantime::format_duration(limit);
                (Cause::Stall, format!("the backend made no progress for {limit} (see --stall-timeout)"))
            }
            Reason::Protocol(message) => (Cause::Protocol, message),
            Reason::Operator | Reason::Stopping | Reason::Checked(_) => {
                (Cause::Operator, "an operator asked for it".into())
            }
        };
        Incident {
            cause: if reached == Milestone::Ready { cause } else { Cause::FailedStart },
            message,
            uptime_seconds: uptime.as_secs_f64(),
            signal: exit.signal.map(|signal| signal.as_str().into()),
            exit_code: exit.code,
            last_words: exit.last_words,
        }
    }
}

impl Exit {
    /// Explains the exit of a backend that went without saying why.
    fn explain(&self, reached: Milestone) -> (Cause, String) {
        let ended = match (&self.spawn_error, self.signal, self.code) {
            (Some(error), ..) => return (Cause::Crash, format!("{error}; {REBUILD_ADVICE}")),
            (_, Some(Signal::SIGABRT), _) if self.allocation_failed => {
                return (Cause::Oom, format!("the backend ran out of memory; {}", self.memory_advice));
            }
            (_, Some(Signal::SIGKILL), _) if self.oom_kills_rose => {
                let message =
                    format!("the kernel killed the backend for lack of memory; {}", self.memory_advice);
                return (Cause::Oom, message);
            }
            (_, Some(signal), _) => format!("the backend was killed by {signal}"),
            (_, None, Some(code)) => format!("the backend exited with code {code}"),
            (_, None, None) => "the backend was killed by a real-time signal".into(),
        };
        if reached == Milestone::Ready {
            return (Cause::Crash, ended);
        }
        let words = self.last_words.join("\n  ");
        let advice = if words.contains("undefined symbol: cu") {
            ": the NVIDIA driver or a CUDA library is too old to load it; compare the CUDA version that nvidia-smi \
             shows with the toolkit that built it, and upgrade"
                .into()
        } else if words.contains("libcuda.so") {
            ": it is built for CUDA and finds no NVIDIA driver; install the driver (in a container, pass the GPU \
             in), or use a build without the `cuda` feature"
                .into()
        } else if words.contains("error while loading shared libraries") {
            ": a library that it needs is missing; install it, or add its folder to LD_LIBRARY_PATH".into()
        } else if reached == Milestone::Spawned && self.signal.is_none() {
            format!(" without greeting the front, so it may not be gavel-backend; {REBUILD_ADVICE}")
        } else {
            " before it was ready".into()
        };
        let words = if words.is_empty() { words } else { format!(". Its last words:\n  {words}") };
        (Cause::Crash, format!("{ended}{advice}{words}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cause(reason: Reason, signal: Signal, allocation_failed: bool, oom_kills_rose: bool) -> Cause {
        let exit = Exit { signal: Some(signal), allocation_failed, oom_kills_rose, ..Exit::default() };
        Death { reason, reached: Milestone::Ready, exit, was_killed_by_us: false, uptime: Duration::ZERO }
            .into_incident()
            .cause
    }

    #[test]
    fn a_signal_counts_as_oom_only_with_its_evidence() {
        assert_eq!(cause(Reason::Gone, Signal::SIGKILL, false, true), Cause::Oom);
        assert_eq!(cause(Reason::Gone, Signal::SIGABRT, true, false), Cause::Oom);
        assert_eq!(cause(Reason::Gone, Signal::SIGKILL, true, false), Cause::Crash);
        assert_eq!(cause(Reason::Gone, Signal::SIGABRT, false, true), Cause::Crash);
    }

    #[test]
    fn our_own_kill_is_not_blamed_on_a_neighbours_oom() {
        assert_eq!(cause(Reason::Stall(Duration::ZERO), Signal::SIGKILL, false, true), Cause::Stall);
        assert_eq!(cause(Reason::Operator, Signal::SIGKILL, false, true), Cause::Operator);
    }
}
