//! The failures of an op that its caller can do something about.
//!
//! They travel inside candle's error. What to change is for the caller to say, since only it knows the flags.

use candle_core::Error;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("there is no memory left")]
    OutOfMemory,
    #[error("the CUDA kernels cannot run {0}")]
    Unsupported(String),
    #[error("the kernel `{kernel}` disagrees with its plain form: {difference}")]
    Disagrees { kernel: String, difference: String },
}

impl Fault {
    pub fn of(error: &Error) -> Option<Self> {
        match error {
            Error::WithBacktrace { inner, .. } | Error::Context { inner, .. } => Self::of(inner),
            Error::Io(error) if error.kind() == std::io::ErrorKind::OutOfMemory => Some(Self::OutOfMemory),
            #[cfg(feature = "cuda")]
            Error::Cuda(error) if super::cuda::is_out_of_memory(&**error) => Some(Self::OutOfMemory),
            Error::WrappedContext { wrapped, .. } => Self::of(wrapped.downcast_ref()?),
            Error::Io(error) => error.get_ref()?.downcast_ref().cloned(),
            _ => None,
        }
    }
}

/// Of candle's errors, only `Io` can carry a type of ours on every device.
impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        Self::Io(std::io::Error::other(fault))
    }
}
