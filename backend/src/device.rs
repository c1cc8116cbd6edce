//! Where models run: the ops, the memory, and how much work suits it.

use std::cell::{Cell, OnceCell};
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use gavel_kernels::fp8;
use gavel_protocol::link::{DeviceId, Memory, Precision, Settings};

use crate::host;
use crate::limit::Limit;
use crate::model::Blueprint;
use crate::ops::cpu::{Use, WeightStore};
#[cfg(feature = "cuda")]
use crate::ops::cuda;
use crate::ops::{self, HostClock, Ops, Plain, Profiler, cpu};
use crate::progress::Progress;
use crate::weights::Size;

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub id: Option<DeviceId>,
    pub threads: Option<usize>,
    pub plain_ops: bool,
    /// On CUDA, compute every model in bf16.
    pub bf16: bool,
    /// Those that any model has.
    pub precisions: Vec<Precision>,
    pub memory_cap: Option<u64>,
    /// A memory file that outlasts this process, for a CPU's packed weights.
    pub weight_store: Option<PathBuf>,
    /// Whether an earlier start has checked the CUDA kernels on this card.
    pub proven: bool,
    pub times_ops: bool,
}

/// What is known of a device without opening it.
#[derive(Clone, Copy, Debug)]
pub struct Profile {
    pub id: DeviceId,
    pub plain_ops: bool,
    pub pass_tokens: usize,
}

/// A device's memory before any weights are loaded.
#[derive(Clone, Debug)]
pub struct Room {
    /// What this process already counts against a cap, and what its threads will keep.
    pub committed: u64,
    /// The address space that it takes beyond that.
    pub reserved: u64,
    /// What limits it, other than `--memory-cap`.
    pub limits: Vec<Limit>,
}

pub struct Device {
    pub profile: Profile,
    pub name: String,
    /// For a model that neither of the next two is for.
    ops: Rc<dyn Ops>,
    /// For the models that `ops` have too little range for.
    bf16_ops: Option<Rc<dyn Ops>>,
    /// A CPU's ops for each precision that is in use.
    by_precision: Vec<(Precision, Rc<dyn Ops>)>,
    /// The type that `ops` compute in is f16.
    is_f16: bool,
    has_model_in_f16: Cell<bool>,
    pub profiler: Option<Profiler>,
    cap: Option<u64>,
    store: Store,
}

/// Where tensors live.
enum Store {
    Host {
        packed: Rc<OnceCell<WeightStore>>,
        path: Option<PathBuf>,
    },
    #[cfg(feature = "cuda")]
    Gpu(cuda::Pool),
}

impl Options {
    pub fn of(settings: &Settings) -> Self {
        Self {
            id: settings.device,
            threads: settings.threads,
            plain_ops: settings.plain_ops,
            bf16: settings.bf16,
            precisions: settings.models.iter().map(|model| model.precision).collect(),
            memory_cap: settings.memory_cap,
            weight_store: settings.weight_store.clone(),
            proven: settings.proven_peak.is_some(),
            times_ops: settings.profile,
        }
    }

    /// Refuses a precision that the device's ops lack.
    pub fn check(&self) -> Result<()> {
        self.precisions.iter().try_for_each(|&precision| Profile::of(self).check(precision))
    }
}

impl Profile {
    pub fn of(options: &Options) -> Self {
        // Whoever built for CUDA expects a GPU, and would not notice the CPU until it was too slow.
        let usual = if cfg!(feature = "cuda") { DeviceId::Cuda(0) } else { DeviceId::Cpu };
        let id = options.id.unwrap_or(usual);
        let plain_ops = options.plain_ops;
        match id {
            // Products are at full speed by here, and a longer pass only keeps new requests waiting.
            DeviceId::Cpu => Self { id, plain_ops, pass_tokens: 256 },
            // The plain delta rule holds a state for every piece of a pass.
            DeviceId::Cuda(_) if plain_ops => Self { id, plain_ops, pass_tokens: 256 },
            // Several typical requests fit, so that products are large and launches few.
            DeviceId::Cuda(_) => Self { id, plain_ops, pass_tokens: 4096 },
        }
    }

    fn check(&self, precision: Precision) -> Result<()> {
        let name = precision.name();
        ensure!(
            self.id == DeviceId::Cpu || matches!(precision, Precision::Full | Precision::Fp8),
            "--precision {name} is for CPUs; on {} use --precision full or fp8",
            self.id
        );
        ensure!(
            !self.plain_ops || precision == Precision::Full,
            "--plain-ops has no {name} form; leave out one of the two flags"
        );
        Ok(())
    }

