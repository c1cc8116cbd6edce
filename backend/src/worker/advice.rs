//! The one place where a typed failure becomes a cause for the front, and advice that names a flag.

use bytesize::ByteSize;
use gavel_protocol::link::{FatalCause, FromBackend};

use crate::ops::{Fault, Shortage};
use crate::start::tightest_limit;

pub fn last_frame(error: &anyhow::Error, is_on_gpu: bool) -> FromBackend {
    let fault = error.chain().find_map(|cause| Fault::of(cause.downcast_ref()?));
    let (cause, advice) = match fault {
        Some(Fault::OutOfMemory) => (FatalCause::OutOfMemory, advice_on_memory(is_on_gpu)),
        Some(Fault::OutOfDeviceMemory) => (FatalCause::OutOfMemory, advice_on_device(Shortage::latest())),
        Some(Fault::DeviceStopped) => {
            let advice = "; the GPU stopped with a fault. If that recurs, look for Xid errors in dmesg, and try --plain-ops";
            (FatalCause::Other, advice.into())
        }
        Some(Fault::Unsupported(_) | Fault::Disagrees { .. }) => {
            (FatalCause::Other, "; --plain-ops runs without Gavel's kernels".into())
        }
        None => (FatalCause::Other, String::new()),
    };
    FromBackend::Fatal { cause, message: format!("{error:#}{advice}") }
}

fn advice_on_device(shortage: Option<Shortage>) -> String {
    match shortage {
        Some(Shortage::Cap { cap }) => {
            format!("; --memory-cap is {}, so raise the cap or lower --max-tokens", ByteSize(cap))
        }
        Some(Shortage::Card { free }) => format!(
            "; the GPU has only {} free, so stop what else uses it, or lower --max-tokens or --prefix-cache",
            ByteSize(free)
        ),
        Some(Shortage::Driver { free }) => format!(
            "; the driver refused though the GPU has {} free, so look for a limit on this process, such as MPS sets",
            ByteSize(free)
        ),
        None => "; check the GPU's memory with nvidia-smi".into(),
    }
}

fn advice_on_memory(is_on_gpu: bool) -> String {
    // On a GPU the plan's limits are the device's, and it is the host's memory that ran out.
    match tightest_limit().filter(|_| !is_on_gpu) {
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
        let FromBackend::Fatal { cause, message } = last_frame(&error, false) else { panic!("not fatal") };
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
