//! The failures of an op that its caller can do something about.
//!
//! They travel inside candle's error. What to change is for the caller to say, since only it knows the flags.

use candle_core::{Device, Error};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("there is no memory left")]
    OutOfMemory,
    #[error("there is no device memory left")]
    OutOfDeviceMemory,
    /// Every later call on the context fails too.
    #[error("the GPU has stopped with a fault")]
    DeviceStopped,
    #[error("the CUDA kernels cannot run {0}")]
    Unsupported(String),
    #[error("the kernel `{kernel}` disagrees with its plain form: {difference}")]
    Disagrees { kernel: String, difference: String },
}

/// Why a GPU's memory ran out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortage {
    Cap {
        cap: u64,
    },
    Card {
        free: u64,
    },
    /// Neither the cap nor the card explains it.
    Driver {
        free: u64,
    },
}

impl Shortage {
    /// Call on the thread that drives the device, just after [`Fault::OutOfDeviceMemory`].
    pub fn latest() -> Option<Self> {
        #[cfg(feature = "cuda")]
        return super::cuda::shortage();
        #[cfg(not(feature = "cuda"))]
        None
    }
}

impl Fault {
    pub fn of(error: &Error) -> Option<Self> {
        match error {
            Error::WithBacktrace { inner, .. } | Error::Context { inner, .. } => Self::of(inner),
            Error::Io(error) if error.kind() == std::io::ErrorKind::OutOfMemory => Some(Self::OutOfMemory),
            #[cfg(feature = "cuda")]
            Error::Cuda(error) => super::cuda::fault_of(&**error),
            Error::WrappedContext { wrapped, .. } => Self::of(wrapped.downcast_ref()?),
            Error::Io(error) => error.get_ref()?.downcast_ref().cloned(),
            _ => None,
        }
    }
}

/// Waits until a device has finished all that it was given.
///
/// This is where a GPU's fault is most often heard of. candle's own method keeps only the text of the driver's error.
pub fn synchronize(device: &Device) -> Result<(), Error> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(cuda) => candle_core::cuda::WrapErr::w(cuda.cuda_stream().synchronize()),
        _ => Ok(()),
    }
}

/// Of candle's errors, only `Io` can carry a type of ours on every device.
impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        Self::Io(std::io::Error::other(fault))
    }
}