    /// The memory that a tensor takes here.
    pub fn tensor_bytes(&self, size: Size, usage: Use, precision: Precision) -> u64 {
        let Size { height, width, float_bytes, is_fp8 } = size;
        if self.is_narrow() {
            let fp8_row_bytes = width + width.div_ceil(fp8::BLOCK) * size_of::<f32>();
            return (height * if is_fp8 && usage == Use::Product { fp8_row_bytes } else { 2 * width }) as u64;
        }
        // A vector is a tensor of one column, and is not packed.
        let packed =
            if self.plain_ops || width == 1 { None } else { cpu::packed_bytes(precision, size, usage) };
        packed.unwrap_or((height * width * float_bytes) as u64)
    }

    /// Whether activations, and weights that are not FP8, have 16 bits whatever the checkpoint stores.
    pub fn is_narrow(&self) -> bool {
        self.id != DeviceId::Cpu && !self.plain_ops
    }
}

impl Device {
    /// Call once, on the thread that will drive the device. Its ops count their work in `progress`.
    pub fn open(options: &Options, progress: &Progress) -> Result<Self> {
        options.check()?;
        if host::is_address_space_limited() {
            cpu::share_heaps();
        }
        let threads = options.threads.unwrap_or_else(host::cores);
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).use_current_thread();
        pool.build_global().context("the worker threads cannot be started; lower --threads")?;
        cpu::keep_freed_memory();
        match Profile::of(options).id {
            DeviceId::Cpu => Self::cpu(options, threads, progress.clone()),
            id @ DeviceId::Cuda(ordinal) => {
                Self::gpu(options, ordinal.into(), progress).with_context(|| format!("--device {id}"))
            }
        }
    }

    #[cfg(not(feature = "cuda"))]
    fn gpu(_: &Options, _: usize, _: &Progress) -> Result<Self> {
        anyhow::bail!("this build has no CUDA support; build with `--features cuda`, or use --device cpu")
    }

    #[cfg(feature = "cuda")]
    fn gpu(options: &Options, ordinal: usize, progress: &Progress) -> Result<Self> {
        use candle_core::DType;
        let (device, name) = cuda::Driver::open(ordinal).context("CUDA cannot start")?;
        let reserve = cuda::Pool::empty_reserve(&device)?;
        let ops_in = |narrow| -> Result<Rc<dyn Ops>> {
            if options.plain_ops {
                return Ok(Rc::new(Plain { device: device.clone(), progress: progress.clone() }));
            }
            let ops = cuda::Cuda::new(cuda::Driver::new(&device, narrow, reserve.clone())?, progress.clone());
            if !options.proven {
                ops.check_kernels()?;
            }
            Ok(Rc::new(ops))
        };
        Ok(Self {
            profile: Profile::of(options),
            name,
            // f16 is as fast as bf16 and rounds an eighth as much.
            ops: ops_in(if options.bf16 { DType::BF16 } else { DType::F16 })?,
            bf16_ops: if options.bf16 { None } else { Some(ops_in(DType::BF16)?) },
            by_precision: Vec::new(),
            is_f16: !options.bf16 && !options.plain_ops,
            has_model_in_f16: Cell::new(false),
            profiler: options.times_ops.then_some(Profiler::new(cuda::StreamClock::new(&device)?)),
            cap: options.memory_cap,
            store: Store::Gpu(cuda::Pool::new(&device, &reserve)?),
        })
    }

    fn cpu(options: &Options, threads: usize, progress: Progress) -> Result<Self> {
        let set = cpu::chosen_instruction_set()?;
        let packed = Rc::default();
        let mut by_precision = Vec::new();
        for precision in Precision::ALL.into_iter().filter(|known| options.precisions.contains(known)) {
            if !options.plain_ops {
                cpu::check_kernels(set, precision)?;
                let ops = cpu::Cpu { set, precision, store: Rc::clone(&packed), progress: progress.clone() };
                by_precision.push((precision, Rc::new(ops) as Rc<dyn Ops>));
            }
        }
        Ok(Self {
            profile: Profile::of(options),
            name: format!("{} ({}, {threads} threads)", host::processor_name(), set.title()),
            ops: Rc::new(Plain { device: candle_core::Device::Cpu, progress }),
            bf16_ops: None,
            by_precision,
            is_f16: false,
            has_model_in_f16: Cell::new(false),
            profiler: options.times_ops.then(|| Profiler::new(HostClock::default())),
            cap: options.memory_cap,
            store: Store::Host { packed, path: options.weight_store.clone() },
        })
    }

    /// Waits until the device has finished all that it was given.
    pub fn synchronize(&self) -> candle_core::Result<()> {
        ops::synchronize(self.ops.device())
    }

    pub fn ops_for(&self, blueprint: &Blueprint, precision: Precision) -> Rc<dyn Ops> {
        let ops = match (self.by_precision.iter().find(|(known, _)| *known == precision), &self.bf16_ops) {
            (Some((_, ops)), _) => ops,
            (None, Some(bf16_ops)) if blueprint.needs_bf16_range => bf16_ops,
            (None, _) => &self.ops,
        };
        self.has_model_in_f16.update(|has| has || self.computes_in_f16(blueprint));
        self.profiler.as_ref().map_or(ops.clone(), |profiler| profiler.wrap(ops.clone()))
    }

    pub fn computes_in_f16(&self, blueprint: &Blueprint) -> bool {
        self.is_f16 && !blueprint.needs_bf16_range
    }

    /// Whether any model has been given ops that compute in f16.
    pub fn has_model_in_f16(&self) -> bool {
        self.has_model_in_f16.get()
    }

    pub fn memory(&self) -> Memory {
        let (used, peak) = match &self.store {
            Store::Host { .. } => host::resident_bytes(),
            #[cfg(feature = "cuda")]
            Store::Gpu(pool) => (pool.used_bytes(), pool.peak_bytes()),
        };
        Memory { used, peak, cap: self.cap }
    }

    /// Gives a number that changes whenever [`Self::memory`] grows, if there is one that is quicker to get.
    pub fn growth_count(&self) -> Option<i64> {
        matches!(self.store, Store::Host { .. }).then(host::page_faults).flatten()
    }

    /// Measures the memory. `freed` is what another backend gives back before this one would load its weights.
    pub fn room(&self, freed: u64) -> Room {
        match &self.store {
            Store::Host { path, .. } => {
                cpu::release_freed_memory();
                let scratch = rayon::current_num_threads() * gavel_kernels::THREAD_BYTES;
                let committed = host::allocated_bytes() + scratch as u64;
                let packed_already = path.as_deref().map_or(0, WeightStore::bytes_at);
                let limits = host::memory_limits(committed, packed_already + freed);
                Room { committed, reserved: host::reserved_bytes(), limits }
            }
            #[cfg(feature = "cuda")]
            Store::Gpu(pool) => {
                let committed = pool.committed_bytes();
                let card =
                    Limit { kind: crate::limit::Kind::Card, bytes: pool.used_bytes() + pool.free_bytes() };
                Room { committed, reserved: 0, limits: vec![card] }
            }
        }
    }

    /// Call before any weights are loaded. `contents` identifies them as they are held, and `weight_bytes` is what they will take.
    pub fn begin_loading(&mut self, contents: &str, weight_bytes: u64) -> Result<()> {
        const FAILURE: &str = "--memory-cap cannot be applied";
        match &mut self.store {
            Store::Host { packed, path } => {
                if let Some(path) = path {
                    let store = WeightStore::shared(path, contents)
                        .context("the store of packed weights cannot be opened")?;
                    packed.get_or_init(|| store);
                }
                // Packed weights are a read-only mapping, which the kernel does not count against the limit.
                let mapped = if self.profile.plain_ops { 0 } else { weight_bytes };
                self.cap.map_or(Ok(()), |cap| host::cap_memory(cap.saturating_sub(mapped))).context(FAILURE)
            }
            #[cfg(feature = "cuda")]
            Store::Gpu(pool) => pool.limit(self.cap).context(FAILURE),
        }
    }

    /// Takes now the device memory that the largest request is known to need, so that nothing else can.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub fn reserve(&self, peak: u64) -> Result<()> {
        match &self.store {
            Store::Host { .. } => Ok(()),
            #[cfg(feature = "cuda")]
            Store::Gpu(pool) => pool
                .reserve(self.ops.device(), peak)
                .context("the largest request's memory cannot be reserved"),
        }
    }

    /// Call when the weights are loaded and have answered.
    pub fn finish_loading(&mut self) -> Result<()> {
        match &self.store {
            Store::Host { packed, .. } => packed
                .get()
                .map_or(Ok(()), WeightStore::seal)
                .context("the store of packed weights cannot be sealed"),
            #[cfg(feature = "cuda")]
            Store::Gpu(_) => Ok(()),
        }
    }
}
