//! Times work on a GPU by events in its stream, so that the host never waits between two ops.

use std::sync::Arc;
use std::time::Duration;

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::sys::CUevent_flags;
use candle_core::cuda::cudarc::driver::{CudaEvent, CudaStream};
use candle_core::{Device, Result};

use crate::ops::Clock;

pub struct StreamClock {
    stream: Arc<CudaStream>,
    marks: Vec<CudaEvent>,
}

impl StreamClock {
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self { stream: device.as_cuda_device()?.cuda_stream(), marks: Vec::new() })
    }
}

impl Clock for StreamClock {
    fn mark(&mut self) -> Result<()> {
        // Unless it is given flags, cudarc makes an event that keeps no time.
        self.marks.push(self.stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT)).w()?);
        Ok(())
    }

    fn take_laps(&mut self) -> Result<Vec<Duration>> {
        let lap = |pair: &[CudaEvent]| {
            let milliseconds = pair[0].elapsed_ms(&pair[1]).w()?;
            Ok(Duration::from_secs_f32(milliseconds.max(0.0) / 1000.0))
        };
        std::mem::take(&mut self.marks).windows(2).map(lap).collect()
    }
}
