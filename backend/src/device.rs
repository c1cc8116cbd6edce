//! Where the model runs: its ops, its memory, and how much work suits it.

use std::rc::Rc;

use anyhow::{Context, Result, bail};
use gavel_protocol::link::{DeviceId, Memory, Settings};

use crate::host;
use crate::model::Blueprint;
#[cfg(feature = "cuda")]
use crate::ops::cuda;
use crate::ops::{Ops, Plain, cpu};

pub struct Device {
    pub ops: Rc<dyn Ops>,
    /// For the models that `ops` have too little range for.
    bf16_ops: Option<Rc<dyn Ops>>,
    pub id: DeviceId,
    pub name: String,
    pub pass_tokens: usize,
    /// Jobs that the front may have here at once.
    pub window: usize,
    pub cap: Option<u64>,
    store: Store,
}

/// Where tensors live.
enum Store {
    Host,
    #[cfg(feature = "cuda")]
    Gpu(cuda::Pool),
}

impl Device {
    /// Call once, on the thread that will drive the device.
    pub fn open(settings: &Settings) -> Result<Self> {
        let threads =
            settings.threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from));
        // This thread is one of the workers, so it reports progress from inside every op.
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).use_current_thread();
        pool.build_global().context("the worker threads cannot be started; lower --threads")?;
        cpu::keep_freed_memory();
        // Whoever built for CUDA expects a GPU, and would not notice the CPU until it was too slow.
        let usual = if cfg!(feature = "cuda") { DeviceId::Cuda(0) } else { DeviceId::Cpu };
        match settings.device.unwrap_or(usual) {
            DeviceId::Cpu => Ok(Self::cpu(settings, threads)),
            asked @ DeviceId::Cuda(ordinal) => {
                Self::gpu(settings, ordinal.into()).with_context(|| format!("--device {asked}"))
            }
        }
    }

    #[cfg(not(feature = "cuda"))]
    fn gpu(_: &Settings, _: usize) -> Result<Self> {
        bail!("this build has no CUDA support; build with `--features cuda`, or use --device cpu")
    }

    #[cfg(feature = "cuda")]
    fn gpu(settings: &Settings, ordinal: usize) -> Result<Self> {
        use candle_core::DType;
        let (device, name) = cuda::Driver::open(ordinal).context("CUDA cannot start")?;
        let ops_in = |narrow| -> Result<Rc<dyn Ops>> {
            if settings.plain_ops {
                return Ok(Rc::new(Plain(device.clone())));
            }
            let ops = cuda::Cuda::new(cuda::Driver::new(&device, narrow)?);
            ops.check_kernels()?;
            Ok(Rc::new(ops))
        };
        Ok(Self {
            // f16 is as fast as bf16 and rounds an eighth as much.
            ops: ops_in(if settings.bf16 { DType::BF16 } else { DType::F16 })?,
            bf16_ops: (!settings.bf16).then(|| ops_in(DType::BF16)).transpose()?,
            id: DeviceId::Cuda(ordinal as u16),
            name,
            // Several typical requests, so that products are large and launches few. But the plain delta
            // rule holds a state for every piece of a pass.
            pass_tokens: if settings.plain_ops { 256 } else { 4096 },
            window: 64,
            cap: settings.memory_cap,
            store: Store::Gpu(cuda::Pool::new(&device)?),
        })
    }

    fn cpu(settings: &Settings, threads: usize) -> Self {
        Self {
            ops: if settings.plain_ops {
                Rc::new(Plain(candle_core::Device::Cpu))
            } else {
                Rc::new(cpu::Cpu)
            },
            bf16_ops: None,
            id: DeviceId::Cpu,
            name: format!("{} ({}, {threads} threads)", host::processor_name(), cpu::instruction_set()),
            // Products are at full speed by here, and a longer pass only keeps new requests waiting.
            pass_tokens: 256,
            window: 16,
            cap: settings.memory_cap,
            store: Store::Host,
        }
    }

    pub fn ops_for(&self, blueprint: &Blueprint) -> Rc<dyn Ops> {
        self.bf16_ops.as_ref().filter(|_| blueprint.needs_bf16_range).unwrap_or(&self.ops).clone()
    }

    pub fn memory(&self) -> Memory {
        let (used, peak) = match &self.store {
            Store::Host => (host::resident_bytes(), host::peak_resident_bytes()),
            #[cfg(feature = "cuda")]
            Store::Gpu(pool) => (pool.used_bytes(), pool.peak_bytes()),
        };
        Memory { used, peak, cap: self.cap }
    }

    /// Bytes that count against the cap so far, and on the CPU room to tokenize a request.
    pub fn committed_bytes(&self) -> u64 {
        const PROMPT_BYTES: u64 = 64 << 20;
        match &self.store {
            Store::Host => host::allocated_bytes() + PROMPT_BYTES,
            #[cfg(feature = "cuda")]
            Store::Gpu(pool) => pool.committed_bytes(),
        }
    }

    /// The most that `committed_bytes` may come to: the cap, or else what the device has.
    pub fn ceiling_bytes(&self) -> u64 {
        self.cap.unwrap_or_else(|| match &self.store {
            Store::Host => host::allocated_bytes().saturating_add(host::available_bytes()),
            #[cfg(feature = "cuda")]
            Store::Gpu(pool) => pool.used_bytes() + pool.free_bytes(),
        })
    }

    /// Call before any weights are loaded.
    pub fn enforce_cap(&mut self) -> Result<()> {
        const FAILURE: &str = "--memory-cap cannot be applied";
        match &mut self.store {
            Store::Host => self.cap.map_or(Ok(()), host::cap_memory).context(FAILURE),
            #[cfg(feature = "cuda")]
            Store::Gpu(pool) => pool.limit(self.cap).context(FAILURE),
        }
    }
}
