//! The machine in simulated time.
//!
//! [`faults`] runs random schedules in a [`world`] whose backend does anything at any moment, and [`referee`]
//! judges each step. [`load`] sends traffic to a [`site`] whose backend is well, runs the real scheduler, and has
//! only so much speed.

mod faults;
mod load;
mod referee;
mod site;
mod world;

use gavel_protocol::link::{DeviceId, FromBackend, Memory, Pin, Ready, Served};
use proptest::test_runner::{RngAlgorithm, TestRng};

const OTHER_MODEL: &str = "other";

fn ready(window: usize, window_bytes: u64, pin: Pin) -> Ready {
    let served = |name| Served { name, model: "model@0".into(), ..Served::default() };
    Ready {
        models: [None, Some(OTHER_MODEL.into())].map(served).into(),
        max_rows: 1024,
        device: DeviceId::Cuda(0),
        device_name: String::new(),
        window,
        window_bytes,
        memory: Memory::default(),
        pin,
    }
}

fn seeded(seed: u64) -> TestRng {
    TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(4))
}

fn hello() -> FromBackend {
    FromBackend::Hello { build: String::new() }
}
