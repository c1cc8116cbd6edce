//! Where the model runs: its ops, its memory, and how much work suits it.

use std::rc::Rc;

use anyhow::{Context, Result, bail};
use gavel_protocol::link::{Memory, Settings};

use crate::host;
use crate::ops::{Ops, Plain, cpu};

pub struct Device {
    pub ops: Rc<dyn Ops>,
    /// `cpu` or `cuda:N`.
    pub id: String,
    pub name: String,
    pub pass_tokens: usize,
    /// Jobs that the front may have here at once.
    pub window: usize,
    pub cap: Option<u64>,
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
        match settings.device.as_str() {
            "auto" | "cpu" => Ok(Self::cpu(settings, threads)),
            other if other.starts_with("cuda") => {
                bail!(
                    "--device {other}: this build has no CUDA support; build with `--features cuda`, or use --device cpu"
                )
            }
            other => bail!("--device {other}: use auto, cpu, cuda or cuda:N"),
        }
    }

    fn cpu(settings: &Settings, threads: usize) -> Self {
        Self {
            ops: if settings.plain_ops {
                Rc::new(Plain(candle_core::Device::Cpu))
            } else {
                Rc::new(cpu::Cpu)
            },
            id: "cpu".into(),
            name: format!("{} ({}, {threads} threads)", host::processor_name(), cpu::instruction_set()),
            // Products are at full speed by here, and a longer pass only keeps new requests waiting.
            pass_tokens: 256,
            window: 16,
            cap: settings.memory_cap,
        }
    }

    pub fn memory(&self) -> Memory {
        Memory { used: host::resident_bytes(), peak: host::peak_resident_bytes(), cap: self.cap }
    }

    /// Bytes that count against the cap so far, and room to tokenize a request.
    pub fn committed_bytes(&self) -> u64 {
        const PROMPT_BYTES: u64 = 64 << 20;
        host::allocated_bytes() + PROMPT_BYTES
    }

    /// The most that `committed_bytes` may come to: the cap, or else what the machine has.
    pub fn ceiling_bytes(&self) -> u64 {
        self.cap.unwrap_or_else(|| host::allocated_bytes().saturating_add(host::available_bytes()))
    }

    pub fn enforce_cap(&self) -> Result<()> {
        self.cap.map_or(Ok(()), host::cap_memory).context("--memory-cap cannot be applied")
    }
}
