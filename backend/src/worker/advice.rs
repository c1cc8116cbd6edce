//! The one place where a typed failure becomes a cause for the front, and advice that names a flag.

use gavel_protocol::link::{FatalCause, FromBackend};

use crate::ops::Fault;
use crate::start::tightest_limit;

pub fn last_frame(error: &anyhow::Error) -> FromBackend {
    let fault = error.chain().find_map(|cause| Fault::of(cause.downcast_ref()?));
    let (cause, advice) = match fault {
        Some(Fault::OutOfMemory) => (FatalCause::OutOfMemory, advice_on_memory()),
        Some(Fault::Unsupported(_) | Fault::Disagrees { .. }) => {
            (FatalCause::Other, "; --plain-ops runs without Gavel's kernels".into())
        }
        None => (FatalCause::Other, String::new()),
    };
    FromBackend::Fatal { cause, message: format!("{error:#}{advice}") }
}

fn advice_on_memory() -> String {
    match tightest_limit() {
        Some(limit) => format!("; {limit}, so {} or lower --max-tokens", limit.remedy()),
        None => "; give the backend more memory".into(),
    }
}

#[cfg(test)]
mod tests {
    use std::io;

    use super::*;

    fn fatal(error: impl Into<candle_core::Error>) -> (FatalCause, String) {
        let error = anyhow::Error::new(error.into().context("in a pass")).context("cannot load tiny");
        let FromBackend::Fatal { cause, message } = last_frame(&error) else { panic!("not fatal") };
        (cause, message)
    }

    #[test]
    fn the_cause_follows_the_errors_type_and_not_its_words() {
        let no_memory = io::Error::from_raw_os_error(nix::libc::ENOMEM);
        assert_eq!(fatal(no_memory).0, FatalCause::OutOfMemory);
        assert_eq!(fatal(io::Error::other("the file OUT_OF_MEMORY is missing")).0, FatalCause::Other);
    }

    #[test]
    fn a_kernel_that_cannot_run_is_given_the_way_round() {
        let (_, message) = fatal(Fault::Unsupported("heads of 513".into()));
        assert!(
            message.contains("heads of 513") && message.ends_with("--plain-ops runs without Gavel's kernels")
        );
    }
}
